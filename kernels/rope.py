"""Per-head RMS norm, rotary embedding and the cache write, on packed [rows, q heads + k heads + v heads] in place.

    out = n * cos + swap_halves(n) * sin,    n = rms_norm(head)

The sines of a head's first half carry the minus sign. Positions are floats on up to three axes, so angles are computed
for each pass and never looked up. A KV cache is [2, KV slots, kv heads, head size], keys first.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from runtime.kernels import hardware
from runtime.kernels.hardware import await_inputs
from runtime.kernels.norm import rms_scale


class Rotation(NamedTuple):
    """RoPE's cosines and sines for each row of a pass."""

    cos: Tensor  # float32 [rows, head size]
    sin: Tensor


class Heads(NamedTuple):
    """A layer's numbers of query and KV heads, their dimension, and their norms if they have any."""

    queries: int
    keys: int
    size: int
    gains: Tensor | None = None  # [2, size]: of the query norm and the key norm
    eps: float = 0.0

    @property
    def constants(self) -> dict[str, int]:
        return {"Q_HEADS": self.queries, "KV_HEADS": self.keys, "HEAD_DIM": self.size}


class Rotary:
    """Turns positions into a Rotation. Frequency i follows position axis `axes[i]`."""

    def __init__(self, frequencies: Tensor, axes: Tensor, device: torch.device) -> None:
        self._signed_on_host = torch.cat((-frequencies, frequencies))
        self._signed = self._signed_on_host.to(device)
        self._axes = axes.repeat(2).to(device)

    def __call__(self, positions: Tensor) -> Rotation:
        """positions: [rows], the same on every axis, or [axes, rows]."""
        spread = positions[:, None] if positions.ndim == 1 else positions.T.index_select(1, self._axes)
        angles = spread * self._signed
        return Rotation(angles.cos(), angles.sin())

    def constant(self, positions: Sequence[int]) -> Rotation:
        """Computed on the host: arithmetic on the memory plan's meta device costs a second of imports."""
        angles = torch.tensor(positions)[:, None] * self._signed_on_host
        return Rotation(angles.cos().to(self._signed.device), angles.sin().to(self._signed.device))


def frequencies(theta: float, size: int) -> Tensor:
    result: Tensor = 1.0 / theta ** (torch.arange(0, size, 2, dtype=torch.float32) / size)
    return result


def reference(
    qkv: Tensor, rotation: Rotation, heads: Heads, cache: Tensor | None = None, kv_slots: Tensor | None = None
) -> None:
    by_head = qkv.view(qkv.shape[0], -1, heads.size)
    x = rotated = by_head.narrow(1, 0, heads.queries + heads.keys)
    if heads.gains is not None:
        gains = heads.gains.index_select(0, _is_key(heads.queries, heads.keys, x.device))
        x = (x * rms_scale(x, heads.eps)).mul_(gains)
    torch.addcmul(x * rotation.cos.unsqueeze(1), x.roll(heads.size // 2, 2), rotation.sin.unsqueeze(1), out=rotated)
    if cache is not None:
        cache.transpose(0, 1)[kv_slots] = by_head.narrow(1, heads.queries, 2 * heads.keys).view(-1, 2, *cache.shape[2:])


@functools.cache
def _is_key(queries: int, keys: int, device: torch.device) -> Tensor:
    return torch.tensor([0] * queries + [1] * keys, device=device)


@triton.jit
def load_rotated(head_ptrs, rows, real, cos_ptr, sin_ptr, gains_ptr, gain_rows, eps, HEAD_DIM: tl.constexpr):
    """float32 [n, HEAD_DIM padded to a power of two], from pointers to n heads and the row that each belongs to."""
    d = tl.arange(0, triton.next_power_of_2(HEAD_DIM))[None, :]
    swapped = (d + HEAD_DIM // 2) % HEAD_DIM
    inside = real[:, None] & (d < HEAD_DIM)
    x = tl.load(head_ptrs[:, None] + d, mask=inside, other=0.0).to(tl.float32)
    partner = tl.load(head_ptrs[:, None] + swapped, mask=inside, other=0.0).to(tl.float32)
    if gains_ptr is not None:
        scale = tl.rsqrt(tl.sum(x * x, 1) / HEAD_DIM + eps)[:, None]
        gain_ptrs = gains_ptr + gain_rows[:, None] * HEAD_DIM
        x *= scale * tl.load(gain_ptrs + d, mask=inside, other=0.0).to(tl.float32)
        partner *= scale * tl.load(gain_ptrs + swapped, mask=inside, other=0.0).to(tl.float32)
    angle = rows[:, None] * HEAD_DIM + d
    x *= tl.load(cos_ptr + angle, mask=inside, other=0.0)
    return x + partner * tl.load(sin_ptr + angle, mask=inside, other=0.0)


@triton.jit
def rope_kernel(
    qkv_ptr, cos_ptr, sin_ptr, gains_ptr, eps, keys_ptr, values_ptr, kv_slots_ptr, Q_HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr, HEAD_DIM: tl.constexpr, BLOCK: tl.constexpr, CHAINED: tl.constexpr,
):  # fmt: skip
    row, head = tl.program_id(0), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    d = tl.arange(0, triton.next_power_of_2(HEAD_DIM))[None, :]
    real, is_key = head < Q_HEADS + KV_HEADS, head >= Q_HEADS
    head_ptrs = qkv_ptr + (row * (Q_HEADS + 2 * KV_HEADS) + head) * HEAD_DIM
    await_inputs(CHAINED)
    out = load_rotated(
        head_ptrs, row + tl.zeros_like(head), real, cos_ptr, sin_ptr, gains_ptr, is_key.to(tl.int32), eps, HEAD_DIM
    )
    tl.debug_barrier()  # another thread reads this one's half of the head
    tl.store(head_ptrs[:, None] + d, out, mask=real[:, None] & (d < HEAD_DIM))
    if keys_ptr is not None:
        cached = (real & is_key)[:, None] & (d < HEAD_DIM)
        place = (tl.load(kv_slots_ptr + row).to(tl.int64) * KV_HEADS + head - Q_HEADS)[:, None] * HEAD_DIM + d
        tl.store(keys_ptr + place, out, mask=cached)
        value_ptrs = values_ptr + place
        tl.store(value_ptrs, tl.load(head_ptrs[:, None] + KV_HEADS * HEAD_DIM + d, mask=cached, other=0.0), mask=cached)


def launch(
    qkv: Tensor, rotation: Rotation, heads: Heads, cache: Tensor | None = None, kv_slots: Tensor | None = None
) -> None:
    keys, values = (None, None) if cache is None else cache.unbind()
    rope_kernel[qkv.shape[0], triton.cdiv(heads.queries + heads.keys, 16)](
        qkv_ptr=qkv, cos_ptr=rotation.cos, sin_ptr=rotation.sin, gains_ptr=heads.gains, eps=heads.eps, keys_ptr=keys,
        values_ptr=values, kv_slots_ptr=kv_slots, **heads.constants, BLOCK=16,
        **hardware.chained(hardware.device_info(qkv.device)),
    )  # fmt: skip
