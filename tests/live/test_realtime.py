"""The `openai` package's client against /v1/realtime. Every event that a test reads is held to that package's types."""

import base64
import json
from contextlib import ExitStack, contextmanager

import httpx
import numpy as np
import openai
import pytest
from openai.types.realtime import RealtimeServerEvent
from pydantic import TypeAdapter
from websockets.exceptions import InvalidStatus
from websockets.sync.client import connect

from bench.support import media
from bench.support.waiting import eventually
from runtime.encoding import pcm16
from runtime.inputs.containers import audio_chunks
from runtime.inputs.options import ItemOptions
from runtime.server.realtime import audio_codec
from tests.api.script import frames
from tests.live.calling import KEY, MAX_CALLS, Loudness, idle, quiet, spoken, voice

EVENTS = TypeAdapter(RealtimeServerEvent)
SHORT = {"seed": 1, "min_tokens": 5, "max_tokens": 5, **frames(4)}
MANUAL = {"input": {"turn_detection": None}}


def encoded(data):
    return base64.b64encode(data).decode()


class Client:
    def __init__(self, connection):
        self.connection, self.send, self.seen = connection, connection.send, []

    def until(self, kind):
        """The events up to the first of this type."""
        start = len(self.seen)
        while len(self.seen) == start or self.seen[-1].type != kind:
            self.seen.append(event := EVENTS.validate_json(self.connection._connection.recv(60), strict=True))
            assert kind == "error" or event.type != "error", event
        return self.seen[start:]

    def say(self, seconds, seed=0, then_quiet=0.7):
        samples = np.concatenate((voice(seconds, seed, 24_000), quiet(then_quiet, 24_000)))
        for piece in np.array_split(samples, 10):
            self.connection.input_audio_buffer.append(audio=encoded(pcm16(piece)))

    def respond(self, **response):
        self.connection.response.create(response=response)
        return self.until("response.done")


@contextmanager
def calling(url, **session):
    api = openai.OpenAI(api_key=KEY, websocket_base_url=f"{url.replace('http', 'ws')}/v1")
    with api.realtime.connect(model="any", websocket_connection_options={"proxy": None}) as connection:
        client = Client(connection)
        client.until("session.created")
        connection.session.update(session={"type": "realtime"} | session)
        client.until("session.updated")
        yield client


def joined(events, kind):
    return [event.delta for event in events if event.type == f"response.{kind}.delta"]


def audio_of(events):
    return b"".join(map(base64.b64decode, joined(events, "output_audio")))


def test_two_turns_a_tool_call_and_an_interruption(url, omni, script, monkeypatch):
    monkeypatch.setattr("runtime.features.transcribe.splitter.VoiceDetector", Loudness)
    tools = [{"type": "function", "name": "weather", "parameters": {"type": "object"}}]
    script.write("Hello", " there")
    with calling(url, tools=tools, audio={"input": {"transcription": {}}, "output": {"voice": "marin"}}) as client:
        client.say(1)
        client.until("response.done")
        if not (written := [e for e in client.seen if e.type.endswith("transcription.completed")]):
            written = client.until("conversation.item.input_audio_transcription.completed")[-1:]
        assert (written[0].item_id, written[0].transcript) == (client.seen[2].item_id, "Hello there")
        kinds = [e.type for e in client.seen[2:] if not e.type.endswith(("delta", "transcription.completed"))]
        assert kinds == [
            *(f"input_audio_buffer.{name}" for name in ("speech_started", "speech_stopped", "committed")),
            *("conversation.item.added", "conversation.item.done", "response.created", "response.output_item.added"),
            *("conversation.item.added", "response.content_part.added", "response.output_audio.done"),
            *("response.output_audio_transcript.done", "response.content_part.done", "conversation.item.done"),
            *("response.output_item.done", "response.done"),
        ]
        assert "".join(joined(client.seen, "output_audio_transcript")) == "Hello there"
        assert audio_of(client.seen)

        client.connection.session.update(session={"type": "realtime", "audio": {"input": {"transcription": None}}})
        script.write("<tool_call>", '{"name": "weather", "arguments": {"city": "Oslo"}}', "</tool_call>")
        client.say(1, seed=1)
        done = client.until("response.done")[-1].response
        [call] = done.output
        assert (done.status, call.name, json.loads(call.arguments)) == ("completed", "weather", {"city": "Oslo"})

        script.write("It", " rains", " in", " Oslo", " all", " day")
        client.connection.conversation.item.create(
            item={"type": "function_call_output", "call_id": call.call_id, "output": "rain"}
        )
        assert client.until("conversation.item.added")[-1].previous_item_id == call.id
        # The reply stays held in the engine, so that it is still in progress however slowly this test runs.
        monkeypatch.setattr("runtime.features.live.answer.Answer.release", lambda answer: None)
        client.connection.response.create(response=frames(12))
        item = client.until("response.output_audio.delta")[-1].item_id
        while not "".join(joined(client.seen, "output_audio_transcript")).endswith("day"):
            client.until("response.output_audio_transcript.delta")
        client.say(0.3, then_quiet=0)
        done = client.until("response.done")[-1].response
        assert (done.status, done.status_details.reason) == ("cancelled", "turn_detected")
        client.connection.conversation.item.truncate(item_id=item, content_index=0, audio_end_ms=600)
        client.connection.conversation.item.retrieve(item_id=item)
        events = client.until("conversation.item.retrieved")
        assert [event.type.split(".")[-1] for event in events] == ["speech_started", "truncated", "retrieved"]
        assert events[-1].item.content[0].transcript == "It rains"
    assert len({event.event_id for event in client.seen}) == len(client.seen)
    idle(omni)


def test_a_commit_with_a_picture_gives_chats_reply(url, omni):
    picture, samples = media.picture_file(media.picture(64, 64)), np.frombuffer(pcm16(voice(1, 4, 24_000)), np.int16)
    with calling(url, instructions="Be brief.", audio=MANUAL, **SHORT) as client:
        create = client.connection.conversation.item.create
        for name in ("second", "gone"):
            create(
                item={"id": name, "type": "message", "role": "user", "content": [{"type": "input_text", "text": name}]}
            )
        content = [{"type": "input_image", "image_url": f"data:image/png;base64,{encoded(picture)}"}]
        create(item={"id": "first", "type": "message", "role": "user", "content": content}, previous_item_id="root")
        client.connection.conversation.item.delete(item_id="gone")
        client.say(0.5, seed=9)
        client.connection.input_audio_buffer.clear()
        client.say(1, seed=4, then_quiet=0)
        client.connection.input_audio_buffer.commit()
        events = client.respond(metadata={"mine": "1"})
    added = [(event.item.id, event.previous_item_id) for event in events if event.type == "conversation.item.added"]
    assert added[:3] == [("second", None), ("gone", "second"), ("first", None)]
    assert added[3][1] == "second"
    history = [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": [{"type": "image", "image": picture}]},
        {"role": "user", "content": "second"},
        spoken((samples, 24_000)),
    ]
    expected, done = omni.chat(history, **SHORT), events[-1].response
    assert (done.metadata, done.status, done.output[0].content[0].transcript) == (
        {"mine": "1"},
        "incomplete",
        expected.text,
    )
    assert done.usage.input_tokens == expected.usage.prompt_tokens
    np.testing.assert_allclose(np.frombuffer(audio_of(events), np.int16) / 32767, expected.audio, atol=2e-4)


@pytest.mark.parametrize(("form", "name"), [("audio/pcmu", "g711_ulaw"), ("audio/pcma", "g711_alaw")])
def test_g711(url, omni, form, name):
    def expanded(data):
        return np.concatenate([samples for _, samples in audio_chunks(data, ItemOptions(format=name), 0.0)])

    encoder, tone = audio_codec.Encoder(form), 0.5 * np.sin(np.arange(24_000, dtype=np.float32) / 10)
    line = base64.b64decode(encoder.push(tone)) + base64.b64decode(encoder.finish())
    np.testing.assert_allclose(expanded(line)[99:-99], tone[::3][99:-99], atol=0.02)

    audio = {"input": MANUAL["input"] | {"format": {"type": form}}, "output": {"format": {"type": form}}}
    with calling(url, audio=audio, **SHORT) as client:
        client.connection.input_audio_buffer.append(audio=encoded(line))
        client.connection.input_audio_buffer.commit()
        events = client.respond()
    expected = omni.chat([spoken((expanded(line), 8000))], **SHORT)
    assert events[-1].response.output[0].content[0].transcript == expected.text
    assert len(audio_of(events)) == -(-len(expected.audio) // 3)


def test_text_only_and_camera_frames(url):
    with calling(url, audio=MANUAL, **SHORT) as client:
        image = encoded(media.picture_file(media.picture(256, 512), "JPEG"))
        client.connection._connection.send(json.dumps({"type": "input_image_buffer.append", "image": image}))
        client.say(1, then_quiet=0)
        client.connection.input_audio_buffer.commit()
        events = client.respond(output_modalities=["text"])
    done = events[-1].response
    assert done.output[0].content[0].text == "".join(joined(events, "output_text")) != ""
    assert (done.usage.input_token_details.image_tokens, audio_of(events)) == (128, b"")


def message(**part):
    return {"type": "conversation.item.create", "item": {"type": "message", "role": "user", "content": [part]}}


def test_bad_events_get_an_error_and_the_call_goes_on(url, tmp_path):
    (private := tmp_path / "private.png").write_bytes(media.picture_file(media.picture(64, 64)))
    update = {"type": "session.update"}
    cases = [
        ({"type": "nonsense"}, "invalid_value", "'nonsense' is not an event"),
        ({"type": "input_audio_buffer.append", "audio": "§"}, "invalid_value", "not base64"),
        ({"type": "input_audio_buffer.append", "audio": "AA=="}, "invalid_value", "odd number"),
        ({"type": "input_image_buffer.append", "image": "AAAA"}, "invalid_value", "not a picture"),
        ({"type": "input_audio_buffer.commit"}, "input_audio_buffer_commit_empty", "no speech"),
        ({"type": "response.cancel"}, "response_cancel_not_active", "no such response"),
        ({"type": "response.create", "response": {"conversation": "none"}}, "invalid_value", "conversation"),
        ({"type": "conversation.item.retrieve", "item_id": "x"}, "item_retrieve_invalid_item_id", "'x'"),
        (update | {"session": {"audio": {"output": {"voice": "nobody"}}}}, "invalid_value", "unknown voice"),
        (update | {"session": {"audio": {"output": {"speed": 1.5}}}}, "invalid_value", "speed"),
        (update | {"session": {"voice": "ash"}}, "unsupported_parameter", "voice"),
        (update | {"session": {"temperature": -1}}, "invalid_value", "temperature"),
        (message(type="input_text"), "invalid_value", "needs text"),
        (message(type="input_image", image_url=str(private)), "invalid_value", "private.png"),
    ]
    with calling(url, **SHORT) as client:
        for event, code, words in cases:
            client.connection._connection.send(json.dumps(event | {"event_id": "mine"}))
            [refusal] = client.until("error")
            assert (refusal.error.code, refusal.error.event_id) == (code, "mine")
            assert words in refusal.error.message
        for text in ("{", "[]"):
            client.connection._connection.send(text)
            assert client.until("error")[0].error.type == "invalid_request_error"
        assert audio_of(client.respond())


def test_keys_origins_and_the_limit_on_calls(url):
    def status(stack, **options):
        try:
            stack.enter_context(connect(f"{url.replace('http', 'ws')}/v1/realtime", proxy=None, **options))
        except InvalidStatus as refusal:
            return refusal.response.status_code
        return 101

    keyed = {"subprotocols": ["realtime", f"openai-insecure-api-key.{KEY}"]}
    with ExitStack() as stack:
        assert status(stack) == 401
        assert status(stack, origin="https://elsewhere.example", **keyed) == 403
        for _ in range(MAX_CALLS):  # an earlier test's call may still be closing
            eventually(lambda: status(stack, origin=url, **keyed) == 101)
        assert status(stack, **keyed) == 429
    with ExitStack() as stack:
        eventually(lambda: status(stack, **keyed) == 101)
    assert httpx.get(url, trust_env=False).headers["content-type"].startswith("text/html")
