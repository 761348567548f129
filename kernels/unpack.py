"""How kernels read the packed weights of `packed.py`, and the kernel that makes a plain copy of them.

Conversion instructions run at an eighth of the rate, so none is used. A mask leaves two codes in the halves of a word,
and read as BF16 each is its value times a tiny power of two: an integer below 256 is a denormal or just above one. One
packed multiply-add then takes back the power and removes the zero point from both. It applies the scale too where that
rounds only once, which is when the scale is BF16 and the zero point a power of two.
"""

from __future__ import annotations

import torch
import triton
import triton.language as tl
from torch import Tensor

from runtime.kernels import hardware
from runtime.kernels.hardware import await_inputs
from runtime.kernels.packed import Matrix

# Levels come out divided by this, since BF16 has no power of two that would take a denormal all the way back.
SHRINK = tl.constexpr(2.0**40)
MULTIPLY_ADD = tl.constexpr("fma.rn.bf16x2 $0, $1, $2, $3;")
_BOTH = tl.constexpr(0x0001_0001)
_MINUS_ZERO = tl.constexpr(-0x7FFF_8000)  # 0x80008000


def arguments(weight: Matrix) -> dict[str, object]:
    """The launch arguments that describe a plain or packed weight. KIND is "" for a plain one."""
    if isinstance(weight, Tensor):
        return {"weight_ptr": weight, "scales_ptr": None, "KIND": "", "GROUP": 0}
    kind = "uint4" if weight.zero_points else weight.kind
    return {"weight_ptr": weight.words, "scales_ptr": weight.scales, "KIND": kind, "GROUP": weight.scheme.group}


@triton.constexpr_function
def per_word(kind):
    return 8 if kind in ("int4", "uint4") else 4


@triton.constexpr_function
def _power(exponent):
    """2 ** exponent / SHRINK in BF16, in both halves of a word."""
    return ((exponent - 40 + 127) << 7) * 0x0001_0001


@triton.jit
def fetch(
    words_ptr, scales_ptr, KIND: tl.constexpr, GROUP: tl.constexpr, rows, mask, start, K: tl.constexpr,
    BLOCK_K: tl.constexpr, EVICT: tl.constexpr,
):  # fmt: skip
    """The words of a tile from weight `start` of each row, and the scale of each unit."""
    PER_WORD: tl.constexpr = per_word(KIND)
    word = tl.arange(0, BLOCK_K // PER_WORD)[None, :]
    word_ptrs = words_ptr + rows[:, None] * (K // PER_WORD) + word + start // PER_WORD
    inside = (word < K) if K % BLOCK_K == 0 else (start + word * PER_WORD < K)
    words = tl.load(word_ptrs, mask=mask[:, None] & inside, other=0, eviction_policy=EVICT)
    # Where a tile holds whole groups, each scale is read once, in loads that are wide enough to run ahead.
    STEP: tl.constexpr = GROUP if BLOCK_K % GROUP == 0 else 4 * PER_WORD
    step = tl.arange(0, BLOCK_K // STEP)[None, :]
    group = start // BLOCK_K * (BLOCK_K // GROUP) + step if STEP == GROUP else (start + step * STEP) // GROUP
    inside = (step < K) if K % BLOCK_K == 0 else (group < K // GROUP)
    scales = tl.load(scales_ptr + rows[:, None] * (K // GROUP) + group, mask=mask[:, None] & inside, other=0.0)
    by_unit = tl.broadcast_to(scales[:, :, None], (rows.shape[0], BLOCK_K // STEP, STEP // (4 * PER_WORD)))
    return words, tl.reshape(by_unit, (rows.shape[0], BLOCK_K // (4 * PER_WORD)))


@triton.jit
def _multiply_add(a, b, c):
    """a * b + c on the two BF16 halves of int32 words."""
    b, c = tl.zeros_like(a) + b, tl.zeros_like(a) + c
    return tl.inline_asm_elementwise(MULTIPLY_ADD, "=r,r,r,r", [a, b, c], tl.int32, is_pure=True, pack=1)


@triton.jit
def _in_both_halves(x):
    return x.to(tl.bfloat16).to(tl.uint16, bitcast=True).to(tl.int32) * _BOTH


@triton.jit
def _without_zero_point(scales, KIND: tl.constexpr):
    if KIND == "uint4":
        scales = (scales.to(tl.int32, bitcast=True) & -16).to(tl.float32, bitcast=True)
    return scales


@triton.jit
def _times(factor, constant):
    return constant if factor is None else _multiply_add(factor, constant, _MINUS_ZERO)


@triton.jit
def _levels(words, scales, KIND: tl.constexpr, SCALED: tl.constexpr):
    """Pairs of levels / SHRINK, times their scales if SCALED, as int32 [rows, units, pairs of a word, 4 words]."""
    ROWS: tl.constexpr = scales.shape[0]
    UNITS: tl.constexpr = scales.shape[1]
    words = tl.reshape(words, (ROWS, UNITS, 4))
    factor = _in_both_halves(scales)[:, :, None] if SCALED else None
    if KIND == "fp8":  # the sign stays, and the exponent and mantissa move under BF16's, which makes 2 ** -120 of it
        step = _times(factor, _power(120))
        even = _multiply_add((words << 8) & _MINUS_ZERO | (words << 4) & 0x07F0_07F0, step, _MINUS_ZERO)
        pairs = tl.join(even, _multiply_add(words & _MINUS_ZERO | (words >> 4) & 0x07F0_07F0, step, _MINUS_ZERO))
    elif KIND == "int8":
        step, offset = _times(factor, _power(133)), _times(factor, _power(7) + _MINUS_ZERO)
        even = _multiply_add(words & 0x00FF_00FF, step, offset)
        pairs = tl.join(even, _multiply_add((words >> 8) & 0x00FF_00FF, step, offset))
    else:
        low_step, high_step = _times(factor, _power(133)), _times(factor, _power(129))
        if KIND == "uint4":
            offset = _times((scales.to(tl.int32, bitcast=True) & 15)[:, :, None] * _BOTH, _power(133) + _MINUS_ZERO)
        else:
            offset = _times(factor, _power(3) + _MINUS_ZERO)
        first = _multiply_add(words & 0x000F_000F, low_step, offset)
        second = _multiply_add(words & 0x00F0_00F0, high_step, offset)
        third = _multiply_add((words >> 8) & 0x000F_000F, low_step, offset)
        fourth = _multiply_add((words >> 8) & 0x00F0_00F0, high_step, offset)
        pairs = tl.reshape(tl.join(tl.join(first, third), tl.join(second, fourth)), (ROWS, UNITS, 4, 4))
    return tl.permute(pairs, (0, 1, 3, 2))


@triton.jit
def _widened(pairs):
    """float32 [rows, units, weights of a unit]."""
    halves = tl.join(pairs << 16, pairs & -0x1_0000).to(tl.float32, bitcast=True)
    return tl.reshape(halves, (pairs.shape[0], pairs.shape[1], 8 * pairs.shape[2]))


@triton.jit
def unpack(words, scales, KIND: tl.constexpr, DTYPE: tl.constexpr):
    """Weights / SHRINK as [rows, weights], from what `fetch` gives."""
    AT_ONCE: tl.constexpr = tl.bfloat16 == DTYPE and scales.dtype == tl.bfloat16
    pairs = _levels(words, scales, KIND, AT_ONCE)
    scales = _without_zero_point(scales, KIND).to(tl.float32)
    if tl.bfloat16 == DTYPE:
        if not AT_ONCE:  # a finer scale is the sum of two BF16 values
            error = _in_both_halves(scales - scales.to(tl.bfloat16).to(tl.float32))[:, :, None, None]
            pairs = _multiply_add(pairs, _in_both_halves(scales)[:, :, None, None], _times(pairs, error))
        weights = tl.join(pairs.to(tl.int16), (pairs >> 16).to(tl.int16)).to(tl.bfloat16, bitcast=True)
    else:
        weights = _widened(pairs) * scales[:, :, None]
    return tl.reshape(weights, (words.shape[0], words.shape[1] * per_word(KIND)))


@triton.jit
def times_vector(words, scales, KIND: tl.constexpr, x):
    """weights @ x for float32 x [1, weights]. Each unit's scale multiplies its sum, and not each of its weights."""
    levels = _widened(_levels(words, scales, KIND, False))
    # A new axis takes its layout from its user, so x moves to the weights' threads and not the reverse.
    sums = tl.sum(levels * tl.reshape(x, (levels.shape[1], levels.shape[2]))[None, :, :], 2)
    return tl.sum(sums * _without_zero_point(scales, KIND).to(tl.float32), 1) * SHRINK


@triton.jit
def unpack_kernel(
    weight_ptr, scales_ptr, KIND: tl.constexpr, GROUP: tl.constexpr, out_ptr, N, K: tl.constexpr, BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr, CHAINED: tl.constexpr,
):  # fmt: skip
    n, start = tl.program_id(0) * BLOCK_N + tl.arange(0, BLOCK_N), tl.program_id(1) * BLOCK_K
    words, scales = fetch(weight_ptr, scales_ptr, KIND, GROUP, n, n < N, start, K, BLOCK_K, "evict_first")
    await_inputs(CHAINED)
    k = start + tl.arange(0, BLOCK_K)[None, :]
    weights = unpack(words, scales, KIND, out_ptr.dtype.element_ty) * SHRINK
    tl.store(out_ptr + n[:, None] * K + k, weights, mask=(n < N)[:, None] & (k < K))


def launch(weight: Matrix, dtype: torch.dtype) -> Tensor:
    """A plain copy of one matrix, for cuBLAS."""
    if isinstance(weight, Tensor):
        return weight
    out = weight.words.new_empty(weight.shape, dtype=dtype)
    columns, depth = weight.shape
    n, k = 16, 512
    unpack_kernel[triton.cdiv(columns, n), triton.cdiv(depth, k)](
        **arguments(weight), out_ptr=out, N=columns, K=depth, BLOCK_N=n, BLOCK_K=k,
        **hardware.chained(hardware.device_info(out.device)),
    )  # fmt: skip
    return out
