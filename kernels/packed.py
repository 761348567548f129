"""Quantised weights: one layout for 4-bit and 8-bit integers and FP8. `unpack.py` is how kernels read it.

    weight[n, k] = value(code[n, k]) * scales[n, k // group]

An integer's value is its code less 8, 128 or its group's zero point; an FP8 code is E4M3. A row's codes are packed into
int32 words. Four words make a unit, one 128-bit load, and take pairs of codes in turn. That is how the matrix units
deal a row among four threads, so a word is unpacked by the thread that multiplies it. A pair lies at the same place in
the two halves of its word, so one mask takes both.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

import torch
from torch import Tensor

QuantKind = Literal["fp8", "int8", "int4"]

BITS: dict[QuantKind, int] = {"fp8": 8, "int8": 8, "int4": 4}
SMALLEST_GROUP = 32  # a unit has one scale


class Scheme(NamedTuple):
    """How a matrix is quantised."""

    kind: QuantKind
    group: int  # weights in a row that share a scale
    scale_dtype: torch.dtype
    zero_points: bool = False  # 4-bit only, and the scales are then float32


# What `quantize=` makes.
SCHEMES: dict[QuantKind, Scheme] = {
    "fp8": Scheme("fp8", 128, torch.bfloat16),
    "int8": Scheme("int8", 128, torch.bfloat16),
    "int4": Scheme("int4", 64, torch.bfloat16),
}


class Codes(NamedTuple):
    """A quantised matrix with a byte for each weight, as it passes between a checkpoint's layout and ours."""

    kind: QuantKind
    codes: Tensor
    scales: Tensor
    group: int  # a row's last may be short
    zeros: Tensor | None = None  # uint8, shaped like `scales`: the code that means zero, if that is not the middle one

    @classmethod
    def nearest(cls, weight: Tensor, scheme: Scheme) -> Codes:
        """A group's largest weight takes the level furthest from zero, which is the most negative."""
        groups = weight.float().unflatten(-1, (-1, scheme.group))
        middle = 1 << (BITS[scheme.kind] - 1)
        low, high = groups.aminmax(dim=-1)
        furthest = torch.finfo(torch.float8_e4m3fn).max if scheme.kind == "fp8" else middle
        scales = (torch.where(high > -low, high, low) / -furthest).to(scheme.scale_dtype)
        levels = (groups / torch.where(scales == 0, 1, scales)[..., None]).flatten(-2)
        if scheme.kind == "fp8":
            codes = levels.clamp_(-furthest, furthest).to(torch.float8_e4m3fn).view(torch.uint8)
        else:
            codes = levels.round_().add_(middle).clamp_(0, 2 * middle - 1).to(torch.uint8)
        return cls(scheme.kind, codes, scales, scheme.group)

    def scales_for(self, group: int) -> Tensor:
        """For a `group` that divides this one's."""
        return self._spread(self.scales, group)

    def _spread(self, by_group: Tensor, group: int) -> Tensor:
        return by_group.repeat_interleave(self.group // group, -1)[..., : self.codes.shape[-1] // group]

    def scales_with_zeros(self, group: int) -> Tensor:
        """float32 scales whose last four bits are the zero points. A 16-bit scale has no use for those bits."""
        zeros = 8 if self.zeros is None else self._spread(self.zeros, group)
        return (self.scales_for(group).float().view(torch.int32) & ~15 | zeros).view(torch.float32)

    def dense(self) -> Tensor:
        """In float32."""
        if self.kind == "fp8":
            return self.codes.view(torch.float8_e4m3fn).float().mul_(self.scales_for(1))
        zeros = 1 << BITS[self.kind] - 1 if self.zeros is None else self._spread(self.zeros, 1)
        return self.codes.float().sub_(zeros).mul_(self.scales_for(1))


def split_words(words: Tensor, kind: QuantKind) -> Tensor:
    """The codes in int32 words, low bits first."""
    codes = words.contiguous().view(torch.uint8)
    return torch.stack((codes & 15, codes >> 4), -1).flatten(-2) if kind == "int4" else codes


@dataclass(frozen=True)
class Packed:
    """A matrix or a stack of them, with those of a tensor's methods that models use."""

    kind: QuantKind
    words: Tensor
    scales: Tensor
    zero_points: bool = False  # see `Codes.scales_with_zeros`

    @classmethod
    def empty(cls, shape: tuple[int, ...], scheme: Scheme, device: torch.device) -> Packed:
        *rows, depth = shape
        words = torch.empty((*rows, depth * BITS[scheme.kind] // 32), dtype=torch.int32, device=device)
        scales = words.new_empty((*rows, depth // scheme.group), dtype=scheme.scale_dtype)
        return cls(scheme.kind, words, scales, scheme.zero_points)

    @classmethod
    def of(cls, source: Tensor | Codes, scheme: Scheme) -> Packed:
        """Exact for codes of that kind whose groups are no smaller. Anything else is rounded."""
        if isinstance(source, Tensor):
            source = Codes.nearest(source, scheme)
        elif (
            source.kind != scheme.kind
            or source.group % scheme.group
            or (source.zeros is not None and not scheme.zero_points)
        ):
            source = Codes.nearest(source.dense(), scheme)
        codes = source.codes.unflatten(-1, (-1, 16 // BITS[source.kind], 4, 2)).movedim(-3, -1).flatten(-4)
        if source.kind == "int4":
            codes = torch.add(codes[..., ::2], codes[..., 1::2], alpha=16)
        scales = source.scales_with_zeros(scheme.group) if scheme.zero_points else source.scales_for(scheme.group)
        return cls(source.kind, codes.view(torch.int32), scales, scheme.zero_points)

    @property
    def shape(self) -> tuple[int, ...]:
        return *self.words.shape[:-1], self.words.shape[-1] * 32 // BITS[self.kind]

    @property
    def scheme(self) -> Scheme:
        return Scheme(self.kind, self.shape[-1] // self.scales.shape[-1], self.scales.dtype, self.zero_points)

    @property
    def nbytes(self) -> int:
        return self.words.nbytes + self.scales.nbytes

    def __getitem__(self, rows: int | slice | tuple[slice, slice]) -> Packed:
        return replace(self, words=self.words[rows], scales=self.scales[rows])

    def narrow(self, axis: int, start: int, length: int) -> Packed:
        def part(of: Tensor) -> Tensor:
            step = self.shape[axis] // of.shape[axis]
            return of.narrow(axis, start // step, length // step)

        return replace(self, words=part(self.words), scales=part(self.scales))

    def unbind(self) -> list[Packed]:
        return [
            Packed(self.kind, *pair, self.zero_points)
            for pair in zip(self.words.unbind(), self.scales.unbind(), strict=True)
        ]

    def zero_(self) -> Packed:
        return replace(self, words=self.words.zero_(), scales=self.scales.zero_())


Matrix = Tensor | Packed


def reference(weight: Matrix, dtype: torch.dtype) -> Tensor:
    if isinstance(weight, Tensor):
        return weight
    codes = split_words(weight.words, weight.kind).unflatten(-1, (-1, 4, 2, 16 // BITS[weight.kind]))
    scales, zeros = weight.scales, None
    if weight.zero_points:
        bits = scales.view(torch.int32)
        scales, zeros = (bits & ~15).view(torch.float32), bits & 15
    return Codes(weight.kind, codes.movedim(-1, -3).flatten(-4), scales, weight.scheme.group, zeros).dense().to(dtype)
