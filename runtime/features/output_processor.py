"""Turns one request's outputs into events, and at the end its Reply."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from runtime._core import TOP_SCORES, Ending, RequestSummary
from runtime.engine.handle import RequestHandle, join_packets
from runtime.engine.request import Task
from runtime.errors import EngineError
from runtime.features.events import EventBatch
from runtime.features.guide import Guide
from runtime.features.parser import THINK, CallFinder, Parser, Piece, PieceKind
from runtime.inputs.tokenizer import Tokenizer
from runtime.models.config import Code2WavConfig, Config
from runtime.options import Options
from runtime.types import (
    AudioChunk,
    AudioFinishReason,
    FinishReason,
    Logprob,
    ReasoningDelta,
    Reply,
    TextDelta,
    TextFinishReason,
    Timings,
    ToolCall,
    Usage,
)

REASONS: dict[Ending | None, AudioFinishReason] = {
    Ending.STOP: "stop",
    Ending.AUDIO_LENGTH: "audio_length",
    Ending.SPEECH_CAP: "speech_cap",
}

# Gets some tokens, their text, the pieces that the parser settled on seeing it, and whether the text is over.
Listener = Callable[[list[int], str, list[Piece], bool], None]


def finish_reason(text: TextFinishReason, audio: AudioFinishReason | None) -> FinishReason:
    """The one that a caller must act on first."""
    return text if text == "tool_calls" or audio is None or audio == "stop" else audio


@dataclass(frozen=True)
class PreparedRequest:
    """A task that is ready to submit, with what is needed to turn its outputs into a Reply."""

    task: Task
    options: Options
    usage: Usage
    tokenizer: Tokenizer
    began: float
    guide: Guide | None = None

    @property
    def prompt_end(self) -> str:
        """Enough to tell whether the prompt opens or closes the reasoning."""
        return self.tokenizer.decode(self.task.prompt.token_ids[-16:]).rstrip()

    def guided(self, config: Config) -> PreparedRequest:
        """With a guide for its constraint, if it has one. This may compile, and the result serves one reply."""
        task, constraint = self.task, self.options.constraint
        if constraint is None or task.text is None:
            return self
        guide = Guide(constraint, self.tokenizer, config, self.prompt_end, spoken=task.speech is not None)
        return replace(self, task=replace(task, text=replace(task.text, steering=guide.first)), guide=guide)

    def timings(self, handle: RequestHandle, summary: RequestSummary) -> Timings:
        names = "admitted", "encoded", "first_token", "first_frame", "first_audio", "last_token"
        moments = {name: getattr(summary.timestamps, name) for name in names}
        return Timings(
            prepared=handle.submitted - self.began,
            finished=summary.finished - self.began,
            gaps=summary.dry_seconds,
            **{name: moment and moment - self.began for name, moment in moments.items()},
        )


class OutputProcessor:
    """Detokenises and parses one request's outputs into events, on the thread that calls `take`."""

    def __init__(self, handle: RequestHandle, request: PreparedRequest, listener: Listener | None = None) -> None:
        self.tokens: list[int] = []
        self.over = False
        self.speech_ending: Ending | None = None  # set once the last packet has been taken
        self.samples = 0
        self._handle, self._request, self._listener = handle, request, listener
        self._ends = request.task.text.end_tokens if request.task.text else ()
        self._decoder = request.tokenizer.stream(
            skip_special_tokens=request.options.given.get("skip_special_tokens") is not False
        )
        opened = request.prompt_end.endswith(THINK)
        self._parser = Parser(request.options.stops, tools=bool(request.options.tools), reasoning=opened)
        self._calls = None if request.options.tools else CallFinder()
        self._text_over = False
        self._logprobs: list[Logprob] = []
        self._logprobs_given = 0
        self._given: EventBatch = []

    def fileno(self) -> int:
        return self._handle.output.fileno()

    def cancel(self) -> None:
        self._handle.cancel()

    def take(self) -> EventBatch:
        outputs = self._handle.output.take()
        if self._request.guide:
            self._steer(self._request.guide, outputs.tokens)
        pieces: list[Piece] = []
        for token, scores in itertools.zip_longest(outputs.tokens, outputs.scores):
            if self._text_over:  # the Thinker has run on past a stop string
                break
            self.tokens.append(token)
            if scores is not None:
                self._logprobs.append(self._logprob(scores))
            if token not in self._ends:
                pieces += self._parse([token], self._decoder.push(token), last=False)
        if outputs.text_ended and not self._text_over:
            pieces += self._parse([], self._decoder.flush(), last=True)
        batch = self._text_events(pieces)
        batch += map(AudioChunk, outputs.packets)
        self._given += batch
        self.samples += sum(map(len, outputs.packets))
        self.speech_ending = self.speech_ending or outputs.speech_ending
        if outputs.summary is not None:
            self.over = True
            self.speech_ending = outputs.summary.speech_ending
            batch += self._ending(outputs.summary)
        return batch

    def _steer(self, guide: Guide, tokens: list[int]) -> None:
        """Before all else, as the Thinker is waiting."""
        for token in tokens:
            if token not in self._ends and (steering := guide.after(token)):
                self._handle.steer(steering)

    def _parse(self, tokens: list[int], text: str, *, last: bool) -> list[Piece]:
        pieces = self._parser.push(text, last=last)
        self._text_over = last or self._parser.stopped
        if self._parser.stopped:
            self._handle.stop_text()
        if self._listener:
            heard = self._calls.push(pieces, last=self._text_over) if self._calls else pieces
            self._listener(tokens, text, heard, self._text_over)
        return pieces

    def _text_events(self, pieces: list[Piece]) -> EventBatch:
        batch: EventBatch = []
        shown = (piece for piece in pieces if piece.kind != PieceKind.DROPPED)
        for kind, run in itertools.groupby(shown, lambda piece: piece.call or piece.kind == PieceKind.REASONING):
            if isinstance(kind, ToolCall):
                batch.append(kind)
                continue
            logprobs = tuple(self._logprobs[self._logprobs_given :])
            self._logprobs_given = len(self._logprobs)
            delta = ReasoningDelta if kind else TextDelta
            usage = replace(self._request.usage, completion_tokens=len(self.tokens))
            batch.append(delta("".join(piece.text for piece in run), logprobs, usage))
        return batch

    def _logprob(self, words: NDArray[np.int32]) -> Logprob:
        """`words` are the token, its score, the best ids and their scores."""
        ids, scores = words.tolist(), words.view(np.float32).tolist()
        piece = self._request.tokenizer.piece
        places = range(2, 2 + (self._request.options.given.get("logprobs") or 0))
        top = tuple(Logprob(ids[place], piece(ids[place]), scores[place + TOP_SCORES]) for place in places)
        return Logprob(ids[0], piece(ids[0]), scores[1], top)

    def _ending(self, summary: RequestSummary) -> EventBatch:
        try:
            self._handle.check(summary)
        except (EngineError, TimeoutError) as error:
            return [error.with_traceback(None)]  # its frames hold the batch that it is put in
        return [] if summary.ending == Ending.CANCELLED else [self._reply(summary)]

    def _reply(self, summary: RequestSummary) -> Reply:
        request, given = self._request, self._given
        calls = tuple(event for event in given if isinstance(event, ToolCall))
        packets = [event.samples for event in given if isinstance(event, AudioChunk)]
        text_reason: TextFinishReason = "tool_calls" if calls else "stop"
        if summary.text_ending == Ending.LENGTH and not self._parser.stopped:
            text_reason = "length"
        audio_reason = REASONS[summary.speech_ending] if request.task.speech else None
        return Reply(
            text="".join(event.text for event in given if isinstance(event, TextDelta)),
            token_ids=self.tokens,
            audio=join_packets(packets) if request.task.speech else None,
            sample_rate=Code2WavConfig.sample_rate,
            finish_reason=finish_reason(text_reason, audio_reason),
            text_finish_reason=text_reason,
            audio_finish_reason=audio_reason,
            usage=replace(request.usage, cached_tokens=summary.cached_tokens, completion_tokens=len(self.tokens)),
            timings=request.timings(self._handle, summary),
            reasoning="".join(event.text for event in given if isinstance(event, ReasoningDelta)),
            tool_calls=calls,
            logprobs=None if request.options.given.get("logprobs") is None else tuple(self._logprobs),
        )
