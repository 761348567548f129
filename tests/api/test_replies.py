"""Tools, reasoning, stop strings and filters, through the engine, with the Thinker's tokens scripted."""

import json
import threading

import numpy as np
import pytest

from bench.support.waiting import eventually
from runtime import AudioChunk, InputError, ReasoningDelta, TextDelta, ToolCall
from runtime.engine.handle import RequestHandle
from runtime.features.parser import Parser
from tests.api.script import drawn_by_slot, frames, settles

TOOLS = [{"type": "function", "function": {"name": "time", "parameters": {"type": "object"}}}]
BODY = '\n{"name": "time", "arguments": {"zone": "UTC"}}\n'
SPEECH = frames(10)


@pytest.mark.parametrize(
    "chunks",
    [
        ["One", " sec", ".", "\n", "<tool_call>", BODY, "</tool_call>"],
        ["On", "e sec.\n<to", "ol_call>" + BODY[:9], BODY[9:] + "</tool", "_call>"],
        [f"One sec.\n<tool_call>{BODY}</tool_call>"],
    ],
)
def test_a_sentence_is_spoken_and_its_call_is_not(builtin, script, chunks):
    script.write(*chunks)
    *events, reply = builtin.stream("Time?", tools=TOOLS, **SPEECH)
    [call] = [event for event in events if isinstance(event, ToolCall)]
    assert script.said == reply.text == "One sec."
    assert (call.name, call.arguments) == ("time", {"zone": "UTC"})
    assert (reply.tool_calls, reply.finish_reason, reply.token_ids) == ((call,), "tool_calls", script.tokens)


@pytest.mark.parametrize(
    "chunks",
    [
        ["<think>", "\n", "Hm", ".\n", "</think>", "\n\n", "It", " is."],
        ["<", "thi", "nk>\nHm.\n</th", "ink>\n\nI", "t is."],
        ["\n", "<think>Hm.</think>It is."],
    ],
)
def test_an_answer_is_spoken_and_its_reasoning_is_not(builtin, script, chunks):
    script.write(*chunks)
    *events, reply = builtin.stream("Is it?", seed=1, **SPEECH)
    assert script.said == reply.text == "It is."
    assert "".join(event.text for event in events if isinstance(event, ReasoningDelta)) == reply.reasoning == "Hm."
    # Nothing of the first attempt, which went straight to the Talker, was heard.
    heard = np.concatenate([event.samples for event in events if isinstance(event, AudioChunk)])
    np.testing.assert_allclose(heard, builtin.chat("Is it?", seed=1, stop="§", **SPEECH).audio, atol=1e-5)


def test_a_call_alone_is_silent_and_its_result_reaches_the_next_turn(builtin, script, monkeypatch):
    script.write("<tool_call>", BODY, "</tool_call>")
    messages = [{"role": "user", "content": "Time?"}]
    reply = builtin.chat(messages, tools=TOOLS)
    assert (reply.text, len(reply.audio)) == ("", 0)
    messages += [reply.message, reply.tool_calls[0].result({"hour": 9})]
    tasks, submit = [], builtin._engine.submit
    monkeypatch.setattr(builtin._engine, "submit", lambda task: tasks.append(task) or submit(task))
    script.write("Nine.")
    reply = builtin.chat(messages, tools=TOOLS, voice=None)
    prompt = builtin.tokenizer.decode(tasks[0].prompt.token_ids)
    assert all(part in prompt for part in (json.dumps(TOOLS), "UTC", '<tool_response>{"hour": 9}'))
    assert (reply.text, reply.finish_reason) == ("Nine.", "stop")
    assert builtin.count_tokens(messages, tools=TOOLS).prompt_tokens == reply.usage.prompt_tokens


def test_a_malformed_call_is_returned_and_not_spoken(builtin, script):
    script.write("So", "<tool_call>", "{oops", "</tool_call>")
    reply = builtin.chat("Time?", tools=TOOLS, **SPEECH)
    assert (reply.text, reply.tool_calls, script.said) == ("So<tool_call>{oops</tool_call>", (), "So")


def test_the_host_feeds_the_same_tokens_as_the_core_and_only_when_it_must(builtin, script, monkeypatch):
    script.write("Hi", " ", b"\xc3", b"\xa9", " <", "b> ")
    with monkeypatch.context() as patch:
        patch.delattr(RequestHandle, "say")
        through = builtin.chat("Hi", seed=0, **SPEECH)
    assert script.fed == script.tokens[:-1]
    watched = builtin.chat("Hi", seed=0, tools=TOOLS, **SPEECH)
    assert script.fed == script.tokens[:-1]
    assert watched.text == through.text == "Hi é <b> "


@pytest.mark.parametrize("most", [5, 500])
def test_a_stop_string_is_neither_returned_nor_spoken(builtin, script, most):
    script.write("a", " b", "c E", "N", "D d", *"x" * 600)
    reply = builtin.chat("Go", stop=["END", "ab"], max_tokens=most, logprobs=0, **SPEECH)
    assert script.said == reply.text == "a bc "
    assert reply.token_ids == [entry.token_id for entry in reply.logprobs] == script.tokens[:5]
    assert builtin.chat("Go", stop="END", max_tokens=most, voice=None).finish_reason == "stop"


def test_a_stop_string_ends_the_work_with_no_reader(builtin, script):
    script.write("a", "END", *"x" * 1900)
    events = builtin.stream("Go", stop="END", max_tokens=1900, voice=None)
    settles(builtin)
    assert max(drawn_by_slot(builtin)) < 1000
    assert events.reply().text == "a"


def test_streamed_text_never_splits_a_character(builtin, script):
    script.write(*(bytes([byte]) for byte in "é語😀".encode()))
    deltas = [event.text for event in builtin.stream("Hi", voice=None) if isinstance(event, TextDelta)]
    assert "".join(deltas) == "é語😀"


def test_a_filter_chooses_what_is_said_with_no_reader(builtin, script):
    script.write("<think>x</think>", "5", "% up", f"<tool_call>{BODY}</tool_call>")
    events = builtin.stream(
        "Hi", tools=TOOLS, speech_filter=lambda pieces: (piece.replace("%", " pc") for piece in pieces), **SPEECH
    )
    settles(builtin)
    assert script.said == "5 pc up"
    assert events.reply().text == "5% up"


def test_text_and_earlier_speech_go_on_while_a_filter_blocks(builtin, script):
    release = threading.Event()

    def slow(pieces):
        yield "So "
        release.wait()
        yield from pieces

    script.write("a", "b", "c")
    with builtin.stream("Hi", speech_filter=slow, **SPEECH) as events:
        text, heard = "", False
        while text != "abc" or not heard:
            event = next(events)
            text, heard = text + getattr(event, "text", ""), heard or isinstance(event, AudioChunk)
        release.set()
        events.reply()
    assert script.said == "So abc"


def test_a_filter_may_say_nothing_or_fail(builtin):
    reply = builtin.chat("Hi", speech_filter=lambda pieces: [], max_tokens=4)
    assert (len(reply.audio), len(reply.token_ids)) == (0, 4)
    with pytest.raises(ZeroDivisionError):
        builtin.chat("Hi", speech_filter=lambda pieces: (str(1 / 0) for _ in pieces))
    with pytest.raises(InputError, match="strings, not as a NoneType"):
        builtin.chat("Hi", speech_filter=lambda pieces: [None])
    settles(builtin)


def test_dropping_a_filtered_reply_frees_it(builtin):
    events = builtin.stream("Hi", speech_filter=lambda pieces: pieces, min_tokens=1900, max_tokens=1900)
    eventually(lambda: builtin.health().running)
    del events
    settles(builtin)


def test_reasoning_that_the_prompt_opened_is_not_the_answer():
    pieces = Parser([], tools=False, reasoning=True).push("Hm.</think>So.", last=True)
    assert [(piece.kind.name, piece.text) for piece in pieces][::2] == [("REASONING", "Hm."), ("ANSWER", "So.")]
