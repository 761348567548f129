"""The `openai` package's client against /v1/realtime. Every event that a test reads is held to that package's types."""

import base64
import json
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace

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
from runtime._core import Ending
from runtime.encoding import pcm16
from runtime.features.output_processor import REASONS
from runtime.inputs.containers import audio_chunks
from runtime.inputs.options import ItemOptions
from runtime.server.client_secrets import ClientSecrets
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

    encoder, tone = (
        audio_codec.Encoder(audio_codec.Format(type=form)),
        0.5 * np.sin(np.arange(24_000, dtype=np.float32) / 10),
    )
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
        ({"type": "response.create", "response": {"conversation": "other"}}, "invalid_value", "conversation"),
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


def said(text):
    return {"type": "message", "role": "user", "content": [{"type": "input_text", "text": text}]}


def test_a_response_outside_the_conversation(url, omni):
    def reply_to(*texts):
        return omni.chat([{"role": "user", "content": text} for text in texts], **SHORT)

    with calling(url, **SHORT) as client:
        for name in ("kept", "other"):
            client.connection.conversation.item.create(item=said(name) | {"id": name})
            client.until("conversation.item.done")
        aside = client.respond(conversation="none", input=[{"type": "item_reference", "id": "kept"}, said("aside")])
        for bad in ({"type": "item_reference", "id": "nothing"}, said("long " * 1000)):
            client.connection.response.create(response={"input": [bad]})
            refusal = client.until("error" if "id" in bad else "response.done")[-1]
            assert "id" in bad or refusal.response.status == "failed"
        plain = client.respond()
    assert not [event for event in aside if event.type.startswith("conversation")]
    for events, expected in ((aside, reply_to("kept", "aside")), (plain, reply_to("kept", "other"))):
        assert "".join(joined(events, "output_audio_transcript")) == expected.text
        assert events[-1].response.usage.input_tokens == expected.usage.prompt_tokens


def test_a_transcription_session(url, script, monkeypatch):
    monkeypatch.setattr("runtime.features.transcribe.splitter.VoiceDetector", Loudness)
    monkeypatch.setattr("runtime.features.live.replies.Replies.prepare", None)  # no reply is even begun
    script.write("Hello")
    with calling(url, type="transcription", audio={"input": {"transcription": {"languages": ["en"]}}}) as client:
        assert client.seen[-1].session.type == "transcription"
        for seed in range(2):
            client.say(0.5, seed)
            assert client.until("conversation.item.input_audio_transcription.completed")[-1].transcript == "Hello"
        client.connection.response.create()
        assert "only transcribes" in client.until("error")[-1].error.message


def test_pcm_at_16_khz(url, omni):
    form, samples = {"format": {"type": "audio/pcm", "rate": 16_000}}, np.frombuffer(pcm16(voice(1)), np.int16)
    with calling(url, **SHORT) as client:
        socket = client.connection._connection  # the package's types know only 24 kHz
        socket.send(json.dumps({"type": "session.update", "session": {"audio": {"input": MANUAL["input"] | form}}}))
        assert json.loads(socket.recv(60))["session"]["audio"]["input"]["format"]["rate"] == 16_000
        client.connection.input_audio_buffer.append(audio=encoded(samples))
        client.connection.input_audio_buffer.commit()
        socket.send(json.dumps({"type": "response.create", "response": {"audio": {"output": form}}}))
        audio = b""
        while (event := json.loads(socket.recv(60)))["type"] != "response.done":
            audio += base64.b64decode(event["delta"]) if event["type"] == "response.output_audio.delta" else b""
    expected = omni.chat([spoken(samples)], **SHORT)
    assert event["response"]["output"][0]["content"][0]["transcript"] == expected.text
    assert len(audio) // 2 == -(-len(expected.audio) * 2 // 3)


def test_a_long_silence_prompts_a_reply(url):
    detection = {"type": "server_vad", "idle_timeout_ms": 5000}
    with calling(url, audio={"input": {"turn_detection": detection}}, output_modalities=["text"], **SHORT) as client:
        for start in (0, 5000):
            client.say(0, then_quiet=5.01)
            timeout, committed, *_, done = client.until("response.done")
            assert (timeout.type, timeout.item_id) == ("input_audio_buffer.timeout_triggered", committed.item_id)
            assert timeout.audio_start_ms == pytest.approx(start, abs=20)
            assert timeout.audio_end_ms - timeout.audio_start_ms == pytest.approx(5000, abs=20)
            assert done.response.output


def test_speech_that_reaches_its_cap_is_not_called_complete(url, script, monkeypatch):
    monkeypatch.setitem(REASONS, Ending.AUDIO_LENGTH, "speech_cap")  # as if the Talker had run on
    script.write("Hi")
    with calling(url, **frames(2)) as client:
        done = client.respond()[-1].response
    assert (done.status, done.text_finish_reason, done.audio_finish_reason) == ("incomplete", "stop", "speech_cap")


def test_a_client_secret_opens_calls_and_nothing_else_until_it_expires(url, monkeypatch):
    def opened(secret):
        protocols = ["realtime", f"openai-insecure-api-key.{secret}"]
        try:
            with connect(f"{url.replace('http', 'ws')}/v1/realtime", proxy=None, subprotocols=protocols) as socket:
                return json.loads(socket.recv(60))["session"]["instructions"]
        except InvalidStatus as refusal:
            return json.loads(refusal.response.body)["error"]["code"]

    api = openai.OpenAI(api_key=KEY, base_url=f"{url}/v1", max_retries=0)
    create, session = api.realtime.client_secrets.create, {"type": "realtime", "instructions": "Be brief."}
    secret = create(session=session, expires_after={"anchor": "created_at", "seconds": 10})
    assert opened(secret.value) == secret.session.instructions == "Be brief."
    assert ClientSecrets([KEY]).read(secret.value).session == session  # as on another replica
    assert ClientSecrets(["sk-other"]).read(secret.value) is None
    assert opened(secret.value[:-2]) == "invalid_api_key"
    browser = api.with_options(api_key=secret.value)
    for forbidden in (browser.models.list, browser.realtime.client_secrets.create):
        with pytest.raises(openai.AuthenticationError):
            forbidden()
    tools = [{"type": "function", "name": "f", "description": np.random.default_rng(0).bytes(6000).hex()}]
    for bad in ({"audio": {"output": {"voice": "nobody"}}}, {"tools": tools, "tool_choice": "none"}):
        with pytest.raises(openai.BadRequestError):
            create(session=session | bad)
    monkeypatch.setattr("runtime.server.client_secrets.time", SimpleNamespace(time=lambda: secret.expires_at))
    assert opened(secret.value) == "client_secret_expired"


def test_a_forced_call_keeps_to_its_schema_and_a_bad_schema_is_refused(url):
    schema = {"properties": {"city": {"const": "Oslo"}}, "required": ["city"], "additionalProperties": False}
    weather = {"type": "function", "name": "weather", "parameters": schema, "strict": True}
    session = {"tools": [weather], "tool_choice": "required", "parallel_tool_calls": False, "max_output_tokens": 100}
    with calling(url, audio=MANUAL, output_modalities=["text"], **session) as client:

        def called(**response):
            client.send({"type": "response.create", "response": response})
            [call] = client.until("response.done")[-1].response.output
            return call.name, json.loads(call.arguments)

        question = {"type": "message", "role": "user", "content": [{"type": "input_text", "text": "Hi"}]}
        client.connection.conversation.item.create(item=question)
        assert called() == ("weather", {"city": "Oslo"})
        clock = {"type": "function", "name": "clock"}
        assert called(tools=[weather, clock], tool_choice=clock) == ("clock", {})
        unenforceable = weather | {"parameters": {"properties": {"a": {"uniqueItems": True}}}}
        client.send({"type": "session.update", "session": {"type": "realtime", "tools": [unenforceable]}})
        assert "uniqueItems" in client.until("error")[-1].error.message


def test_errors_are_logged_once_and_without_what_was_said(url, caplog):
    with calling(url) as client:
        for _ in range(2):
            client.connection._connection.send(json.dumps({"type": "my secret"}))
            client.until("error")
    logged = [record.getMessage() for record in caplog.records if record.levelname == "WARNING"]
    assert logged == ["127.0.0.1 /v1/realtime error 400 invalid_value"]
