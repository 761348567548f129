"""One client's call: its events become the call's methods, and the call's events become the protocol's."""

from __future__ import annotations

import asyncio
import logging
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple, TypeVar

from starlette.types import Message
from starlette.websockets import WebSocket

import runtime
from runtime import Call, CallEvent, EngineError, RequestCancelledError
from runtime.server.errors import RESTARTING, ApiError, as_api_error, invalid, server_stopping
from runtime.server.json_sse import Json, read_json, token_usage
from runtime.server.realtime import audio_codec
from runtime.server.realtime import client_events as client
from runtime.server.realtime.items import Items
from runtime.server.realtime.outbox import Outbox, new_id
from runtime.server.realtime.response import Response
from runtime.server.realtime.session import Session
from runtime.server.service import Service

T = TypeVar("T")

_TRANSCRIPTION = "conversation.item.input_audio_transcription"
_INTERNAL_ERROR = 1011  # a WebSocket's closing code

logger = logging.getLogger(__name__)


class _Asked(NamedTuple):
    """What a response is made with, and where its items go."""

    session: Session
    metadata: Json | None
    items: Items


class Connection:
    """Joins one WebSocket to one `Call`. A bad event gets an error event, and the call goes on."""

    def __init__(self, websocket: WebSocket, service: Service, session: Session, call: Call) -> None:
        self._websocket, self._service, self._session, self._call = websocket, service, session, call
        self._outbox = Outbox(websocket)
        self._send = self._outbox.send
        self._items = Items(self._send)
        self._response: Response | None = None
        self._asked: dict[str, _Asked] = {}  # by the reply's id, until it starts
        self._logged: set[str] = set()  # error codes
        self._drained = asyncio.Event()  # set whenever the call's events have been read
        self._failed = asyncio.Event()  # the engine has

    async def run(self, protocol: str | None) -> None:
        """Until the client leaves, the engine fails, or the server stops."""
        loop, descriptor = asyncio.get_running_loop(), self._call.events.fileno()
        try:
            await self._websocket.accept(protocol)
            self._send("session.created", session=self._session.as_json())
            loop.add_reader(descriptor, self._drain)
            async with asyncio.TaskGroup() as group:
                jobs = self._outbox.write(), self._read(), self._close_when_failed(), self._close_when_stopping()
                tasks = [group.create_task(job) for job in jobs]
                await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
                for task in tasks:
                    task.cancel()
        finally:
            loop.remove_reader(descriptor)
            loop.run_in_executor(None, self._call.close)

    async def _read(self) -> None:
        with suppress(RequestCancelledError):  # the client has left
            while (message := await self._websocket.receive())["type"] == "websocket.receive":
                await self._take(message)
                await self._outbox.wait_for_room()

    async def _take(self, message: Message) -> None:
        """An event may be large, so its text is let go once it is parsed, and all of it before the next comes."""
        event: Any = None
        try:
            event = await read_json(message.pop("bytes", None) or message.pop("text", None) or "", lambda e: e, "event")
            await self._handle(event)
        except RequestCancelledError:
            raise
        except Exception as error:  # noqa: BLE001 (the client is told, and the call goes on)
            self._send_error(error, event.get("event_id") if isinstance(event, dict) else None)

    async def _close_when_failed(self) -> None:
        await self._failed.wait()
        await self._outbox.close(_INTERNAL_ERROR, "the engine has failed")

    async def _close_when_stopping(self) -> None:
        await self._service.stopping.wait()
        self._drain()
        while self._response:
            self._drained.clear()
            await self._drained.wait()
        await self._outbox.close(RESTARTING, str(server_stopping()))

    def _send_error(self, error: Exception, event_id: object = None) -> None:
        about = {"event_id": event_id if isinstance(event_id, str) else None}
        self._send("error", error=self._logged_error(error).body()["error"] | about)

    def _logged_error(self, error: Exception) -> ApiError:
        """Each code once a call, and never the message, which may quote the user."""
        told = as_api_error(error)
        if told.code not in self._logged:
            self._logged.add(told.code)
            address = self._websocket.client.host if self._websocket.client else "-"
            logger.warning("%s /v1/realtime error %d %s", address, told.status, told.code)
        return told

    async def _do(self, method: Callable[..., T], /, *arguments: Any, **named: Any) -> T:
        """What the call has told by the end goes out before this event's acknowledgement."""
        try:
            return await asyncio.to_thread(method, *arguments, **named)
        finally:
            self._drain()

    async def _handle(self, event: object) -> None:
        call, items = self._call, self._items
        match event.get("type") if isinstance(event, dict) else None:
            case "input_audio_buffer.append" if self._service.stopping.is_set():
                pass  # a new turn would cut off the last reply, and get no answer
            case "input_audio_buffer.append":
                audio, form = client.AudioAppend.model_validate(event).audio, self._session.audio.input.format
                await self._do(lambda: call.push_audio(audio_codec.decode(audio, form, "audio")))
            case "input_image_buffer.append":
                image = client.ImageAppend.model_validate(event).image
                await self._do(
                    lambda: call.push_frame(None if image is None else audio_codec.from_base64(image, "image"))
                )
            case "input_audio_buffer.commit":
                try:
                    await self._do(call.commit, reply=False)
                except runtime.InputError as error:
                    raise ApiError(400, str(error), "input_audio_buffer_commit_empty") from None
            case "input_audio_buffer.clear":
                await self._do(call.clear)
                self._send("input_audio_buffer.cleared")
            case "session.update":
                session = self._session.changed(client.SessionUpdate.model_validate(event).session)
                await self._do(call.update, **session.settings(self._service))
                self._session = session
                self._send("session.updated", session=session.as_json())
            case "conversation.item.create":
                await self._create_item(client.ItemCreate.model_validate(event))
            case "conversation.item.retrieve":
                name = client.AboutItem.model_validate(event).item_id
                self._send("conversation.item.retrieved", item=items.get(name, "item_retrieve_invalid_item_id"))
            case "conversation.item.delete":
                name = client.AboutItem.model_validate(event).item_id
                items.get(name, "item_delete_invalid_item_id")
                await self._do(call.remove, name)
                items.delete(name)
            case "conversation.item.truncate":
                cut = client.ItemTruncate.model_validate(event)
                items.get(cut.item_id, "item_truncate_invalid_item_id")
                items.set_transcript(cut.item_id, await self._do(call.truncate, cut.item_id, cut.audio_end_ms / 1000))
                self._send("conversation.item.truncated", **cut.given("item_id", "content_index", "audio_end_ms"))
            case "response.create":
                await self._create_response(client.ResponseCreate.model_validate(event))
            case "response.cancel":
                named = client.ResponseCancel.model_validate(event).response_id
                if not (self._response and named in (None, self._response.id) and await self._do(call.interrupt)):
                    raise ApiError(400, "there is no such response in progress", "response_cancel_not_active")
            case "ping":
                self._send("pong")
            case kind:
                raise invalid("type", f"{kind!r:.80} is not an event that this server takes")

    async def _create_item(self, event: client.ItemCreate) -> None:
        item, name = event.item, event.item.id or new_id("item")
        form, inputs = self._session.audio.input.format, self._service.input_options()
        await self._do(lambda: self._call.add(item.message(form), name=name, after=event.previous_item_id, **inputs))
        shown = item.as_json() | {"id": name}
        self._items.add(shown, event.previous_item_id)
        self._items.finish(shown)

    async def _create_response(self, event: client.ResponseCreate) -> None:
        if self._call.replying:
            raise ApiError(400, "a response is in progress", "conversation_already_has_active_response")
        if self._service.stopping.is_set():
            raise server_stopping()
        asked, name = event.response, new_id("item")
        session = self._session.changed(asked.changes())
        options = session.settings(self._service)
        history = None
        if asked.input is not None:
            history = await asyncio.to_thread(client.as_history, asked.input, session.audio.input.format)
            options |= self._service.input_options(session.cache_salt)
        remember = asked.conversation == "auto"
        self._asked[name] = _Asked(session, asked.metadata, self._items if remember else Items(lambda *_, **__: None))
        try:
            await self._do(self._call.respond, name=name, history=history, remember=remember, **options)
        finally:
            del self._asked[name]

    def _drain(self) -> None:
        try:
            while event := self._call.events.poll():
                if not (self._response and self._answer(self._response, event)):
                    self._tell(event)
        except EngineError as error:
            self._send_error(error)
            self._failed.set()
        self._drained.set()

    def _answer(self, response: Response, event: CallEvent) -> bool:
        """Whether the event is this response's."""
        match event:
            case runtime.TextDelta() | runtime.AudioChunk() | runtime.ToolCall():
                response.take(event)
                return True
            case runtime.Reply():
                self._service.metrics.observe(event)
                response.finish(event)
            case runtime.Interrupted():
                self._outbox.cancelled = response.id
                response.cancel(event)
            case runtime.Failed(response.item_id, error):
                response.fail(self._logged_error(error))
            case _:
                return False
        self._response = None
        return True

    def _tell(self, event: CallEvent) -> None:
        match event:
            case runtime.SpeechStarted(name, seconds):
                self._send("input_audio_buffer.speech_started", item_id=name, audio_start_ms=round(1000 * seconds))
            case runtime.SpeechStopped(name, seconds, last_word):
                times = {"audio_end_ms": round(1000 * seconds), "last_word_ms": round(1000 * last_word)}
                self._send("input_audio_buffer.speech_stopped", item_id=name, **times)
            case runtime.IdleTimeout(name, start, end):
                times = {"audio_start_ms": round(1000 * start), "audio_end_ms": round(1000 * end)}
                self._send("input_audio_buffer.timeout_triggered", item_id=name, **times)
            case runtime.TurnCommitted(name):
                self._send("input_audio_buffer.committed", item_id=name, previous_item_id=self._items.last)
                if self._session.type == "transcription":
                    self._items.forget_all()
                turn = {"id": name, "type": "message", "role": "user", "content": [{"type": "input_audio"}]}
                self._items.add(shown := client.Item.model_validate(turn).as_json())
                self._items.finish(shown)
            case runtime.ReplyStarted(name):
                asked = self._asked.get(name, _Asked(self._session, None, self._items))
                self._response = Response(event, *asked, self._send)
            case runtime.TurnTranscribed(name, transcript):
                self._service.metrics.count(transcript.usage)
                self._items.set_transcript(name, transcript.text)
                place, usage = {"item_id": name, "content_index": 0}, token_usage(transcript.usage) | {"type": "tokens"}
                self._send(f"{_TRANSCRIPTION}.completed", **place, transcript=transcript.text, usage=usage)
            case runtime.Failed(name, error):
                self._send(
                    f"{_TRANSCRIPTION}.failed", item_id=name, content_index=0, **self._logged_error(error).body()
                )
            case runtime.Trimmed(names):
                for name in names:
                    self._items.delete(name)
