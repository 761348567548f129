"""A live turn is the turn that `chat` would have been given, and its work is done by the time it ends."""

import numpy as np
import pytest
import torch

from bench.support import media
from bench.support.waiting import eventually
from runtime import AudioChunk, Reply, ReplyStarted, SpeechStarted, SpeechStopped, TurnCommitted
from runtime.engine.stages.encode import EncoderStage
from runtime.features.live.streaming_mel import StreamingMel
from runtime.models.mel import LogMel
from tests.api.script import drawn_by_slot, frames
from tests.live.calling import RATE, SHORT, assert_as_chat, idle, only, quiet, say, spoken, until, voice

SYSTEM = {"role": "system", "content": "Be brief."}
UNPLAYED = {"detect_turns": False, "follow_playback": False}  # or a quick next turn would cut the last reply short
BLOCK_TOKENS, PAGE = 104, 16


@pytest.fixture
def encoded(monkeypatch):
    """The mel frames of each sound that the encoder is given."""
    lengths, real = [], EncoderStage._audio_pieces
    monkeypatch.setattr(
        EncoderStage, "_audio_pieces", lambda self, sound, at: lengths.append(len(sound.data)) or real(self, sound, at)
    )
    return lengths


def computed(reply):
    return reply.usage.prompt_tokens - reply.usage.cached_tokens


@pytest.mark.parametrize(
    "length", [1, 200, 319, 320, 15_999, 16_039, 16_040, 16_160, 128_000, 128_040, 128_160, 300_001]
)
def test_features_are_the_whole_clips_however_it_arrives(omni, length):
    random, mel = np.random.default_rng(length), LogMel(omni.config.audio, torch.device("cpu"))
    samples = (random.normal(size=length) * np.geomspace(1e-6, 0.3, length)).astype(np.float32)
    hearing = StreamingMel(mel)
    for piece in np.split(samples, np.sort(random.integers(length, size=9))):
        hearing.push(piece)
        hearing.whole()  # asking must change nothing
    expected = mel(torch.from_numpy(np.pad(samples, (0, max(0, 320 - length)))))
    torch.testing.assert_close(torch.cat([sound.data for sound in hearing.whole()]), expected, atol=1e-5, rtol=0)


@pytest.mark.parametrize("seconds", [0.4, 2, 8.02, 30])
def test_a_committed_turn(omni, seconds):
    samples = voice(seconds, seed=int(seconds))
    with omni.live(detect_turns=False, instructions=SYSTEM["content"], **SHORT) as call:
        say(call, samples, omni)
        call.commit()
        reply = until(call)[-1]
    assert_as_chat(reply, omni.chat([SYSTEM, spoken(samples)], **SHORT))
    assert computed(reply) <= 13 * (seconds % 8) + 2 * PAGE
    with pytest.raises(AssertionError):  # the comparison can tell
        assert_as_chat(reply, omni.chat([SYSTEM, spoken(samples * 1.1)], **SHORT))


def test_sound_at_another_rate(omni):
    samples = (voice(1.5, rate=24_000) * 32768).astype(np.int16)
    with omni.live(detect_turns=False, sample_rate=24_000, **SHORT) as call:
        say(call, samples, step=480)
        call.commit()
        assert_as_chat(until(call)[-1], omni.chat([spoken((samples, 24_000))], **SHORT))


def test_a_loud_end_redoes_only_the_blocks_that_it_changes(omni, encoded):
    noise = np.random.default_rng(0).normal(size=17 * RATE).astype(np.float32)
    samples = 0.02 * noise
    samples[10 * RATE : 11 * RATE] *= 1e-3  # only this second is faint enough for the floor to reach it
    samples[-RATE // 4 :] *= 12
    with omni.live(detect_turns=False, **SHORT) as call:
        say(call, samples[: -RATE // 4], omni)
        assert encoded.count(800) == 2
        encoded.clear()
        call.push_audio(samples[-RATE // 4 :])
        call.commit()
        reply = until(call)[-1]
    assert encoded == [800, 100]
    assert BLOCK_TOKENS - PAGE < reply.usage.cached_tokens <= BLOCK_TOKENS + PAGE
    assert_as_chat(reply, omni.chat([spoken(samples)], **SHORT))


def test_a_pause_and_more_speech_leave_one_turn_and_no_trace(omni):
    sound = np.concatenate((quiet(1), voice(1.2, 1), quiet(0.35), voice(1, 2), quiet(0.7)))
    with omni.live(**SHORT) as call:
        say(call, sound[: int(2.5 * RATE)], step=800)
        eventually(lambda: any(isinstance(event, AudioChunk) for event in call._replies.draft.unreleased))
        say(call, sound[int(2.5 * RATE) :], step=800)
        events = until(call)
    assert [type(event) for event in events[:4]] == [SpeechStarted, SpeechStopped, TurnCommitted, ReplyStarted]
    start, end = (only(events, kind).seconds for kind in (SpeechStarted, SpeechStopped))
    assert (start, end) == (pytest.approx(0.7, abs=0.033), pytest.approx(3.55 + 0.064, abs=0.033))
    heard = only(events, TurnCommitted).samples
    np.testing.assert_array_equal(heard, sound[round(start * RATE) : round(end * RATE)])
    assert_as_chat(events[-1], omni.chat([spoken(heard)], **SHORT))
    np.testing.assert_array_equal(
        np.concatenate([e.samples for e in events if type(e) is AudioChunk]), events[-1].audio
    )

    with omni.live(silence_seconds=2, **SHORT) as call:  # all at once, so that no reply is held
        call.push_audio(np.concatenate((sound, quiet(2))))
        np.testing.assert_array_equal(only(until(call), TurnCommitted).samples, heard)


def test_a_held_reply_runs_a_little_ahead_and_is_there_when_the_turn_ends(omni):
    options = SHORT | {"max_tokens": 60, "min_tokens": 60} | frames(9)
    with omni.live(**options) as call:
        call.push_audio(np.concatenate((voice(1, 3), quiet(0.2))))
        held = call._replies.draft.unreleased
        eventually(lambda: sum(len(event.samples) for event in held if type(event) is AudioChunk) > 3 * 1920)
        omni.chat("Another request, meanwhile.", voice=None, max_tokens=80, min_tokens=80)
        assert 60 not in drawn_by_slot(omni)
        assert sum(len(event.samples) for event in held if type(event) is AudioChunk) <= 4 * 1920
        assert [type(event) for event in iter(call.events.poll, None)] == [SpeechStarted]
        call.push_audio(quiet(0.4))
        events = list(iter(call.events.poll, None))
        assert any(isinstance(event, AudioChunk) for event in events)
        reply = events[-1] if isinstance(events[-1], Reply) else until(call)[-1]
    assert_as_chat(reply, omni.chat([spoken(only(events, TurnCommitted).samples)], **options))


def test_history_is_read_once_and_stays_cached(omni, encoded):
    picture = {"role": "user", "content": [{"type": "image", "image": media.picture(64, 96)}, "Look."]}
    history, replies = [SYSTEM, picture], []
    with omni.live(instructions=SYSTEM["content"], **UNPLAYED, **SHORT) as call:
        call.add(picture)
        for turn, seconds in enumerate((9, 3, 1)):
            encoded.clear()
            say(call, samples := voice(seconds, 10 + turn), omni)
            call.commit()
            replies.append(until(call)[-1])
            assert (800 in encoded) == (turn == 0)
            history += [spoken(samples), replies[-1].message]
    assert computed(replies[-1]) <= 13 + 2 * PAGE
    assert_as_chat(replies[-1], omni.chat(history[:-1], **SHORT))


@pytest.mark.parametrize("count", [4, 20])
def test_a_turn_with_the_camera_on_is_a_video_with_sound(omni, monkeypatch, count):
    pictures = [media.picture(64, 96, seed=count + number) for number in range(count)]
    samples, options = (voice(count / 2, 5) * 32768).astype(np.int16), SHORT | {"video_max_tokens": 6}
    passes, vision = [], type(omni._engine.model.vision)
    monkeypatch.setattr(vision, "__call__", lambda *given, real=vision.__call__: passes.append(1) or real(*given))
    with omni.live(**UNPLAYED, **options) as call:
        for picture, piece in zip(pictures, np.split(samples, count), strict=True):
            call.push_frame(picture)
            call.push_audio(piece)
            idle(omni)
        before = len(passes)
        call.commit()
        reply = until(call)[-1]
        assert len(passes) == before == count // 2
        call.push_frame(None)
        call.push_audio(later := voice(1, 6))
        call.commit()
        second = until(call)[-1]
    lossless = {"container": "matroska", "codec": "ffv1", "pixel_format": "bgr0", "sound_codec": "pcm_s16le"}
    file = media.video_file(pictures, 2, soundtrack=samples / np.float32(32768), **lossless)
    history = [{"role": "user", "content": [{"type": "video", "video": file}]}]
    assert_as_chat(reply, omni.chat(history, **options))
    assert_as_chat(second, omni.chat([*history, reply.message, spoken(later)], **options))
    assert computed(reply) <= 2 * (13 + 6) + 2 * PAGE
