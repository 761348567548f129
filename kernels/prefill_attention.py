"""Causal attention of ragged prefill chunks over their pages, after head norms, RoPE and the cache write.

qkv is [rows, packed heads], and the result replaces the queries of the rows that a chunk covers. The query heads that
share a key head share a tile, so each page is read once for all of them.
"""

from __future__ import annotations

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from runtime.kernels import hardware, rope, tuning
from runtime.kernels.attention import NO_SCORE, PAGE_SIZE, attend_pages, dense, flash_configs
from runtime.kernels.hardware import await_inputs
from runtime.kernels.rope import Heads, Rotation


class PrefillBatch(NamedTuple):
    """The prefill chunks of one pass. A chunk is consecutive prompt rows of one sequence."""

    table: Tensor  # int32 [slots, width]: each slot's pages
    chunks: Tensor  # int32 [chunks, 4]: slot, positions already cached, first row, rows (0 for no chunk)
    kv_slots: Tensor  # int32 [rows]: where each row's key and value go
    chunks_on_host: list[list[int]] | None = None  # `chunks`, outside a graph: lets a library's kernel take over


def reference(qkv: Tensor, rotation: Rotation, heads: Heads, cache: Tensor, batch: PrefillBatch) -> None:
    rope.reference(qkv, rotation, heads, cache, batch.kv_slots)
    _attend_gathered(qkv, heads, cache, batch.table, batch.chunks.tolist(), "torch")


def _attend_gathered(
    qkv: Tensor, heads: Heads, cache: Tensor, table: Tensor, chunks: list[list[int]], library: str
) -> None:
    for slot, cached, first, rows in chunks:
        if rows:
            pages = table[slot, : triton.cdiv(cached + rows, PAGE_SIZE)]
            k, v = cache.unflatten(1, (-1, PAGE_SIZE)).index_select(1, pages).flatten(1, 2)[:, None, : cached + rows]
            q = qkv[None, first : first + rows].unflatten(2, (-1, heads.size))[:, :, : heads.queries]
            q.copy_(dense(q, k, v, causal=True, library=library))


@triton.jit
def prefill_attention_kernel(
    qkv_ptr, keys_ptr, values_ptr, table_ptr, chunks_ptr, Q_HEADS: tl.constexpr, KV_HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr, TABLE_WIDTH: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr,
    CHAINED: tl.constexpr,
):  # fmt: skip
    GROUP: tl.constexpr = Q_HEADS // KV_HEADS
    # The last rows have the most to read, so they start first.
    kv_head, top = tl.program_id(0), (tl.num_programs(1) - 1 - tl.program_id(1)) * BLOCK_M
    chunk_ptr = chunks_ptr + 4 * tl.program_id(2)
    slot, cached = tl.load(chunk_ptr), tl.load(chunk_ptr + 1)
    first_row, rows = tl.load(chunk_ptr + 2), tl.load(chunk_ptr + 3)
    await_inputs(CHAINED)
    if top >= rows * GROUP:
        return
    i = top + tl.arange(0, BLOCK_M)
    real = (i < rows * GROUP)[:, None]
    head = (first_row + i // GROUP) * (Q_HEADS + 2 * KV_HEADS) + kv_head * GROUP + i % GROUP
    q_ptrs = qkv_ptr + head[:, None] * HEAD_DIM + tl.arange(0, HEAD_DIM)[None, :]
    q = tl.load(q_ptrs, mask=real, other=0.0)
    pages_ptr = table_ptr + slot * TABLE_WIDTH
    peak, mass = tl.full((BLOCK_M,), NO_SCORE, tl.float32), tl.zeros((BLOCK_M,), tl.float32)
    out = tl.zeros((BLOCK_M, HEAD_DIM), tl.float32)
    diagonal = (cached + top // GROUP) // BLOCK_N * BLOCK_N
    end = cached + tl.minimum(tl.cdiv(top + BLOCK_M, GROUP), rows)
    peak, mass, out = attend_pages(
        q, None, keys_ptr, values_ptr, pages_ptr, kv_head, 0, diagonal, peak, mass, out, TABLE_WIDTH, KV_HEADS, 0,
        BLOCK_N,
    )  # fmt: skip
    peak, mass, out = attend_pages(
        q, cached + i // GROUP, keys_ptr, values_ptr, pages_ptr, kv_head, diagonal, end, peak, mass, out, TABLE_WIDTH,
        KV_HEADS, 0, BLOCK_N,
    )  # fmt: skip
    tl.store(q_ptrs, out / mass[:, None], mask=real)


def launch(qkv: Tensor, rotation: Rotation, heads: Heads, cache: Tensor, batch: PrefillBatch) -> None:
    rope.launch(qkv, rotation, heads, cache, batch.kv_slots)
    gpu = hardware.device_info(qkv.device)
    rows = triton.next_power_of_2(qkv.shape[0])
    eager = batch.chunks_on_host is not None
    key = f"prefill_attention {rows}x{heads.queries}x{heads.size} b{qkv.element_size()}{' eager' if eager else ''}"
    config = tuning.choose(
        gpu, key, lambda: flash_configs(gpu, rows * heads.queries, qkv.element_size(), libraries=eager)
    )
    if config.library and batch.chunks_on_host:
        _attend_gathered(qkv, heads, cache, batch.table, batch.chunks_on_host, config.library)
        return
    row_tiles = triton.cdiv(qkv.shape[0] * heads.queries // heads.keys, config.m)
    prefill_attention_kernel[heads.keys, row_tiles, batch.chunks.shape[0]](
        qkv_ptr=qkv, keys_ptr=cache[0], values_ptr=cache[1], table_ptr=batch.table, chunks_ptr=batch.chunks,
        **heads.constants, TABLE_WIDTH=batch.table.shape[1], BLOCK_M=config.m, BLOCK_N=config.n, **config.options,
        **hardware.chained(gpu),
    )  # fmt: skip
