"""Causal attention of ragged runs of prompt rows over their pages, after head norms, RoPE and the cache write.

qkv is [rows, packed heads], and the result replaces the queries of the rows that a run covers. The query heads that
share a key head share a tile, so each page is read once for all of them.
"""

from __future__ import annotations

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from runtime.kernels import hardware, rope, tuning
from runtime.kernels.attention import NO_SCORE, PAGE_SIZE, attend_pages, dense, flash_tiles
from runtime.kernels.hardware import await_inputs
from runtime.kernels.rope import Heads, Rotation


class PrefillBatch(NamedTuple):
    table: Tensor  # int32 [slots, width]: each slot's pages
    runs: Tensor  # int32 [runs, 4]: slot, positions already cached, first row, rows (0 for no run)
    kv_slots: Tensor  # int32 [rows]: where each row's key and value go
    on_host: list[list[int]] | None = None  # `runs`, outside a graph: lets a library's kernel take over


def reference(qkv: Tensor, rotation: Rotation, heads: Heads, cache: Tensor, runs: PrefillBatch) -> None:
    rope.reference(qkv, rotation, heads, cache, runs.kv_slots)
    _attend_gathered(qkv, heads, cache, runs.table, runs.runs.tolist(), "torch")


def _attend_gathered(
    qkv: Tensor, heads: Heads, cache: Tensor, table: Tensor, runs: list[list[int]], library: str
) -> None:
    for slot, cached, first, rows in runs:
        if rows:
            pages = table[slot, : triton.cdiv(cached + rows, PAGE_SIZE)]
            k, v = cache.unflatten(1, (-1, PAGE_SIZE)).index_select(1, pages).flatten(1, 2)[:, None, : cached + rows]
            q = qkv[None, first : first + rows].unflatten(2, (-1, heads.size))[:, :, : heads.queries]
            q.copy_(dense(q, k, v, causal=True, library=library))


@triton.jit
def prefill_attention_kernel(
    qkv, keys, values, table, runs,
    QUERIES: tl.constexpr, KEYS: tl.constexpr, SIZE: tl.constexpr, TABLE_WIDTH: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, CHAINED: tl.constexpr,
):  # fmt: skip
    GROUP: tl.constexpr = QUERIES // KEYS
    # The last rows have the most to read, so they start first.
    kv_head, top = tl.program_id(0), (tl.num_programs(1) - 1 - tl.program_id(1)) * BLOCK_M
    run = runs + 4 * tl.program_id(2)
    slot, cached, first_row, rows = tl.load(run), tl.load(run + 1), tl.load(run + 2), tl.load(run + 3)
    await_inputs(CHAINED)
    if top >= rows * GROUP:
        return
    i = top + tl.arange(0, BLOCK_M)
    real = (i < rows * GROUP)[:, None]
    head = (first_row + i // GROUP) * (QUERIES + 2 * KEYS) + kv_head * GROUP + i % GROUP
    places = qkv + head[:, None] * SIZE + tl.arange(0, SIZE)[None, :]
    q, pages = tl.load(places, real, 0.0), table + slot * TABLE_WIDTH
    peak, mass = tl.full((BLOCK_M,), NO_SCORE, tl.float32), tl.zeros((BLOCK_M,), tl.float32)
    out = tl.zeros((BLOCK_M, SIZE), tl.float32)
    diagonal = (cached + top // GROUP) // BLOCK_N * BLOCK_N
    end = cached + tl.minimum(tl.cdiv(top + BLOCK_M, GROUP), rows)
    peak, mass, out = attend_pages(
        q, None, keys, values, pages, kv_head, 0, diagonal, peak, mass, out, TABLE_WIDTH, KEYS, 0, BLOCK_N
    )
    peak, mass, out = attend_pages(
        q,
        cached + i // GROUP,
        keys,
        values,
        pages,
        kv_head,
        diagonal,
        end,
        peak,
        mass,
        out,
        TABLE_WIDTH,
        KEYS,
        0,
        BLOCK_N,
    )
    tl.store(places, out / mass[:, None], real)


def launch(qkv: Tensor, rotation: Rotation, heads: Heads, cache: Tensor, runs: PrefillBatch) -> None:
    rope.launch(qkv, rotation, heads, cache, runs.kv_slots)
    card, rows = hardware.device_info(qkv.device), triton.next_power_of_2(qkv.shape[0])
    eager = runs.on_host is not None
    key = f"prefill_attention {rows}x{heads.queries}x{heads.size} b{qkv.element_size()}{' eager' * eager}"
    tiles = tuning.choose(
        card, key, lambda: flash_tiles(card, rows * heads.queries, qkv.element_size(), libraries=eager)
    )
    if tiles.library and runs.on_host:
        _attend_gathered(qkv, heads, cache, runs.table, runs.on_host, tiles.library)
        return
    row_tiles = triton.cdiv(qkv.shape[0] * heads.queries // heads.keys, tiles.m)
    prefill_attention_kernel[heads.keys, row_tiles, runs.runs.shape[0]](
        qkv, *cache.unbind(), runs.table, runs.runs, heads.queries, heads.keys, heads.size, runs.table.shape[1],
        tiles.m, tiles.n, **tiles.options, **hardware.chained(card),
    )  # fmt: skip
