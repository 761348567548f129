"""Tile sizes for every matrix product: the candidates that the tuner tries, with a cost model's choice first."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from itertools import product
from typing import Literal

from triton import cdiv, next_power_of_2

from runtime.kernels import tuning
from runtime.kernels.hardware import DeviceInfo
from runtime.kernels.packed import BITS, Matrix, Packed
from runtime.kernels.tuning import LaunchConfig

# Taller tiles take x from shared memory, so they cannot scale it on the way, and its norm is a launch of its own.
FOLDED_NORM_ROWS = 32

# Few shapes, because each is compiled for every kernel at start-up.
_SHAPES = ((16, 16), (16, 32), (16, 64), (32, 32), (32, 64), (64, 64), (64, 128), (128, 128))
_TUNED_SHAPES = ((16, 128), (32, 16), (32, 128), (64, 32), (64, 256), (128, 64), (128, 256))
# Packed weights go from registers to the matrix units only 64 rows at a time, and more of them share each step's cost.
_PACKED_SHAPES = ((16, 64), (16, 128), (32, 64), (32, 128), (64, 128), (128, 128))
_UNEVEN_SHAPES = ((64, 96), (128, 96))
_LAUNCH_ELEMENTS = 100_000  # a multiprocessor fetches about this many in the time of a small launch


def packed_bits(weight: Matrix) -> int:
    return BITS[weight.kind] if isinstance(weight, Packed) else 0


def tuned_as(name: str, weight: Matrix) -> str:
    """Each kind of packed weight is tuned apart."""
    return f"{name} {weight.kind}" if isinstance(weight, Packed) else name


def vector_config(
    gpu: DeviceInfo, name: str, weight: Matrix, columns: int, depth: int, copies: int = 1, most_weights: int = 65_536
) -> LaunchConfig:
    """For one row: a program holds n whole rows of the weight in registers."""
    itemsize = BITS[weight.kind] / 8 if isinstance(weight, Packed) else weight.element_size()

    def candidates() -> list[LaunchConfig]:
        k = next_power_of_2(depth)
        widest = max(2, min(most_weights, int(32_768 / itemsize)) // k)
        n = min(widest, next_power_of_2(columns))
        while n > 2 and copies * cdiv(columns, n) < 0.9 * gpu.multiprocessors:
            n //= 2
        default = LaunchConfig(n=n, k=k, warps=8 if n * k >= 8192 else 4)
        sizes = {max(2, n // 4), max(2, n // 2), n, 2 * n}
        fits = [(n, warps) for n, warps in product(sorted(sizes), (4, 8, 16)) if n * k * itemsize <= 8192 * warps]
        return list(dict.fromkeys([default, *(replace(default, n=n, warps=warps) for n, warps in fits)]))

    return tuning.choose(gpu, f"{tuned_as(name, weight)} {copies}x1x{columns}x{depth} b{itemsize}", candidates)


@dataclass(frozen=True)
class Product:
    """`copies` products of [rows, depth] and [depth, columns] in one launch, and what its kernel can do."""

    rows: int
    columns: int
    depth: int
    itemsize: int
    copies: int = 1
    packed_bits: int = 0
    normed: bool = False
    uneven: bool = False  # a tile's width may be the sum of two powers of two
    cublas: Literal["never", "candidate", "default"] = "never"

    def cost(self, gpu: DeviceInfo, m: int, n: int) -> tuple[float, int]:
        # A multiprocessor fetches m + n elements in about the time that it multiplies 64 times as many pairs.
        waves = cdiv(self.copies * cdiv(self.rows, m) * cdiv(self.columns, n), gpu.multiprocessors)
        norm = _LAUNCH_ELEMENTS / self.depth if self.normed and m > FOLDED_NORM_ROWS else 0
        return waves * max(m + n, m * n / 64) + norm, m * n

    def config(self, gpu: DeviceInfo, m: int, n: int, stages: int = 0, stretch: float = 1) -> LaunchConfig:
        # What a step of the loop loads, in rows of x: a packed row is a fraction of one.
        loaded = m + (n * self.packed_bits // (8 * self.itemsize) or n)
        k = int(stretch * next(k for most, k in ((48, 256), (96, 128), (math.inf, 64)) if loaded <= most))
        if self.packed_bits and self.normed and m == FOLDED_NORM_ROWS:  # scaling x and unpacking would spill
            k = min(k, 128)
        if self.packed_bits and gpu.capability != 90:  # elsewhere the unpacked tile passes through shared memory
            k = min(k, 16_384 // n)
        # A small tile waits for memory and not for arithmetic, so it gains from fewer steps even with some padding.
        padded = self.depth * (4 / 3 if loaded <= 96 else 1.02)
        room = gpu.shared_memory - 8192  # with fewer than three stages, a loop would wait for all of its copies
        while k > 32 and (cdiv(self.depth, k) * k > padded or 3 * loaded * k * self.itemsize > room):
            k //= 2
        # With three stages two large tiles share a multiprocessor, and one multiplies while the other starts or ends.
        # A convolution's epilogue takes too many registers for that.
        stages = stages or (3 if (m, n) == (128, 128) and not self.uneven else 4)
        stages = min(stages, room // (loaded * k * self.itemsize))
        # A warp takes at least 16 x 8 of a tile, so more warps would repeat each other's work.
        warps = 8 if m * n >= 128 * 96 else min(4, m * n // 128)
        return LaunchConfig(m, n, k, warps, stages)

    def candidates(self, gpu: DeviceInfo) -> list[LaunchConfig]:
        def by_cost(shapes: tuple[tuple[int, int], ...]) -> list[tuple[int, int]]:
            return sorted(shapes, key=lambda shape: self.cost(gpu, *shape))

        if self.itemsize > 2:  # float32 is for checking, and does not use the matrix units
            ours = [self.config(gpu, *by_cost(_SHAPES[:5])[0], stages=2)]
        else:
            shapes: tuple[tuple[int, int], ...] = _PACKED_SHAPES if self.packed_bits else _SHAPES
            if self.uneven and self.columns in (96, 192):
                shapes += _UNEVEN_SHAPES
            best = by_cost(shapes)[0]
            ours = [self.config(gpu, *best, *variant) for variant in ((), (6, 0.5), (3, 2), (3,), (4,))]
            ours += [
                self.config(gpu, *shape)
                for shape in by_cost(shapes + _TUNED_SHAPES)[:5]
                if shape[1] >= 64 or not self.packed_bits
            ]
            ours = [config for config in dict.fromkeys(ours) if config.stages > 1]
        cublas = LaunchConfig(library="cublas")
        return {"never": ours, "candidate": [*ours, cublas], "default": [cublas, *ours]}[self.cublas]


def matrix_config(gpu: DeviceInfo, name: str, work: Product) -> LaunchConfig:
    """Rows are rounded up to a power of two. `name` must tell apart products of one shape that differ otherwise."""
    work = replace(work, rows=max(16, next_power_of_2(work.rows)))
    key = f"{name} {work.copies}x{work.rows}x{work.columns}x{work.depth} b{work.itemsize}"
    return tuning.choose(gpu, key, lambda: work.candidates(gpu))


def headroom(gpu: DeviceInfo, config: LaunchConfig) -> dict[str, int]:
    """Unless it is told of more room, sm_100's assembler spills to fit more of these tiles on a multiprocessor."""
    return {"maxnreg": 128} if gpu.capability == 100 and (config.m, config.n) == (64, 64) else {}
