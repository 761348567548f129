"""`/v1/responses`, with no stored state."""

from __future__ import annotations

import itertools
import secrets
import time
from collections.abc import AsyncGenerator, Iterator
from contextlib import aclosing
from dataclasses import dataclass, field

from fastapi import APIRouter, Request, Response

from runtime import Event, InputError, ReasoningDelta, Reply, TextDelta, ToolCall
from runtime.server.errors import ApiError, as_api_error
from runtime.server.json_sse import Json, event_stream, json_response, read_body, token_usage
from runtime.server.routes.replies import logprob_entries, reasoning_tokens, reply_events
from runtime.server.routes.responses_input import NO_STATE
from runtime.server.routes.responses_request import ResponsesRequest
from runtime.server.service import Service, service_of

router = APIRouter()


@router.post("/v1/responses")
async def respond(request: Request) -> Response:
    service = service_of(request)
    response = await read_body(request, lambda body: _Response(service, ResponsesRequest.model_validate(body)))
    return event_stream(response.streamed(), named=True) if response.is_streamed else await response.whole()


@router.api_route("/v1/responses/{stored:path}", methods=["GET", "POST", "DELETE"])
async def not_stored() -> Response:
    raise ApiError(404, NO_STATE, "not_found")


def _new_id(prefix: str) -> str:
    return f"{prefix}_{secrets.token_hex(16)}"


@dataclass
class _Passage:
    """An output item that is being written: the reasoning, or a message."""

    is_reasoning: bool
    id: str
    pieces: list[str] = field(default_factory=list)
    logprobs: list[Json] = field(default_factory=list)

    @property
    def part_type(self) -> str:
        return "reasoning_text" if self.is_reasoning else "output_text"

    def scored(self, logprobs: list[Json]) -> Json:
        return {} if self.is_reasoning else {"logprobs": logprobs}

    def part(self) -> Json:
        extras: Json = {} if self.is_reasoning else {"annotations": [], "logprobs": list(self.logprobs)}
        return {"type": self.part_type, "text": "".join(self.pieces)} | extras

    def item(self, status: str) -> Json:
        kind = {"type": "reasoning", "summary": []} if self.is_reasoning else {"type": "message", "role": "assistant"}
        return kind | {"id": self.id, "status": status, "content": [] if status == "in_progress" else [self.part()]}


class _Response:
    """Answers one request, as a stream of events or as the object that ends it."""

    def __init__(self, service: Service, asked: ResponsesRequest) -> None:
        self._service, self._question = service, asked.question()
        self.is_streamed = asked.stream
        header = {"id": _new_id("resp"), "object": "response", "created_at": int(time.time())}
        self._header = header | {"model": service.settings.model_name} | asked.echoed()
        self._output: list[Json] = []
        self._passage: _Passage | None = None
        self._numbers = itertools.count()
        self._reasoning_tokens = 0
        self._begun = False

    async def whole(self) -> Response:
        async for event in self._events():
            last = event
        return json_response(last["response"])

    async def streamed(self) -> AsyncGenerator[Json, None]:
        try:
            async with aclosing(self._events()) as events:
                async for event in events:
                    yield event
        except Exception as error:
            if not self._begun:
                raise
            body = as_api_error(error).body()  # the SDK raises for an event that holds this
            yield self._event("error", **body["error"] | body | {"type": "error"})
            failure = {"code": "server_error", "message": body["error"]["message"]}
            yield self._event("response.failed", response=self._object("failed", error=failure))

    async def _events(self) -> AsyncGenerator[Json, None]:
        """They begin with the model's first, so that a request that cannot start gets an error's status."""
        try:
            async with aclosing(reply_events(self._service, self._question)) as made:
                async for event in made:
                    if isinstance(event, Reply):
                        self._reasoning_tokens = await reasoning_tokens(self._service.omni, event)
                    for told in self._tell(event):
                        yield told
        except InputError as error:
            raise InputError(str(error).replace("response_format", "text.format", 1)) from None

    def _tell(self, event: Event) -> Iterator[Json]:
        if not self._begun:
            self._begun = True
            yield self._event("response.created", response=self._object("in_progress"))
            yield self._event("response.in_progress", response=self._object("in_progress"))
        match event:
            case TextDelta() | ReasoningDelta():
                yield from self._write(event)
            case ToolCall():
                yield from self._close("completed", before_call=True)
                yield from self._call(event)
            case Reply():
                yield from self._end(event)

    def _write(self, delta: TextDelta | ReasoningDelta) -> Iterator[Json]:
        is_reasoning = isinstance(delta, ReasoningDelta)
        if self._passage is None or self._passage.is_reasoning != is_reasoning:
            yield from self._close("completed")
            yield from self._open(is_reasoning)
        assert self._passage is not None
        passage, logprobs = self._passage, logprob_entries(delta.logprobs)
        passage.pieces.append(delta.text)
        passage.logprobs += logprobs
        yield self._part_event(passage, f"{passage.part_type}.delta", delta=delta.text, **passage.scored(logprobs))

    def _open(self, is_reasoning: bool) -> Iterator[Json]:
        self._passage = passage = _Passage(is_reasoning, _new_id("rs" if is_reasoning else "msg"))
        yield self._item_event("output_item.added", item=passage.item("in_progress"))
        yield self._part_event(passage, "content_part.added", part=passage.part())

    def _close(self, status: str, *, before_call: bool = False) -> Iterator[Json]:
        if (passage := self._passage) is None:
            return
        self._passage, part, item = None, passage.part(), passage.item(status)
        if before_call and not passage.is_reasoning:
            item["phase"] = "commentary"  # or clients would parse it as the answer
        scored = passage.scored(passage.logprobs)
        yield self._part_event(passage, f"{passage.part_type}.done", text=part["text"], **scored)
        yield self._part_event(passage, "content_part.done", part=part)
        yield self._item_event("output_item.done", item=item)
        self._output.append(item)

    def _call(self, call: ToolCall) -> Iterator[Json]:
        function, item_id = call.as_openai()["function"], _new_id("fc")
        item = {"type": "function_call", "id": item_id, "call_id": call.id, "status": "completed"} | function
        yield self._item_event("output_item.added", item=item | {"status": "in_progress", "arguments": ""})
        yield self._item_event("function_call_arguments.delta", item_id=item_id, delta=function["arguments"])
        yield self._item_event("function_call_arguments.done", item_id=item_id, **function)
        yield self._item_event("output_item.done", item=item)
        self._output.append(item)

    def _end(self, reply: Reply) -> Iterator[Json]:
        ending: Json
        if reply.text_finish_reason == "length":
            status, ending = "incomplete", {"incomplete_details": {"reason": "max_output_tokens"}}
        else:
            status, ending = "completed", {"completed_at": int(time.time())}
        if status == "completed" and not (reply.text or reply.tool_calls):  # an agent that gets neither asks again
            yield from self._close(status)
            yield from self._open(is_reasoning=False)
        yield from self._close(status)
        yield self._event(f"response.{status}", response=self._object(status, usage=self._usage(reply), **ending))

    def _usage(self, reply: Reply) -> Json:
        cached = reply.usage.cached_tokens
        return token_usage(reply.usage) | {
            "input_tokens_details": {"cached_tokens": cached, "cache_write_tokens": reply.usage.prompt_tokens - cached},
            "output_tokens_details": {"reasoning_tokens": self._reasoning_tokens},
        }

    def _object(self, status: str, **fields: object) -> Json:
        unset = dict.fromkeys(("error", "incomplete_details", "usage"))
        return self._header | unset | {"status": status, "output": list(self._output)} | fields

    def _event(self, name: str, /, **fields: object) -> Json:
        return {"type": name, "sequence_number": next(self._numbers)} | fields

    def _item_event(self, name: str, /, **fields: object) -> Json:
        return self._event(f"response.{name}", output_index=len(self._output), **fields)

    def _part_event(self, passage: _Passage, name: str, /, **fields: object) -> Json:
        return self._item_event(name, item_id=passage.id, content_index=0, **fields)
