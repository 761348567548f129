import asyncio
import itertools
import json
import threading
import warnings

import numpy as np
import pytest
import torch

from bench.support import media, speech
from bench.support.speech import RATE
from runtime import Cancellation, InputError, RequestCancelledError, Segment, Transcript, Usage
from runtime.features.transcribe import splitter
from runtime.features.transcribe.transcriber import Transcriber, transcription_prompt, without_loops
from runtime.features.voice_activity import WINDOW, VoiceDetector
from runtime.inputs.cancellation import check_cancelled
from runtime.inputs.options import Limits
from tests.api.script import settles

VOICE = speech.babble(3)


class Loudness:
    """Stands in for the detector, which soon learns that babble is not speech."""

    def __init__(self):
        self._held = np.zeros(0, np.float32)

    def push(self, samples):
        sound = np.concatenate((self._held, samples))
        whole, self._held = np.split(sound, [len(sound) // WINDOW * WINDOW])
        return whole.reshape(-1, WINDOW).any(1).astype(np.float32)


@pytest.fixture
def loudness(monkeypatch):
    monkeypatch.setattr(splitter, "VoiceDetector", Loudness)


def test_the_detector_is_sileros_and_leaves_torchs_threads_alone():
    sound, threads = np.concatenate((np.zeros(RATE, np.float32), VOICE, media.sound(1))), torch.get_num_threads()
    try:
        torch.set_num_threads(2)
        detector = VoiceDetector()
        ours = np.concatenate([detector.push(piece) for piece in np.split(sound, [100, 100, 600, 30_001])])
        assert torch.get_num_threads() == 2
        import silero_vad

        with warnings.catch_warnings(action="ignore"):
            expected = silero_vad.load_silero_vad().audio_forward(torch.from_numpy(sound), RATE)[0].numpy()
    finally:
        torch.set_num_threads(threads)
    assert ours.min() < 0.05 < 0.9 < ours.max()
    np.testing.assert_allclose(ours, expected[: len(sound) // WINDOW], atol=1e-4)


@pytest.mark.parametrize(("seconds", "most"), [(7200, 30), (100.01, 1)])
def test_all_speech_is_in_exactly_one_clip(loudness, seconds, most):
    spoken = clipped = end = 0

    def blocks():
        nonlocal spoken
        for _, samples in speech.meeting(seconds, VOICE):
            spoken += np.count_nonzero(samples)
            yield samples

    for start, samples, _ in splitter.Splitter(most).split(blocks()):
        assert end <= start
        assert 0 < len(samples) <= most * RATE
        clipped, end = clipped + np.count_nonzero(samples), start + len(samples)
    assert clipped == spoken
    assert end <= seconds * RATE


def test_only_long_pauses_are_left_out(loudness):
    talk, quiet = np.ones(10 * RATE, np.float32), np.zeros(RATE, np.float32)
    first, second, third = splitter.Splitter(30).split([talk, quiet, talk, quiet, quiet, quiet, talk])
    assert second.start == first.start + len(first.samples)
    assert (third.start - second.start - len(second.samples)) / RATE == pytest.approx(2.5, abs=0.07)


def test_segments_have_the_times_of_their_own_sound(builtin, loudness, tmp_path, monkeypatch):
    utterances = speech.write_meeting(path := tmp_path / "meeting.wav", 100, VOICE)
    heard, finish, told = [], Transcriber._finish, []
    monkeypatch.setattr(
        Transcriber, "_finish", lambda self, clip, events: heard.append(clip) or finish(self, clip, events)
    )
    transcript = builtin.transcribe(path, max_tokens=2, max_segment_seconds=10, on_segment=told.append)
    assert (transcript.seconds, list(transcript.segments)) == (100, told)
    assert len(told) > builtin._engine.slots
    sound = np.concatenate([samples for _, samples in speech.meeting(100, VOICE)])
    for segment, clip in zip(told, heard, strict=True):
        own = sound[round(segment.start * RATE) : round(segment.end * RATE)]
        np.testing.assert_allclose(clip.samples, own, atol=1e-4)
    covered = [sum(max(0, min(end, s.end) - max(start, s.start)) for s in told) for start, end in utterances]
    assert covered == pytest.approx([end - start for start, end in utterances])


def test_any_source_is_asked_about_with_the_prompt(builtin, script, loudness, monkeypatch):
    tasks, submit = [], builtin._engine.submit
    monkeypatch.setattr(builtin._engine, "submit", lambda task: tasks.append(task) or submit(task))
    script.write(" Guten", " Tag. ")
    flac = media.audio_file(VOICE, RATE, "flac", "flac")
    for source in (VOICE, (VOICE[::2], RATE // 2), torch.from_numpy(VOICE), flac):
        transcript = builtin.transcribe(source, language="en", translate_to="german")
        assert transcript.segments == (Segment(0, 3, "Guten Tag."),)
        assert (transcript.usage.audio_tokens, transcript.usage.completion_tokens) == (39, 3)
    asked = "Listen to the provided English speech and produce a translation in German text."
    assert [asked in builtin.tokenizer.decode(task.prompt.token_ids) for task in tasks] == [True] * 4


def test_a_loop_is_tried_again_and_then_cut(builtin, script, loudness):
    script.write("Well, ", "round and round and round it goes, " * 9, "ok")
    transcript = builtin.transcribe(VOICE)
    assert transcript.segments == (
        Segment(0, 3, "Well, round and round and round it goes, ok", looped=True, retried=True),
    )
    assert transcript.usage.completion_tokens == 2 * len(script.tokens)
    assert without_loops(natural := "No, no, no, no, no, no! 1000000") == natural


def test_true_repeats_survive(builtin, script, loudness):
    script.write(chant := "Let it be, " * 10 + "amen")
    transcript = builtin.transcribe(np.tile(VOICE, 3))
    assert transcript.segments == (Segment(0, 9, chant),)
    assert transcript.usage.completion_tokens == len(script.tokens)


def test_text_cut_by_the_callers_limit_is_marked_and_not_sampled_again(builtin, script, loudness):
    script.write("One", " two", " three")
    assert builtin.transcribe(VOICE, max_tokens=2).segments == (Segment(0, 3, "One two", looped=True),)


def spans(*blocks):
    clips = splitter.Splitter(30).split(blocks)
    return [(start / RATE, (start + len(samples)) / RATE) for start, samples, _ in clips]


@pytest.mark.parametrize("gain", [1, 0.03])
def test_what_the_detector_misses_is_kept_and_only_silence_is_not(gain):
    time = np.arange(6 * RATE) / RATE
    song = (gain * 0.3 * np.sin(2 * np.pi * 330 * time + 3 * np.sin(30 * time))).astype(np.float32)
    hiss = np.random.default_rng(0).normal(0, 5e-4, 4 * RATE).astype(np.float32)
    assert VoiceDetector().push(song)[20:].max() < splitter.THRESHOLD
    np.testing.assert_allclose(spans(hiss, song, hiss, song), [(3.75, 10.25), (13.75, 20)], atol=0.1)


def test_faint_sound_between_speech_is_a_clip_of_its_own(monkeypatch):
    deaf = type("Deaf", (Loudness,), {"push": lambda self, samples: 0 * Loudness.push(self, samples)})
    monkeypatch.setattr(splitter, "VoiceDetector", deaf)
    loud = np.random.default_rng(0).normal(0, 0.2, 5 * RATE).astype(np.float32)
    np.testing.assert_allclose(spans(loud, loud / 30, loud), [(0, 5.25), (5.25, 9.75), (9.75, 15)], atol=0.05)


def test_subtitles_keep_a_videos_time(builtin, script, loudness):
    script.write("Hello")
    late = {"soundtrack": VOICE, "sound_start": 5, "container": "matroska", "sound_codec": "pcm_s16le"}
    (segment,) = builtin.transcribe(media.video_file(media.numbered_frames(8), 1, **late)).segments
    assert (segment.start, segment.end) == pytest.approx((5 - 0.25, 8), abs=0.04)


def test_cancelling_ends_six_hours_of_silence(builtin, monkeypatch):
    cancellation, heard = Cancellation(), []

    def push(self, samples):
        heard.append(len(samples))
        cancellation.cancel()
        return np.zeros(0)

    monkeypatch.setattr(VoiceDetector, "push", push)
    with pytest.raises(RequestCancelledError):
        builtin.transcribe(np.broadcast_to(np.float32(0), 6 * 3600 * RATE), cancellation=cancellation)
    assert sum(heard) < 20 * RATE


def test_cancelling_ends_the_wait_for_a_segment(builtin, loudness, monkeypatch):
    cancellation, finish = Cancellation(), Transcriber._finish

    def finish_and_cancel(*given):
        threading.Thread(target=cancellation.cancel).start()
        return finish(*given)

    monkeypatch.setattr(Transcriber, "_finish", finish_and_cancel)
    with pytest.raises(RequestCancelledError):
        builtin.transcribe(VOICE, max_tokens=100_000, cancellation=cancellation)
    settles(builtin)


def test_cancelling_astreams_task_stops_its_thread(builtin):
    fetching, left, stopped, callers = threading.Event(), threading.Event(), [], Cancellation()

    def fetch(location, limit):
        fetching.set()
        left.wait(60)
        with pytest.raises(RequestCancelledError):
            check_cancelled()
        stopped.append(location)
        return media.wav(VOICE)

    async def leave():
        messages = [{"role": "user", "content": [{"audio": "first"}, {"audio": "second"}]}]
        task = asyncio.ensure_future(anext(builtin.astream(messages, fetch=fetch, cancellation=callers)))
        await asyncio.to_thread(fetching.wait, 60)
        task.cancel()
        await asyncio.wait([task])
        left.set()

    asyncio.run(leave())  # it waits for the thread
    assert (stopped, callers.cancelled) == (["first"], False)


def test_silence_has_no_segments(builtin):
    assert builtin.transcribe(np.zeros(3 * RATE, np.float32)) == Transcript((), 3, Usage(0))


def test_an_error_in_the_callback_ends_the_work(builtin, loudness):
    with pytest.raises(ZeroDivisionError):
        builtin.transcribe(np.tile(VOICE, 5), max_segment_seconds=1, max_tokens=2, on_segment=lambda _: 1 / 0)
    settles(builtin)


def test_a_stricter_fetch_is_not_passed_by(builtin, tmp_path):
    def refuse(location, limit):
        raise InputError("not allowed")

    (path := tmp_path / "voice.wav").write_bytes(media.wav(VOICE))
    with pytest.raises(InputError, match="audio: not allowed"):
        builtin.transcribe(path, fetch=refuse)


@pytest.mark.parametrize(
    ("audio", "options", "problem"),
    [
        ("missing.wav", {}, "cannot be read"),
        (b"not sound", {}, "not audio or video"),
        (media.wav(VOICE)[:20_000], {}, "truncated"),
        (VOICE[:0], {}, "no sound"),
        (VOICE * np.nan, {}, "NaN"),
        ((VOICE, 0), {}, "sample_rate"),
        (media.wav(VOICE), {"limits": Limits(seconds=2)}, r"more than the 2\.0 s"),
        (VOICE, {"language": "xx"}, "unknown language 'xx'.*ar, de, en"),
        (VOICE, {"language": "en", "prompt": "Lyrics"}, "replaces"),
        (VOICE, {"translate_to": "auto"}, "unknown language"),
        (VOICE, {"audio_track": 1}, "audio_track is 1"),
        (VOICE, {"max_segment_seconds": 0}, "max_segment_seconds"),
        (VOICE, {"voice": "ethan"}, "unknown option 'voice'"),
    ],
    ids=itertools.count(),
)
def test_bad_input_is_refused(builtin, audio, options, problem):
    with pytest.raises(InputError, match=problem):
        builtin.transcribe(audio, **options)


def test_prompts_are_qwens():
    assert transcription_prompt("zh-CN", None, None) == "请将这段中文语音转换为纯文本。"
    assert transcription_prompt("FR", None, None) == "Transcribe the French audio into text."
    for language in None, "auto", "Auto", "unknown":
        assert transcription_prompt(language, None, None) == "Transcribe the audio into text."


def test_formats(tmp_path):
    transcript = Transcript((Segment(0.5, 59.9996, "a < b\n\nc --> d"), Segment(3661, 3662.25, "語")), 4000, Usage(0))
    srt = "1\n00:00:00,500 --> 00:01:00,000\na < b\nc -> d\n\n2\n01:01:01,000 --> 01:01:02,250\n語\n\n"
    vtt = "WEBVTT\n\n00:00:00.500 --> 00:01:00.000\na &lt; b\nc --&gt; d\n\n01:01:01.000 --> 01:01:02.250\n語\n\n"
    for name, expected in {"t.srt": srt, "t.VTT": vtt, "t.txt": "a < b\n\nc --> d\n語\n"}.items():
        transcript.save(tmp_path / name)
        assert (tmp_path / name).read_text(encoding="utf-8") == expected
    assert json.loads(transcript.render("json"))["segments"][1] == {
        "start": 3661,
        "end": 3662.25,
        "text": "語",
        "looped": False,
        "retried": False,
    }
    with pytest.raises(InputError, match="text, json, srt, vtt"):
        transcript.render("doc")
