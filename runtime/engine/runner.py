"""The model runner: all device state, and the device half of every step that the core can ask for."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from torch import Tensor

from runtime._core import MAX_CHUNKS, EngineLimits, Step, StepKind, StepShape
from runtime.engine import sizes
from runtime.engine.buffers import StepBuffers
from runtime.engine.device import Stream
from runtime.engine.prefix_cache import PromptRows, TalkerRows
from runtime.engine.request import Task
from runtime.engine.stages.encode import EncoderStage, PromptMedia
from runtime.engine.stages.talk import TalkerStage
from runtime.engine.stages.think import ThinkerStage
from runtime.engine.stages.vocode import VocoderStage
from runtime.models.model import Model


@dataclass
class WorkerRequest:
    """What the host worker keeps of a request, to stage its prefills."""

    task: Task
    thinker: PromptRows
    talker: TalkerRows | None
    media: PromptMedia


class ModelRunner:
    """Runs a step of a given shape on the stages. A stage is None where the model was loaded without its part."""

    def __init__(self, model: Model, limits: EngineLimits, stream: Stream) -> None:
        self.limits = limits
        self.stream = stream
        self.buffers = StepBuffers(limits, stream.device)
        self.encode = None if model.speech_only else EncoderStage(model, stream)
        self.think = None if model.speech_only else ThinkerStage(model, limits, self.buffers, stream)
        self.talk = TalkerStage(model, model.speech, limits, self.buffers, stream) if model.speech else None
        self.vocode = VocoderStage(model.speech.code2wav, limits, self.buffers) if model.speech else None
        self._prompt_sizes = sizes.up_to(sizes.PROMPT_SIZES, limits.lone_chunk)

    def tensors(self) -> Iterator[Tensor]:
        """The state that counts in the memory plan."""
        yield from (self.buffers.plan, self.buffers.results)
        for stage in (self.encode, self.think, self.talk, self.vocode):
            if stage:
                yield from stage.tensors()

    def paged_tensors(self) -> Iterator[tuple[bool, Tensor]]:
        """All that cached pages hold, each as [rows, pages, width] and with whether it is the Talker's."""
        if self.think:
            yield False, self.think.kv_cache.by_page()
            if self.think.taps is not None:
                yield False, self.think.taps.view(1, self.limits.thinker_pages + 1, -1)
        if self.talk:
            yield True, self.talk.kv_cache.by_page()

    def shapes(self) -> Iterator[StepShape]:
        """Every fixed shape, in the order that the core tries them."""
        batches = sizes.batch_sizes(self.limits.slots)
        if self.think:
            for rows in batches:
                yield StepShape(kind=StepKind.THINK, rows=rows)
                yield StepShape(kind=StepKind.SCORE, rows=MAX_CHUNKS + rows)
        for size in self._prompt_sizes:
            yield from self._prefill_shapes(size)
        if self.talk:
            for rows in batches:
                yield StepShape(kind=StepKind.TALK, rows=rows)
                for frames in sizes.batch_sizes(self.limits.packet_frames):
                    if rows * frames <= self.limits.vocode_frames:
                        yield StepShape(kind=StepKind.VOCODE, rows=rows, frames=frames)

    def _prefill_shapes(self, size: int) -> Iterator[StepShape]:
        if self.think:
            # Only a request that has the GPU to itself gets a longer pass than the shared one.
            for decode_rows in (0, self.limits.slots) if size <= sizes.SHARED_CHUNK else (0,):
                yield StepShape(kind=StepKind.THINK, rows=decode_rows, thinker_rows=size)
                if self.talk:
                    yield StepShape(kind=StepKind.THINK, rows=decode_rows, thinker_rows=size, talker_rows=size)
        if self.talk:
            yield StepShape(kind=StepKind.THINK, talker_rows=size)

    def is_eager(self, shape: StepShape) -> bool:
        return max(shape.thinker_rows, shape.talker_rows) > sizes.GRAPH_ROWS

    def run(self, shape: StepShape) -> None:
        """Reads only the plan and device state, and writes in place. Eager runs and graph capture both call this."""
        if shape.thinker_rows or shape.talker_rows:
            self._prefill(shape)
        elif shape.kind == StepKind.THINK and self.think:
            self.think.decode(shape.rows)
        elif shape.kind == StepKind.SCORE and self.think:
            self.think.score(shape.rows)
        elif shape.kind == StepKind.TALK and self.talk:
            self.talk.decode(shape.rows)
        elif shape.kind == StepKind.VOCODE and self.vocode:
            self.vocode(shape.rows, shape.frames)
        else:
            raise ValueError(f"this model has no {shape.kind.name} step")

    def _prefill(self, shape: StepShape) -> None:
        eager = self.is_eager(shape)

        def talker_prefill() -> None:
            if self.talk and shape.talker_rows:
                with self.stream.beside():
                    self.talk.prefill(shape.talker_rows, self.think.taps if self.think else None, eager=eager)

        if self.think and shape.thinker_rows:
            self.think.prefill(shape.thinker_rows, shape.rows, talker_prefill, eager=eager)
        else:
            talker_prefill()
        if shape.talker_rows:
            self.stream.rejoin()

    def stage(self, step: Step, requests: dict[int, WorkerRequest]) -> None:
        """The host half of a prefill."""
        thinker = [(chunk, requests[chunk.id]) for chunk in step.thinker_chunks]
        talker = [(chunk, requests[chunk.id]) for chunk in step.talker_chunks]
        for chunk, request in thinker:
            if chunk.opens and request.task.text and self.think:
                self.think.open(chunk, request.task.text, request.thinker)
        for chunk, request in talker:
            if chunk.opens and request.task.speech and self.talk:
                self.talk.open(chunk, request.task.speech)
        padded = sizes.covering(self._prompt_sizes, max(step.shape.thinker_rows, step.shape.talker_rows))
        if thinker and self.think:
            self.think.stage([(chunk, request.thinker, request.media) for chunk, request in thinker], padded)
        if talker and self.talk:
            self.talk.stage([(chunk, request.talker) for chunk, request in talker if request.talker], padded)
