"""The lines of a file in OpenAI's batch format, each answered by the code of its route."""

from __future__ import annotations

import asyncio
import random
from collections.abc import AsyncGenerator, Callable, Generator, Mapping, Sequence
from contextlib import closing
from typing import Any, Literal

from pydantic_core import from_json

from runtime import Cancellation, Event, Omni
from runtime.server.audio_ids import AudioIds
from runtime.server.context import serving_request
from runtime.server.errors import invalid
from runtime.server.json_sse import Fields, Json
from runtime.server.routes.chat import Completion
from runtime.server.routes.chat_request import ChatRequest
from runtime.server.service import Service
from runtime.server.settings import Settings

Run = Callable[[Sequence[Mapping[str, Any]], Json], Generator[Event, None, None]]


class _Line(Fields):
    """One request of the file."""

    custom_id: str
    method: Literal["POST"]
    url: Literal["/v1/chat/completions"]
    body: Json


class _LineService(Service):
    """What the chat route needs, for one line. The line has a thread and an event loop to itself, so this may block."""

    def __init__(self, omni: Omni, settings: Settings, run: Run, seed: str) -> None:
        self.omni, self.settings, self.audio_ids = omni, settings, AudioIds()
        self._run, self._seeds = run, random.Random(seed)

    async def stream(self, messages: Sequence[Mapping[str, Any]], **options: Any) -> AsyncGenerator[Event, None]:
        options = self._bounded(options) | self.input_options(options.get("cache_salt"))
        with closing(self._run(messages, {"seed": self._seeds.getrandbits(63)} | options)) as events:
            for event in events:
                yield event


def complete(
    line: object, omni: Omni, settings: Settings, run: Run, cancellation: Cancellation, seed: str
) -> tuple[Json, str]:
    """The response's body and its speech's format, or the route's error. `seed` serves a request that has none."""
    asked = ChatRequest.model_validate(_Line.model_validate(line).body)
    if asked.stream:
        raise invalid("stream", "a batch has whole replies; leave it out")
    with serving_request() as context, cancellation.calling(context.cancellation.cancel):
        response = asyncio.run(Completion(_LineService(omni, settings, run, seed), asked).whole())
    return from_json(bytes(response.body)), asked.audio.format
