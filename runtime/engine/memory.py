"""The memory plan: what the weights and slots take, and how many tokens of cache fit in the rest."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Annotated, NamedTuple

import psutil
import torch

from runtime._core import EngineLimits
from runtime.engine import sizes
from runtime.engine.device import Stream
from runtime.engine.runner import ModelRunner
from runtime.kernels.attention import PAGE_SIZE
from runtime.kernels.ops import Ops
from runtime.models.config import Config
from runtime.models.model import Model
from runtime.models.weights import Schemes, Weights
from runtime.validation import at_least, check_fields

GIB = 1 << 30
_RESERVED_SHARE = 48  # one part in this many
# The allocator's rounding alone takes over a quarter of this, and CUDA holds every kernel and every node of each graph.
_LEAST_RESERVE = GIB
_SERVING_MARGIN = GIB // 4  # of the reserve, what must be left once the graphs are captured
_CONTEXT_STEP = 1024  # of the contexts that are suggested
_USEFUL_CONTEXT = 4096  # the shortest that is chosen unasked


class WontFitError(MemoryError):
    """The model and its caches need more memory than the device has free."""


@dataclass(frozen=True)
class Capacity:
    """How much the engine is to hold at once, as the user asks for it."""

    max_context: Annotated[int, at_least(PAGE_SIZE)] = 65_536
    max_streams: Annotated[int, at_least(1)] = 64
    max_waiting: Annotated[int, at_least(0)] = 256
    cache_tokens: Annotated[int | None, at_least(PAGE_SIZE)] = None  # of each page pool; None takes what memory allows
    host_cache_bytes: Annotated[int | None, at_least(0)] = None  # None takes a share of the host's, beside a GPU

    def __post_init__(self) -> None:
        check_fields(self, ValueError)


class Memory(NamedTuple):
    """Of a device, in bytes."""

    free: int
    total: int
    on_gpu: bool = True


@dataclass(frozen=True)
class MemoryPlan:
    """In bytes, except the counts of tokens."""

    free: int
    weights: int
    state: int  # slot tables, Code2Wav's windows and tails, staging buffers
    graph_pool: int
    eager_activations: int  # the largest picture and the longest pass, which are allocated while serving
    reserve: int  # for libraries, compiled kernels, graphs' nodes and fragmentation
    token_bytes: int
    cache_tokens: int
    context: int
    least_context: int  # that the caller accepts
    host_weights: int = 0  # the token embedding, where it lies in pinned host memory and not among `weights`

    @property
    def activations(self) -> int:
        return self.graph_pool + self.eager_activations

    @property
    def used(self) -> int:
        return self.weights + self.state + self.activations + self.token_bytes * self.cache_tokens

    @property
    def spare(self) -> int:
        return self.free - self.reserve - self.used

    def corrected(self, free_after_capture: int, capacity: Capacity) -> MemoryPlan:
        """What graphs take is known only once they exist. If serving would run short, the cache gives way."""
        shortfall = self.eager_activations + _SERVING_MARGIN - free_after_capture
        if shortfall <= 0:
            return self
        cache_tokens = (self.cache_tokens * self.token_bytes - shortfall) // self.token_bytes // PAGE_SIZE * PAGE_SIZE
        if capacity.cache_tokens or cache_tokens < self.least_context:
            argument = "cache_tokens" if capacity.cache_tokens else "max_context"
            advice = f"{argument}={cache_tokens} would fit." if cache_tokens > 0 else "It needs more free memory."
            raise WontFitError(
                f"with its graphs captured, the model does not fit, by {shortfall / GIB:.2f} GiB:\n{self}\n{advice}"
            )
        context = min(self.context, cache_tokens)
        return replace(self, cache_tokens=cache_tokens, context=context, reserve=self.reserve + shortfall)

    def __str__(self) -> str:
        parts = {
            "weights": self.weights,
            f"cache for {self.cache_tokens:,} tokens": self.token_bytes * self.cache_tokens,
            "slots and staging": self.state,
            "activations": self.activations,
            "reserve": self.reserve,
            "free before loading": self.free,
        }
        if self.host_weights:
            parts["token embedding, in host memory"] = self.host_weights
        return "\n".join(f"{size / GIB:7.2f} GiB  {name}" for name, size in parts.items())


def memory_of(device: torch.device) -> Memory:
    if device.type == "cuda":
        torch.cuda.empty_cache()
        return Memory(*torch.cuda.mem_get_info(device))
    host = psutil.virtual_memory()
    return Memory(host.available, host.total, on_gpu=False)


def limits_for(model: Model, capacity: Capacity, cache_tokens: int) -> EngineLimits:
    pages, ids = -(-cache_tokens // PAGE_SIZE), model.config.tokens
    lone_chunk = sizes.lone_chunk(capacity.max_context)
    speech = model.speech and {
        "talker_pages": pages,
        "codebooks": model.speech.config.codebooks,
        "codec_end": model.speech.config.codec_eos,
        "frame_samples": model.speech.config.code2wav.frame_samples,
        "sample_rate": model.speech.config.code2wav.sample_rate,
        "trimmed_samples": model.speech.code2wav.trimmed_samples,
    }
    return EngineLimits(
        slots=capacity.max_streams,
        waiting=capacity.max_waiting,
        page_size=PAGE_SIZE,
        table_width=-(-capacity.max_context // PAGE_SIZE),
        thinker_pages=pages,
        lone_chunk=lone_chunk,
        shared_chunk=min(lone_chunk, sizes.SHARED_CHUNK),
        packet_frames=sizes.PACKET_FRAMES,
        vocode_frames=min(sizes.VOCODE_FRAMES, sizes.PACKET_FRAMES << (capacity.max_streams - 1).bit_length()),
        mask_words=-(-model.config.vocab // 32),
        text_end=ids.tts_eos,
        text_pad=ids.tts_pad,
        **(speech or {}),
    )


class Footprint:
    """What a model and its slots take, sized on the meta device."""

    def __init__(
        self,
        config: Config,
        dtype: torch.dtype,
        capacity: Capacity,
        schemes: Schemes | None = None,
        *,
        speech_only: bool = False,
    ) -> None:
        self.config, self.dtype, self.capacity, self.speech_only = config, dtype, capacity, speech_only
        weights = Weights(torch.device("meta"), dtype, schemes)
        model = Model(config, weights, Ops(), speech_only=speech_only)

        def state_bytes(cache_tokens: int) -> int:
            runner = ModelRunner(
                model, limits_for(model, capacity, cache_tokens), Stream(weights.device, fixed_shapes=True)
            )
            return sum(tensor.nbytes for tensor in runner.tensors())

        self.weights, self.state = weights.nbytes, state_bytes(0)
        self._embedding = model.thinker.embedding.nbytes
        self.token_bytes = (state_bytes(PAGE_SIZE) - self.state) // PAGE_SIZE

    def least(self, memory: Memory, context: int) -> MemoryPlan:
        """With cache for one request of that length. A GPU that is short leaves the token embedding on the host."""
        pool, eager = (count * self.dtype.itemsize for count in _activations(self.config, context, self.speech_only))
        reserve = max(memory.total // _RESERVED_SHARE, _LEAST_RESERVE if memory.on_gpu else 0)
        plan = MemoryPlan(
            memory.free, self.weights, self.state, pool, eager, reserve, self.token_bytes, context, context, context
        )
        if plan.spare < 0 and memory.on_gpu:
            return replace(plan, weights=self.weights - self._embedding, host_weights=self._embedding)
        return plan

    def longest_context(self, memory: Memory) -> int:
        """Up to the capacity's, and 0 if no useful one fits."""
        most = self.capacity.max_context
        contexts = (*range(_CONTEXT_STEP, most, _CONTEXT_STEP), most)
        return max((context for context in contexts if self.least(memory, context).spare >= 0), default=0)

    def plan(self, memory: Memory, *, fill: bool, shorten: bool = False) -> MemoryPlan:
        """With `fill`, the cache grows into all the memory that requests could use.

        With `shorten`, the context may be less than `max_context`.
        """
        context, streams = self.capacity.max_context, self.capacity.max_streams
        least_context = context
        if shorten and not self.capacity.cache_tokens:
            least_context = min(context, _USEFUL_CONTEXT)
            context = max(least_context, self.longest_context(memory))
        least = replace(self.least(memory, context), least_context=least_context)
        # Cache beyond one full context is a convenience, and leaves a second reserve.
        extra = max(0, least.spare - memory.total // _RESERVED_SHARE) // self.token_bytes // PAGE_SIZE * PAGE_SIZE
        useful = context * (streams if fill else min(4, streams))
        plan = replace(least, cache_tokens=self.capacity.cache_tokens or min(context + extra, useful))
        if plan.spare < 0:
            raise WontFitError(f"the model does not fit, by {-plan.spare / GIB:.2f} GiB:\n{plan}")
        return plan


def _activations(config: Config, context: int, speech_only: bool) -> tuple[int, int]:
    """Upper bounds in elements: of the graphs' pool, and of an encode and a long pass, which may both be cached."""
    vision, thinker, audio = config.vision, config.thinker, config.audio
    patches = min(vision.max_pixels // vision.patch**2, context * vision.merge**2)
    seeing = max(patches, sizes.VISION_SLICE_PATCHES) * (2 * vision.intermediate_size + 8 * vision.hidden_size)
    if not config.sees:
        seeing = 0
    row = (thinker.experts_per_token + 12) * thinker.hidden_size + thinker.experts_per_token * thinker.intermediate_size
    hearing = (
        sizes.AUDIO_SLICE_BLOCKS * audio.block_chunks * audio.chunk_frames * audio.mel_bins * audio.conv_channels // 2
    )
    vocoder = config.speech and config.speech.code2wav
    speaking = (
        5 * sizes.VOCODE_FRAMES * vocoder.frame_samples * (vocoder.channels >> len(vocoder.block_strides))
        if vocoder
        else 0
    )
    if speech_only:
        return max(sizes.GRAPH_ROWS * row, speaking), 0
    eager_rows = sizes.lone_chunk(context) if sizes.lone_chunk(context) > sizes.GRAPH_ROWS else 0
    return max(sizes.GRAPH_ROWS * row, hearing, speaking), seeing + eager_rows * row
