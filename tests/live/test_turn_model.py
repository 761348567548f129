"""Smart Turn v3: the real model on real speech, and a stand-in where the order of events is what matters."""

import os
import queue
import threading
import wave
from pathlib import Path

import numpy as np
import pytest
import soxr
from transformers import WhisperFeatureExtractor

from bench.support import speech
from bench.support.waiting import eventually
from runtime import InputError, ReplyStarted, SpeechStopped
from runtime.features.live import turn_model
from runtime.features.voice_activity import WINDOW
from tests.live.calling import RATE, SHORT, only, quiet, say, until, voice

LAST_WORD = 7.44  # into the sentence, where its last vowel has died away


@pytest.fixture
def model(omni):
    if not Path(os.environ["OMNI_TURN_MODEL"]).exists():
        pytest.skip("run `make setup`, or set OMNI_TURN_MODEL")
    return turn_model.load(omni.config.audio)


@pytest.fixture(scope="module")
def sentence():
    """Kennedy's "Ask not what your country can do for you", with pauses of up to 1.1 s. The applause is left out."""
    if not os.environ.get("OMNI_MEDIA"):
        pytest.skip("set OMNI_MEDIA to a folder with whisper.cpp's jfk.wav as speech_jfk.wav")
    with wave.open(str(Path(os.environ["OMNI_MEDIA"], "speech_jfk.wav"))) as file:
        return np.frombuffer(file.readframes(round(10.8 * RATE)), "<i2")[3 * RATE :].astype(np.float32) / 32768


class Judge:
    """Stands in for the model, and answers when it is told what to say."""

    def __init__(self):
        self.verdicts, self.threads, self.heard = queue.SimpleQueue(), [], []

    def finished(self, pieces):
        self.heard.append(np.concatenate(pieces))
        self.threads.append(threading.current_thread())
        return self.verdicts.get(timeout=60)

    def answer(self, verdict):
        asked = eventually(lambda: [thread for thread in self.threads if thread.is_alive()])
        self.verdicts.put(verdict)
        asked[0].join()


@pytest.fixture
def judge(monkeypatch):
    monkeypatch.setattr(turn_model, "load", lambda _, judge=Judge(): judge)  # noqa: B008
    return turn_model.load(None)


def stops(call):
    return [event for event in call.events.take() if isinstance(event, SpeechStopped)]


def test_it_gets_whispers_features(model, monkeypatch):
    samples, given = speech.babble(9), []
    run = model._session.run
    monkeypatch.setattr(model._session, "run", lambda names, inputs: given.append(inputs) or run(names, inputs))
    model.finished(np.array_split(samples, 200))
    expected = WhisperFeatureExtractor(chunk_length=8)(samples[RATE:], sampling_rate=RATE, do_normalize=True)
    np.testing.assert_allclose(given[0]["input_features"], expected.input_features, atol=1e-3)


@pytest.mark.parametrize("form", ["plain", "after a silence", "quiet", "noisy", "8 kHz"])
def test_silero_and_the_model_take_a_sentence_with_pauses_for_one_turn(omni, model, sentence, form):
    """The audio waits for each verdict, so this holds the wait but for the model's run, which bench.turns times."""
    rate, lead = (8000 if form == "8 kHz" else RATE), (0.5 if form == "after a silence" else 0)
    samples = soxr.resample(np.concatenate((quiet(lead), sentence, quiet(1))), RATE, rate)
    if form == "quiet":
        samples *= 0.1
    if form == "noisy":
        samples += np.random.default_rng(0).normal(0, sentence.std() / 10, len(samples))
    with omni.live(sample_rate=rate, **SHORT) as call:
        pushed = 0
        while not (stopped := stops(call)) and pushed < len(samples):
            call.push_audio(samples[pushed : (pushed := pushed + rate // 50)])
            eventually(lambda: not call._asking)
    assert len(stopped) == 1
    assert 0 < pushed / rate - lead - LAST_WORD < 0.23
    assert stopped[0].last_word - lead == pytest.approx(LAST_WORD, abs=0.13)


def test_the_verdict_releases_the_held_reply_with_no_more_audio(omni, judge):
    with omni.live(**SHORT) as call:
        call.push_audio(np.concatenate((voice(1), quiet(0.15))))
        draft = call._replies.draft
        assert not stops(call)
        judge.answer(0.9)
        assert only(until(call), ReplyStarted).id == draft.id
    assert judge.threads != [threading.current_thread()]


@pytest.mark.parametrize(
    ("settings", "verdict", "limit"),
    [
        ({}, 0.4, 2),
        ({"eagerness": "low"}, 0.7, 4),
        ({"eagerness": "high"}, 0.2, 1.2),
        ({"eagerness": "high", "silence_seconds": 0.8}, 0.2, 0.8),
    ],
)
def test_an_unfinished_turn_waits_for_the_limit(omni, judge, settings, verdict, limit):
    with omni.live(**settings, **SHORT) as call:
        call.push_audio(np.concatenate((voice(1), quiet(0.2))))
        judge.answer(verdict)
        judge.answer(verdict)
        say(call, quiet(limit - 0.25))
        assert not stops(call)
        call.push_audio(quiet(0.15))
        assert (len(stops(call)), len(judge.threads)) == (1, 2)


def test_a_late_verdict_does_not_end_a_later_pause(omni, judge):
    with omni.live(**SHORT) as call:
        for _ in range(2):
            call.push_audio(np.concatenate((voice(1), quiet(0.2))))
        judge.answer(0.9)
        assert not stops(call)
        judge.answer(0.9)
        assert only(until(call), SpeechStopped).last_word == pytest.approx(2.2, abs=0.04)


@pytest.mark.parametrize(
    ("verdicts", "ends"), [([0.8], True), ([0.2], False), ([0.7, 0.4], False), ([0.3, 0.6], True)], ids=str
)
def test_only_a_doubtful_verdict_is_asked_again_and_no_verdict_ends_the_shortest_pause(omni, judge, verdicts, ends):
    windows = np.split(np.concatenate((voice(1.024), quiet(0.064), voice(0.032) / 100)), [34 * WINDOW])
    with omni.live(**SHORT) as call:
        call.push_audio(windows[0])
        assert call._replies.draft
        judge.answer(verdicts[0])
        assert (stops(call), call._asking) == ([], False)
        call.push_audio(windows[1])
        for verdict in verdicts[1:]:
            judge.answer(verdict)
        assert (bool(stops(call)), call._asking) == (ends, False)
    for count, heard in enumerate(judge.heard, start=1):
        np.testing.assert_array_equal(heard, np.concatenate(windows[:count]))


def test_speech_that_resumes_outlasts_a_verdict(omni, judge):
    with omni.live(**SHORT) as call:
        call.push_audio(np.concatenate((voice(1.024), quiet(0.064))))
        judge.answer(0.99)
        call.push_audio(np.concatenate((voice(0.5), quiet(0.3))))
        judge.answer(0.01)
        assert not stops(call)


def test_a_first_word_ends_a_turn_only_after_a_longer_pause(omni, judge):
    with omni.live(**SHORT) as call:
        call.push_audio(np.concatenate((voice(0.4), quiet(0.3))))
        judge.answer(0.6)
        assert not stops(call)
        call.push_audio(quiet(0.1))
        assert stops(call)


def test_a_given_silence_is_a_timer(omni, judge):
    with omni.live(silence_seconds=0.3, **SHORT) as call:
        say(call, np.concatenate((voice(1), quiet(0.4))), step=320)
        assert (len(stops(call)), judge.threads) == (1, [])


@pytest.mark.parametrize("content", [None, b"not a model"])
def test_without_the_model_the_default_is_the_timer_and_a_request_fails(omni, monkeypatch, tmp_path, content):
    monkeypatch.setenv("OMNI_TURN_MODEL", str(path := tmp_path / "turn.onnx"))
    if content:
        path.write_bytes(content)
    with pytest.warns(UserWarning, match="a timer ends turns") as said:
        calls = [omni.live(**SHORT) for _ in range(2)]
    assert len(said) == 1
    for call in calls:
        with call:
            call.push_audio(np.concatenate((voice(1), quiet(0.6))))
            assert len(stops(call)) == 1
    with pytest.raises(InputError, match="need the turn model"):
        omni.live(eagerness="medium")


def test_users_get_it_from_the_hub(omni, model, monkeypatch):
    asked, path = [], os.environ["OMNI_TURN_MODEL"]
    monkeypatch.setattr("huggingface_hub.hf_hub_download", lambda *names: asked.append(names) or path)
    assert turn_model._load.__wrapped__("", omni.config.audio)
    assert asked == [("pipecat-ai/smart-turn-v3", Path(path).name)]
