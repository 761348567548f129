"""One call of each operation on random inputs, with the bytes and arithmetic that it cannot avoid.

The doctor, the tuner, the kernel benchmarks and the tests all use these.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from runtime.kernels import sampling
from runtime.kernels.attention import PAGE_SIZE
from runtime.kernels.causal_conv import Conv
from runtime.kernels.decode_attention import DecodeBatch
from runtime.kernels.history import History, Packets
from runtime.kernels.linear import Activation
from runtime.kernels.norm import Norm
from runtime.kernels.ops import Ops
from runtime.kernels.packed import Codes, Matrix, Packed, Scheme
from runtime.kernels.patch_embed import PatchWeights
from runtime.kernels.prefill_attention import LoneChunk, PrefillBatch
from runtime.kernels.rope import Heads, Rotation
from runtime.kernels.router import Routing
from runtime.models.config import DecoderConfig, VisionConfig


class Inputs:
    """Values are rounded to `rounding` and held in `dtype`, so a float32 reference can have a BF16 kernel's inputs."""

    def __init__(self, device: torch.device, dtype: torch.dtype, rounding: torch.dtype, seed: int = 0) -> None:
        self.device, self.dtype, self.rounding = device, dtype, rounding
        self.generator = torch.Generator(device).manual_seed(seed)

    def wide(self, *shape: int) -> Tensor:
        return torch.randn(shape, device=self.device, generator=self.generator)

    def values(self, *shape: int, spread: float = 1.0, mean: float = 0.0) -> Tensor:
        return self.wide(*shape).mul_(spread).add_(mean).to(self.rounding).to(self.dtype)

    def weight(self, *shape: int, depth: int | None = None) -> Tensor:
        return self.values(*shape, spread=(depth or shape[-1]) ** -0.5)

    def matrix(self, scheme: Scheme | None, *shape: int) -> Matrix:
        weight = self.weight(*shape)
        if scheme and scheme.zero_points:
            codes = Codes.nearest(weight, scheme)
            return Packed.of(codes._replace(zeros=self.below(16, *codes.scales.shape).to(torch.uint8)), scheme)
        return Packed.of(weight, scheme) if scheme else weight

    def norm(self, width: int, *, bias: bool = False) -> Norm:
        return Norm(self.values(width, spread=0.2, mean=1), 1e-6, self.values(width) if bias else None)

    def below(self, limit: int, *shape: int) -> Tensor:
        return torch.randint(limit, shape, device=self.device, generator=self.generator, dtype=torch.int32)

    def shuffled(self, count: int) -> Tensor:
        return torch.randperm(count, device=self.device, generator=self.generator).int()

    def ints(self, values: Sequence[Any]) -> Tensor:
        return torch.tensor(values, dtype=torch.int32, device=self.device)


@dataclass
class Call:
    """One operation with its arguments, to run on any `Ops`, and the bytes and arithmetic that it needs."""

    operation: str
    arguments: tuple[Any, ...]
    bytes_moved: int
    flops: int = 0
    keywords: dict[str, Any] = field(default_factory=dict)
    changed: tuple[Tensor, ...] = ()  # arguments that it writes
    then: Call | None = None  # follows it, where a choice of this call's shows only in that one's time

    def __call__(self, ops: Ops) -> list[Tensor]:
        result = getattr(ops, self.operation)(*self.arguments, **self.keywords)
        following = self.then(ops) if self.then else []
        return [tensor for tensor in tree_leaves((result, self.changed, following)) if tensor is not None]


def norm(make: Inputs, rows: int, width: int, *, bias: bool) -> Call:
    x = make.values(rows, width, mean=0.5)
    return Call("norm", (x, make.norm(width, bias=bias)), 2 * x.nbytes)


def linear(
    make: Inputs,
    rows: int,
    columns: int,
    depth: int,
    parts: str = "",
    activation: Activation = "",
    scheme: Scheme | None = None,
) -> Call:
    """`parts` names those of bias, norm, scale, residual, wide and varying that it has."""
    x, weight = make.values(rows, depth), make.matrix(scheme, columns, depth)
    width = columns // (1 + (activation == "swiglu"))
    every = {
        "bias": make.values(columns),
        "norm": make.norm(depth),
        "scale": make.values(width),
        "wide": True,
        "varying": True,
    }
    every["residual"] = make.values(rows, width)
    keywords = {part: every[part] for part in parts.split()} | {"activation": activation}
    return Call("linear", (x, weight), weight.nbytes + x.nbytes, 2 * rows * columns * depth, keywords)


def experts(make: Inputs, config: DecoderConfig, tokens: int, unused: int = 0, scheme: Scheme | None = None) -> Call:
    """No token picks the first `unused` experts."""
    inner, width = config.intermediate_size, config.hidden_size
    shared = math.ceil(config.shared_intermediate_size / inner)
    routing = Routing(
        config.experts,
        config.experts_per_token,
        shared,
        config.normalize_routing,
        make.ints([0] * (config.experts + shared)),
    )
    x, logits = make.values(tokens, width, spread=0.1), make.wide(tokens, config.experts + (shared > 0))
    logits[:, :unused] -= 20
    gate_up, down = (
        make.matrix(scheme, config.experts + shared, *shape) for shape in ((2 * inner, width), (width, inner))
    )
    picked = logits[:, : config.experts].topk(routing.top_k).indices.flatten()
    touched = int(logits.new_zeros(config.experts).index_fill_(0, picked, 1).sum()) + shared
    size = touched * (gate_up[0].nbytes + down[0].nbytes) + 2 * x.nbytes
    return Call(
        "experts",
        (x, make.norm(width), logits, gate_up, down, routing),
        size,
        6 * tokens * routing.picks * inner * width,
    )


def experts_then_qkv(make: Inputs, config: DecoderConfig, scheme: Scheme | None = None) -> Call:
    """One token, with the next layer's first product, whose weights the router may prefetch."""
    columns = (config.heads + 2 * config.kv_heads) * config.head_dim
    first, then = (
        experts(make, config, 1, scheme=scheme),
        linear(make, 1, columns, config.hidden_size, "norm", "", scheme),
    )
    size, flops = first.bytes_moved + then.bytes_moved, first.flops + then.flops
    return replace(first, keywords={"upcoming": then.arguments[1]}, then=then, bytes_moved=size, flops=flops)


def _packed(make: Inputs, heads: Heads, rows: int) -> tuple[Tensor, Rotation]:
    angles = 3 * make.wide(rows, heads.size // 2)
    angles = torch.cat((-angles, angles), 1)
    return make.values(rows, (heads.queries + 2 * heads.keys) * heads.size), Rotation(angles.cos(), angles.sin())


def _paged(make: Inputs, config: DecoderConfig, slots: int, width: int) -> tuple[Heads, Tensor, Tensor]:
    gains = make.values(2, config.head_dim, spread=0.2, mean=1) if config.head_norms else None
    cache = make.values(2, slots * width * PAGE_SIZE, config.kv_heads, config.head_dim)
    heads = Heads(config.heads, config.kv_heads, config.head_dim, gains, config.eps)
    return heads, cache, make.shuffled(slots * width).view(slots, width)


def rope(make: Inputs, heads: Heads, rows: int) -> Call:
    qkv, rotation = _packed(make, heads, rows)
    return Call("rope", (qkv, rotation, heads), 4 * qkv.nbytes // 3, changed=(qkv,))


def decode_attention(make: Inputs, config: DecoderConfig, cached: Sequence[int], rows: int = 1) -> Call:
    seen = [min(length, config.window or length) + rows for length in cached]
    heads, cache, table = _paged(make, config, len(cached), math.ceil(max(seen) / PAGE_SIZE))
    qkv, rotation = _packed(make, heads, len(cached) * rows)
    steps = DecodeBatch(
        table,
        make.shuffled(len(cached)),
        make.ints(cached),
        rows,
        config.window,
        make.ints([0] * len(cached) * heads.keys),
    )
    size, flops = sum(seen) * cache[:, 0].nbytes, 4 * sum(seen) * rows * heads.queries * heads.size
    results = qkv[:, : heads.queries * heads.size], cache
    return Call("decode_attention", (qkv, rotation, heads, cache, steps), size, flops, changed=results)


def prefill_attention(
    make: Inputs, config: DecoderConfig, spans: Sequence[tuple[int, int]], *, eager: bool = False
) -> Call:
    """Each span is the positions already cached and the new rows."""
    heads, cache, table = _paged(make, config, len(spans), math.ceil(max(map(sum, spans)) / PAGE_SIZE))
    lone = None
    if eager:  # a long prompt's pages are mostly neighbours: here all but the first, and falling
        pages = np.array([0, *range(table.shape[1] - 1, 0, -1)], np.int32)
        table.copy_(torch.from_numpy(pages))
        lone = LoneChunk(pages[: spans[0][0] // PAGE_SIZE])
    chunks, kv_slots, first, pairs = [], [], 0, 0
    for slot, (cached, rows) in enumerate(spans):
        index = torch.arange(cached, cached + rows, device=make.device)
        kv_slots.append(table[slot, index // PAGE_SIZE] * PAGE_SIZE + index % PAGE_SIZE)
        chunks.append([slot, cached, first, rows])
        first, pairs = first + rows, pairs + rows * cached + rows * (rows + 1) // 2
    qkv, rotation = _packed(make, heads, first)
    plan = PrefillBatch(table, make.ints(chunks), torch.cat(kv_slots).int(), lone)
    flops = 4 * pairs * heads.queries * heads.size
    return Call("prefill_attention", (qkv, rotation, heads, cache, plan), 2 * qkv.nbytes, flops, changed=(qkv, cache))


def window_attention(make: Inputs, heads: int, size: int, rows: int, window: int, length: int | None = None) -> Call:
    qkv = make.values(rows, 3 * heads * size)
    arguments = qkv, heads, window, None if length is None else make.ints([length])
    flops = 4 * rows * min(rows, window) * heads * size
    return Call("window_attention", arguments, 4 * qkv.nbytes // 3, flops, changed=(qkv,))


def patch_embed(
    make: Inputs, config: VisionConfig, frames: int, height: int, width: int, *, floats: bool = False
) -> Call:
    """Height and width are in patches."""
    grid, depth = (math.ceil(frames / config.patch_frames), height, width), 3 * config.patch_frames * config.patch**2
    pixels = make.below(256, frames, height * config.patch, width * config.patch, 3).to(torch.uint8)
    weight = make.weight(config.hidden_size, config.patch_frames, config.patch, config.patch, 3, depth=depth)
    table = make.values(config.table_side**2, config.hidden_size)
    weights = PatchWeights(
        weight, make.values(config.hidden_size), table, config.merge, config.pixel_mean, config.pixel_std
    )
    rows = math.prod(grid)
    size = pixels.nbytes + weight.nbytes + rows * table[0].nbytes
    source = make.values(rows, depth) if floats else pixels
    return Call("patch_embed", (source, grid, weights), size, 2 * rows * depth * config.hidden_size)


def _streams(
    make: Inputs, done: Sequence[int], frames: int, reach: int, channels: int, rate: int
) -> tuple[Tensor, History, Packets]:
    """The first stream's packet is full, and the others' are of any length."""
    streams, counts = len(done), [frames - stream % frames for stream in range(len(done))]
    packets = Packets(make.shuffled(streams + 1)[:streams], make.ints(done), make.ints(counts), make.below(2, streams))
    history = History(make.values(streams + 1, 2, reach, channels), rate, rate // 3)
    return make.values(streams * frames * rate, channels), history, packets


def causal_conv(
    make: Inputs,
    done: Sequence[int],
    frames: int,
    rate: int,
    shape: tuple[int, int, int],
    *,
    dilation: int = 1,
    stride: int = 0,
) -> Call:
    """`shape` is channels out, taps and channels in. One tap closes a residual unit; one channel is the waveform."""
    out, taps, channels = shape
    weight = make.weight(out * (stride or 1), taps, channels, depth=taps * channels)
    timing = (0, 1) if stride else ((taps - 1) * dilation, -dilation)
    conv = Conv(weight, make.values(out, spread=0.1), *timing, make.values(2, out, spread=0.3) if out > 1 else None)
    x, history, packets = _streams(make, done, frames, conv.reach, channels, rate)
    size, flops = weight.nbytes + x.nbytes + len(x) * len(weight) * x.element_size(), 2 * len(x) * weight.numel()
    if taps == 1:
        return Call("causal_conv", (x, conv, None, packets, make.values(len(x), out)), size, flops, {"plain": True})
    return Call("causal_conv", (x, conv, history, packets), size, flops, {"plain": stride > 0}, (history.tails,))


def depthwise_conv(make: Inputs, done: Sequence[int], frames: int, rate: int, taps: int, channels: int) -> Call:
    x, history, packets = _streams(make, done, frames, taps - 1, channels, rate)
    weights = make.weight(taps, channels, depth=taps), make.values(channels), make.norm(channels, bias=True)
    return Call("depthwise_conv", (x, *weights, history, packets), 2 * x.nbytes, changed=(history.tails,))


def embedding(make: Inputs, rows: int, books: int, codes: int, width: int) -> Call:
    table, offsets = make.values(books * codes, width), make.ints(range(0, books * codes, codes))
    return Call(
        "embedding", (table, make.below(codes + 1, rows, books) - 1, offsets, 1 / books), rows * books * table[0].nbytes
    )


def sample(make: Inputs, vocab: int, settings: Sequence[sampling.SamplingParams], width: int = 0) -> Call:
    """One row for each of `settings`. With a `width`, the sampled ids are embedded too."""
    rows, logits = len(settings), 3 * make.wide(len(settings), vocab)
    marks = make.below(4 * sampling.DRAWN, rows, vocab) * (make.below(4, rows, vocab) == 0)
    table = torch.tensor(settings, dtype=torch.float32, device=make.device)
    sampling_batch = sampling.SamplingBatch(
        table, marks, make.shuffled(rows), make.below(1 << 30, rows) * -2, make.below(2, rows)
    )
    if not width:  # the Thinker's, whose rows the host may steer
        masks = make.below(1 << 30, 2, -(-vocab // 32)) * -2
        sampling_batch = sampling_batch._replace(masks=masks, mask_numbers=(make.shuffled(rows) + 1) % 3)
    out = make.below(1, rows)
    return Call(
        "sample",
        (logits, sampling_batch, out, 3, make.values(vocab, width) if width else None),
        2 * logits.nbytes,
        changed=(out, marks),
    )
