"""Where each tensor of a checkpoint goes.

A model allocates its weights in the layout that its kernels read, and names the view that each stored tensor fills.
Loading is then one copy a tensor, with no second set of weights, and on the meta device the same code gives the model's
size.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from runtime.kernels.norm import Norm
from runtime.kernels.packed import SMALLEST_GROUP, Codes, Matrix, Packed, Scheme

Shape = tuple[int, ...]
# How to hold the stored matrix of a name and shape; None is plain.
Schemes = Callable[[str, Shape], Scheme | None]


def dense(stored: Tensor | Codes) -> Tensor:
    return stored if isinstance(stored, Tensor) else stored.dense()


def _views(stack: Matrix) -> Sequence[Matrix]:
    return stack.unbind()


class Destination(NamedTuple):
    """A stored tensor of `shape` fills each view element by element or, given an `axis`, is cut among them."""

    shape: Shape
    views: tuple[Matrix, ...]
    axis: int | None = None

    def fill(self, stored: Tensor | Codes) -> None:
        first, start = self.views[0], 0
        whole = Packed.of(stored, first.scheme) if isinstance(first, Packed) else dense(stored)
        for view in self.views:
            piece = whole
            if self.axis is not None:
                piece = whole.narrow(self.axis, start, view.shape[self.axis])
                start += view.shape[self.axis]
            if isinstance(view, Packed) and isinstance(piece, Packed):
                view.words.copy_(piece.words)
                view.scales.copy_(piece.scales)
            elif isinstance(view, Tensor) and isinstance(piece, Tensor):
                view.copy_(piece.reshape(view.shape))


class Affine(NamedTuple):
    """A linear layer's weight [columns, depth] and bias [columns]."""

    weight: Tensor
    bias: Tensor


class Weights:
    """Allocates a model's weights, uninitialised, and records which stored tensor fills which view of them."""

    def __init__(self, device: torch.device, dtype: torch.dtype, schemes: Schemes | None = None) -> None:
        self.device, self.dtype, self._schemes = device, dtype, schemes
        self.nbytes = 0
        self._bound: dict[str, Destination | Matrix] = {}

    @cached_property
    def destinations(self) -> dict[str, Destination]:
        """Of the finished model. Sizing one has no need of a view for each of its experts, so they are made here."""
        found = {}
        for name, bound in self._bound.items():
            if isinstance(bound, Destination):
                found[name] = bound
            else:
                shape = tuple(bound.shape[1:])
                found |= {name.format(i): Destination(shape, (view,)) for i, view in enumerate(_views(bound))}
        return found

    def allocate(self, *shape: int) -> Tensor:
        tensor = torch.empty(shape, device=self.device, dtype=self.dtype)
        self.nbytes += tensor.nbytes
        return tensor

    def allocate_matrix(self, parts: dict[str, Shape], *shape: int) -> Matrix:
        """Room for these stored matrices. It is packed if they share a scheme and their rows divide into its units."""
        scheme, *others = {self._schemes(*part) for part in parts.items()} if self._schemes else {None}
        group = math.gcd(scheme.group, shape[-1], *{part[-1] for part in parts.values()}) if scheme else 0
        if not scheme or others or group % SMALLEST_GROUP:
            return self.allocate(*shape)
        matrix = Packed.empty(shape, scheme._replace(group=group), self.device)
        self.nbytes += matrix.nbytes
        return matrix

    def bind(self, name: str, view: Matrix, shape: Shape | None = None) -> None:
        self._bound[name] = Destination(shape or tuple(view.shape), (view,))

    def bind_each(self, pattern: str, stack: Matrix) -> None:
        self._bound[pattern] = stack

    def bind_repeated(self, name: str, stack: Tensor) -> None:
        self._bound[name] = Destination(tuple(stack.shape[1:]), stack.unbind())

    def bind_cut(self, name: str, stack: Matrix, axis: int, size: int) -> None:
        """A matrix that is `size` long on `axis`, cut to fill a stack of smaller ones. What is left over is zero."""
        step, shape = stack.shape[1 + axis], list(stack.shape[1:])
        shape[axis] = size
        views = (view.narrow(axis, 0, min(step, size - i * step)) for i, view in enumerate(_views(stack.zero_())))
        self._bound[name] = Destination(tuple(shape), tuple(views), axis)

    def tensor(self, name: str, *shape: int) -> Tensor:
        return self.joined({name: shape[0]}, *shape[1:])

    def joined(self, rows: dict[str, int], *rest: int) -> Tensor:
        """Stored tensors, each of so many rows, end to end."""
        whole = self.allocate(sum(rows.values()), *rest)
        self._bind_rows(rows, whole)
        return whole

    def matrix(self, rows: dict[str, int], depth: int) -> Matrix:
        """As `joined`, and packed where it can be."""
        whole = self.allocate_matrix({name: (count, depth) for name, count in rows.items()}, sum(rows.values()), depth)
        self._bind_rows(rows, whole)
        return whole

    def _bind_rows(self, rows: dict[str, int], whole: Matrix) -> None:
        start = 0
        for name, count in rows.items():
            self.bind(name, whole[start : start + count])
            start += count

    def stacked(self, names: list[str], *shape: int) -> Tensor:
        return self.joined(dict.fromkeys(names, shape[0]), *shape[1:]).view(len(names), *shape)

    def affine(self, prefix: str, columns: int, depth: int) -> Affine:
        return Affine(self.tensor(f"{prefix}.weight", columns, depth), self.tensor(f"{prefix}.bias", columns))

    def rms_norm(self, prefix: str, width: int, eps: float) -> Norm:
        return Norm(self.tensor(f"{prefix}.weight", width), eps)

    def layer_norm(self, prefix: str, width: int, eps: float) -> Norm:
        return Norm(self.tensor(f"{prefix}.weight", width), eps, self.tensor(f"{prefix}.bias", width))
