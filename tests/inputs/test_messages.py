"""Every field of a message is used, or refused by name."""

import pytest

from bench.support import media
from runtime.errors import InputError
from runtime.inputs.prepare import InputOptions, Preparer
from tests.inputs.reference import load

ASKED = {"role": "user", "content": "One?"}
PICTURE = media.picture(64, 64)


@pytest.fixture(scope="module")
def prompt(hub_files):
    config, tokenizer, _ = load(hub_files)
    preparer = Preparer(config, tokenizer, 65_536)

    def text(reply):
        messages = [ASKED, {"role": "assistant"} | reply, ASKED]
        return tokenizer.decode(preparer.prepare(messages, InputOptions())[0].token_ids)

    return text


def call(**function):
    return {"tool_calls": [{"id": "1", "type": "function", "function": {"name": "f"} | function}]}


def parts(*parts):
    return {"role": "user", "content": list(parts)}


@pytest.mark.parametrize("function", [{"arguments": ""}, {"arguments": " "}, {"arguments": None}, {}])
def test_a_call_with_no_arguments_has_an_empty_object(prompt, function):
    assert '{"name": "f", "arguments": {}}' in prompt(call(**function))


@pytest.mark.parametrize(
    ("written", "meant"),
    [
        ({"function_call": {"name": "f", "arguments": '{"a": 1}'}}, call(arguments='{"a": 1}')),
        ({"audio": {"id": "1", "transcript": "Yes."}}, {"content": "Yes."}),
        ({"content": ["<think>Hm.", {"type": "text", "text": "</think>Yes."}]}, {"content": "Yes."}),
        ({"content": "Yes.", "refusal": None, "annotations": [], "function_call": None}, {"content": "Yes."}),
    ],
)
def test_other_spellings_of_a_reply_give_the_same_prompt(prompt, written, meant):
    assert prompt(written) == prompt(meant) != prompt({})


@pytest.mark.parametrize(
    ("message", "named"),
    [
        (ASKED | {"images": ["a.png"]}, "'images'"),
        (ASKED | {"image": PICTURE}, "'image'"),
        (ASKED | {"audio": "a.wav"}, "'audio'"),
        (ASKED | {"reasoning_content": "Hm."}, "'reasoning_content'"),
        (ASKED | {"function_call": {"name": "f"}}, "'function_call'"),
        ({"role": "assistant", "contents": "Yes."}, "'contents'"),
        ({"role": "assistant", "content": "Y", "partial": True}, "'partial'"),
        ({"role": "assistant", "audio": {"id": "1"}}, "'audio'"),
        ({"role": "assistant", "reasoning": ["Hm."]}, "reasoning_content"),
        ({"role": "assistant", "tool_calls": [{"name": "f", "args": {"a": 1}}]}, "'args'"),
        (parts({"type": "text", "text": "Hi", "image_url": {"url": "a.png"}}), r"content\[0\]: 'image_url'"),
        (parts({"type": "image", "image": PICTURE, "text": "Hi"}), "'text'"),
        (parts({"type": "image_url", "image_url": {"url": "a.png", "data": "AAAA"}}), "'url', 'data'"),
    ],
)
def test_what_would_be_dropped_is_refused_by_name(tiny_folder, message, named):
    config, tokenizer, _ = load(tiny_folder)
    with pytest.raises(InputError, match=rf"messages\[0\].*{named}"):
        Preparer(config, tokenizer, 4096).count([message], InputOptions())
