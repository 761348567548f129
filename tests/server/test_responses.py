import json
from contextlib import ExitStack

import openai
import pytest
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import TypeAdapter

from bench.support import media
from bench.support.waiting import eventually
from runtime.server.context import serving_request
from runtime.server.routes.responses_input import as_turns
from tests.server.asking import HELLO, RESPONSES, b64, calling, lengths, refusal, saying, send_raw, settle, uri, user
from tests.server.conftest import ENGINE

WAV = media.wav(media.sound(1))
PICTURE = media.picture_file(media.picture(64, 96))
WEATHER = {"name": "weather", "description": "Today's.", "parameters": {"type": "object"}}
TOOLS = [{"type": "function", "strict": False} | WEATHER]
EVENT = TypeAdapter(ResponseStreamEvent)


def events_of(server, **body):
    """Each is checked against the SDK's types."""
    *blocks, done, _ = server.http.post(RESPONSES, json=body | {"stream": True}).text.split("\n\n")
    assert done == "data: [DONE]"
    events = []
    for number, block in enumerate(blocks):
        name, data = block.split("\n")
        events.append(EVENT.validate_json(data.removeprefix("data: "), strict=True))
        assert (name, events[-1].sequence_number) == (f"event: {events[-1].type}", number)
    return events


def whole(server, **body):
    answer = server.http.post(RESPONSES, json=body)
    assert answer.status_code == 200, answer.text
    return Response.model_validate_json(answer.content, strict=True)


def call(call_id, city):
    return {"type": "function_call", "call_id": call_id, "name": "weather", "arguments": json.dumps({"city": city})}


def result(call_id, output):
    return {"type": "function_call_output", "call_id": call_id, "output": output}


def test_text_is_the_python_apis_whole_and_streamed(server, omni):
    options = {"temperature": 0.8, "top_p": 0.9, "seed": 5, "min_tokens": 8}
    system = {"role": "system", "content": "Be kind."}
    reply = omni.chat([system, *HELLO], voice=None, max_tokens=8, logprobs=2, **options)
    body = {"input": "Hello", "instructions": "Be kind.", "max_output_tokens": 8, "top_logprobs": 2} | options
    counted = server.metric("omni_tokens_total", kind="completion")
    events = events_of(server, **body)
    assert "".join(event.delta for event in events if event.type == "response.output_text.delta") == reply.text
    assert events[-1].type == "response.incomplete"
    for response in (events[-1].response, whole(server, **body)):
        assert (response.output_text, response.incomplete_details.reason) == (reply.text, "max_output_tokens")
        assert (response.status, response.output[0].status) == ("incomplete", "incomplete")
        assert (response.usage.input_tokens, response.usage.output_tokens) == (reply.usage.prompt_tokens, 8)
        assert (response.instructions, response.temperature) == ("Be kind.", 0.8)
        scores = [token.logprob for token in response.output[0].content[0].logprobs]
        assert scores == pytest.approx([token.logprob for token in reply.logprobs], abs=1e-4)
    assert response.usage.input_tokens_details.cached_tokens > 0
    assert server.metric("omni_tokens_total", kind="completion") == counted + 16


def test_pictures_and_sound_go_in(server, omni):
    parts = user(
        {"type": "input_image", "image_url": uri(PICTURE), "detail": "auto", "file_id": None},
        {"type": "input_audio", "input_audio": {"data": b64(WAV), "format": "wav"}},
        {"type": "input_file", "file_data": b64(WAV), "filename": "question.WAV"},
        {"type": "input_file", "file_data": f"data:image/png;base64,{b64(PICTURE)}"},
        {"type": "input_text", "text": "What is it?"},
    )
    seen, heard = {"type": "image", "image": PICTURE}, {"type": "audio", "audio": WAV}
    reply = omni.chat(user(seen, heard, heard, seen, "What is it?"), voice=None, **lengths(6))
    response = whole(server, input=parts, **lengths(6))
    assert (response.output_text, response.usage.input_tokens) == (reply.text, reply.usage.prompt_tokens)


def test_reasoning_text_and_calls_are_items_in_turn(scripted):
    script = "<think>", "h", "m", "</think>", "One moment.", *calling("Oslo"), *calling("Lima")
    body = {"model": "x", "input": saying(*script), "tools": TOOLS, "reasoning": {"effort": "low", "summary": "auto"}}
    events = events_of(scripted, **body)
    names = [event.type.removeprefix("response.") for event in events if not event.type.endswith("_text.delta")]

    def item(*inner):
        return "output_item.added", *inner, "output_item.done"

    assert names == [
        *("created", "in_progress"),
        *item("content_part.added", "reasoning_text.done", "content_part.done"),
        *item("content_part.added", "output_text.done", "content_part.done"),
        *item("function_call_arguments.delta", "function_call_arguments.done") * 2,
        "completed",
    ]
    output = events[-1].response.output
    assert [event.item for event in events if event.type == "response.output_item.done"] == output
    assert all(output[event.output_index].id == event.item_id for event in events if hasattr(event, "item_id"))
    with scripted.client() as client:
        with client.responses.stream(**body) as stream:
            streamed = stream.get_final_response()
        for response in (events[-1].response, streamed, whole(scripted, **body)):
            thought, said, *calls = response.output
            assert (thought.content[0].text, response.output_text, said.phase) == ("hm", "One moment.", "commentary")
            assert [json.loads(call.arguments)["city"] for call in calls] == ["Oslo", "Lima"]
            assert response.usage.output_tokens_details.reasoning_tokens == 2

        results = [result(call.call_id, "Rain") | {"script": ["Wet."]} for call in streamed.output[2:]]
        last = client.responses.create(model="x", input=[*HELLO, *streamed.output, *results], tools=TOOLS)
    assert (last.status, last.output_text) == ("completed", "Wet.")


def test_a_conversation_gives_the_prompt_that_chat_does(server, omni):
    said = {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": "So."}]}
    seen = [{"type": "input_image", "image_url": uri(PICTURE)}]
    items = [*HELLO, said, call("a", "Oslo"), call("b", "Lima"), result("b", seen), result("a", "Rain")]
    calls = [{"name": "weather", "arguments": json.dumps({"city": city})} for city in ("Oslo", "Lima")]
    messages = [
        *HELLO,
        {"role": "assistant", "content": "So.", "tool_calls": calls},
        {"role": "tool", "content": "Rain"},
        {"role": "tool", "content": [{"type": "image", "image": PICTURE}]},
    ]
    tools = [{"type": "function", "function": {"strict": False} | WEATHER}]
    reply = omni.chat(messages, tools=tools, voice=None, logprobs=0, **lengths(1))
    body = {"input": items, "tools": TOOLS, "include": ["message.output_text.logprobs"]}
    response = whole(server, **body, **lengths(1))
    assert response.usage.input_tokens == reply.usage.prompt_tokens
    assert response.output[0].content[0].logprobs[0].logprob == pytest.approx(reply.logprobs[0].logprob, abs=1e-5)


def test_reasoning_goes_back_with_its_own_reply():
    thought = {"type": "reasoning", "summary": [], "content": [{"type": "reasoning_text", "text": "hm"}]}
    said = {"role": "assistant", "content": "So."}
    with serving_request():
        turns = as_turns([said, thought, said, said])
    assert [turn.message for turn in turns] == [said, said | {"reasoning_content": "hm"}, said]


def test_an_empty_reply_is_still_a_message(scripted):
    [message] = whole(scripted, input=saying()).output
    assert (message.status, message.content[0].text) == ("completed", "")


def test_a_failure_after_the_start_ends_the_stream(scripted):
    body = {"model": "x", "input": [HELLO[0] | {"script": "break"}]}
    *_, error, failed = events_of(scripted, **body)
    assert (error.type, error.code) == ("error", "timeout")
    assert (failed.type, failed.response.status, failed.response.error.message) == ("response.failed", "failed", "late")
    with scripted.client() as client, pytest.raises(openai.APIError, match="late"):
        list(client.responses.create(**body, stream=True))
    refusal(scripted.http.post(RESPONSES, json=body), 504)


def test_values_that_ask_for_nothing_change_nothing(server):
    spelt = {
        "store": False, "background": False, "previous_response_id": None, "truncation": "disabled", "tools": [],
        "include": ["reasoning.encrypted_content"], "reasoning": {"effort": "none"}, "tool_choice": "auto",
        "text": {"format": {"type": "text"}, "verbosity": "medium"}, "prompt_cache_options": {"ttl": "30m"},
        "metadata": {"a": "b"}, "parallel_tool_calls": False, "context_management": [], "max_tool_calls": 1,
    }  # fmt: skip
    plain, full = (whole(server, input="Hello", **lengths(4), **fields) for fields in ({}, spelt))
    assert (full.output_text, full.usage.input_tokens) == (plain.output_text, plain.usage.input_tokens)
    assert full.metadata == {"a": "b"}


@pytest.mark.parametrize(
    ("fields", "param", "advice"),
    [
        ({"previous_response_id": "resp_1"}, "previous_response_id", "send the earlier"),
        ({"conversation": {"id": "conv_1"}}, "conversation", "send the earlier"),
        ({"input": [{"type": "item_reference", "id": "msg_1"}]}, "input[0]", "send the earlier"),
        ({"input": [result("a", "Rain")]}, "input[0].call_id", "send the earlier"),
        ({"store": True}, "store", "leave it out"),
        ({"background": True}, "background", "use stream"),
        ({"prompt": {"id": "pmpt_1"}}, "prompt", "instructions"),
        ({"truncation": "auto"}, "truncation", "use disabled"),
        ({"tools": [{"type": "web_search"}]}, "tools[0]", "function"),
        ({"tool_choice": {"type": "web_search"}}, "tool_choice", "function"),
        ({"text": {"format": {"type": "json_schema"}}}, "text.format", "a name and a schema"),
        ({"reasoning": {"effort": "high"}}, "reasoning.effort", "Thinking"),
        ({"reasoning": {"summary": "detailed"}}, "reasoning.summary", "content"),
        ({"input": user({"type": "input_image", "file_id": "f"})}, "input[0].content[0].file_id", "data URI"),
        ({"input": user({"type": "input_file", "filename": "a.wav"})}, "input[0].content[0]", "file_url"),
        (
            {"input": user({"type": "input_file", "file_data": "AA", "filename": "a.pdf"})},
            "input[0].content[0]",
            "text",
        ),
        (
            {"instructions": "Hi", "input": user({"type": "input_image", "image_url": uri(b"?")})},
            "input[0]",
            "not a picture",
        ),
    ],
)
def test_what_cannot_be_honoured_is_named_with_what_to_do(server, fields, param, advice):
    message = refusal(server.http.post(RESPONSES, json={"input": "Hi", "stream": True} | fields))["message"]
    assert message.startswith(param)
    assert advice in message.removeprefix(param)


def test_responses_are_admitted_and_cancelled_as_chats_are(server):
    settle(server)
    gone = server.metric("omni_http_requests_total", route=RESPONSES, status="499")
    room = ENGINE["max_streams"] + ENGINE["max_waiting"]
    with ExitStack() as stack:
        for number in range(room):
            body = {"input": "Hi", "stream": number % 2 == 0} | lengths(1900)
            stack.enter_context(send_raw(server, body, RESPONSES))
        eventually(lambda: server.metric("omni_engine_requests") == room)
        refusal(server.http.post(RESPONSES, json={"input": "Hi", "stream": True}), 429)
    settle(server)
    assert server.metric("omni_http_requests_total", route=RESPONSES, status="499") == gone + room


def test_no_response_can_be_fetched(client):
    with pytest.raises(openai.NotFoundError, match="nothing is stored"):
        client.responses.retrieve("resp_1")
