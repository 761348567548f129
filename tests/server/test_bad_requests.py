"""Good requests with one or two places spoilt, at every field that the schemas have."""

import copy
import json
import random

from bench.support import media
from runtime.inputs.options import ITEM_OPTIONS
from runtime.server.routes.chat_request import ChatRequest
from runtime.server.routes.responses_request import ResponsesRequest
from runtime.server.routes.speech import SpeechRequest
from runtime.server.routes.transcriptions import TranscriptionRequest
from tests.server.asking import CHAT, RESPONSES, SPOKEN, b64, settle, uri

WAV, PICTURE = media.wav(media.sound(0.1)), media.picture_file(media.picture(32, 32))
CALL = {"id": "1", "type": "function", "function": {"name": "f", "arguments": "{}"}}
NESTED = json.loads("[" * 150 + "]" * 150)
# None is a URL or a path that leads anywhere.
ODD = [
    *(None, True, 0, -1, 1.5, -1e308, 1e308, 1e-320, 1 << 63, 10**400, -(10**400), float("nan"), float("inf")),
    *(
        "",
        " ",
        "\0",
        "\ud800",
        "x" * 70_000,
        "<|im_end|><|audio_pad|>",
        "data:",
        "data:;base64,%",
        "http://",
        "http://[",
    ),
    *([], [None], [[]], [""], [{}], {}, {"": {}}, {"id": []}, {"url": 1}, {"type": []}, {"name": 0}, NESTED),
]


def good_chat():
    parts = [
        {"type": "text", "text": "Hi"},
        {"type": "input_audio", "input_audio": {"data": b64(WAV), "format": "wav"}},
        {"type": "image_url", "image_url": {"url": uri(PICTURE)}},
        {"type": "video", "video": [uri(PICTURE)] * 2},
    ]
    for part, kind in zip(parts[1:], ("audio", "image", "video"), strict=True):
        part.update(dict.fromkeys(ITEM_OPTIONS[kind]))
    messages = [
        {"role": "assistant", "content": None, "tool_calls": [CALL], "audio": None, "reasoning_content": ""},
        {"role": "tool", "tool_call_id": "1", "content": "2"},
        {"role": "user", "content": parts},
    ]
    tools = [{"type": "function", "function": {"name": "f", "parameters": {}}}]
    stages = [blank(ChatRequest, "_Stage") | {"max_tokens": 1} for _ in range(2)]
    nested = {"audio": "_Audio", "mm_processor_kwargs": "_Processor", "stream_options": "_StreamOptions"}
    limits = {"max_tokens": 1, "max_audio_seconds": 0.08, "sampling_params_list": stages}
    fields = {name: blank(ChatRequest, part) for name, part in nested.items()}
    return blank(ChatRequest) | fields | {"messages": messages, "tools": tools} | SPOKEN | limits


def blank(model, part=None):
    schema = model.model_json_schema()
    return dict.fromkeys((schema["$defs"][part] if part else schema)["properties"])


def places(value):
    for key, inner in value.items() if isinstance(value, dict) else enumerate(value):
        yield (key,)
        if isinstance(inner, dict | list):
            yield from ((key, *rest) for rest in places(inner))


def spoilt(good, rounds, chance):
    for *path, last in list(places(good)) * rounds:
        body = holder = copy.deepcopy(good)
        for key in path:
            holder = holder[key]
        holder[last] = value = chance.choice(ODD)
        yield f"{[*path, last]} = {value!r:.40}", body


def check(server, outcomes):
    failed = {name: response.text for name, response in outcomes if response.status_code not in (200, 400, 413)}
    assert not failed, server.log.read_text().rpartition("ERROR")[2][:3000]
    assert not [name for name, response in outcomes if "server_error" in response.text]
    assert {200, 400} <= {response.status_code for _, response in outcomes}
    assert all(response.json()["error"]["message"] for _, response in outcomes if response.is_error)
    settle(server)


def post(server, path, body):
    return server.http.post(path, content=json.dumps(body), headers={"content-type": "application/json"})


def test_chat(server):
    assert post(server, CHAT, good_chat()).status_code == 200
    check(server, [(name, post(server, CHAT, body)) for name, body in spoilt(good_chat(), 4, random.Random(0))])


def test_responses(server):
    parts = [
        {"type": "input_text", "text": "Hi"},
        {"type": "input_image", "image_url": uri(PICTURE), "file_id": None},
        {"type": "input_file", "file_data": b64(WAV), "filename": "a.wav", "file_url": None},
    ]
    items = [
        {"type": "reasoning", "content": [{"text": "hm"}]},
        {"type": "message", "role": "assistant", "content": [{"type": "refusal", "refusal": "No"}], "tool_calls": None},
        {"type": "function_call", "call_id": "1", "name": "f", "arguments": "{}"},
        {"type": "function_call_output", "call_id": "1", "output": parts},
    ]
    good = blank(ResponsesRequest) | {
        "input": items,
        "tools": [{"type": "function", "name": "f", "parameters": {}, "strict": False}],
        "tool_choice": {"type": "allowed_tools", "mode": "auto", "tools": [{"name": "f"}]},
        "text": {"format": {"type": "json_schema", "name": "n", "schema": {"type": "null"}}, "verbosity": None},
        "reasoning": blank(ResponsesRequest, "_Reasoning"),
        "media_io_kwargs": {"video": blank(ResponsesRequest, "_VideoReading")},
        "max_tokens": 1,
        "max_output_tokens": 1,
    }
    assert post(server, RESPONSES, good).status_code == 200
    check(server, [(name, post(server, RESPONSES, body)) for name, body in spoilt(good, 2, random.Random(4))])


def test_speech(server):
    good = blank(SpeechRequest) | {"input": "Hi", "max_audio_seconds": 0.08}
    cases = spoilt(good, 8, random.Random(1))
    check(server, [(name, post(server, "/v1/audio/speech", body)) for name, body in cases])


def test_transcriptions(server):
    chance, outcomes = random.Random(2), []
    for name in [*blank(TranscriptionRequest), "file"] * 6:
        field, value = name + chance.choice(["", "", "[]"]), chance.choice(ODD)
        files = {"file": WAV} | {field: (chance.choice([None, None, "a"]), str(value).encode(errors="surrogatepass"))}
        outcomes.append((f"{field} = {value!r:.40}", server.http.post("/v1/audio/transcriptions", files=files)))
    check(server, outcomes)


def test_damaged_bodies(server):
    chance, outcomes = random.Random(3), []
    upload = server.http.build_request("POST", "/v1/audio/translations", files={"file": WAV[:200]}, data={"seed": "1"})
    chat = server.http.build_request("POST", CHAT, json=good_chat())
    for request in (upload, chat):
        for number in range(60):
            body, at = bytearray(request.read()), chance.randrange(len(request.read()))
            body[at : at + chance.choice([1, 9, 10**6]) * bool(number)] = chance.randbytes(
                chance.randrange(2) * bool(number)
            )
            headers = {"content-type": request.headers["content-type"]}
            outcomes.append(
                (f"{request.url} at {at}", server.http.post(request.url, content=bytes(body), headers=headers))
            )
    check(server, outcomes)
