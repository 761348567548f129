"""A model of each piece of inline assembly, for Triton's interpreter. Assembly that has none here is refused."""

import types

import ml_dtypes
import numpy as np
import triton.language as tl
from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

SPANS = []  # of the running kernel's tensors
prefetched = []  # (address, bytes)


def multiply_add(a, b, c):
    """fma.rn.bf16x2: denormals are kept, and the exact result is rounded once, to the nearest or else to even."""
    a, b, c = (np.ascontiguousarray(x).view(ml_dtypes.bfloat16).astype(np.float64) for x in (a, b, c))
    with np.errstate(all="ignore"):
        exact = a * b + c
        step = np.ldexp(1.0, np.maximum(np.frexp(exact)[1] - 8, -133))
        return (np.rint(exact / step) * step).astype(ml_dtypes.bfloat16).view(np.int32)


def prefetch(address, size):
    """cp.async.bulk.prefetch.L2 changes no value, but its range must be aligned and lie in an allocation."""
    first, count = int(address.item()), int(size.item())
    if first % 16 or count % 16 or count <= 0 or not any(a <= first and first + count <= b for a, b in SPANS):
        raise IndexError(f"a prefetch of {count} bytes is misaligned or out of bounds")
    prefetched.append((first, count))
    return np.zeros(1, np.int32)


def _run(builder, text, constraints, values, result_types, is_pure, pack):
    from runtime.kernels import prefetch as prefetching
    from runtime.kernels import unpack

    model = {unpack.MULTIPLY_ADD.value: multiply_add, prefetching.INSTRUCTION.value: prefetch}[text]
    result = TensorHandle(model(*(value.data for value in values)), tl.int32)
    return types.SimpleNamespace(get_result=lambda index: result)


def install():
    InterpreterBuilder.create_inline_asm = _run
