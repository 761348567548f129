"""Runs a reply for chat completions and for responses, and counts and scores it as both report it."""

from __future__ import annotations

import asyncio
import re
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing
from dataclasses import dataclass

from runtime import Event, InputError, Logprob, Omni, ReasoningDelta, Reply
from runtime.server.context import paced
from runtime.server.errors import invalid
from runtime.server.json_sse import Json
from runtime.server.routes.reply_request import Turn
from runtime.server.service import Service

LEAST_LOGPROB = -9999.0  # JSON has no infinity
_MESSAGE = re.compile(r"^messages\[(\d+)\]")


@dataclass(frozen=True)
class Question:
    """A request in the Python API's terms."""

    turns: list[Turn]
    options: Json
    reasoning_wish: tuple[str, bool] | None  # the field that has one, and whether the model must reason


async def reply_events(service: Service, question: Question) -> AsyncGenerator[Event, None]:
    """A checkpoint does not say whether it reasons, so its first event is what shows it.

    The template can close the reasoning but not open it. For an effort of "none" it is closed only once the model is
    seen to reason, since that would also change the prompt of a model that never does.
    """
    param, wanted = question.reasoning_wish or ("", None)
    attempts = [question.options]
    if wanted is False and "enable_thinking" not in question.options:
        attempts.append(question.options | {"enable_thinking": False})
    for options in attempts:
        async with aclosing(_stream(service, question.turns, options)) as events:
            first = await anext(events)
            if wanted in (None, isinstance(first, ReasoningDelta)):
                yield first
                async for event in events:
                    yield event
                return
    if wanted:
        raise invalid(param, "this model does not reason; leave it out, or serve the Thinking checkpoint")
    raise invalid(param, "this model always reasons; leave it out")


async def _stream(service: Service, turns: list[Turn], options: Json) -> AsyncGenerator[Event, None]:
    try:
        async with aclosing(service.stream([turn.message for turn in turns], **options)) as events:
            async for event in events:
                yield event
    except InputError as error:
        raise InputError(_MESSAGE.sub(lambda found: turns[int(found[1])].param, str(error))) from None


async def reasoning_tokens(omni: Omni, reply: Reply) -> int:
    ids = await asyncio.to_thread(omni.tokenizer.encode, reply.reasoning) if reply.reasoning else []
    return min(len(ids), reply.usage.completion_tokens)


def logprob_entries(tokens: Sequence[Logprob] | None) -> list[Json]:
    def entry(token: Logprob) -> Json:
        return {"token": token.text, "bytes": list(token.utf8), "logprob": max(token.logprob, LEAST_LOGPROB)}

    return [entry(token) | {"top_logprobs": list(map(entry, token.top))} for token in paced(tokens or ())]
