"""One reply as the protocol's events."""

from __future__ import annotations

from dataclasses import asdict

from runtime import AudioChunk, Interrupted, Reply, ReplyStarted, TextDelta, ToolCall
from runtime.server.errors import ApiError
from runtime.server.json_sse import Json, token_usage
from runtime.server.realtime import audio_codec
from runtime.server.realtime.items import Items, Send
from runtime.server.realtime.outbox import AUDIO_DELTA
from runtime.server.realtime.session import Session


class Response:
    """Sends one reply's events, from `response.created` to `response.done`."""

    def __init__(
        self, started: ReplyStarted, session: Session, metadata: Json | None, items: Items, send: Send
    ) -> None:
        self.id, self.item_id = started.id.replace("item", "resp", 1), started.id
        self._head_start, self._speaks, self._items, self._send = started.head_start, session.speaks, items, send
        self._encoder = audio_codec.Encoder(session.audio.output.format)
        self._output: list[Json] = []
        self._texts: list[str] = []
        self._place: Json = {}  # of the message's one part, once it has begun
        self._fixed = {
            "id": self.id,
            "object": "realtime.response",
            "output_modalities": ["audio" if session.speaks else "text"],
            "max_output_tokens": session.max_output_tokens,
            "audio": {"output": session.audio.output.model_dump(exclude_none=True, exclude={"speed"})},
            "metadata": metadata,
        }
        send("response.created", response=self._fixed | {"status": "in_progress", "output": []})

    def take(self, event: TextDelta | AudioChunk | ToolCall) -> None:
        if isinstance(event, ToolCall):
            self._call(event)
            return
        if not self._place:
            index = self._open({"id": self.item_id, "type": "message", "role": "assistant", "content": []})
            self._place = {"response_id": self.id, "item_id": self.item_id, "output_index": index, "content_index": 0}
            self._send("response.content_part.added", **self._place, part=self._part(""))
        if isinstance(event, TextDelta):
            self._texts.append(event.text)
            self._send(f"{self._text_events}.delta", **self._place, delta=event.text)
        elif audio := self._encoder.push(event.samples):
            self._send(AUDIO_DELTA, **self._place, delta=audio)

    def finish(self, reply: Reply) -> None:
        if self._place and (audio := self._encoder.finish()):
            self._send(AUDIO_DELTA, **self._place, delta=audio)
        used = reply.usage
        media = {"audio_tokens": used.audio_tokens, "image_tokens": used.image_tokens + used.video_tokens}
        details = media | {"text_tokens": used.prompt_tokens - sum(media.values()), "cached_tokens": used.cached_tokens}
        usage = token_usage(used) | {
            "input_token_details": details,
            "output_token_details": {"text_tokens": used.completion_tokens},
        }
        cut = reply.text_finish_reason == "length" or reply.audio_finish_reason not in ("stop", None)
        self._end(
            {"type": "incomplete", "reason": "max_output_tokens"} if cut else {"type": "completed"},
            usage=usage,
            text_finish_reason=reply.text_finish_reason,
            audio_finish_reason=reply.audio_finish_reason,
            timings=asdict(reply.timings) | {"head_start": self._head_start},
        )

    def cancel(self, event: Interrupted) -> None:
        self._end({"type": "cancelled", "reason": "turn_detected" if event.by_speech else "client_cancelled"})
        if self._speaks:
            self._items.set_transcript(self.item_id, event.text)

    def fail(self, error: ApiError) -> None:
        self._end({"type": "failed", "error": error.body()["error"]})

    @property
    def _text_events(self) -> str:
        return "response.output_audio_transcript" if self._speaks else "response.output_text"

    def _words(self, text: str) -> Json:
        return {"transcript" if self._speaks else "text": text}

    def _part(self, text: str, prefix: str = "") -> Json:
        return {"type": prefix + ("audio" if self._speaks else "text")} | self._words(text)

    def _call(self, call: ToolCall) -> None:
        function = call.as_openai()["function"]
        index = self._open(
            {"id": call.id, "type": "function_call", "call_id": call.id, "name": call.name, "arguments": ""}
        )
        place = {"response_id": self.id, "item_id": call.id, "output_index": index, "call_id": call.id}
        self._send("response.function_call_arguments.delta", **place, delta=function["arguments"])
        self._send("response.function_call_arguments.done", **place, **function)
        self._close(index, function | {"status": "completed"})

    def _open(self, item: Json) -> int:
        self._output.append(item := item | {"object": "realtime.item", "status": "in_progress"})
        self._send("response.output_item.added", response_id=self.id, output_index=len(self._output) - 1, item=item)
        self._items.add(item)
        return len(self._output) - 1

    def _close(self, index: int, changes: Json) -> None:
        self._output[index] = item = self._output[index] | changes
        self._items.finish(item)
        self._send("response.output_item.done", response_id=self.id, output_index=index, item=item)

    def _end(self, details: Json, **more: object) -> None:
        status, text = details["type"], "".join(self._texts)
        if self._place:
            if self._speaks:
                self._send("response.output_audio.done", **self._place)
            self._send(f"{self._text_events}.done", **self._place, **self._words(text))
            self._send("response.content_part.done", **self._place, part=self._part(text))
            state = status if status == "completed" else "incomplete"
            self._close(self._place["output_index"], {"status": state, "content": [self._part(text, "output_")]})
        ending = {"status": status, "status_details": None if status == "completed" else details}
        self._send("response.done", response=self._fixed | ending | {"output": self._output} | more)
