import asyncio
import itertools
import queue
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from bench.support import checkpoint, models
from runtime import AudioChunk, InputError, TextDelta
from runtime.engine.memory import Capacity, Footprint, Memory
from runtime.features import speak, talker_runs
from runtime.features.talker_runs import INSTRUCTION
from runtime.loading.presets import preset_config
from tests.api.script import frames, settles

SENTENCES = [
    "The first sentence is long enough to be a passage.",
    "Short. So it takes in the next one, by Mr. and Mrs. J. Smith, of 3.5 words.",
    "End",
]
TEXT = " ".join(SENTENCES)


@pytest.fixture(scope="module")
def voice_only():
    with models.load("tiny", speech_only=True, max_streams=1, max_waiting=0) as omni:
        yield omni


@pytest.fixture
def brief(monkeypatch):
    """A random Talker runs on for hundreds of frames, so each passage is held to 3."""
    monkeypatch.setattr("runtime.options.UNLIMITED", 3)
    return {"min_audio_seconds": 0.24, "seed": 7}


@pytest.mark.parametrize(("model", "voice"), [("tiny", "ethan"), ("voice_only", "aiden")])
def test_speech_is_that_of_transformers_talker(request, model, voice):
    omni, saved, text = request.getfixturevalue(model), models.saved("tiny"), "Say it."
    inputs = checkpoint.processor_inputs(saved.config, [checkpoint.turn("user", INSTRUCTION)])
    forced = [*map(ord, text), saved.config["im_end_token_id"]]

    def force(ids, scores):
        scores[0, forced[ids.shape[1] - inputs["input_ids"].shape[1]]] += 1000
        return scores

    limits = {"talker_max_new_tokens": 13, "talker_min_new_tokens": 13}
    expected = checkpoint.reference_run(
        saved.reference, inputs, speaker=voice, thinker_logits_processor=[force], **limits
    )
    assert min(expected.router_margin, expected.logit_margin) > models.CLEAR_MARGIN
    reply = omni.speak(text, voice=voice, talker_temperature=0, **frames(12)).reply()
    assert (reply.text, reply.token_ids) == (text, forced[:-1])
    assert models.relative_error(reply.audio, expected.waveform) < 1e-3


def test_text_that_is_still_arriving_is_spoken_as_the_whole_is(tiny):
    options, pieces = {"seed": 0} | frames(14), queue.SimpleQueue()
    events = tiny.speak(iter(pieces.get, None), **options)
    pieces.put("  Go o")
    next(event for event in events if isinstance(event, AudioChunk))  # before the rest exists
    for piece in ("n, ", "", "n", "ow.", None):
        pieces.put(piece)
    reply, whole = events.reply(), tiny.speak("Go on, now.", **options).reply()
    assert reply.token_ids == whole.token_ids
    assert models.relative_error(reply.audio, whole.audio) < 1e-4


@pytest.mark.parametrize("model", ["tiny", "voice_only"])  # the second has no room for a passage ahead
def test_long_text_is_its_passages_end_to_end(request, model, brief):
    omni = request.getfixturevalue(model)
    *events, reply = omni.speak(iter(TEXT), **brief)
    apart = [omni.speak(text, **brief | {"seed": 7 + n}).reply().audio for n, text in enumerate(SENTENCES)]
    assert models.relative_error(reply.audio, np.concatenate(apart)) < 1e-4
    assert "".join(event.text for event in events if isinstance(event, TextDelta)) == reply.text == TEXT


def passages(*pieces):
    tokens = talker_runs.passages(pieces, SimpleNamespace(encode=list))
    return ["".join(map("".join, run)) for ended, run in itertools.groupby(tokens, lambda t: t is None) if not ended]


def test_passages_end_at_sentences_or_else_clauses_or_else_words():
    assert passages(TEXT) == passages(*TEXT) == SENTENCES
    assert passages("好" * 50 + "。”" + "对。") == ["好" * 50 + "。”", "对。"]
    assert passages("word " * 10 + 'end."\n\nNext\n') == ["word " * 10 + 'end."', "Next\n"]
    assert passages("so, " * 30) == [("so, " * 25).strip(), "so, " * 5]
    assert [len(passage) for passage in passages("word " * 40)] == [144, 55]
    assert "".join(passages("x" * 400)) == "x" * 400


def test_the_audio_limit_covers_all_passages(tiny):
    reply = tiny.speak(itertools.repeat("Go on. ", 1000), **frames(3)).reply()
    assert (len(reply.audio), reply.finish_reason) == (3 * 1920 - 555, "audio_length")
    settles(tiny)


def test_an_event_loop_can_feed_and_read(tiny, brief):
    async def text():
        for sentence in SENTENCES:
            await asyncio.sleep(0.01)
            yield sentence + " "

    async def main():
        return [event async for event in tiny.speak(text(), **brief)][-1]

    assert asyncio.run(main()).text == TEXT + " "


def test_a_source_may_be_empty_fail_or_stall(tiny):
    assert len(tiny.speak(iter([" "])).reply().audio) == 0
    with pytest.raises(ZeroDivisionError):
        tiny.speak(str(1 / n) for n in (1, 0)).reply()
    pieces = queue.SimpleQueue()
    with pytest.raises(TimeoutError, match=r"0\.05 s"):
        tiny.speak(iter(pieces.get, None), timeout=0.05).reply()
    pieces.put("late")
    settles(tiny)


def test_closing_stops_reading_the_source(tiny):
    numbers = itertools.count()
    with tiny.speak(f"{number} " for number in numbers) as events:
        next(event for event in events if isinstance(event, AudioChunk))
    settles(tiny)
    assert next(numbers) < 1000


@pytest.mark.parametrize(
    ("text", "options", "problem"),
    [
        (" \n", {}, "no text"),
        (3, {}, "not a int"),
        (b"bytes", {}, "must come as strings"),
        ("a\ud800", {}, "surrogate"),
        pytest.param("a" * 1_000_001, {}, "1,000,000 characters", id="long"),
        ("Hi", {"voice": "bob"}, "aiden, chelsie, ethan"),
        ("Hi", {"voice": None}, "needs a voice"),
        ("Hi", {"top_k": 3}, "unknown option 'top_k'"),
    ],
)
def test_bad_input_is_refused(tiny, text, options, problem):
    with pytest.raises(InputError, match=problem):
        tiny.speak(text, **options).reply()


def test_a_speech_only_load_only_speaks(voice_only):
    for call in (voice_only.chat, voice_only.transcribe, voice_only.generate):
        with pytest.raises(InputError, match="speech_only"):
            call("Hi")
    with pytest.raises(ValueError, match="needs a Talker"):
        models.load("tiny", speech_only=True, enable_audio_output=False)


def test_a_speech_only_load_of_the_full_model_fits_10_gb():
    capacity, memory = Capacity(max_context=speak.CONTEXT), Memory(10**10, 10**10)
    plan = Footprint(preset_config("random:30b"), torch.bfloat16, capacity, speech_only=True).plan(memory, fill=True)
    assert plan.cache_tokens >= capacity.max_streams * 300  # a passage of English for each stream
    assert plan.used <= 10**10
