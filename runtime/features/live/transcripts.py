"""Transcripts of a call's turns, made one at a time and after each reply has begun."""

from __future__ import annotations

import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

from runtime.engine.engine import Engine
from runtime.errors import BusyError
from runtime.features.events import EventQueue
from runtime.features.live.answer import Answer
from runtime.features.live.settings import CallSettings
from runtime.features.transcribe.transcriber import Transcriber, transcription_prompt
from runtime.inputs.cancellation import Cancellation
from runtime.inputs.tokenizer import Tokenizer
from runtime.options import Options
from runtime.types import CallEvent, Failed, TurnCommitted, TurnTranscribed

_MOST_WAITING = 16  # each holds its turn's audio
_SEGMENT_SECONDS = 30.0


class Transcripts:
    """Transcribes committed turns on one worker thread, and posts each result or failure to the call's events."""

    def __init__(self, engine: Engine, tokenizer: Tokenizer, events: EventQueue[CallEvent]) -> None:
        self._engine, self._tokenizer, self._events = engine, tokenizer, events
        self._worker = ThreadPoolExecutor(1, "omni-transcript")
        self._places = threading.Semaphore(_MOST_WAITING)
        self._cancellation = Cancellation()

    def add(self, turn: TurnCommitted, settings: CallSettings, answer: Answer | None) -> None:
        if self._places.acquire(blocking=False):
            self._worker.submit(self._transcribe, turn, settings, answer)
        else:
            self._events.post(Failed(turn.id, BusyError(f"{_MOST_WAITING} turns are waiting for their transcripts")))

    def close(self) -> None:
        self._cancellation.cancel()
        self._worker.shutdown(wait=False, cancel_futures=True)

    def _transcribe(self, turn: TurnCommitted, settings: CallSettings, answer: Answer | None) -> None:
        if answer:
            answer.opened.wait()
        prompt = transcription_prompt(settings.language, None, None)
        options = Options(cache_salt=settings.options.given.get("cache_salt"))
        inputs = replace(settings.inputs, cancellation=self._cancellation)
        job = Transcriber(self._engine, self._tokenizer, prompt, options, inputs)
        try:
            with (settings.inputs.cancellation or Cancellation()).calling(self._cancellation.cancel):
                transcript = job.run(turn.samples, _SEGMENT_SECONDS, progress=False, on_segment=None)
            self._events.post(TurnTranscribed(turn.id, transcript))
        except Exception as error:  # noqa: BLE001 (the reader gets it)
            self._events.post(Failed(turn.id, error))
        finally:
            self._places.release()
