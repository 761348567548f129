"""A decode step's attention in one launch: head norms, RoPE, the cache write, and attention over pages.

Each sequence brings the same few new rows: one token, MTP's first two, or a packet's frames. qkv is
[sequences * rows, packed heads], and the result replaces its queries; the rest of it is scratch. A long cache is split
among programs, and a second launch merges their sums in a fixed order.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor
from triton import next_power_of_2

from runtime.kernels import hardware, rope
from runtime.kernels.attention import NO_SCORE, PAGE_SIZE, attend_pages, attend_tile, cache_places, sees
from runtime.kernels.hardware import await_inputs
from runtime.kernels.rope import Heads, Rotation, load_rotated

UNSPLIT_POSITIONS = 256


@dataclass(frozen=True)
class DecodeBatch:
    """The sequences of one decode pass. Make a new one whenever its tensors' contents change."""

    table: Tensor  # int32 [slots, width]: each slot's pages
    slots: Tensor  # int32 [sequences]
    starts: Tensor  # int32 [sequences]: positions already cached
    rows: int = 1
    window: int = 0

    @cached_property
    def reference_plan(self) -> tuple[Tensor, Tensor, Tensor | None]:
        """The KV slots to write, the KV slots to read, and what each new row sees of those, unless that is all."""

        def kv_slots(index: Tensor) -> Tensor:
            pages = self.table[self.slots[:, None], index // PAGE_SIZE % self.table.shape[1]]
            return pages * PAGE_SIZE + index % PAGE_SIZE

        new = self.starts[:, None] + torch.arange(self.rows, device=self.slots.device)
        reach = min(int(self.starts.max()), self.window or 1 << 30) + self.rows
        read = new[:, -1:] - torch.arange(reach, device=self.slots.device)
        distance = new[:, :, None] - read[:, None]
        visible = (read[:, None] >= 0) & (distance >= 0) & (distance < (self.window or 1 << 30))
        mask = None if visible.all() else visible[:, None]
        return kv_slots(new).flatten().long(), kv_slots(read.clamp(min=0)).flatten(), mask


def reference(qkv: Tensor, rotation: Rotation, heads: Heads, cache: Tensor, batch: DecodeBatch) -> None:
    written, read, visible = batch.reference_plan
    rope.reference(qkv, rotation, heads, cache, written)
    q = qkv.view(-1, batch.rows, heads.queries + 2 * heads.keys, heads.size).transpose(1, 2).narrow(1, 0, heads.queries)
    k, v = cache.index_select(1, read).view(2, q.shape[0], -1, heads.keys, heads.size).transpose(2, 3).unbind()
    q.copy_(F.scaled_dot_product_attention(q, k, v, visible, enable_gqa=True))


@triton.jit(do_not_specialize=["rows", "least_share"])
def decode_attention_kernel(
    qkv_ptr, cos_ptr, sin_ptr, gains_ptr, eps, keys_ptr, values_ptr, table_ptr, slots_ptr, starts_ptr, partial_ptr,
    partial_mass_ptr, rows, least_share, Q_HEADS: tl.constexpr, KV_HEADS: tl.constexpr, HEAD_DIM: tl.constexpr,
    TABLE_WIDTH: tl.constexpr, WINDOW: tl.constexpr, SPLITS: tl.constexpr, BLOCK_Q: tl.constexpr,
    BLOCK_NEW: tl.constexpr, BLOCK_N: tl.constexpr, CHAINED: tl.constexpr,
):  # fmt: skip
    sequence, kv_head, split = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    GROUP: tl.constexpr = Q_HEADS // KV_HEADS
    i, d = tl.arange(0, BLOCK_Q), tl.arange(0, HEAD_DIM)[None, :]
    real = i < rows * GROUP
    q_row, q_head = sequence * rows + i // GROUP, kv_head * GROUP + i % GROUP
    part = (q_row * Q_HEADS + q_head) * SPLITS + split
    cached = tl.load(starts_ptr + sequence)
    pages_ptr = table_ptr + tl.load(slots_ptr + sequence) * TABLE_WIDTH
    oldest = tl.maximum(cached + 1 - WINDOW, 0) if WINDOW > 0 else 0
    share = tl.maximum(tl.cdiv(cached - oldest, SPLITS * BLOCK_N) * BLOCK_N, least_share)
    first = oldest + split * share
    await_inputs(CHAINED)
    if SPLITS > 1:
        if (split > 0) & (first >= cached):
            tl.store(partial_mass_ptr + part, float("-inf"), mask=real)
            return

    q_ptrs = qkv_ptr + (q_row * (Q_HEADS + 2 * KV_HEADS) + q_head) * HEAD_DIM
    q = load_rotated(q_ptrs, q_row, real, cos_ptr, sin_ptr, gains_ptr, tl.zeros_like(i), eps, HEAD_DIM).to(
        keys_ptr.dtype.element_ty
    )
    q_index = cached + i // GROUP
    peak, mass = tl.full((BLOCK_Q,), NO_SCORE, tl.float32), tl.zeros((BLOCK_Q,), tl.float32)
    out = tl.zeros((BLOCK_Q, HEAD_DIM), tl.float32)
    if split == 0:  # the new rows are used from registers, so no program waits for another's write
        j = tl.arange(0, BLOCK_NEW)
        new, k_row = j < rows, sequence * rows + j
        k_ptrs = qkv_ptr + (k_row * (Q_HEADS + 2 * KV_HEADS) + Q_HEADS + kv_head) * HEAD_DIM
        k = load_rotated(k_ptrs, k_row, new, cos_ptr, sin_ptr, gains_ptr, tl.zeros_like(j) + 1, eps, HEAD_DIM).to(
            q.dtype
        )
        v = tl.load(k_ptrs[:, None] + KV_HEADS * HEAD_DIM + d, mask=new[:, None], other=0.0)
        places = cache_places(pages_ptr, cached + j, new, kv_head, TABLE_WIDTH, KV_HEADS, HEAD_DIM)
        tl.store(keys_ptr + places, k, mask=new[:, None])
        tl.store(values_ptr + places, v, mask=new[:, None])
        peak, mass, out = attend_tile(q, k, v, sees(q_index, cached + j, new, WINDOW), peak, mass, out)
    end = tl.minimum(first + share, cached)
    peak, mass, out = attend_pages(
        q, q_index, keys_ptr, values_ptr, pages_ptr, kv_head, first, end, peak, mass, out, TABLE_WIDTH, KV_HEADS,
        WINDOW, BLOCK_N,
    )  # fmt: skip
    mass = tl.maximum(mass, 1e-30)
    if SPLITS == 1:
        tl.store(q_ptrs[:, None] + d, out / mass[:, None], mask=real[:, None])
    else:
        tl.store(partial_ptr + part[:, None] * HEAD_DIM + d, out / mass[:, None], mask=real[:, None])
        tl.store(partial_mass_ptr + part, peak + tl.log2(mass), mask=real)


@triton.jit
def merge_splits_kernel(
    partial_ptr, partial_mass_ptr, qkv_ptr, Q_HEADS: tl.constexpr, KV_HEADS: tl.constexpr, HEAD_DIM: tl.constexpr,
    SPLITS: tl.constexpr, CHAINED: tl.constexpr,
):  # fmt: skip
    row, head, d = tl.program_id(0), tl.program_id(1), tl.arange(0, HEAD_DIM)
    part = (row * Q_HEADS + head) * SPLITS + tl.arange(0, SPLITS)
    await_inputs(CHAINED)
    log_mass = tl.load(partial_mass_ptr + part)
    part_ptrs = partial_ptr + part[:, None] * HEAD_DIM + d[None, :]
    parts = tl.load(part_ptrs, mask=(log_mass > float("-inf"))[:, None], other=0.0)
    weights = tl.exp2(log_mass - tl.max(log_mass))
    out_ptrs = qkv_ptr + (row * (Q_HEADS + 2 * KV_HEADS) + head) * HEAD_DIM + d
    tl.store(out_ptrs, tl.sum(parts * weights[:, None], 0) / tl.sum(weights))


def launch(qkv: Tensor, rotation: Rotation, heads: Heads, cache: Tensor, batch: DecodeBatch) -> None:
    gpu = hardware.device_info(qkv.device)
    sequences, width = batch.slots.shape[0], batch.table.shape[1]
    block_n = min(128 // qkv.element_size(), next_power_of_2(width * PAGE_SIZE))
    # A full batch still splits, for the sake of its longest sequence, but in shares that spare the short ones.
    crowded = 4 * sequences * heads.keys > gpu.multiprocessors
    most_splits = 8 if crowded else 32
    splits = 1 if width * PAGE_SIZE <= UNSPLIT_POSITIONS else most_splits
    partial = partial_mass = None
    if splits > 1:
        partial = qkv.new_empty((qkv.shape[0], heads.queries, splits, heads.size), dtype=torch.float32)
        partial_mass = partial.new_empty(partial.shape[:3])
    block_q, block_new = (max(16, next_power_of_2(batch.rows * n)) for n in (heads.queries // heads.keys, 1))
    stages = 5 if splits > 1 else 2  # looking up a page takes a stage of its own, so five keep two tiles in flight
    decode_attention_kernel[sequences, heads.keys, splits](
        qkv_ptr=qkv, cos_ptr=rotation.cos, sin_ptr=rotation.sin, gains_ptr=heads.gains, eps=heads.eps,
        keys_ptr=cache[0], values_ptr=cache[1], table_ptr=batch.table, slots_ptr=batch.slots, starts_ptr=batch.starts,
        partial_ptr=partial, partial_mass_ptr=partial_mass, rows=batch.rows,
        least_share=4 * block_n if crowded else block_n, **heads.constants, TABLE_WIDTH=width, WINDOW=batch.window,
        SPLITS=splits, BLOCK_Q=block_q, BLOCK_NEW=block_new, BLOCK_N=block_n, num_stages=stages,
        **hardware.chained(gpu),
    )  # fmt: skip
    if splits > 1:
        merge_splits_kernel[qkv.shape[0], heads.queries](
            partial_ptr=partial, partial_mass_ptr=partial_mass, qkv_ptr=qkv, **heads.constants, SPLITS=splits,
            **hardware.chained(gpu),
        )  # fmt: skip
