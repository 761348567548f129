"""Schemas and forced tools, on random weights: only the grammar can make these replies valid."""

import contextlib
import json
import random
from dataclasses import replace
from unittest import mock

import jsonschema
import pytest
import torch

from bench.support import models, native
from runtime import EngineError, Failed, InputError, Reply
from runtime._core import Steering, StepLoop
from runtime.kernels.sampling import DRAWN
from tests.api.script import frames, settles
from tests.engine.traffic import reply_of, wait_until_idle

LEAVES = [
    {"type": "boolean"},
    {"type": "null"},
    {"type": "integer", "minimum": -20, "maximum": 300},
    {"type": "number", "minimum": 0, "maximum": 1},
    {"type": "string", "maxLength": 4},
    {"type": "string", "pattern": "^[A-C]{2}-[0-9]$"},
    {"type": "string", "format": "date"},
    {"enum": ["北京", 'a "b"', 3, None]},
    {"const": "e\u0301"},  # the published tokenizer would normalise it
    {"$ref": "#/$defs/unit"},
]


def record(**properties):
    return {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}


def random_schema(rng, depth=0):
    def inner():
        return random_schema(rng, depth + 1)

    if depth == 0:
        fields = record(a=inner(), b=inner())
        return fields | {"required": rng.choice([["a", "b"], ["b"]]), "$defs": {"unit": {"enum": ["C", "F"]}}}
    kind = rng.choice(["leaf", "leaf", "array", "either", "object"]) if depth < 3 else "leaf"
    if kind == "array":
        return {"type": "array", "items": inner(), "minItems": rng.randint(0, 1), "maxItems": 2}
    if kind == "either":
        return {"anyOf": [inner(), inner()]}
    return record(c=inner()) if kind == "object" else rng.choice(LEAVES)


def formatted(schema):
    return {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema, "strict": True}}


def tool(name, schema, **more):
    return {"type": "function", "function": {"name": name, "parameters": schema, **more}}


def named(name):
    return {"type": "function", "function": {"name": name}}


FLAG = record(on={"type": "boolean"})
LIGHT, FAN = tool("light", FLAG, strict=True), tool("fan", record(speed={"enum": [1, 2]}))
LIGHT_CALL = '<tool_call>\n{"name": "light", "arguments": {"on": true}}\n</tool_call>'
NEIGHBOUR = {"max_tokens": 24, "min_tokens": 24, "voice": None}


def chat(omni, **options):
    return omni.chat("Hi", **{"max_tokens": 200} | options)


def together(omni, requests):
    with omni._engine.stream.turn:  # none begins before the last has come
        streams = [omni.stream("Hi", **request) for request in requests]
    return list(map(reply_of, streams))


def check_random_schemas(load, count):
    """Even ones are answers and odd ones are calls. Half of each are greedy."""
    rng = random.Random(0)
    schemas = [random_schema(rng) for _ in range(count)]
    requests = [
        {"max_tokens": 100, "voice": None, "seed": index, "temperature": index // 2 % 2}
        | ({"tools": [tool("f", schema)], "tool_choice": named("f")} if index % 2 else {})
        | ({} if index % 2 else {"response_format": formatted(schema)})
        for index, schema in enumerate(schemas)
    ]
    requests.insert(1, NEIGHBOUR)
    with load(max_streams=count + 1) as omni:
        alone = [omni.chat("Hi", **request) for request in requests]
        batched = together(omni, requests)
    assert [reply.token_ids for reply in batched] == [reply.token_ids for reply in alone]

    del alone[1]
    finished = [pair for pair in zip(schemas, alone, strict=True) if pair[1].finish_reason != "length"]
    assert len(finished) >= 0.75 * count
    for schema, reply in finished:
        value = reply.tool_calls[0].arguments if reply.tool_calls else json.loads(reply.text)
        jsonschema.validate(value, schema, format_checker=jsonschema.FormatChecker())


def check_preemption(load):
    """A reply takes the whole cache, so one must give way however their readers are timed."""
    schema = {"type": "array", "items": {"type": "integer", "minimum": 0, "maximum": 9}, "minItems": 32, "maxItems": 32}
    requests = [
        NEIGHBOUR,
        *({"response_format": formatted(schema), "max_tokens": 100, "seed": n, "temperature": n} for n in (0, 1)),
    ]
    with load(max_context=112, cache_tokens=112) as cramped:
        alone = [cramped.chat("Hi", **request) for request in requests]
        assert cramped.health().preemptions == 0
        preempted = together(cramped, requests)
        assert cramped.health().preemptions > 0
        wait_until_idle(cramped)
    assert [reply.token_ids for reply in preempted] == [reply.token_ids for reply in alone]
    for reply in preempted[1:]:
        jsonschema.validate(json.loads(reply.text), schema)


@pytest.fixture(scope="module")
def load_published(hub_files):
    """With no Talker, as the Thinking checkpoint has none. The tokenizer is read and compiled once."""

    def load(loader=models.load, **settings):
        with models.published_vocabulary(hub_files), contextlib.ExitStack() as stack:
            if tokenizers:
                stack.enter_context(
                    mock.patch("runtime.loading.source.ModelSource.tokenizer", return_value=tokenizers[0])
                )
            omni = loader("random:tiny", tokenizer=hub_files, **settings)
        tokenizers.append(omni.tokenizer)
        return omni

    tokenizers = []
    return load


def test_every_finished_reply_validates_with_the_small_tokenizer():
    def load(**settings):
        return native.load("random:tiny", enable_audio_output=False, enable_vision=False, **settings)

    check_random_schemas(lambda **settings: models.load("random:tiny", **settings), 12)
    check_preemption(load)  # with steps launched ahead


def test_every_finished_reply_validates_with_the_published_tokenizer(load_published):
    check_random_schemas(load_published, 4)
    check_preemption(load_published)


def test_recorded_graphs_of_the_triton_kernels_read_each_mask():
    settings = {"enable_audio_output": False, "enable_vision": False, "max_context": 32, "max_streams": 1}
    with native.load("random:tiny", kernels="triton", **settings) as omni:
        assert omni.chat("Hi", response_format=formatted({"const": 42})).text == "42"
        assert not omni._engine.stream.errors


@contextlib.contextmanager
def wishing(omni, tokens):
    """The Thinker wants to draw these and then to end. Gives a list of the times that the host steered it."""
    wishes, ops, steered = [*tokens, omni.config.tokens.im_end], omni._engine.model.ops, []
    sample, steer = ops.sample, StepLoop.steer

    def draw(logits, batch, *rest):
        if logits.shape[1] == omni.config.vocab:
            for row, slot in zip(logits, batch.slots, strict=True):
                row[wishes[min(int((batch.marks[slot] // DRAWN).sum()), len(tokens))]] += 1000
        return sample(logits, batch, *rest)

    with (
        mock.patch.object(ops, "sample", draw),
        mock.patch.object(StepLoop, "steer", lambda *arguments: steered.append(1) or steer(*arguments)),
    ):
        yield steered


class TestWithThePublishedTags:
    @pytest.fixture(scope="class")
    @classmethod
    def omni(cls, load_published):
        settings = {"enable_audio_output": False, "enable_vision": False, "max_context": 256, "max_streams": 1}
        with load_published(native.load, **settings) as omni:
            yield omni

    def test_reasoning_comes_first_and_waits_for_no_mask(self, omni):
        words, tag = omni.tokenizer.encode, omni.tokenizer.tag
        thought = "Should I use a " + "very " * 8 + "short answer?"
        with wishing(omni, [*tag("<think>"), *words(thought), *tag("</think>"), *words("No JSON")]) as steered:
            reply = omni.chat("Hi", response_format=formatted(FLAG))
        assert reply.reasoning == thought
        jsonschema.validate(json.loads(reply.text), FLAG)
        assert len(steered) == len(reply.token_ids) - len(words(thought)) - 1

    def test_reasoning_cannot_end_the_reply_or_be_had_when_it_is_off(self, omni):
        options = {"response_format": formatted(FLAG), "max_tokens": 10}
        with wishing(omni, omni.tokenizer.tag("<think>")):
            assert omni.chat("Hi", **options).finish_reason == "length"
            jsonschema.validate(json.loads(omni.chat("Hi", enable_thinking=False, **options).text), FLAG)

    def test_a_token_drawn_ahead_of_a_call_is_taken_back(self, omni):
        words, tag = omni.tokenizer.encode, omni.tokenizer.tag
        thought = [*tag("<think>"), *tag("<tool_call>"), *words(" is how"), *tag("</think>")]
        with wishing(omni, [*thought, *words("Let me check."), *tag("<tool_call>"), *words("oops")]):
            reply = omni.chat("Hi", tools=[LIGHT])
        assert (reply.reasoning, reply.text) == ("<tool_call> is how", "Let me check.")
        [call] = reply.tool_calls
        jsonschema.validate(call.arguments, FLAG)
        assert int((omni._engine.runner.think.sampler.marks[0] // DRAWN).sum()) == len(reply.token_ids)

    def test_a_call_that_escapes_its_grammar_is_an_error(self, omni):
        with wishing(omni, omni.tokenizer.encode(LIGHT_CALL)), pytest.raises(EngineError, match="in pieces"):
            omni.chat("Hi", tools=[LIGHT])


def test_text_before_a_strict_call_is_spoken_and_the_call_is_not(builtin, script):
    script.write(*"Wait. <tool_call>oops")
    reply = chat(builtin, tools=[LIGHT], **frames(8))
    assert (reply.text, script.said, reply.finish_reason) == ("Wait.", "Wait.", "tool_calls")
    jsonschema.validate(reply.tool_calls[0].arguments, FLAG)
    settles(builtin)


def test_a_forced_call_may_follow_words_only_if_they_are_spoken(builtin):
    options = {"tools": [LIGHT, FAN], "tool_choice": named("fan")}
    with wishing(builtin, builtin.tokenizer.encode("Wait.<")):
        spoken, written = chat(builtin, **options, **frames(2)), chat(builtin, voice=None, **options)
    assert (spoken.text, written.text) == ("Wait.", "")
    assert [call.name for call in spoken.tool_calls + written.tool_calls] == ["fan", "fan"]


@pytest.mark.parametrize(("parallel", "calls"), [(None, 2), (False, 1)])
def test_parallel_calls_can_be_turned_off(builtin, parallel, calls):
    with wishing(builtin, builtin.tokenizer.encode(f"{LIGHT_CALL}\n{LIGHT_CALL}")):
        reply = chat(builtin, tools=[tool("light", FLAG)], parallel_tool_calls=parallel, voice=None)
    assert [call.arguments for call in reply.tool_calls] == [{"on": True}] * calls


def test_with_tools_and_a_schema_the_model_calls_or_answers(builtin):
    options = {"tools": [LIGHT], "response_format": formatted({"const": [1]})}
    with wishing(builtin, builtin.tokenizer.encode("<")):
        assert [call.name for call in chat(builtin, **options).tool_calls] == ["light"]
        assert chat(builtin, **options, tool_choice="none").text == "[1]"
    with wishing(builtin, builtin.tokenizer.encode("[")):
        assert chat(builtin, **options).text == "[1]"
        assert chat(builtin, **options, tool_choice="required", voice=None).tool_calls


def test_json_is_spoken_only_in_a_named_voice_and_has_no_spare_space(builtin):
    options = {"response_format": {"type": "json_object"}, "min_tokens": 50, **frames(2)}
    with wishing(builtin, builtin.tokenizer.encode("{}  \n")):
        silent, spoken = chat(builtin, **options), chat(builtin, voice="aiden", **options)
    assert (silent.text, silent.audio, spoken.text) == ("{}", None, "{}")
    assert len(spoken.audio) > 0


def test_a_tool_that_is_not_strict_may_have_any_schema(builtin):
    loose = tool("f", record(items={"type": "array", "uniqueItems": True}))
    with wishing(builtin, builtin.tokenizer.encode('<tool_call>\n{"name": "f", "arguments": {}')):
        assert chat(builtin, tools=[loose], tool_choice="required", voice=None).tool_calls[0].arguments == {}


def test_options_that_ask_for_nothing_steer_nothing(builtin):
    options = {"response_format": {"type": "text"}, "tool_choice": "auto", "parallel_tool_calls": True, "min_p": 0}
    with wishing(builtin, builtin.tokenizer.encode(LIGHT_CALL)) as steered:
        assert chat(builtin, tools=[FAN], voice=None, **options).tool_calls
    assert not steered


def test_a_host_that_never_answers_holds_up_only_its_own_request(builtin):
    task = builtin._prepare("Hi", NEIGHBOUR).task
    stalled = builtin._engine.submit(replace(task, text=replace(task.text, steering=Steering())))
    reply = chat(builtin, **NEIGHBOUR)
    stalled.cancel()
    assert (len(reply.token_ids), stalled.outcome().tokens) == (24, reply.token_ids[:1])


def test_a_call_keeps_to_its_schema(builtin):
    with builtin.live(response_format=formatted(FLAG), detect_turns=False) as call:
        call.add({"role": "user", "content": "Hi"})
        call.respond()
        reply = next(event for event in call if isinstance(event, Reply | Failed))
    jsonschema.validate(json.loads(reply.text), FLAG)


def nested(depth):
    return {"items": nested(depth - 1)} if depth else {}


def reference_chain(length):
    links = {str(index): {"$ref": f"#/$defs/{index + 1}"} for index in range(length)}
    return {"$defs": links | {str(length): {}}, "$ref": "#/$defs/0"}


REFUSED_SCHEMAS = {
    "uniqueItems": {"type": "array", "uniqueItems": True},
    "Unsatisfiable": {"type": "integer", "minimum": 3, "maximum": 1},
    "no value satisfies": {"$ref": "#"},
    "other.json": {"$ref": "other.json"},
    "5,000 values": {"enum": list(range(100_000))},
    "200,000 characters": {"description": "x" * 200_000},
    "64 deep": nested(64),
    "500 deep together": reference_chain(2000),
    "not JSON": {"const": {1, 2}},
    "a dict": "object",
}


@pytest.mark.parametrize("reason", REFUSED_SCHEMAS)
def test_a_schema_that_cannot_be_honoured_is_refused_by_name(builtin, reason):
    with pytest.raises(InputError, match=f"^response_format .*{reason}"):
        builtin.stream("Hi", response_format=formatted(REFUSED_SCHEMAS[reason]))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"response_format": {"type": "xml"}}, "response_format must be"),
        ({"tool_choice": "required"}, "tool_choice .* no tools"),
        ({"tool_choice": named("pump"), "tools": [FAN]}, "tool_choice names 'pump'"),
        ({"tool_choice": "fan", "tools": [FAN]}, "tool_choice must be"),
        ({"tools": [FAN, tool("f", record(a={"not": {}}), strict=True)]}, r"tools\[1\] .*not"),
        ({"response_format": {"type": "json_object"}, "ignore_eos": True}, "ignore_eos"),
        ({"stop_token_ids": [10**6]}, "stop_token_ids"),
        ({"continue_final_message": True}, "continue_final_message"),
    ],
)
def test_bad_options_are_refused(builtin, options, message):
    with pytest.raises(InputError, match=message):
        builtin.stream("Hi", **options)


def test_the_end_can_be_ignored_moved_and_shown(builtin):
    a, b = builtin.tokenizer.encode("ab")
    with wishing(builtin, [a, b]):
        assert chat(builtin, voice=None, stop_token_ids=[b]).text == "a"
        options = {"voice": None, "ignore_eos": True, "max_tokens": 4}
        assert chat(builtin, **options).text == "ab"
        assert chat(builtin, skip_special_tokens=False, **options).text == "ab<|im_end|><|im_end|>"


def test_an_open_last_message_is_carried_on(builtin):
    messages = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Once"}]
    ids = [*builtin.tokenizer.encode_chat(messages[:1], None), *builtin.tokenizer.encode("Once")]
    expected = builtin.generate(torch.tensor([ids]), max_new_tokens=6, return_audio=False)[0, len(ids) :].tolist()
    assert builtin.chat(messages, continue_final_message=True, max_tokens=6, **frames(1)).token_ids == expected
