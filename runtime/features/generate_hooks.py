"""The callers' code that transformers' `generate` runs at each token: streamers, logits processors, stopping criteria.

They see a whole batch at a time, on the caller's thread. A streamer only watches. With any of the others the host
chooses each token: the engine hands over a row's logits, and goes on from the choice that a Steering brings back.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import Protocol

import torch
from torch import Tensor

from runtime._core import OutputBatch, Steering
from runtime.engine.engine import Engine
from runtime.engine.handle import RequestOutput
from runtime.engine.request import Task, TextTask
from runtime.errors import InputError
from runtime.kernels.sampling import SamplingParams

Steps = tuple[Tensor, ...]


class Streamer(Protocol):
    """transformers' BaseStreamer."""

    def put(self, value: Tensor, /) -> object: ...

    def end(self) -> object: ...


@dataclass(frozen=True)
class Hooks:
    """What a caller wants done at each token."""

    streamer: Streamer | None
    processors: Sequence[Callable[[Tensor, Tensor], Tensor]]
    criteria: Sequence[Callable[[Tensor, Steps | None], Tensor | bool]]
    keeps_scores: bool
    keeps_logits: bool

    @property
    def choose(self) -> bool:
        """Whether the host must choose the tokens."""
        return bool(self.processors or self.criteria or self.keeps_scores or self.keeps_logits)


class _Row:
    """One row of the batch in the engine, and what has been read of it."""

    def __init__(self, engine: Engine, task: Task, *, chosen: bool) -> None:
        self._logits: Tensor | None = None
        if chosen and task.text:
            self._logits = engine.stream.host_buffer(engine.config.vocab).view(torch.float32)
            text = replace(task.text, sampling=SamplingParams(), steering=Steering(), logits=self._logits)
            task = replace(task, text=text)
        self.handle = engine.submit(task)
        self._taken: list[OutputBatch] = []
        self._tokens: list[int] = []
        self._ended = False

    def token(self, step: int) -> int | None:
        """Waits for it. None if the text ended before."""
        while len(self._tokens) <= step and not self._ended:
            self._read()
        return self._tokens[step] if step < len(self._tokens) else None

    def next_logits(self) -> Tensor | None:
        """Waits for them. They last until `choose`. None once the text has ended."""
        while not self._ended:
            if self._read().awaits_choice:
                return self._logits
        return None

    def choose(self, token: int, *, last: bool) -> None:
        # As at the limit of tokens, the last is spoken only if it is the only one.
        if not (last and self._tokens):
            self.handle.steer(Steering(choice=token))
        if last:
            self.handle.stop_text()
            self._ended = True

    def outcome(self) -> RequestOutput:
        return self.handle.outcome(self._taken)

    def _read(self) -> OutputBatch:
        outputs = self.handle.wait()
        if outputs.summary is not None:
            self.handle.check(outputs.summary)
        self._taken.append(outputs)
        self._tokens += outputs.tokens
        self._ended = outputs.text_ended
        return outputs


class HookedBatch:
    """One call of `generate` with hooks. After `run`, `ids`, `scores` and `logits` are in transformers' shapes."""

    def __init__(self, hooks: Hooks, text: TextTask, input_ids: Tensor, pad: int) -> None:
        self._hooks, self._text, self._pad = hooks, text, pad
        self.ids = input_ids
        self.scores: Steps | None = () if hooks.keeps_scores else None
        self.logits: Steps | None = () if hooks.keeps_logits else None

    def run(self, engine: Engine, tasks: Sequence[Task], on_text_end: Callable[[], object]) -> list[RequestOutput]:
        streamer = self._hooks.streamer
        next_tokens = self._chosen if self._hooks.choose else self._watched
        with ExitStack() as cleanup:
            rows = []
            for task in tasks:
                rows.append(_Row(engine, task, chosen=self._hooks.choose))
                cleanup.callback(rows[-1].handle.cancel)
            if streamer is not None:
                streamer.put(self.ids.cpu())
            for step in itertools.count():
                if not next_tokens(rows, step):
                    break
                if streamer is not None:
                    streamer.put(self.ids[:, -1].cpu())
            on_text_end()
            return [row.outcome() for row in rows]

    def _watched(self, rows: Sequence[_Row], step: int) -> bool:
        """Adds the engine's next tokens to `ids`. False if every row has ended."""
        tokens = [row.token(step) for row in rows]
        if all(token is None for token in tokens):
            return False
        self._append(tokens)
        return True

    def _chosen(self, rows: Sequence[_Row], step: int) -> bool:
        """Likewise, with tokens that are chosen here."""
        live = {index: logits for index, row in enumerate(rows) if (logits := row.next_logits()) is not None}
        if not live:
            return False
        ended = torch.zeros_like(next(iter(live.values())))
        logits = torch.stack([live.get(index, ended) for index in range(len(rows))]).to(self.ids.device)
        if self.logits is not None:
            self.logits += (logits.clone(),)  # a processor may work in place
        scores = self._processed(logits, step)
        if self.scores is not None:
            self.scores += (scores,)
        tokens = self._draw(scores, list(live))
        self._append([tokens.get(index) for index in range(len(rows))])
        stops = torch.zeros(len(rows), dtype=torch.bool, device=self.ids.device)
        for criterion in self._hooks.criteria:
            stops = stops | criterion(self.ids, self.scores)
        last = stops.tolist()
        for index, token in tokens.items():
            rows[index].choose(token, last=bool(last[index]))
        return True

    def _append(self, tokens: Sequence[int | None]) -> None:
        column = self.ids.new_tensor([self._pad if token is None else token for token in tokens])
        self.ids = torch.cat((self.ids, column[:, None]), 1)

    def _processed(self, scores: Tensor, step: int) -> Tensor:
        """In transformers' order: the penalty and the least length, the caller's processors, and what shapes a draw."""
        sampling, shape = self._text.sampling, scores.shape
        if (penalty := sampling.repetition_penalty) != 1:
            seen = scores.gather(1, self.ids.long())
            scores.scatter_(1, self.ids.long(), torch.where(seen < 0, seen * penalty, seen / penalty))
        if step < self._text.min_tokens:
            scores[:, list(self._text.end_tokens)] = -math.inf
        for processor in self._hooks.processors:
            scores = processor(self.ids, scores)
            if not isinstance(scores, Tensor) or scores.shape != shape:
                raise InputError(f"logits_processor {processor!r} must return scores of shape {list(shape)}")
        return _truncated(scores / sampling.temperature, sampling) if sampling.temperature else scores

    def _draw(self, scores: Tensor, live: list[int]) -> dict[int, int]:
        if not self._text.sampling.temperature:
            return dict(zip(live, scores[live].argmax(1).tolist(), strict=True))
        chances = torch.ones_like(scores)  # rows that have ended draw too, so that they change no other's luck
        chances[live] = scores[live].softmax(1)
        if chances.isnan().any():  # on a GPU, the draw's own assertion would stop every request
            raise InputError("logits_processor left a row with no token to draw, or with scores that are not numbers")
        return dict(zip(live, chances.multinomial(1)[live, 0].tolist(), strict=True))


def _truncated(scores: Tensor, sampling: SamplingParams) -> Tensor:
    """Top-k, top-p and min-p. The sampling kernel does the same, but never writes out the scores that are left."""
    if 0 < sampling.top_k < scores.shape[1]:
        scores = scores.masked_fill(scores < scores.topk(sampling.top_k).values[:, -1:], -math.inf)
    if sampling.top_p < 1:
        ranked, ids = scores.sort(descending=True)
        chances = ranked.softmax(1)
        mass_above = chances.cumsum(1) - chances
        scores = scores.scatter(1, ids, ranked.masked_fill(mass_above >= sampling.top_p, -math.inf))
    if sampling.min_p > 0:
        scores = scores.masked_fill(scores < scores.amax(1, keepdim=True) + math.log(sampling.min_p), -math.inf)
    return scores
