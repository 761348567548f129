"""From a model's name and the caller's choices to weights on the device."""

from __future__ import annotations

import math
import os
import time
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Literal, NamedTuple

import torch
import triton

from runtime.engine.device import empty_on_host
from runtime.engine.memory import GIB, Capacity, Footprint, Memory, MemoryPlan, WontFitError, memory_of
from runtime.inputs.tokenizer import Tokenizer
from runtime.kernels import hardware
from runtime.kernels.ops import Ops, TritonOps
from runtime.kernels.packed import SCHEMES, QuantKind, Scheme
from runtime.loading import adapter as adapters
from runtime.loading import checkpoint, presets, random_weights, weight_loader
from runtime.loading.adapter import Adapter
from runtime.loading.checkpoint import Checkpoint
from runtime.loading.formats import Stored
from runtime.loading.hub import DEFAULT_ACCESS, HubAccess
from runtime.models.config import Config
from runtime.models.model import Model
from runtime.models.weights import Schemes, Shape, Weights

Kernels = Literal["auto", "triton", "torch"]
DeviceLike = torch.device | str | int

_DTYPES = {"bfloat16": torch.bfloat16, "float32": torch.float32}
# What to try for a model that does not fit, from the most faithful. INT8 is the size of FP8.
_SMALLER: tuple[dict[str, QuantKind], ...] = (
    {},
    {"quantize": "fp8"},
    {"quantize": "int4"},
    {"quantize": "int4", "quantize_talker": "int4"},
)


class Startup:
    """Where the time of a load went."""

    def __init__(self) -> None:
        self.seconds: dict[str, float] = {}
        self._last = time.monotonic()

    def finished(self, part: str) -> None:
        began, self._last = self._last, time.monotonic()
        self.seconds[part] = self._last - began

    def __str__(self) -> str:
        parts = ", ".join(f"{part} {seconds:.1f}" for part, seconds in self.seconds.items())
        return f"ready in {sum(self.seconds.values()):.1f} s: {parts}"


class Fit(NamedTuple):
    """Arguments to add to the caller's, and the longest context that then fits; 0 for none."""

    arguments: dict[str, object]
    weights: int
    context: int

    def __str__(self) -> str:
        room = f"max_context={self.context}" if self.context else "no room"
        spelt = "".join(f", {name}={value!r}" for name, value in self.arguments.items())
        return f"{self.weights / GIB:7.2f} GiB of weights: {room}{spelt}"


@dataclass(frozen=True)
class ModelSource:
    """A model whose small files are at hand, and whose weights may not be."""

    name: str
    config: Config
    folder: Path | None  # None for a built-in model
    speech_only: bool = False
    quantize: QuantKind | None = None
    quantize_talker: QuantKind | None = None
    adapter: Adapter | None = None
    tokenizer_folder: Path | None = None
    quantize_head: QuantKind | None = None
    embedding_on_host: bool = False
    hub: HubAccess = DEFAULT_ACCESS

    @classmethod
    def find(
        cls,
        name: str,
        revision: str | None = None,
        *,
        quantize: QuantKind | None = None,
        quantize_talker: QuantKind | None = None,
        quantize_head: QuantKind | None = None,
        adapter: str | os.PathLike[str] | None = None,
        tokenizer: str | os.PathLike[str] | None = None,
        hub: HubAccess = DEFAULT_ACCESS,
    ) -> ModelSource:
        for argument, kind in {"quantize": quantize, "quantize_talker": quantize_talker}.items():
            if kind not in (None, *SCHEMES):
                raise ValueError(f"{argument} must be one of {', '.join(map(repr, SCHEMES))}, not {kind!r}")
        if quantize_head not in (None, "fp8", "int8"):
            raise ValueError(f"quantize_head must be 'fp8' or 'int8', not {quantize_head!r}")
        locate = partial(checkpoint.locate, hub=hub)
        folder = None if name.startswith(presets.PREFIX) else locate(name, revision)
        words = locate(os.fspath(tokenizer)) if tokenizer else folder
        config = checkpoint.read_config(folder, words) if folder else presets.preset_config(name)
        if adapter and not folder:
            raise ValueError(f"an adapter needs a checkpoint, and {name} has random weights")
        merged = Adapter(locate(os.fspath(adapter), shards=[adapters.FILE]), config) if adapter else None
        if folder and config.speech and Checkpoint(name, folder, config.quantization, (), hub).lacks_speech():
            config = replace(config, speech=None)
        return cls(name, config, folder, False, quantize, quantize_talker, merged, words, quantize_head, hub=hub)

    def without_speech(self) -> ModelSource:
        return replace(self, config=replace(self.config, speech=None))

    def without_vision(self) -> ModelSource:
        return replace(self, config=replace(self.config, sees=False))

    def only_speech(self) -> ModelSource:
        if self.config.speech is None:
            raise ValueError(f"speech_only needs a Talker, and {self.name} has none or was asked to load without it")
        return replace(self, speech_only=True)

    def tokenizer(self) -> Tokenizer:
        folder = self.tokenizer_folder
        return Tokenizer.from_folder(folder, self.config) if folder else Tokenizer.generated(self.config)

    @cached_property
    def _checkpoint(self) -> Checkpoint | None:
        skip: tuple[str, ...] = checkpoint.THINKING_PREFIXES if self.speech_only else ()
        skip += () if self.config.speech else checkpoint.SPEECH_PREFIXES
        skip += () if self.config.sees else checkpoint.VISION_PREFIXES
        return Checkpoint(self.name, self.folder, self.config.quantization, skip, self.hub) if self.folder else None

    def schemes(self, quantize: QuantKind | None, quantize_talker: QuantKind | None) -> Schemes:
        """The Thinker's and Talker's layers are packed as they are stored unless asked otherwise; the head if asked."""
        files = self._checkpoint if self.config.quantization else None

        def scheme(name: str, shape: Shape) -> Scheme | None:
            if name == "thinker.lm_head.weight":
                return self.quantize_head and SCHEMES[self.quantize_head]
            if not name.startswith(("thinker.model.layers.", "talker.model.layers.")):
                return None
            talker_kind = quantize_talker if ".mlp." in name else None
            asked = quantize if name.startswith("thinker.") else talker_kind
            # Rounding to the stored levels again would lose most of an adapter's change.
            if files and not (self.adapter and self.adapter.changes(name)):
                stored = files.describe(name, shape).scheme
                if stored and asked in (None, stored.kind):
                    return stored
            return SCHEMES[asked] if asked else None

        return scheme

    def footprint(self, dtype: torch.dtype, capacity: Capacity, **changes: QuantKind) -> Footprint:
        if capacity.max_context > self.config.max_positions:
            raise ValueError(f"max_context is at most {self.config.max_positions:,} for this model")
        schemes = self.schemes(**{"quantize": self.quantize, "quantize_talker": self.quantize_talker} | changes)
        return Footprint(self.config, dtype, capacity, schemes, speech_only=self.speech_only)

    def fits(self, dtype: torch.dtype, capacity: Capacity, memory: Memory) -> Iterator[Fit]:
        """As asked and then ever smaller: whole, without vision, and without speech."""
        sources: list[tuple[ModelSource, dict[str, object]]] = [(self, {})]
        if self.config.sees and not self.speech_only:
            sources.append((self.without_vision(), {"enable_vision": False}))
        if self.config.speech and not self.speech_only:
            sources.append((self.without_speech(), {"enable_audio_output": False}))
        for source, arguments in sources:
            smallest = math.inf
            for changes in _SMALLER:
                # A saving of a few scales is not worth rounding again.
                if (needs := source.footprint(dtype, capacity, **changes)).weights < 0.95 * smallest:
                    smallest = needs.weights
                    yield Fit({**changes, **arguments}, needs.weights, needs.longest_context(memory))

    def plan(
        self, device: torch.device, dtype: torch.dtype, capacity: Capacity, *, shorten: bool = False
    ) -> MemoryPlan:
        """Raises WontFitError before anything large is downloaded or allocated."""
        memory = memory_of(device)
        try:
            return self.footprint(dtype, capacity).plan(memory, fill=device.type == "cuda", shorten=shorten)
        except WontFitError as error:
            fitting = "\n".join(str(fit) for fit in self.fits(dtype, capacity, memory) if fit.context)
            heading = "Without cache_tokens, these would fit" if capacity.cache_tokens else "These would fit"
            advice = f"{heading}:\n{fitting}" if fitting else "It needs a device with more free memory."
            raise WontFitError(f"{error}\n{advice}") from None

    def load(
        self,
        device: torch.device,
        dtype: torch.dtype,
        ops: Ops,
        startup: Startup,
        after_fill: Callable[[Weights, Checkpoint, dict[str, Stored]], None] | None = None,
    ) -> Model:
        weights = Weights(device, dtype, self.schemes(self.quantize, self.quantize_talker))
        shape = self.config.vocab, self.config.thinker.hidden_size
        embedding = empty_on_host(shape, dtype, device) if self.embedding_on_host else None
        model = Model(self.config, weights, ops, speech_only=self.speech_only, embedding=embedding)
        if files := self._checkpoint:
            shapes = {name: destination.shape for name, destination in weights.destinations.items()}
            stored = files.match(shapes)
            if self.adapter:
                self.adapter.check(shapes, files.skip)
            startup.finished("layout")
            files.download()
            startup.finished("download")
            weight_loader.fill(weights, files, stored, self.adapter)
            if after_fill:
                after_fill(weights, files, stored)
        else:
            warnings.warn(f"{self.name} has random weights: its text and speech are noise", stacklevel=3)
            random_weights.fill(weights)
        torch.cuda.empty_cache()  # of the tensors on their way, which the plan gives to the cache
        startup.finished("weights")
        return model


def choose_device(
    device: DeviceLike | None, device_map: DeviceLike | dict[str, DeviceLike] | None = None
) -> torch.device:
    """`device_map` is transformers' way to say it; the whole model goes on one device."""
    places = {*(device_map.values() if isinstance(device_map, dict) else [device_map]), device} - {None, "auto"}
    try:
        named = {
            torch.device("cuda", place) if isinstance(place, int) else torch.device(str(place)) for place in places
        }
    except RuntimeError:
        named = {torch.device("meta")}
    if len(named) > 1 or any(place.type not in ("cpu", "cuda") for place in named):
        raise ValueError(f"device and device_map must name one CUDA device or the CPU, not {sorted(map(str, places))}")
    chosen = named.pop() if named else torch.device("cuda" if torch.cuda.is_available() else "cpu")
    if chosen.type == "cpu":
        return chosen
    if not torch.cuda.is_available():
        raise ValueError(f"device {chosen} was asked for, and torch finds no CUDA device")
    return torch.device("cuda", torch.cuda.current_device() if chosen.index is None else chosen.index)


def choose_dtype(dtype: torch.dtype | str | None, device: torch.device) -> torch.dtype:
    if dtype in (None, "auto"):
        return torch.bfloat16 if device.type == "cuda" else torch.float32
    name = str(dtype).removeprefix("torch.")
    if name not in _DTYPES:
        raise ValueError(f"dtype must be 'auto', 'bfloat16' or 'float32', not {dtype!r}")
    return _DTYPES[name]


def choose_ops(kernels: Kernels, device: torch.device) -> Ops:
    if kernels not in ("auto", "triton", "torch"):
        raise ValueError(f"kernels must be 'auto', 'triton' or 'torch', not {kernels!r}")
    on_gpu = device.type == "cuda"
    if kernels == "torch" or (kernels == "auto" and not on_gpu):
        return Ops()
    if on_gpu and (gpu := hardware.device_info(device)).capability < 80:
        raise ValueError(f"the Triton kernels need sm_80 or later, and {gpu.name} is older: use kernels='torch'")
    if not on_gpu and not triton.knobs.runtime.interpret:
        raise ValueError("kernels='triton' needs a CUDA device, or TRITON_INTERPRET=1")
    return TritonOps()
