"""Makes Triton's CPU interpreter fit to judge kernels: a GPU's numerics, checked memory accesses, and less overhead.

The stock interpreter keeps BF16 as uint16 and does integer arithmetic on it, with no error. Everything here patches
private parts of Triton 3.6. Launches may come from any thread, one at a time.
"""

import dataclasses
import functools
import importlib
import inspect

import ml_dtypes
import numpy as np
import torch
import triton.language as tl
from torch.utils._pytree import tree_leaves
from triton._C.libtriton import ir
from triton.runtime import interpreter
from triton.runtime.interpreter import GridExecutor, InterpreterBuilder, ReduceOps, TensorHandle

from tests.support import assembly

BFLOAT16 = np.dtype(ml_dtypes.bfloat16)
TF32_BITS = np.uint32(0xFFFF_E000)


def install():
    _mend_numerics()
    _check_accesses()
    _speed_up()
    assembly.install()
    # Launches run one after another, so there is nothing to wait for. Triton holds two copies of this module.
    for cuda in (tl.extra.cuda, importlib.import_module("triton.language.extra.cuda")):
        cuda.gdc_wait = cuda.gdc_launch_dependents = lambda: None


def _replaces(owner, name):
    """Puts the decorated function in place of `owner.name`; it is handed the original as its first argument."""

    def decorate(function):
        original = getattr(owner, name)
        setattr(owner, name, lambda *args, **kwargs: function(original, *args, **kwargs))

    return decorate


def _mend_numerics():
    by_name = {"bf16": BFLOAT16}

    @_replaces(interpreter, "_get_np_dtype")
    def numpy_type(original, triton_type):
        scalar = triton_type.scalar
        if scalar.name not in by_name:
            by_name[scalar.name] = original(scalar)
        return by_name[scalar.name]

    def cast(builder, source, target, rounding=None):
        if rounding == ir.ROUNDING_MODE.RTZ or source.dtype.scalar.is_fp8() or target.scalar.is_fp8():
            raise NotImplementedError("FP8 and rounding toward zero are not modelled")
        return TensorHandle(source.data.astype(interpreter._get_np_dtype(target)), target.scalar)

    def dot(builder, left, right, total, precision, imprecise_terms):
        factors = [operand.data.astype(total.data.dtype) for operand in (left, right)]
        if left.dtype.scalar.is_fp32() and precision == ir.INPUT_PRECISION.TF32:
            factors = [(factor.view(np.uint32) & TF32_BITS).view(np.float32) for factor in factors]
        return TensorHandle(np.matmul(*factors) + total.data, total.dtype.scalar)

    InterpreterBuilder.cast_impl = InterpreterBuilder.create_fp_to_fp = cast
    InterpreterBuilder.create_dot = dot
    InterpreterBuilder.get_bf16 = lambda builder, value: TensorHandle(np.array([value], BFLOAT16), tl.bfloat16)

    @_replaces(interpreter, "_patch_lang_tensor")
    def allow_loop_bounds(original, tensor, scope):
        original(tensor, scope)
        # Scalars are arrays of one element, which numpy 2.4 no longer turns into an int.
        scope.set_attr(tensor, "__index__", lambda scalar: int(scalar.handle.data.item()))


def _span(tensor):
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.data_ptr(), tensor.data_ptr() + (last + 1) * tensor.element_size()


def _check_accesses():
    """Every element read or written must lie between the first and last elements of some tensor argument."""
    spans = []

    @_replaces(GridExecutor, "__call__")
    def note_spans(original, executor, /, *args, **kwargs):
        # A tensor descriptor keeps its tensor in `base`.
        leaves = [getattr(leaf, "base", leaf) for leaf in tree_leaves((args, kwargs))]
        spans[:] = [_span(leaf) for leaf in leaves if torch.is_tensor(leaf) and leaf.numel()]
        return original(executor, *args, **kwargs)

    assembly.SPANS = spans

    def check(access, builder, pointers, mask):
        addresses = pointers.data[np.broadcast_to(mask.data, pointers.data.shape).astype(bool, copy=False)]
        if not addresses.size:
            return
        low, high = int(addresses.min()), int(addresses.max())
        if any(start <= low and high < end for start, end in spans):
            return
        for start, end in spans:  # one access may choose between tensors, lane by lane
            addresses = addresses[(addresses < start) | (addresses >= end)]
        if addresses.size:
            raise IndexError(f"out-of-bounds {access} of {addresses.size} elements in program {builder.grid_idx}")

    @_replaces(InterpreterBuilder, "create_masked_load")
    def load(original, builder, pointers, mask, other, *args, **kwargs):
        check("load", builder, pointers, mask)
        element = pointers.get_element_ty()
        if other is None and element.is_floating():  # on a GPU the masked lanes are undefined, not zero
            other = TensorHandle(np.full(pointers.data.shape, np.nan, interpreter._get_np_dtype(element)), element)
        return original(builder, pointers, mask, other, *args, **kwargs)

    @_replaces(InterpreterBuilder, "create_masked_store")
    def store(original, builder, pointers, values, mask, *args):
        check("store", builder, pointers, mask)
        return original(builder, pointers, values, mask, *args)

    @_replaces(InterpreterBuilder, "create_atomic_rmw")
    def atomic(original, builder, operation, pointers, values, mask, *args):
        check("atomic", builder, pointers, mask)
        return original(builder, operation, pointers, values, mask, *args)


def _speed_up():
    builder = interpreter.interpreter_builder
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)  # computed, and never raised
    patched_modules = set()

    @_replaces(GridExecutor, "__call__")
    def forget_patches(original, executor, /, *args, **kwargs):
        patched_modules.clear()
        return original(executor, *args, **kwargs)

    @_replaces(interpreter, "_patch_lang")
    def patch_once_a_launch(original, function):
        """The stock interpreter patches all of `tl` again on every call from one jitted function to another."""
        if function.__module__ in patched_modules:
            return None
        patched_modules.add(function.__module__)
        return original(function)

    @functools.cache
    def member_names(namespace):
        return [name for name, member in inspect.getmembers(namespace) if tl.core.is_builtin(member)]

    def patch_builtins(namespace, builder, scope):
        for name in member_names(namespace):
            if tl.core.is_builtin(member := getattr(namespace, name)):
                interpreter._patch_attr(namespace, name, member, builder, scope)

    interpreter._patch_builtin = patch_builtins

    @_replaces(ReduceOps, "apply_impl")
    def reduce(original, reduction, operands):
        """`tl.sort`, `tl.topk` and `tl.flip` rest on an xor reduction, which is otherwise a Python loop."""
        if reduction.combine_fn is not tl.standard._xor_combine:
            return original(reduction, operands)
        reduced = np.bitwise_xor.reduce(operands[0].handle.data, axis=reduction.axis, keepdims=reduction.keep_dims)
        return reduction.to_tensor(reduced, operands[0].dtype)
