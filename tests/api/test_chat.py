"""`chat`, `stream` and `astream`: their results, options and endings."""

import asyncio
import threading
import wave

import numpy as np
import pytest
import torch

from bench.support import models
from bench.support.checkpoint import picture, processor_inputs, sound, turn, video
from runtime import AudioChunk, EngineError, InputError, Reply, TextDelta
from tests.api.script import drawn_by_slot, frames, settles

ENDLESS = {"min_tokens": 1900, "max_tokens": 1900}


@pytest.mark.parametrize(
    "parts", [["Name three rivers."], [sound(1.3), picture(64, 96), "Well?"], [video(4, 128, 128), "And here?"]]
)
def test_chat_equals_generate(tiny, parts):
    messages = [turn("user", *parts)]
    inputs = processor_inputs(models.saved("tiny").config, messages)
    if "pixel_values_videos" in inputs:
        messages = [turn("user", parts[0] | {"resized_height": 128, "resized_width": 128}, parts[1])]
    # Few enough frames that the last token, which `generate` leaves unspoken, is not reached.
    limits = {"thinker_max_new_tokens": 8, "talker_max_new_tokens": 7, "talker_min_new_tokens": 7}
    ids, samples = tiny.generate(**inputs, **limits, talker_do_sample=False)
    reply = tiny.chat(messages, max_tokens=8, talker_temperature=0, **frames(6))
    assert reply.usage.prompt_tokens == inputs["input_ids"].shape[1]
    assert reply.token_ids == ids[0, reply.usage.prompt_tokens :].tolist()
    assert models.relative_error(reply.audio, samples) < 1e-3


def test_events_add_up_to_the_reply_and_it_saves(builtin, tmp_path):
    *events, reply = builtin.stream("Hi", max_tokens=5, **frames(4))
    assert "".join(event.text for event in events if isinstance(event, TextDelta)) == reply.text
    assert np.array_equal(np.concatenate([e.samples for e in events if isinstance(e, AudioChunk)]), reply.audio)
    at = reply.timings
    assert 0 < at.prepared <= at.admitted <= at.first_token <= at.first_frame <= at.first_audio <= at.finished
    reply.save(tmp_path / "reply.wav")
    with wave.open(str(tmp_path / "reply.wav")) as file:
        assert (file.getframerate(), file.getnframes()) == (24_000, 4 * 1920 - 555)
        np.testing.assert_allclose(np.frombuffer(file.readframes(-1), "<i2") / 32767, reply.audio, atol=2e-5)


@pytest.mark.parametrize("count", [1, 2, 5])
def test_every_token_of_a_reply_cut_short_is_spoken(builtin, script, count):
    script.write(*"abcdefg")
    builtin.chat("Hi", max_tokens=count, **frames(7))
    assert script.said == "abcdefg"[:count]


def test_logprobs_are_the_models_own(tiny):
    saved = models.saved("tiny")
    *deltas, reply = tiny.stream("Hi", voice=None, max_tokens=5, logprobs=3, temperature=2.0, seed=0)
    prompt = processor_inputs(saved.config, [turn("user", "Hi")])["input_ids"]
    ids = torch.cat((prompt, torch.tensor([reply.token_ids])), 1)
    expected = saved.reference.thinker(input_ids=ids).logits[0, prompt.shape[1] - 1 : -1].log_softmax(-1)
    for entry, token, scores in zip(reply.logprobs, reply.token_ids, expected, strict=True):
        assert (entry.token_id, entry.logprob) == (token, pytest.approx(scores[token].item(), abs=1e-4))
        assert [other.token_id for other in entry.top] == scores.topk(3).indices.tolist()
        assert [other.logprob for other in entry.top] == pytest.approx(scores.topk(3).values.tolist(), abs=1e-4)
    assert "".join(entry.text for entry in reply.logprobs) == reply.text
    assert tuple(entry for delta in deltas for entry in delta.logprobs) == reply.logprobs


def test_a_seed_repeats_text_and_speech(builtin):
    first, again, other = (builtin.chat("Hi", seed=s, temperature=1, max_tokens=6, **frames(3)) for s in (-5, -5, 6))
    assert first.token_ids == again.token_ids != other.token_ids
    np.testing.assert_allclose(first.audio, again.audio, atol=1e-5)


@pytest.mark.parametrize("penalty", ["presence_penalty", "frequency_penalty", "repetition_penalty"])
def test_a_heavy_penalty_ends_repeats(builtin, penalty):
    plain, penalised = (builtin.chat("Hi", voice=None, max_tokens=40, **p).token_ids for p in ({}, {penalty: 100}))
    assert len(set(plain)) < len(plain)
    assert len(set(penalised)) == len(penalised)


@pytest.mark.parametrize(
    ("options", "problem"),
    [
        ({"voice": "bob"}, "unknown voice 'bob'; choose from aiden, chelsie, ethan"),
        ({"temprature": 1}, "unknown option 'temprature'; did you mean 'temperature'"),
        ({"max_tokens": 0}, "max_tokens must be a whole number"),
        ({"max_tokens": 1.5}, "max_tokens must be a whole number"),
        ({"temperature": float("nan")}, "temperature must be"),
        ({"talker_top_p": 2}, "talker_top_p must be"),
        ({"seed": "1"}, "seed must be"),
        ({"logprobs": 21}, "logprobs must be a whole number from 0 to 20"),
        ({"stop": ""}, "stop must be"),
        ({"stop": 3}, "stop must be"),
        ({"stop": ["x"] * 65}, "stop must be"),
        ({"tools": [{}]}, r"tools\[0\]"),
        ({"speech_filter": "upper"}, "speech_filter must be"),
        ({"speech_filter": iter, "voice": None}, "speech_filter needs a voice"),
    ],
)
def test_bad_options_are_refused_by_name(builtin, options, problem):
    with pytest.raises(InputError, match=problem):
        builtin.chat("Hi", **options)


@pytest.mark.parametrize("watched", [{}, {"stop": "§§§"}])
class TestEndings:
    def test_astream_gives_what_chat_gives(self, builtin, watched):
        options = {"seed": 0, "max_tokens": 5} | frames(3) | watched

        async def last():
            return [event async for event in builtin.astream("Hi", **options)][-1]

        async def both():
            return await asyncio.gather(last(), last())

        expected = builtin.chat("Hi", **options)
        for reply in asyncio.run(both()):
            assert reply.token_ids == expected.token_ids
            np.testing.assert_allclose(reply.audio, expected.audio, atol=1e-4)

    def test_cancelling_a_coroutine_cancels_its_request(self, builtin, watched):
        async def main():
            begun = asyncio.Event()

            async def read():
                async for _ in builtin.astream("Hi", **ENDLESS, **watched):
                    begun.set()

            task = asyncio.create_task(read())
            await begun.wait()
            task.cancel()
            await asyncio.wait([task])

        asyncio.run(main())
        assert_cut_short(builtin)

    def test_closing_from_another_thread_stops_the_reader(self, builtin, watched):
        events = builtin.stream("Hi", **ENDLESS, **watched)
        next(events)
        threading.Timer(0.05, events.close).start()
        assert not any(isinstance(event, Reply) for event in events)
        assert_cut_short(builtin)
        with pytest.raises(EngineError, match="closed"):
            events.reply()

    def test_a_timeout_raises(self, builtin, watched):
        with pytest.raises(TimeoutError, match=r"0\.05 s"):
            builtin.chat("Hi", timeout=0.05, **ENDLESS, **watched)

    def test_closing_the_model_fails_live_requests(self, watched):
        with models.load("random:tiny") as omni:
            events = omni.stream("Hi", **ENDLESS, **watched)
        with pytest.raises(EngineError, match="closed"):
            events.reply()


def assert_cut_short(omni):
    settles(omni)
    assert max(drawn_by_slot(omni)) < ENDLESS["max_tokens"] // 2


def test_the_environment_can_leave_speech_out(monkeypatch):
    monkeypatch.setenv("ENABLE_AUDIO_OUTPUT", "0")
    with models.load("tiny") as silent, models.load("tiny", enable_audio_output=True) as speaking:
        assert (silent.voices, speaking.has_talker) == ([], True)
        assert silent.chat("Hi", max_tokens=2).audio is None
