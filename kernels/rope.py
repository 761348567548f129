"""Per-head RMS norm, rotary embedding and the cache write, on packed [rows, q heads + k heads + v heads] in place.

    out = n * cos + swap_halves(n) * sin,    n = rms_norm(head)

The sines of a head's first half carry the minus sign. Positions are floats on up to three axes, so angles are computed
for each pass and never looked up. A cache is [2, cells, kv heads, head size], keys first.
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
    cos: Tensor  # float32 [rows, head size]
    sin: Tensor


class Heads(NamedTuple):
    queries: int
    keys: int
    size: int
    gains: Tensor | None = None  # [2, size]: of the query norm and the key norm
    eps: float = 0.0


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
        x = (x * rms_scale(x, heads.eps)).mul_(
            heads.gains.index_select(0, _is_key(heads.queries, heads.keys, x.device))
        )
    torch.addcmul(x * rotation.cos.unsqueeze(1), x.roll(heads.size // 2, 2), rotation.sin.unsqueeze(1), out=rotated)
    if cache is not None:
        cache.transpose(0, 1)[kv_slots] = by_head.narrow(1, heads.queries, 2 * heads.keys).view(-1, 2, *cache.shape[2:])


@functools.cache
def _is_key(queries: int, keys: int, device: torch.device) -> Tensor:
    return torch.tensor([0] * queries + [1] * keys, device=device)


@triton.jit
def load_rotated(heads, rows, real, cos, sin, gains, gain_rows, eps, SIZE: tl.constexpr):
    """float32 [n, SIZE padded to a power of two], from pointers to n heads and the row that each belongs to."""
    d = tl.arange(0, triton.next_power_of_2(SIZE))[None, :]
    swapped = (d + SIZE // 2) % SIZE
    inside = real[:, None] & (d < SIZE)
    x = tl.load(heads[:, None] + d, inside, 0.0).to(tl.float32)
    partner = tl.load(heads[:, None] + swapped, inside, 0.0).to(tl.float32)
    if gains is not None:
        scale = tl.rsqrt(tl.sum(x * x, 1) / SIZE + eps)[:, None]
        gain = gains + gain_rows[:, None] * SIZE
        x *= scale * tl.load(gain + d, inside, 0.0).to(tl.float32)
        partner *= scale * tl.load(gain + swapped, inside, 0.0).to(tl.float32)
    angle = rows[:, None] * SIZE + d
    return x * tl.load(cos + angle, inside, 0.0) + partner * tl.load(sin + angle, inside, 0.0)


@triton.jit
def rope_kernel(
    qkv, cos, sin, gains, eps, keys, values, kv_slots,
    QUERIES: tl.constexpr, KEYS: tl.constexpr, SIZE: tl.constexpr, BLOCK: tl.constexpr, CHAINED: tl.constexpr,
):  # fmt: skip
    row, head = tl.program_id(0), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    d = tl.arange(0, triton.next_power_of_2(SIZE))[None, :]
    real, is_key = head < QUERIES + KEYS, head >= QUERIES
    heads = qkv + (row * (QUERIES + 2 * KEYS) + head) * SIZE
    await_inputs(CHAINED)
    out = load_rotated(heads, row + tl.zeros_like(head), real, cos, sin, gains, is_key.to(tl.int32), eps, SIZE)
    tl.debug_barrier()  # another thread reads this one's half of the head
    tl.store(heads[:, None] + d, out, real[:, None] & (d < SIZE))
    if keys is not None:
        cached = (real & is_key)[:, None] & (d < SIZE)
        place = (tl.load(kv_slots + row).to(tl.int64) * KEYS + head - QUERIES)[:, None] * SIZE + d
        tl.store(keys + place, out, cached)
        tl.store(values + place, tl.load(heads[:, None] + KEYS * SIZE + d, cached, 0.0), cached)


def launch(
    qkv: Tensor, rotation: Rotation, heads: Heads, cache: Tensor | None = None, kv_slots: Tensor | None = None
) -> None:
    keys, values = (None, None) if cache is None else cache.unbind()
    rope_kernel[qkv.shape[0], triton.cdiv(heads.queries + heads.keys, 16)](
        qkv, *rotation, heads.gains, heads.eps, keys, values, kv_slots, heads.queries, heads.keys, heads.size, 16,
        **hardware.chained(hardware.device_info(qkv.device)),
    )  # fmt: skip
