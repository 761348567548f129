"""The tile of x @ weight.T that the linear and expert kernels share."""

from __future__ import annotations

import triton
import triton.language as tl

from runtime.kernels.hardware import await_inputs
from runtime.kernels.unpack import SHRINK, fetch, times_vector, unpack


@triton.jit
def project_row(
    x_ptr, weight_ptr, scales_ptr, KIND: tl.constexpr, GROUP: tl.constexpr, w_rows, w_mask, gain_ptr, eps,
    K: tl.constexpr, BLOCK_K: tl.constexpr, CHAINED: tl.constexpr,
):  # fmt: skip
    """float32 [1, n] from one row of x and the numbers of n rows of the weight, each K long. See `project`.

    The whole tile of weights is requested at once, while the kernel before this one still runs.
    """
    k = tl.arange(0, BLOCK_K)[None, :]
    if scales_ptr is not None:
        w, scales = fetch(weight_ptr, scales_ptr, KIND, GROUP, w_rows, w_mask, 0, K, BLOCK_K, "evict_first")
    else:
        w_ptrs = weight_ptr + w_rows[:, None] * K + k
        w = tl.load(w_ptrs, mask=w_mask[:, None] & (k < K), other=0.0, eviction_policy="evict_first")
    if gain_ptr is not None:
        gain = tl.load(gain_ptr + k, mask=k < K, other=0.0)
    await_inputs(CHAINED)
    x = tl.load(x_ptr + k, mask=k < K, other=0.0).to(tl.float32)
    if gain_ptr is not None:
        squares = tl.sum(x * x)
        x *= gain.to(tl.float32)
    if scales_ptr is not None:
        out = times_vector(after_wait(w, x_ptr, CHAINED), scales, KIND, x)
    else:
        out = tl.sum(w.to(tl.float32) * x, 1)
    if gain_ptr is not None:
        out *= tl.rsqrt(squares / K + eps)
    return out[None, :]


@triton.jit
def after_wait(words, x_ptr, CHAINED: tl.constexpr):
    """Unless packed words depend on an input, the assembler unpacks them all before the wait, and spills them."""
    if CHAINED:
        first = tl.load(x_ptr).to(tl.float32)
        words |= (first != first).to(tl.int32)  # NaN, which spoils the result anyway
    return words


@triton.jit
def project(
    x_ptrs, x_mask, weight_ptr, scales_ptr, KIND: tl.constexpr, GROUP: tl.constexpr, w_rows, w_mask, gain_ptr, eps,
    K, BLOCK_K: tl.constexpr, RAGGED: tl.constexpr,
):  # fmt: skip
    """float32 [m, n] from pointers to m rows of x and the numbers of n rows of the weight, each K long.

    With `gain`, x is RMS-normalised on the way: the row's scale commutes with the product, so it is applied last.
    With `scales`, the weight is packed, and K must be a constant. RAGGED says that BLOCK_K does not divide K.
    """
    k = tl.arange(0, BLOCK_K)[None, :]
    w_ptrs = (weight_ptr + w_rows * K)[:, None]
    out = tl.zeros((x_ptrs.shape[0], w_rows.shape[0]), tl.float32)
    if scales_ptr is not None:  # only the left factor can go from registers to the matrix units
        out = tl.trans(out)
    partial_squares = tl.zeros((x_ptrs.shape[0], BLOCK_K), tl.float32)
    for start in range(0, K, BLOCK_K):
        inside = (start + k < K) if RAGGED else (k < BLOCK_K)
        x = tl.load(x_ptrs[:, None] + start + k, mask=x_mask[:, None] & inside, other=0.0)
        if scales_ptr is not None:
            w, scales = fetch(weight_ptr, scales_ptr, KIND, GROUP, w_rows, w_mask, start, K, BLOCK_K, "")
        else:
            w = tl.load(w_ptrs + start + k, mask=w_mask[:, None] & inside, other=0.0)
        if gain_ptr is not None:
            wide = x.to(tl.float32)
            partial_squares += wide * wide
            x = (wide * tl.load(gain_ptr + start + k, mask=inside, other=0.0).to(tl.float32)).to(x.dtype)
        if scales_ptr is not None:
            out = tl.dot(unpack(w, scales, KIND, x.dtype), tl.trans(x), out, input_precision="ieee")
        else:
            out = tl.dot(x, tl.trans(w), out, input_precision="ieee")
    if scales_ptr is not None:
        out = tl.trans(out) * SHRINK
    if gain_ptr is not None:
        out *= tl.rsqrt(tl.sum(partial_squares, 1) / K + eps)[:, None]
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
