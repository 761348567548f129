"""Start-up on meta tensors: which operations it calls, which choices they face, and which kernels they launch.

Nothing is computed or allocated. Layers repeat their launches, so the model has at most two a stack.
"""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves
from triton.runtime.jit import KernelInterface

from runtime._core import StepKind, StepShape
from runtime.engine import sizes
from runtime.engine.device import Stream
from runtime.engine.memory import Capacity, limits_for
from runtime.engine.runner import ModelRunner
from runtime.kernels import hardware, tuning
from runtime.kernels.hardware import DeviceInfo
from runtime.kernels.ops import Ops, TritonOps
from runtime.kernels.packed import Scheme
from runtime.kernels.tuning import LaunchConfig
from runtime.loading.source import ModelSource
from runtime.models.config import Config, DecoderConfig
from runtime.models.model import Model
from runtime.models.weights import Shape, Weights

META = torch.device("meta")
OPERATIONS = tuple(name for name in vars(Ops) if not name.startswith("_"))
QUESTION_ROWS = 96  # the prefill of a short spoken question

Offers = dict[str, list[LaunchConfig]]  # each tuning key's candidates, the default first

_patching = threading.RLock()


def shallow(config: Config) -> Config:
    """The same widths with at most two layers a stack."""

    def cut(stack: DecoderConfig, layers: int = 1) -> DecoderConfig:
        return replace(stack, layers=min(stack.layers, layers))

    speech = config.speech and replace(
        config.speech,
        talker=cut(config.speech.talker),
        mtp=cut(config.speech.mtp),
        code2wav=replace(config.speech.code2wav, decoder=cut(config.speech.code2wav.decoder)),
        tap_layer=1,
    )
    return replace(
        config,
        thinker=cut(config.thinker, 2),
        audio=replace(config.audio, layers=1),
        vision=replace(config.vision, layers=1, taps=(0,)),
        speech=speech,
    )


@dataclass(frozen=True)
class Blueprint:
    """All that decides which kernels a model launches. It holds no weights or paths, and can go to another process."""

    config: Config
    dtype: torch.dtype
    capacity: Capacity
    speech_only: bool
    schemes: dict[str, Scheme | None]  # of the shallow model's matrices

    @classmethod
    def of(cls, source: ModelSource, dtype: torch.dtype, capacity: Capacity) -> Blueprint:
        scheme_of = source.schemes(source.quantize, source.quantize_talker)
        schemes: dict[str, Scheme | None] = {}

        def note(name: str, shape: Shape) -> Scheme | None:
            return schemes.setdefault(name, scheme_of(name, shape))

        config = shallow(source.config)
        Model(config, Weights(META, dtype, note), Ops(), speech_only=source.speech_only)
        return cls(config, dtype, Capacity(capacity.max_context, capacity.max_streams), source.speech_only, schemes)

    def steps(self, ops: Ops) -> Iterator[tuple[Callable[[], object], bool]]:
        """Each step that start-up runs, and whether one short request waits for it. The weights are the only tensors
        that are made outside inference mode."""
        with torch.inference_mode(False):
            weights = Weights(META, self.dtype, lambda name, shape: self.schemes[name])
            model = Model(self.config, weights, ops, speech_only=self.speech_only)
        limits = limits_for(model, self.capacity, self.capacity.max_context)
        runner = ModelRunner(model, limits, Stream(META, fixed_shapes=True))
        for shape in runner.shapes():
            yield partial(runner.run, shape), _is_awaited(shape)
        if runner.encode:
            longest = sizes.AUDIO_SLICE_BLOCKS * self.config.audio.block_chunks
            for chunks in sizes.up_to(sizes.AUDIO_CHUNK_SIZES, longest):
                yield partial(runner.encode.encode_audio, chunks), False
            yield runner.encode.warm_eager_parts, False


def _is_awaited(shape: StepShape) -> bool:
    if shape.thinker_rows or shape.talker_rows:
        return (shape.thinker_rows, shape.talker_rows, shape.rows) == (QUESTION_ROWS, 0, 0)
    return shape.rows == 1 and shape.kind in (StepKind.THINK, StepKind.TALK)


class Launch(NamedTuple):
    """A Triton kernel and its arguments."""

    kernel: Any
    arguments: tuple[Any, ...]
    keywords: dict[str, Any]


@contextlib.contextmanager
def collecting(gpu: DeviceInfo) -> Iterator[list[Launch]]:
    """Inside, this thread's launchers choose for `gpu`, and their launches are listed instead of made."""
    launches: list[Launch] = []
    thread = threading.current_thread()

    def with_grid(kernel: Any, grid: object) -> Any:
        if threading.current_thread() is not thread:
            return usual(kernel, grid)
        return lambda *arguments, **keywords: launches.append(Launch(kernel, arguments, keywords))

    with _patching, torch.inference_mode():
        usual, KernelInterface.__getitem__ = KernelInterface.__getitem__, with_grid
        token = hardware.rehearsed.set(gpu)
        try:
            yield launches
        finally:
            hardware.rehearsed.reset(token)
            KernelInterface.__getitem__ = usual


@dataclass
class Rehearsed:
    """A call of an operation on meta tensors, and the choices that it faced."""

    operation: str
    arguments: tuple[Any, ...]
    keywords: dict[str, Any]
    offers: Offers = field(default_factory=dict)
    awaited: bool = False  # one short request waits for it


def rehearse(blueprint: Blueprint, gpu: DeviceInfo) -> list[Rehearsed]:
    """One call of each kind. Calls that differ only in their rows, and face the same choices, are of one kind."""
    kinds: dict[object, Rehearsed] = {}
    awaited = False

    def watch(operation: str, /, *arguments: Any, **keywords: Any) -> Any:
        with tuning.trial({}) as trial:
            result = getattr(TritonOps, operation)(*arguments, **keywords)
        kind = operation, *trial.faced, *keywords, *map(_outline, tree_leaves((arguments, keywords)))
        call = kinds.setdefault(kind, Rehearsed(operation, arguments, keywords, trial.faced))
        call.awaited |= awaited
        return result

    ops = TritonOps()
    vars(ops).update({operation: partial(watch, operation) for operation in OPERATIONS})
    with collecting(gpu):
        for step, awaited in blueprint.steps(ops):  # noqa: B007 (`watch` reads it)
            step()
    return list(kinds.values())


def _outline(leaf: Any) -> object:
    if isinstance(leaf, Tensor):
        return leaf.dtype, leaf.shape[1:] if leaf.is_inference() else leaf.shape
    return leaf if isinstance(leaf, str | bool) else getattr(leaf, "scheme", type(leaf))
