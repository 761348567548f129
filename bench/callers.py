"""Many callers at once, each with a simulated player, against the engine in this process or against a server."""

from __future__ import annotations

import asyncio
import contextlib
import itertools
import statistics
import time
from collections import Counter
from collections.abc import AsyncGenerator, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import aiohttp
import numpy as np
from numpy.typing import NDArray

from bench import report, workload
from bench.player import Player
from bench.report import Json
from bench.servers import TEMPERATURE, ServerError
from bench.workload import FRAME_SECONDS, Lengths
from runtime import AudioChunk, BusyError, Omni
from runtime.models.config import Code2WavConfig


class Target(Protocol):
    def prepare(self, questions: Sequence[NDArray[np.float32]], reply: Json, lengths: Lengths, seed: int) -> Any: ...

    def packets(self, request: Any, /) -> AsyncGenerator[float, None]: ...


@dataclass(frozen=True)
class InProcess:
    omni: Omni

    def prepare(self, questions: Sequence[NDArray[np.float32]], reply: Json, lengths: Lengths, seed: int) -> Json:
        messages = workload.conversation([{"type": "audio", "audio": question} for question in questions], reply)
        return {"messages": messages, "temperature": TEMPERATURE, "seed": seed} | lengths.options()

    async def packets(self, request: Json) -> AsyncGenerator[float, None]:
        async with contextlib.aclosing(self.omni.astream(**request)) as events:
            async for event in events:
                if isinstance(event, AudioChunk):
                    yield len(event.samples) / Code2WavConfig.sample_rate


class Level(NamedTuple):
    """Callers who each ask again when they have their reply, or else Poisson arrivals."""

    callers: int = 0
    rate: float = 0.0  # conversations a second
    listen: bool = False  # callers hear a reply to its end before they ask again

    def __str__(self) -> str:
        return (
            f"{self.callers} {'listening' if self.listen else 'at once'}" if self.callers else f"{self.rate:g} a second"
        )


@dataclass(frozen=True)
class Workload:
    """A request for each seed. Every `turns` of them are a conversation, which sends its history again each time."""

    question_seconds: float
    lengths: Lengths
    vary: float = 0.0
    turns: int = 1

    def requests(self, target: Target, seeds: range) -> Iterator[Any]:
        reply, questions = workload.made_up_reply(self.lengths.tokens), list[NDArray[np.float32]]()
        for seed in seeds:
            questions = [*questions[: len(questions) % self.turns], workload.babble(self.question_seconds, seed)]
            yield target.prepare(questions, reply, self.lengths.varied(self.vary, seed), seed)


async def call(target: Target, request: Any) -> Player | str:
    """The reply as it was played, or what went wrong."""
    player = Player(time.monotonic())
    try:
        async for seconds in target.packets(request):
            player.receive(time.monotonic(), seconds)
    except (BusyError, ServerError, aiohttp.ClientError, TimeoutError) as error:
        return f"{type(error).__name__}: {error}"
    return player if player.speech else "the reply had no speech"


async def run(target: Target, work: Workload, level: Level, seeds: range) -> Json:
    requests = list(work.requests(target, seeds))  # made before the clock starts
    conversations = [requests[first : first + work.turns] for first in range(0, len(requests), work.turns)]
    calls: list[Player | str] = []
    began = ended = time.monotonic()

    async def caller(delay: float, mine: Iterator[list[Any]]) -> None:
        nonlocal ended
        await asyncio.sleep(delay)
        for request in itertools.chain.from_iterable(mine):
            calls.append(outcome := await call(target, request))
            ended = time.monotonic()
            if level.listen and isinstance(outcome, Player):
                await asyncio.sleep(outcome.dry_at - ended)

    if level.callers:
        stagger = level.listen * work.lengths.frames * FRAME_SECONDS / level.callers
        untaken = iter(conversations)
        await asyncio.gather(*(caller(index * stagger, untaken) for index in range(level.callers)))
    else:
        delays = np.random.default_rng(seeds.start).exponential(1 / level.rate, len(conversations)).cumsum()
        await asyncio.gather(*(caller(delay, iter([one])) for delay, one in zip(delays, conversations, strict=True)))
    return summary(calls, ended - began)


def summary(calls: Sequence[Player | str], seconds: float) -> Json:
    players = [outcome for outcome in calls if isinstance(outcome, Player)]
    errors = Counter(outcome for outcome in calls if isinstance(outcome, str))
    result: Json = {"requests": len(calls), "errors": dict(errors), "seconds": seconds}
    if players:
        result |= {
            "first_audio_ms": report.spread([1000 * (player.first_audio or 0.0) for player in players]),
            "first_packet_ms": 1000 * statistics.median(player.first_packet for player in players),
            "speech_per_second": sum(player.speech for player in players) / seconds,
            "reply_seconds": statistics.fmean(player.speech for player in players),
            "replies_with_gaps": sum(player.gaps > 0 for player in players),
            "gap_seconds": sum(player.silence for player in players),
        }
    return result
