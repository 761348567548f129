"""How text and speech end, and long replies that go on in new Talker runs."""

import asyncio
import queue
import threading

import numpy as np
import pytest

from bench.support import media, models
from bench.support.waiting import eventually
from runtime import AudioChunk, EngineError, InputError, TextDelta
from runtime.engine.handle import RequestHandle
from runtime.features import chat
from tests.api.script import Script, frames, settles

TOOLS = [{"type": "function", "function": {"name": "f"}}]
CALL = ["<tool_call>", '{"name": "f"}', "</tool_call>"]
FIRST = "So. Ask Mr. Lé now."
LATER = ["The second run has enough tokens to be a passage.", "Done"]
TEXT = " ".join([FIRST, *LATER])
SEEDED = {"seed": 7, "max_tokens": 500}


def bytewise(text):
    return [bytes([byte]) for byte in text.encode()]


@pytest.mark.parametrize(
    ("chunks", "options", "reasons"),
    [
        ("ab", {"voice": None}, ("stop", "stop", None)),
        ("abc", {"max_tokens": 2} | frames(2), ("audio_length", "length", "audio_length")),
        (["a", *CALL], {"tools": TOOLS} | frames(2), ("tool_calls", "tool_calls", "audio_length")),
        (["a", *CALL, "b"], {"tools": TOOLS, "max_tokens": 4} | frames(2), ("audio_length", "length", "audio_length")),
        (CALL, {"tools": TOOLS}, ("tool_calls", "tool_calls", "stop")),
        ("abc", {"stop": "b", "max_tokens": 2} | frames(2), ("audio_length", "stop", "audio_length")),
        ("ab", {"max_tokens": 1, "min_audio_seconds": 5.2}, ("speech_cap", "length", "speech_cap")),
    ],
)
def test_neither_ending_hides_the_other(builtin, script, chunks, options, reasons):
    script.write(*chunks)
    reply = builtin.chat("Hi", **options)
    assert (reply.finish_reason, reply.text_finish_reason, reply.audio_finish_reason) == reasons


@pytest.fixture
def short_runs(monkeypatch):
    """A random Talker runs on, so each run is held to 24 frames: enough to take in all of FIRST."""
    monkeypatch.setattr("runtime.options.UNLIMITED", 24)
    monkeypatch.setattr(chat, "FIRST_RUN_TOKENS", 10)


@pytest.fixture(scope="module")
def runs_apart(builtin):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("runtime.options.UNLIMITED", 24)
        Script(builtin, patch).write(*bytewise(FIRST))
        first = builtin.chat("Hi", **SEEDED).audio
        return np.concatenate([first, *(builtin.speak(text, seed=8 + n).reply().audio for n, text in enumerate(LATER))])


@pytest.mark.parametrize(
    ("direct_tokens", "options"),
    [(10, {}), (14, {}), (20, {}), (10, {"tools": TOOLS}), (10, {"speech_filter": lambda pieces: pieces})],
    ids=["before a title's stop", "inside a character", "at the sentence's end", "tools", "filter"],
)
def test_a_long_reply_is_its_runs_end_to_end(
    builtin, runs_apart, script, short_runs, monkeypatch, direct_tokens, options
):
    monkeypatch.setattr(chat, "FIRST_RUN_TOKENS", direct_tokens)
    script.write(*bytewise(TEXT))
    *events, reply = builtin.stream("Hi", **SEEDED, **options)
    assert "".join(event.text for event in events if isinstance(event, TextDelta)) == reply.text == TEXT
    np.testing.assert_array_equal(np.concatenate([e.samples for e in events if isinstance(e, AudioChunk)]), reply.audio)
    assert models.relative_error(reply.audio, runs_apart) < 1e-4
    settles(builtin)


def test_a_long_reply_needs_no_reader_and_no_second_slot(runs_apart, short_runs, monkeypatch):
    monkeypatch.setattr(chat, "ABSENT_SECONDS", 0.01)
    with models.load("random:tiny", max_streams=1, max_waiting=0) as omni:
        Script(omni, monkeypatch).write(*bytewise(TEXT))
        events = omni.stream("Hi", **SEEDED)
        settles(omni)
        assert models.relative_error(events.reply().audio, runs_apart) < 1e-4


def test_later_runs_are_heard_while_the_text_goes_on(builtin, script, short_runs):
    async def samples_before_the_text_ends(question):
        samples = 0
        async for event in builtin.astream(question, max_tokens=1500):
            if (samples := samples + len(getattr(event, "samples", ()))) > 24 * 1920:
                return builtin.health().thinker_pages_held > 0
        return False

    script.write(*bytewise(TEXT + "x" * 1400))
    picture = {"type": "image", "image": media.picture(64, 64)}
    assert asyncio.run(samples_before_the_text_ends([{"role": "user", "content": [picture]}]))
    settles(builtin)


def test_the_limit_on_speech_covers_all_runs_and_spares_the_text(builtin, script, monkeypatch):
    monkeypatch.setattr(chat, "FIRST_RUN_TOKENS", 1)
    script.write(*bytewise("A1. " + TEXT))
    first = builtin.chat("Hi", seed=7, max_tokens=3)
    seconds = round(len(first.audio) / 24_000 + 0.2, 3)
    reply = builtin.chat("Hi", max_audio_seconds=seconds, **SEEDED)
    assert (len(reply.audio), reply.audio_finish_reason) == (round(seconds * 24_000), "audio_length")
    assert (reply.text, reply.text_finish_reason) == ("A1. " + TEXT, "stop")
    settles(builtin)


def test_the_core_alone_feeds_a_reply_of_up_to_160_tokens(builtin, script, monkeypatch):
    said, say = [], RequestHandle.say
    monkeypatch.setattr(RequestHandle, "say", lambda *given, close: said.extend(given[1]) or say(*given, close=close))
    for length in (160, 161):
        script.write(*"x" * (length - 1), "y")
        builtin.chat("Hi", max_tokens=200, **frames(1 if length == 160 else 162))
        assert said == script.tokens[160:-1]


@pytest.mark.parametrize("chunks", [CALL, bytewise("".join(CALL))])
def test_a_call_that_the_prompt_describes_by_hand_is_text_and_is_not_spoken(builtin, script, chunks):
    messages = [{"role": "system", "content": "Call with <tool_call>."}, {"role": "user", "content": "Hi"}]
    script.write("So", *chunks, "!")
    reply = builtin.chat(messages, max_tokens=50, **frames(6))
    assert (reply.text, reply.tool_calls, script.said) == (f"So{''.join(CALL)}!", (), "So!")
    reply = builtin.chat(messages, stop="</tool_call>", max_tokens=50, **frames(6))
    assert (reply.text, script.said) == ("So" + "".join(CALL[:2]), "So")


def test_a_call_that_nothing_asked_for_is_not_spoken(builtin, script, monkeypatch):
    script.write("So", *CALL, "!")
    monkeypatch.setitem(builtin.tokenizer._markup, CALL[0], [script.tokens[1]])  # one token, as in Qwen's vocabulary
    assert builtin.chat("Hi", **frames(6)).text == f"So{''.join(CALL)}!"
    assert script.said == "So!"


def test_speak_takes_no_slot_until_it_has_text():
    with models.load("random:tiny", max_streams=1, max_waiting=0) as omni:
        sources = [queue.SimpleQueue() for _ in range(3)]
        first, second, third = (omni.speak(iter(source.get, None), **frames(2)) for source in sources)
        sources[0].put(" \n")
        assert omni.chat("Hi", voice=None, max_tokens=1).text_finish_reason == "length"
        sources[1].put("Now then")
        assert len(second.reply().audio) > 0
        sources[2].put(None)
        assert len(third.reply().audio) == 0
    with pytest.raises(EngineError, match="closed"):
        first.reply()
    for source in sources:
        source.put(None)
    eventually(lambda: "omni-text" not in {thread.name for thread in threading.enumerate()})


def test_health_prints_its_fields(builtin):
    assert all(field in str(builtin.health()) for field in ("running=0", "waiting=0", "thinker_pages_cached="))


def test_a_reply_is_saved_as_its_suffix_says(builtin, tmp_path):
    reply = builtin.chat("Hi", max_tokens=1, **frames(2))
    for name, mark in {"a.FLAC": b"fLaC", "a.ogg": b"OggS", "a": b"RIFF"}.items():
        reply.save(tmp_path / name)
        assert (tmp_path / name).read_bytes().startswith(mark)
    with pytest.raises(InputError, match=r"a\.m4a.*\.mp3"):
        reply.save(tmp_path / "a.m4a")
