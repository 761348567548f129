"""Transcripts of a call's turns, made one at a time and after each reply has begun."""

from __future__ import annotations

import threading
from concurrent.futures import CancelledError, ThreadPoolExecutor

from runtime.engine.engine import Engine
from runtime.errors import BusyError
from runtime.features.live.answer import Answer
from runtime.features.live.events import Failed, TurnCommitted, TurnTranscribed
from runtime.features.live.outbox import Outbox
from runtime.features.live.settings import CallSettings
from runtime.features.transcribe.transcriber import Transcriber, instruction
from runtime.inputs.tokenizer import Tokenizer
from runtime.options import Options

_MOST_WAITING = 16  # each holds its turn's sound
_SEGMENT_SECONDS = 30.0


class Transcripts:
    def __init__(self, engine: Engine, tokenizer: Tokenizer, outbox: Outbox) -> None:
        self._engine, self._tokenizer, self._outbox = engine, tokenizer, outbox
        self._worker, self._places = ThreadPoolExecutor(1, "omni-transcript"), threading.Semaphore(_MOST_WAITING)

    def add(self, turn: TurnCommitted, settings: CallSettings, answer: Answer | None) -> None:
        if self._places.acquire(blocking=False):
            self._worker.submit(self._transcribe, turn, settings, answer)
        else:
            self._outbox.post(Failed(turn.id, BusyError(f"{_MOST_WAITING} turns are waiting for their transcripts")))

    def close(self) -> None:
        self._worker.shutdown(wait=False, cancel_futures=True)

    def _transcribe(self, turn: TurnCommitted, settings: CallSettings, answer: Answer | None) -> None:
        if answer:
            answer.opened.wait()
        prompt = instruction(settings.language, None, None)
        job = Transcriber(self._engine, self._tokenizer, prompt, Options(), settings.inputs)
        try:
            self._check_open()
            transcript = job.run(turn.samples, _SEGMENT_SECONDS, progress=False, on_segment=self._check_open)
            self._outbox.post(TurnTranscribed(turn.id, transcript))
        except Exception as error:  # noqa: BLE001 (the reader gets it)
            self._outbox.post(Failed(turn.id, error))
        finally:
            self._places.release()

    def _check_open(self, *_: object) -> None:
        if self._outbox.closed:
            raise CancelledError
