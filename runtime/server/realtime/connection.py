"""One client's call: its events become the call's methods, and the call's events become the protocol's."""

from __future__ import annotations

import asyncio
import secrets
from collections.abc import Callable
from contextlib import suppress
from typing import Any, Self, TypeVar

from pydantic_core import to_json
from starlette.websockets import WebSocket, WebSocketDisconnect

import runtime
from runtime import Call, CallEvent, EngineError
from runtime.server.errors import ApiError, as_api_error, invalid
from runtime.server.json_sse import Json, parse_json, token_usage
from runtime.server.realtime import audio_codec
from runtime.server.realtime import client_events as client
from runtime.server.realtime.items import Items
from runtime.server.realtime.response import AUDIO_DELTA, Response
from runtime.server.realtime.session import Session
from runtime.server.service import Service

T = TypeVar("T")

_BACKLOG = 1024  # unsent events at which the client's own are no longer read
_TRANSCRIPTION = "conversation.item.input_audio_transcription"


def _item_id() -> str:
    return f"item_{secrets.token_hex(12)}"


class Connection:
    """Joins one WebSocket to one `Call`. A bad event gets an error event, and the call goes on."""

    def __init__(self, websocket: WebSocket, service: Service, session: Session, call: Call) -> None:
        self._websocket, self._service, self._session, self._call = websocket, service, session, call
        self._outgoing: asyncio.Queue[Json] = asyncio.Queue()
        self._items = Items(self._send)
        self._response: Response | None = None
        self._cancelled = ""  # the last response that was
        self._asked: dict[str, tuple[Session, Json | None]] = {}  # by the reply's id, until it starts

    @classmethod
    async def open(cls, websocket: WebSocket, service: Service) -> Self:
        session = Session.model_validate(
            {
                "id": f"sess_{secrets.token_hex(12)}",
                "model": service.settings.model_name,
                "output_modalities": ["audio" if service.omni.voices else "text"],
                "audio": {"input": {"turn_detection": {}}},
            }
        )
        call = await asyncio.to_thread(service.omni.live, **session.settings(service), **service.input_options())
        return cls(websocket, service, session, call)

    async def run(self, protocol: str | None) -> None:
        loop, descriptor = asyncio.get_running_loop(), self._call.events.fileno()
        loop.add_reader(descriptor, self._drain)
        try:
            await self._websocket.accept(protocol)
            self._send("session.created", session=self._session.as_json())
            async with asyncio.TaskGroup() as tasks:
                writer = tasks.create_task(self._write())
                await self._read()
                writer.cancel()
        finally:
            loop.remove_reader(descriptor)
            loop.run_in_executor(None, self._call.close)

    async def _read(self) -> None:
        while (message := await self._websocket.receive())["type"] == "websocket.receive":
            event: Any = None
            try:
                event = await parse_json(message.get("bytes") or (message.get("text") or "").encode(), "event")
                await self._handle(event)
            except Exception as error:  # noqa: BLE001 (the client is told, and the call goes on)
                named = event.get("event_id") if isinstance(event, dict) else None
                about = {"event_id": named if isinstance(named, str) else None}
                self._send("error", error=as_api_error(error).body()["error"] | about)
                if isinstance(error, EngineError):
                    await self._outgoing.join()
                    return await self._websocket.close(1011)
            if self._outgoing.qsize() > _BACKLOG:
                await self._outgoing.join()
        return None

    async def _write(self) -> None:
        while True:
            event = await self._outgoing.get()
            if not (event["type"] == AUDIO_DELTA and event["response_id"] == self._cancelled):
                with suppress(WebSocketDisconnect, RuntimeError):  # the reader learns of it too
                    await self._websocket.send_text(to_json(event).decode())
            self._outgoing.task_done()

    def _send(self, kind: str, /, **fields: object) -> None:
        self._outgoing.put_nowait({"type": kind, "event_id": f"event_{secrets.token_hex(12)}", **fields})

    async def _do(self, method: Callable[..., T], /, *arguments: Any, **named: Any) -> T:
        """What the call has told by the end goes out before this event's acknowledgement."""
        try:
            return await asyncio.to_thread(method, *arguments, **named)
        finally:
            self._drain()

    async def _handle(self, event: object) -> None:
        call, items = self._call, self._items
        match event.get("type") if isinstance(event, dict) else None:
            case "input_audio_buffer.append":
                form = self._session.audio.input.format.type
                await self._do(
                    call.push_audio, audio_codec.decode(client.AudioAppend.model_validate(event).audio, form, "audio")
                )
            case "input_image_buffer.append":
                image = client.ImageAppend.model_validate(event).image
                await self._do(call.push_frame, None if image is None else audio_codec.from_base64(image, "image"))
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
            case kind:
                raise invalid("type", f"{kind!r:.80} is not an event that this server takes")

    async def _create_item(self, event: client.ItemCreate) -> None:
        item, name = event.item, event.item.id or _item_id()
        message, inputs = item.message(self._session.audio.input.format.type), self._service.input_options()
        await self._do(self._call.add, message, name=name, after=event.previous_item_id, **inputs)
        shown = item.as_json() | {"id": name}
        self._items.add(shown, event.previous_item_id)
        self._items.finish(shown)

    async def _create_response(self, event: client.ResponseCreate) -> None:
        if self._call.replying:
            raise ApiError(400, "a response is in progress", "conversation_already_has_active_response")
        session, name = self._session.changed(event.response.changes()), _item_id()
        self._asked[name] = session, event.response.metadata
        try:
            await self._do(self._call.respond, name=name, **session.settings(self._service))
        finally:
            del self._asked[name]

    def _drain(self) -> None:
        while event := self._call.events.poll():
            if self._response and self._answer(self._response, event):
                continue
            self._tell(event)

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
                self._cancelled = response.id
                response.cancel(event)
            case runtime.Failed(response.item_id, error):
                response.fail(as_api_error(error))
            case _:
                return False
        self._response = None
        return True

    def _tell(self, event: CallEvent) -> None:
        match event:
            case runtime.SpeechStarted(name, seconds):
                self._send("input_audio_buffer.speech_started", item_id=name, audio_start_ms=round(1000 * seconds))
            case runtime.SpeechStopped(name, seconds):
                self._send("input_audio_buffer.speech_stopped", item_id=name, audio_end_ms=round(1000 * seconds))
            case runtime.TurnCommitted(name):
                self._send("input_audio_buffer.committed", item_id=name, previous_item_id=self._items.last)
                turn = {"id": name, "type": "message", "role": "user", "content": [{"type": "input_audio"}]}
                self._items.add(shown := client.Item.model_validate(turn).as_json())
                self._items.finish(shown)
            case runtime.ReplyStarted(name):
                session, metadata = self._asked.get(name, (self._session, None))
                self._response = Response(event, session, metadata, self._items, self._send)
            case runtime.TurnTranscribed(name, transcript):
                self._service.metrics.count(transcript.usage)
                self._items.set_transcript(name, transcript.text)
                place, usage = {"item_id": name, "content_index": 0}, token_usage(transcript.usage) | {"type": "tokens"}
                self._send(f"{_TRANSCRIPTION}.completed", **place, transcript=transcript.text, usage=usage)
            case runtime.Failed(name, error):
                self._send(f"{_TRANSCRIPTION}.failed", item_id=name, content_index=0, **as_api_error(error).body())
            case runtime.Trimmed(names):
                for name in names:
                    self._items.delete(name)
