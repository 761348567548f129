"""A decode step's attention in one launch: head norms, RoPE, the cache write, and attention over pages.

Each sequence brings the same few new rows: one token, MTP's first two, or a packet's frames. qkv is
[sequences * rows, packed heads], and the result replaces its queries; the rest of it is scratch. A long cache is split
among programs, and the last of them to finish merges their sums in a fixed order.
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

from runtime.kernels import hardware, rope, tuning
from runtime.kernels.attention import NO_SCORE, PAGE, PAGE_SIZE, accumulate, cache_places, load_tile, sees
from runtime.kernels.hardware import await_inputs
from runtime.kernels.rope import Heads, Rotation, load_rotated
from runtime.kernels.tuning import LaunchConfig

UNSPLIT_POSITIONS = 256


@dataclass(frozen=True)
class DecodeBatch:
    """The sequences of one decode pass. Make a new one whenever its tensors' contents change."""

    table: Tensor  # int32 [slots, width]: each slot's pages
    slots: Tensor  # int32 [sequences]
    starts: Tensor  # int32 [sequences]: positions already cached
    rows: int = 1
    window: int = 0
    arrivals: Tensor | None = None  # int32 [sequences * KV heads], zero between calls. Without it, nothing is split.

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


@triton.jit
def _attend(q, k, v, visible, peak, mass, out):
    scores = tl.dot(q, tl.trans(k), input_precision="ieee")
    return accumulate(tl.where(visible, scores, float("-inf")), v, peak, mass, out)


@triton.jit
def _merge(partial_ptr, log_mass_ptr, first_part, real, splits, HEAD_DIM: tl.constexpr, SPLITS: tl.constexpr):
    """float32 [queries, HEAD_DIM] from each query's first `splits` parts, which other programs have just written."""
    AT_ONCE: tl.constexpr = min(8, SPLITS)
    every = tl.arange(0, SPLITS)[None, :]
    written = real[:, None] & (every < splits)
    log_mass = tl.load(log_mass_ptr + first_part[:, None] + every, mask=written, other=NO_SCORE, cache_modifier=".cg")
    top = tl.max(log_mass, 1)[:, None]
    out = tl.zeros((first_part.shape[0], HEAD_DIM), tl.float32)
    for first in tl.range(0, splits, AT_ONCE, num_stages=1):
        some = first + tl.arange(0, AT_ONCE)[None, :]
        part, mask = first_part[:, None] + some, real[:, None] & (some < splits)
        part_ptrs = partial_ptr + part[:, :, None] * HEAD_DIM + tl.arange(0, HEAD_DIM)[None, None, :]
        parts = tl.load(part_ptrs, mask=mask[:, :, None], other=0.0, cache_modifier=".cg")
        weights = tl.exp2(tl.load(log_mass_ptr + part, mask=mask, other=NO_SCORE, cache_modifier=".cg") - top)
        out += tl.sum(parts * weights[:, :, None], 1)
    return out / tl.sum(tl.exp2(log_mass - top), 1)[:, None]


@triton.jit(do_not_specialize=["rows", "least_share"])
def decode_attention_kernel(
    qkv_ptr, cos_ptr, sin_ptr, gains_ptr, eps, keys_ptr, values_ptr, table_ptr, slots_ptr, starts_ptr, partial_ptr,
    log_mass_ptr, arrivals_ptr, rows, least_share, Q_HEADS: tl.constexpr, KV_HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr, TABLE_WIDTH: tl.constexpr, WINDOW: tl.constexpr, SPLITS: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_Q: tl.constexpr, BLOCK_N: tl.constexpr, CHAINED: tl.constexpr,
):  # fmt: skip
    sequence, kv_head, split = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    GROUP: tl.constexpr = Q_HEADS // KV_HEADS
    PACKED_HEADS: tl.constexpr = Q_HEADS + 2 * KV_HEADS
    cached = tl.load(starts_ptr + sequence)
    pages_ptr = table_ptr + tl.load(slots_ptr + sequence) * TABLE_WIDTH
    oldest = tl.maximum(cached + 1 - WINDOW, 0) if WINDOW > 0 else 0
    share = tl.maximum(tl.cdiv(cached - oldest, SPLITS * BLOCK_N) * BLOCK_N, least_share)
    first = oldest + split * share
    end = tl.minimum(first + share, cached)
    if SPLITS > 1:
        if (split > 0) & (first >= cached):
            await_inputs(CHAINED)
            return
    # What is cached does not depend on the launch before this one, so the first tile is asked for at once.
    index = first + tl.arange(0, BLOCK_N)
    k, v = load_tile(keys_ptr, values_ptr, pages_ptr, index, index < end, kv_head, TABLE_WIDTH, KV_HEADS, HEAD_DIM)
    # One tile holds the queries and, after them, the new keys, so that they are normed and rotated together.
    i, d = tl.arange(0, BLOCK_M), tl.arange(0, HEAD_DIM)[None, :]
    real = i < rows * GROUP
    new = (i >= rows * GROUP) & (i < rows * (GROUP + 1))
    step = tl.where(real, i // GROUP, i - rows * GROUP)
    q_row, q_head, q_index = sequence * rows + step, kv_head * GROUP + i % GROUP, cached + step
    q_ptrs = qkv_ptr + (q_row * PACKED_HEADS + tl.where(real, q_head, Q_HEADS + kv_head)) * HEAD_DIM
    places = cache_places(pages_ptr, q_index, new, kv_head, TABLE_WIDTH, KV_HEADS, HEAD_DIM)
    await_inputs(CHAINED)

    new_v = tl.load(q_ptrs[:, None] + KV_HEADS * HEAD_DIM + d, mask=new[:, None], other=0.0)
    q = load_rotated(q_ptrs, q_row, real | new, cos_ptr, sin_ptr, gains_ptr, new.to(tl.int32), eps, HEAD_DIM).to(
        k.dtype
    )
    peak, mass = tl.full((BLOCK_M,), NO_SCORE, tl.float32), tl.zeros((BLOCK_M,), tl.float32)
    out = tl.zeros((BLOCK_M, HEAD_DIM), tl.float32)
    peak, mass, out = _attend(q, k, v, sees(q_index, index, index < end, WINDOW), peak, mass, out)
    if split == 0:  # the new rows are used from registers, so no program waits for another's write
        tl.store(keys_ptr + places, q, mask=new[:, None])
        tl.store(values_ptr + places, new_v, mask=new[:, None])
        peak, mass, out = _attend(q, q, new_v, sees(q_index, q_index, new, WINDOW), peak, mass, out)
    if TABLE_WIDTH * PAGE > BLOCK_N:
        for start in range(first + BLOCK_N, end, BLOCK_N):
            later = start + tl.arange(0, BLOCK_N)
            later_k, later_v = load_tile(
                keys_ptr, values_ptr, pages_ptr, later, later < end, kv_head, TABLE_WIDTH, KV_HEADS, HEAD_DIM
            )
            peak, mass, out = _attend(q, later_k, later_v, sees(q_index, later, later < end, WINDOW), peak, mass, out)
    mass = tl.maximum(mass, 1e-30)
    out /= mass[:, None]
    if SPLITS == 1:
        tl.store(q_ptrs[:, None] + d, out, mask=real[:, None])
    else:
        splits = tl.cdiv(cached - oldest, share)
        if splits <= 1:
            tl.store(q_ptrs[:, None] + d, out, mask=real[:, None])
            return
        part = (q_row * Q_HEADS + q_head) * SPLITS + split
        tl.store(partial_ptr + part[:, None] * HEAD_DIM + d, out, mask=real[:, None])
        tl.store(log_mass_ptr + part, peak + tl.log2(mass), mask=real)
        tl.debug_barrier()  # every thread has written before one of them says so
        arrivals_ptr += sequence * KV_HEADS + kv_head
        if tl.atomic_add(arrivals_ptr, 1, sem="acq_rel") == splits - 1:
            tl.store(arrivals_ptr, 0)
            g = tl.arange(0, BLOCK_Q)  # without the padding that the matrix units needed
            row, head = sequence * rows + g // GROUP, kv_head * GROUP + g % GROUP
            first_part = (row * Q_HEADS + head) * SPLITS
            whole = _merge(partial_ptr, log_mass_ptr, first_part, g < rows * GROUP, splits, HEAD_DIM, SPLITS)
            out_ptrs = qkv_ptr + (row * PACKED_HEADS + head)[:, None] * HEAD_DIM + d
            tl.store(out_ptrs, whole, mask=(g < rows * GROUP)[:, None])


def launch(qkv: Tensor, rotation: Rotation, heads: Heads, cache: Tensor, batch: DecodeBatch) -> None:
    gpu = hardware.device_info(qkv.device)
    sequences, width = batch.slots.shape[0], batch.table.shape[1]
    queries = batch.rows * heads.queries // heads.keys  # of one program
    tile = min(128, 16_384 // (heads.size * qkv.element_size()), next_power_of_2(width * PAGE_SIZE))
    # A full batch still splits, for the sake of its longest sequence, but in shares that spare the short ones.
    crowded = 4 * sequences * heads.keys > gpu.multiprocessors
    splits, partial, log_mass = 1, None, None
    if batch.arrivals is not None and width * PAGE_SIZE > UNSPLIT_POSITIONS:
        splits = 8 if crowded else 32
        partial = qkv.new_empty((qkv.shape[0], heads.queries, splits, heads.size), dtype=torch.float32)
        log_mass = partial.new_empty(partial.shape[:3])
        if not crowded:  # smaller shares put more programs to work, and leave more to merge
            key = f"decode_attention {heads.queries}x{heads.size} b{qkv.element_size()}"
            tile = tuning.choose(gpu, key, lambda: [LaunchConfig(n=tile), LaunchConfig(n=tile // 2)]).n
    # On sm_89 the assembler would spill to save registers, though shared memory admits only one of these programs.
    registers = {"maxnreg": 255} if gpu.capability == 89 and splits > 1 else {}
    decode_attention_kernel[sequences, heads.keys, splits](
        qkv_ptr=qkv, cos_ptr=rotation.cos, sin_ptr=rotation.sin, gains_ptr=heads.gains, eps=heads.eps,
        keys_ptr=cache[0], values_ptr=cache[1], table_ptr=batch.table, slots_ptr=batch.slots, starts_ptr=batch.starts,
        partial_ptr=partial, log_mass_ptr=log_mass, arrivals_ptr=batch.arrivals if splits > 1 else None,
        rows=batch.rows, least_share=4 * tile if crowded else tile, **heads.constants, TABLE_WIDTH=width,
        WINDOW=batch.window, SPLITS=splits,
        BLOCK_M=max(16, next_power_of_2(queries + batch.rows)), BLOCK_Q=next_power_of_2(queries) if splits > 1 else 0,
        BLOCK_N=tile,
        num_stages=5,  # looking up a page takes stages of its own, so five keep two tiles in flight
        **registers, **hardware.chained(gpu),
    )  # fmt: skip
