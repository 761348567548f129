"""The model as routes use it: blocking work on bounded threads, strict inputs, and every reply measured."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncGenerator, Callable, Mapping, Sequence
from concurrent.futures import Future
from enum import IntEnum
from functools import partial
from typing import Any, TypeVar

import numpy as np
from starlette.requests import HTTPConnection

from runtime import AUDIO_FORMATS, Event, Events, Limits, Omni, Reply, Segment, Transcript, encode_audio
from runtime.server.audio_ids import AudioIds
from runtime.server.client_secrets import ClientSecrets
from runtime.server.context import CURRENT
from runtime.server.errors import invalid
from runtime.server.fetching import Fetcher
from runtime.server.metrics import Metrics
from runtime.server.pacing import PacedExecutor
from runtime.server.settings import Settings

T = TypeVar("T")

_WARM_UP_SAMPLES = 24_000  # a second
_WARM_UP_PICTURE = b"P5 1 1 255 \0"  # one black pixel
_MANY_MEDIA = 256


class _Work(IntEnum):
    """What preparing a request takes, from the least. Each has its own threads, and so never waits for a heavier."""

    TEXT = 0
    SOUND = 1
    PICTURES = 2
    SLOW = 3  # videos, URLs, very long text and very many media


class _Threads:
    """A thread pool. Jobs wait here and not in the executor's queue, which would hold media after a client left."""

    def __init__(self, count: int, name: str, *, background: bool = False) -> None:
        self._executor = PacedExecutor(count, name, background=background)
        self._free = asyncio.Semaphore(count)

    async def start(self, job: Callable[[], T]) -> Future[T]:
        await self._free.acquire()
        running = self._executor.submit(job)
        asyncio.wrap_future(running).add_done_callback(self._release)
        return running

    def _release(self, ended: asyncio.Future[Any]) -> None:
        self._free.release()
        ended.cancel()  # its error is the request's to report, not asyncio's


class Service:
    """What all routes share: the model, its thread pools, the server's limits and the metrics."""

    def __init__(self, omni: Omni, settings: Settings) -> None:
        self.omni, self.settings = omni, settings
        self.metrics = Metrics(omni)
        self.audio_ids = AudioIds()
        self.client_secrets = ClientSecrets(settings.api_keys)
        self.calls = 0  # open on /v1/realtime
        self.metrics.open_calls.set_function(lambda: self.calls)
        self.stopping = asyncio.Event()  # calls then end, each after its reply
        # Text takes little memory, so each request has a thread, and pacing lets the short pass the long.
        counts = dict.fromkeys(_Work, settings.decode_threads) | {_Work.TEXT: settings.max_requests}
        self._preparing = {work: _Threads(count, f"omni-{work.name.lower()}") for work, count in counts.items()}
        self._transcribing = _Threads(settings.transcription_threads, "omni-transcribe", background=True)

    def input_options(self, cache_salt: str | None = None) -> dict[str, Any]:
        """What every call that takes a client's messages or media must be given. `cache_salt` is the client's own."""
        context = CURRENT.get()
        return {
            "fetch": Fetcher(self.settings, cancellation=context.cancellation),
            "limits": Limits(bytes=self.settings.max_media_bytes),
            "cancellation": context.cancellation,
            "cache_salt": context.cache_salt(cache_salt),
        }

    def stream(self, messages: Sequence[Mapping[str, Any]], **options: Any) -> AsyncGenerator[Event, None]:
        options = self._bounded(options) | self.input_options(options.get("cache_salt"))
        work = _Work.SLOW if CURRENT.get().has_long_text else _work_for(messages)
        return self._events(work, partial(self.omni.stream, messages, **options))

    def speak(self, text: str, **options: Any) -> AsyncGenerator[Event, None]:
        options = self._bounded(options) | {"cache_salt": CURRENT.get().cache_salt(options.get("cache_salt"))}
        return self._events(_Work.TEXT, partial(self.omni.speak, text, **options))

    async def _events(self, work: _Work, start: Callable[[], Events]) -> AsyncGenerator[Event, None]:
        starting = await self._preparing[work].start(start)
        try:
            async for event in await asyncio.wrap_future(starting):
                yield self._measured(event)
        finally:
            starting.add_done_callback(_close)  # decoding stops only at its next step, so this may come later

    async def transcribe(self, audio: object, **options: Any) -> AsyncGenerator[Segment | Transcript, None]:
        """Each segment, and last the whole."""
        segments: asyncio.Queue[Segment | None] = asyncio.Queue()
        loop = asyncio.get_running_loop()

        def post(segment: Segment) -> None:
            loop.call_soon_threadsafe(segments.put_nowait, segment)

        options |= self.input_options(options.get("cache_salt")) | {"progress": False, "on_segment": post}
        work = asyncio.wrap_future(await self._transcribing.start(partial(self.omni.transcribe, audio, **options)))
        work.add_done_callback(lambda _: segments.put_nowait(None))
        try:
            while segment := await segments.get():
                yield segment
            self.metrics.count(work.result().usage)
            yield work.result()
        finally:
            work.cancel()

    def warm_up(self) -> None:
        """Whatever is imported or loaded on first use, so that the first client does not wait for it."""
        silence = np.zeros(_WARM_UP_SAMPLES, np.float32)
        files = {name: encode_audio(silence, name) for name in AUDIO_FORMATS}
        if self.omni.speech_only:
            self.omni.speak("Ready.", max_audio_seconds=0.1).reply()
        else:
            question = [{"role": "user", "content": [{"type": "audio", "audio": files["mp3"]}]}]
            self.omni.chat(question, max_tokens=2, max_audio_seconds=0.1)
            if self.omni.config.sees:
                self.omni.count_tokens([{"role": "user", "content": [{"type": "image", "image": _WARM_UP_PICTURE}]}])
            self.omni.transcribe(files["wav"], progress=False)
            self.omni.live().close()  # loads the turn model

    def _bounded(self, options: dict[str, Any]) -> dict[str, Any]:
        """A reply's samples are held until it ends."""
        most = self.settings.max_audio_seconds
        if options.get("min_audio_seconds", 0) > most:
            raise invalid("min_audio_seconds", f"this server's limit is {most:g}")
        return options | {"max_audio_seconds": min(most, options.get("max_audio_seconds", most))}

    def _measured(self, event: Event) -> Event:
        if isinstance(event, Reply):
            self.metrics.observe(event)
        return event


def service_of(connection: HTTPConnection) -> Service:
    service: Service = connection.app.state.service
    return service


def _work_for(messages: Sequence[Mapping[str, Any]]) -> _Work:
    """The messages have not been checked yet. It looks no deeper than a medium can stand."""
    work, media = _Work.TEXT, 0
    contents = (message.get("content") for message in messages)
    for part in (part for content in contents if isinstance(content, list) for part in content):
        if isinstance(part, dict) and not isinstance(part.get("text"), str):
            if (media := media + 1) > _MANY_MEDIA:
                return _Work.SLOW
            work = max(work, _work_for_medium(part))
    return work


def _work_for_medium(part: dict[str, Any]) -> _Work:
    names = [name for name in (*part, part.get("type")) if isinstance(name, str)]
    wrapped = [inner for value in part.values() if isinstance(value, dict) for inner in value.values()]
    starts = [value[:8].lower() for value in (*part.values(), *wrapped) if isinstance(value, str)]
    if any(start.startswith(("http://", "https://")) for start in starts):
        return _Work.SLOW
    if any(name.startswith("video") for name in names):
        return _Work.SLOW
    return _Work.PICTURES if any(name.startswith("image") for name in names) else _Work.SOUND


def _close(starting: Future[Events]) -> None:
    if not starting.cancelled() and starting.exception() is None:
        starting.result().close()
