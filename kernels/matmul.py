"""The tile of x @ weight.T that the linear and expert kernels share, and tile sizes for every matrix product."""

from __future__ import annotations

import math
from dataclasses import replace
from itertools import product

import triton
import triton.language as tl
from triton import cdiv, next_power_of_2

from runtime.kernels import tuning
from runtime.kernels.hardware import DeviceInfo, await_inputs
from runtime.kernels.packed import BITS, SHRINK, Matrix, Packed, fetch, unpack
from runtime.kernels.tuning import LaunchConfig


@triton.jit
def project(
    x_ptrs, x_mask, weight_ptr, scales_ptr, KIND: tl.constexpr, GROUP: tl.constexpr, w_rows, w_mask, gain_ptr, eps,
    K: tl.constexpr, BLOCK_K: tl.constexpr, CHAINED: tl.constexpr,
):  # fmt: skip
    """float32 [m, n] from pointers to m rows of x and the numbers of n rows of the weight, each K long.

    With `gain`, x is RMS-normalised on the way: the row's scale commutes with the product, so it is applied last.
    With `scales`, the weight is packed.
    """
    k = tl.arange(0, BLOCK_K)[None, :]
    w_ptrs = (weight_ptr + w_rows * K)[:, None]
    if x_ptrs.shape[0] == 1:
        # One row: the whole tile is requested at once, while the kernel before this one still runs.
        if scales_ptr is not None:
            w, steps = fetch(weight_ptr, scales_ptr, KIND, GROUP, w_rows, w_mask, 0, K, BLOCK_K, "evict_first")
        else:
            w = tl.load(w_ptrs + k, mask=w_mask[:, None] & (k < K), other=0.0, eviction_policy="evict_first")
        if gain_ptr is not None:
            g = tl.load(gain_ptr + k, mask=k < K, other=0.0)
        await_inputs(CHAINED)
        x = tl.load(x_ptrs[:, None] + k, mask=k < K, other=0.0).to(tl.float32)
        if gain_ptr is not None:
            squares = tl.sum(x * x, 1)
            x *= g.to(tl.float32)
        if scales_ptr is not None:
            # A new axis takes its layout from its user, so x moves to the weights' threads and not the reverse.
            x = tl.reshape(x, (BLOCK_K,))[None, :]
            if CHAINED:
                # Unless the words depend on x, the assembler unpacks them all before the wait, and spills them.
                first = tl.load(x_ptrs[:, None]).to(tl.float32)
                w |= (first != first).to(tl.int32)  # NaN, which spoils the result anyway
            w = unpack(w, steps, KIND)
        out = tl.sum(w.to(tl.float32) * x, 1)[None, :]
    else:
        await_inputs(CHAINED)
        out = tl.zeros((x_ptrs.shape[0], w_rows.shape[0]), tl.float32)
        if scales_ptr is not None:  # only the left factor can go from registers to the matrix units
            out = tl.trans(out)
        partial_squares = tl.zeros((x_ptrs.shape[0], BLOCK_K), tl.float32)
        for start in range(0, K, BLOCK_K):
            inside = (k < K) if K % BLOCK_K == 0 else (start + k < K)
            x = tl.load(x_ptrs[:, None] + start + k, mask=x_mask[:, None] & inside, other=0.0)
            if scales_ptr is not None:
                w, steps = fetch(weight_ptr, scales_ptr, KIND, GROUP, w_rows, w_mask, start, K, BLOCK_K, "")
            else:
                w = tl.load(w_ptrs + start + k, mask=w_mask[:, None] & inside, other=0.0)
            if gain_ptr is not None:
                wide = x.to(tl.float32)
                partial_squares += wide * wide
                x = (wide * tl.load(gain_ptr + start + k, mask=inside, other=0.0).to(tl.float32)).to(x.dtype)
            if scales_ptr is not None:
                out = tl.dot(unpack(w, steps, KIND).to(x.dtype), tl.trans(x), out, input_precision="ieee")
            else:
                out = tl.dot(x, tl.trans(w), out, input_precision="ieee")
        if scales_ptr is not None:
            out = tl.trans(out)
        squares = tl.sum(partial_squares, 1)
    if scales_ptr is not None:
        out *= SHRINK
    if gain_ptr is not None:
        out *= tl.rsqrt(squares / K + eps)[:, None]
    return out


@triton.jit
def gated_rows(tile, width, BLOCK_N: tl.constexpr):
    """Rows of a [gate; up] weight in the order gate 0, up 0, gate 1, ..., so that one product holds both."""
    n = tile * BLOCK_N + tl.arange(0, BLOCK_N)
    return n // 2 + n % 2 * width, n < 2 * width


@triton.jit
def swiglu(paired):
    gate, up = tl.split(tl.reshape(paired, (paired.shape[0], paired.shape[1] // 2, 2)))
    return gate * tl.sigmoid(gate) * up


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


# Few shapes, because each is compiled for every kernel at start-up.
_SHAPES = ((16, 16), (16, 64), (32, 32), (32, 64), (64, 64), (64, 128), (128, 128))
_TUNED_SHAPES = ((16, 32), (16, 128), (32, 16), (32, 128), (64, 32), (64, 256), (128, 64), (128, 256))


def _matrix_candidates(
    gpu: DeviceInfo, shape: tuple[int, int, int], itemsize: int, copies: int = 1
) -> list[LaunchConfig]:
    """For `copies` products of (rows, columns, depth) in one launch. The default is first."""
    rows, columns, depth = shape

    def fit(m: int, n: int, stages: int = 4, stretch: float = 1) -> LaunchConfig:
        k = int(stretch * next(k for most, k in ((48, 256), (96, 128), (math.inf, 64)) if m + n <= most))
        # A small tile waits for memory and not for arithmetic, so it gains from fewer steps even with some padding.
        padded = 4 / 3 * depth if m + n <= 96 else depth
        while k > 32 and (cdiv(depth, k) * k > padded or 3 * (m + n) * k * itemsize > gpu.shared_memory):
            k //= 2
        stages = min(stages, (gpu.shared_memory - 8192) // ((m + n) * k * itemsize))
        return LaunchConfig(m, n, k, 8 if m * n >= 128 * 128 else 4, stages)

    def cost(tile: tuple[int, int]) -> tuple[float, int]:
        # A multiprocessor fetches m + n elements in about the time that it multiplies 64 times as many pairs.
        m, n = tile
        waves = cdiv(copies * cdiv(rows, m) * cdiv(columns, n), gpu.multiprocessors)
        return waves * max(m + n, m * n / 64), m * n

    if itemsize > 2:  # float32 is for checking, and does not use the matrix units
        return [fit(*min(_SHAPES[:4], key=cost), stages=2)]
    best = min(_SHAPES, key=cost)
    near = sorted(_SHAPES + _TUNED_SHAPES, key=cost)[:5]
    others = [fit(*best, 6, 0.5), fit(*best, 3, 2), fit(*best, 3), *(fit(*tile) for tile in near)]
    return [config for config in dict.fromkeys([fit(*best), *others]) if config.stages > 1]


def matrix_config(
    gpu: DeviceInfo, name: str, shape: tuple[int, int, int], itemsize: int, copies: int = 1,
    library_from: float = math.inf,
) -> LaunchConfig:  # fmt: skip
    """A launcher that can call cuBLAS instead gives the rows from which that is the default."""
    shape = max(16, next_power_of_2(shape[0])), *shape[1:]

    def candidates() -> list[LaunchConfig]:
        ours, cublas = _matrix_candidates(gpu, shape, itemsize, copies), LaunchConfig(library="cublas")
        if library_from == math.inf:
            return ours
        return [cublas, *ours] if shape[0] >= library_from else [*ours, cublas]

    return tuning.choose(gpu, f"{name} {copies}x{'x'.join(map(str, shape))} b{itemsize}", candidates)
