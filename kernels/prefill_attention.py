"""Causal attention of ragged prefill chunks over their pages, after head norms, RoPE and the cache write.

qkv is [rows, packed heads], and the result replaces the queries of the rows that a chunk covers. The query heads that
share a key head share a tile, so each page is read once for all of them.

Outside a graph, cuDNN or FlashAttention 4 may take most of the work, reading keys and values where they lie: a chunk's
own rows from qkv, and from the cache its longest run of neighbouring pages. Our kernel then carries on from their sums,
over the pages that are left.
"""

from __future__ import annotations

import functools
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import triton
import triton.language as tl
from numpy.typing import NDArray
from torch import Tensor

from runtime.kernels import hardware, library_attention, rope, tuning
from runtime.kernels.attention import NO_SCORE, PAGE_SIZE, accumulate, flash_configs, load_tile, sees
from runtime.kernels.hardware import await_inputs
from runtime.kernels.rope import Heads, Rotation

# Cached positions in one call to a library. cuDNN compiles for each shape, so there is only this one.
EXTENT = 4096


@dataclass(frozen=True, eq=False)
class LoneChunk:
    """What the host knows of a pass that has one chunk, which starts at its first row."""

    cached_pages: NDArray[np.int32]  # those that are full

    @functools.cached_property
    def neighbours(self) -> tuple[int, int, int]:
        """The whole extents of the longest run of neighbouring pages: first position, first KV slot and length.

        The run may rise or fall, since the order of keys makes no difference to rows that see them all.
        """
        breaks = np.flatnonzero(np.abs(np.diff(self.cached_pages)) != 1) + 1
        edges = np.concatenate(([0], breaks, [len(self.cached_pages)]))
        longest = int(np.diff(edges).argmax())
        first = int(edges[longest])
        length = (int(edges[longest + 1]) - first) * PAGE_SIZE // EXTENT * EXTENT
        lowest = self.cached_pages[first : first + length // PAGE_SIZE].min(initial=np.iinfo(np.int32).max)
        return first * PAGE_SIZE, int(lowest) * PAGE_SIZE, length


class PrefillBatch(NamedTuple):
    """The prefill chunks of one pass. A chunk is consecutive prompt rows of one sequence."""

    table: Tensor  # int32 [slots, width]: each slot's pages
    chunks: Tensor  # int32 [chunks, 4]: slot, positions already cached, first row, rows (0 for no chunk)
    kv_slots: Tensor  # int32 [rows]: where each row's key and value go
    lone: LoneChunk | None = None  # outside a graph: lets a library take part


def reference(qkv: Tensor, rotation: Rotation, heads: Heads, cache: Tensor, batch: PrefillBatch) -> None:
    rope.reference(qkv, rotation, heads, cache, batch.kv_slots)
    for slot, cached, first, rows in batch.chunks.tolist():
        if rows:
            pages = batch.table[slot, : triton.cdiv(cached + rows, PAGE_SIZE)]
            k, v = cache.unflatten(1, (-1, PAGE_SIZE)).index_select(1, pages).flatten(1, 2)[:, None, : cached + rows]
            q = qkv[None, first : first + rows].unflatten(2, (-1, heads.size))[:, :, : heads.queries]
            q.copy_(library_attention.reference(q, k, v, causal=True))


@triton.jit(do_not_specialize=["done_first", "done_length", "lse_stride"])
def prefill_attention_kernel(
    qkv_ptr, keys_ptr, values_ptr, table_ptr, chunks_ptr, begun_ptr, lse_ptr, lse_stride, done_first, done_length,
    Q_HEADS: tl.constexpr, KV_HEADS: tl.constexpr, HEAD_DIM: tl.constexpr, TABLE_WIDTH: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, CHAINED: tl.constexpr,
):  # fmt: skip
    """With `begun_ptr`, a library has done the chunk's own rows and `done_length` cached positions."""
    GROUP: tl.constexpr = Q_HEADS // KV_HEADS
    # The last rows have the most to read, so they start first.
    kv_head, top = tl.program_id(0), (tl.num_programs(1) - 1 - tl.program_id(1)) * BLOCK_M
    chunk_ptr = chunks_ptr + 4 * tl.program_id(2)
    slot, cached = tl.load(chunk_ptr), tl.load(chunk_ptr + 1)
    first_row, rows = tl.load(chunk_ptr + 2), tl.load(chunk_ptr + 3)
    await_inputs(CHAINED)
    if top >= rows * GROUP:
        return
    i, d = top + tl.arange(0, BLOCK_M), tl.arange(0, HEAD_DIM)[None, :]
    real = i < rows * GROUP
    row, head = first_row + i // GROUP, kv_head * GROUP + i % GROUP
    q_ptrs = qkv_ptr + (row * (Q_HEADS + 2 * KV_HEADS) + head)[:, None] * HEAD_DIM + d
    q = tl.load(q_ptrs, mask=real[:, None], other=0.0)
    pages_ptr = table_ptr + slot * TABLE_WIDTH
    if begun_ptr is None:
        peak, mass = tl.full((BLOCK_M,), NO_SCORE, tl.float32), tl.zeros((BLOCK_M,), tl.float32)
        out = tl.zeros((BLOCK_M, HEAD_DIM), tl.float32)
        seen_by_all, end = cached + top // GROUP, cached + tl.minimum(tl.cdiv(top + BLOCK_M, GROUP), rows)
    else:
        peak = tl.load(lse_ptr + head * lse_stride + row, mask=real, other=0.0) * 1.4426950408889634
        mass = tl.full((BLOCK_M,), 1.0, tl.float32)
        begun_ptrs = begun_ptr + (row * Q_HEADS + head)[:, None] * HEAD_DIM + d
        out = tl.load(begun_ptrs, mask=real[:, None], other=0.0).to(tl.float32)
        seen_by_all, end = cached - done_length, cached - done_length
    # One loop, with the mask behind a branch: with a second for the diagonal, ptxas serialises the matrix instructions.
    for start in range(0, end, BLOCK_N):
        index = start + tl.arange(0, BLOCK_N)
        position = index if begun_ptr is None else tl.where(index < done_first, index, index + done_length)
        k, v = load_tile(
            keys_ptr, values_ptr, pages_ptr, position, index < end, kv_head, TABLE_WIDTH, KV_HEADS, HEAD_DIM
        )
        scores = tl.dot(q, tl.trans(k), input_precision="ieee")
        if start + BLOCK_N > seen_by_all:
            scores = tl.where(sees(cached + i // GROUP, index, index < end, 0), scores, float("-inf"))
        peak, mass, out = accumulate(scores, v, peak, mass, out)
    tl.store(q_ptrs, out / mass[:, None], mask=real[:, None])


def _begin(library: str, qkv: Tensor, heads: Heads, cache: Tensor, lone: LoneChunk) -> dict[str, object]:
    """A library's part, as the kernel's arguments. Padding rows come last, so no real row sees them."""
    q, k, v = qkv.view(1, len(qkv), -1, heads.size).split([heads.queries, heads.keys, heads.keys], 2)
    so_far = library_attention.attend(library, q, k, v, causal=True)
    first_position, first_kv_slot, length = lone.neighbours
    for start in range(first_kv_slot, first_kv_slot + length, EXTENT):
        k, v = cache[:, None, start : start + EXTENT]
        so_far = library_attention.merged(so_far, library_attention.attend(library, q, k, v, causal=False))
    out, lse = (part.contiguous() for part in so_far)
    return {
        "begun_ptr": out,
        "lse_ptr": lse,
        "lse_stride": len(qkv),
        "done_first": first_position,
        "done_length": length,
    }


def launch(qkv: Tensor, rotation: Rotation, heads: Heads, cache: Tensor, batch: PrefillBatch) -> None:
    rope.launch(qkv, rotation, heads, cache, batch.kv_slots)
    gpu = hardware.device_info(qkv.device)
    rows, itemsize = triton.next_power_of_2(qkv.shape[0]), qkv.element_size()
    ours = flash_configs(gpu, itemsize, crowded=rows * heads.queries >= 128 * gpu.multiprocessors, paged=True)
    key = f"prefill_attention {rows}x{heads.queries}x{heads.size} b{itemsize}"
    if batch.lone is not None and itemsize == 2:
        config = tuning.choose(gpu, f"{key} eager", lambda: ours + library_attention.candidates())
    else:
        config = tuning.choose(gpu, key, lambda: ours)
    begun: dict[str, object] = {"begun_ptr": None, "lse_ptr": None, "lse_stride": 0, "done_first": 0, "done_length": 0}
    if config.library and batch.lone is not None:
        begun, config = _begin(config.library, qkv, heads, cache, batch.lone), ours[0]
    row_tiles = triton.cdiv(qkv.shape[0] * heads.queries // heads.keys, config.m)
    prefill_attention_kernel[heads.keys, row_tiles, batch.chunks.shape[0]](
        qkv_ptr=qkv, keys_ptr=cache[0], values_ptr=cache[1], table_ptr=batch.table, chunks_ptr=batch.chunks, **begun,
        **heads.constants, TABLE_WIDTH=batch.table.shape[1], BLOCK_M=config.m, BLOCK_N=config.n, **config.options,
        **hardware.chained(gpu),
    )  # fmt: skip
