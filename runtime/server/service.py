"""The model as routes use it: blocking work on bounded threads, strict inputs, and every reply measured."""

from __future__ import annotations

import asyncio
import threading
from collections.abc import AsyncGenerator, Callable, Mapping, Sequence
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from functools import partial
from typing import Any, TypeVar

import numpy as np
from starlette.requests import HTTPConnection

from runtime import AUDIO_FORMATS, Event, Events, Limits, Omni, Reply, Segment, Transcript, encode_audio
from runtime.server.audio_ids import AudioIds
from runtime.server.client_secrets import ClientSecrets
from runtime.server.errors import invalid
from runtime.server.fetching import Fetcher
from runtime.server.metrics import Metrics
from runtime.server.settings import Settings

T = TypeVar("T")

_WARM_UP_SAMPLES = 24_000  # a second


class _Threads:
    """A thread pool. Jobs wait here and not in the executor's queue, which would hold media after a client left."""

    def __init__(self, count: int, name: str) -> None:
        self._executor, self._free = ThreadPoolExecutor(count, name), asyncio.Semaphore(count)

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
        self._quick = _Threads(settings.decode_threads, "omni-decode")
        self._slow = _Threads(settings.decode_threads, "omni-decode-slow")
        self._transcribing = _Threads(settings.transcription_threads, "omni-transcribe")

    def input_options(self) -> dict[str, Any]:
        """What every call that takes a client's media must be given."""
        return {"fetch": Fetcher(self.settings), "limits": Limits(bytes=self.settings.max_media_bytes)}

    async def stream(self, messages: Sequence[Mapping[str, Any]], **options: Any) -> AsyncGenerator[Event, None]:
        """Videos and URLs have threads of their own, so that a spoken question never waits behind them."""
        pool = self._slow if any(_is_slow(message.get("content")) for message in messages) else self._quick
        starting = await pool.start(
            partial(self.omni.stream, messages, **self._bounded(options), **self.input_options())
        )
        try:
            async for event in await asyncio.wrap_future(starting):
                yield self._measured(event)
        finally:
            starting.add_done_callback(_close)  # decoding cannot be interrupted, so this may come later

    async def speak(self, text: str, **options: Any) -> AsyncGenerator[Event, None]:
        with self.omni.speak(text, **self._bounded(options)) as events:
            async for event in events:
                yield self._measured(event)

    async def transcribe(self, audio: object, **options: Any) -> AsyncGenerator[Segment | Transcript, None]:
        """Each segment, and last the whole. Closing it ends the work at the next segment."""
        loop, abandoned = asyncio.get_running_loop(), threading.Event()
        segments: asyncio.Queue[Segment | None] = asyncio.Queue()

        def post(segment: Segment) -> None:
            if abandoned.is_set():
                raise CancelledError
            loop.call_soon_threadsafe(segments.put_nowait, segment)

        options |= self.input_options() | {"progress": False, "on_segment": post}
        work = asyncio.wrap_future(await self._transcribing.start(partial(self.omni.transcribe, audio, **options)))
        work.add_done_callback(lambda _: segments.put_nowait(None))
        try:
            while segment := await segments.get():
                yield segment
            self.metrics.count(work.result().usage)
            yield work.result()
        finally:
            abandoned.set()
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


def _is_slow(content: object) -> bool:
    if isinstance(content, Mapping):
        return any(key.startswith("video") or (key != "text" and _is_slow(value)) for key, value in content.items())
    if isinstance(content, list):
        return any(_is_slow(part) for part in content if isinstance(part, Mapping))
    return isinstance(content, str) and content[:8].lower().startswith(("http://", "https://"))


def _close(starting: Future[Events]) -> None:
    if not starting.cancelled() and starting.exception() is None:
        starting.result().close()
