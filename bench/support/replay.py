"""CUDA-graph semantics on a CPU, for torch operations and interpreted Triton launches.

As on a GPU, capture computes nothing: it fixes addresses, shapes and Python values. Replay runs none of the captured
function's Python. What real capture refuses, or would get wrong in silence, raises `CaptureError`.
"""

import functools
import threading
from unittest import mock

import torch
from torch import Tag, Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only
from triton.runtime.interpreter import InterpretedFunction

aten = torch.ops.aten

COPIES = {aten.copy_, aten._to_copy, aten.index_put_}
INDEXING = {aten.index, aten.index_put, aten.index_put_}
UNINITIALISED = {aten.empty, aten.empty_like, aten.empty_strided, aten.new_empty, aten.new_empty_strided}


class CaptureError(RuntimeError):
    pass


class RecordedGraph:
    def __init__(self):
        self._nodes = []

    def capture(self, function):
        """Returns what `function` returns: tensors that hold poison until a replay fills them."""
        nodes, thread, run = [], threading.current_thread(), InterpretedFunction.run

        def launch(kernel, /, *args, grid, **kwargs):
            if threading.current_thread() is not thread:
                return run(kernel, *args, grid=grid, **kwargs)
            if callable(grid):
                grid = grid(dict(zip(kernel.arg_names, args, strict=False)) | kwargs)
            return nodes.append(functools.partial(run, kernel, *_pinned(args), grid=grid, **_pinned(kwargs)))

        with mock.patch.object(InterpretedFunction, "run", launch), _NoTransfers(), _Recorder(nodes):
            result = function()
        self._nodes = nodes
        return result

    def replay(self):
        with torch.inference_mode():
            for node in self._nodes:
                node()


def tensors_in(tree):
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]


def is_view(op):
    return op.is_view or Tag.inplace_view in op.tags


def reads_values(op, args, kwargs):
    """Whether the host must wait for a tensor's values, to return them or to size the result."""
    if op.overloadpacket in INDEXING:
        return any(index.dtype == torch.bool for index in tensors_in(args[1]))
    unknown_shape = Tag.dynamic_output_shape in op.tags and kwargs.get("output_size") is None
    return unknown_shape or Tag.data_dependent_output in op.tags


def _pinned(tree):
    """Aliases that keep today's address, shape and strides, whatever later happens to the originals."""
    return tree_map_only(Tensor, Tensor.detach, tree)


def poison(tensor):
    if tensor.is_floating_point() or tensor.is_complex():
        return tensor.fill_(torch.nan)
    return tensor.fill_(True if tensor.dtype == torch.bool else torch.iinfo(tensor.dtype).max)


class _NoTransfers(TorchFunctionMode):
    """On CPU tensors these calls never reach the dispatcher."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function in (Tensor.tolist, Tensor.numpy, Tensor.cpu, Tensor.__array__, Tensor.__repr__):
            raise CaptureError(f"host sync: {function.__name__}")
        if function in (torch.tensor, torch.as_tensor) and not isinstance(args[0], Tensor):
            raise CaptureError("tensor built from Python data")
        return function(*args, **(kwargs or {}))


class _Recorder(TorchDispatchMode):
    def __init__(self, nodes):
        super().__init__()
        self.nodes = nodes
        self.literals = set()

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        with self:  # under inference_mode, composite operations arrive whole
            if (result := op.decompose(*args, **kwargs)) is not NotImplemented:
                return result
        if op is aten.lift_fresh.default:
            if args[0].ndim:
                raise CaptureError("tensor built from Python data")
            self.literals.add(args[0])
            return args[0]
        if op.overloadpacket in COPIES and self.literals.intersection(tensors_in(args)):
            raise CaptureError("this assignment copies Python data from the host: use fill_ or index_fill_")
        if reads_values(op, args, kwargs):
            raise CaptureError(f"host sync: {op}")
        if Tag.nondeterministic_seeded in op.tags and "attention" not in op.name():  # tagged for its dropout
            raise CaptureError(f"torch's random numbers do not advance on a raw graph launch: {op}")
        return op(*args, **kwargs) if is_view(op) else self._record(op, args, kwargs)

    def _record(self, op, args, kwargs):
        """Takes the result's shape from the meta device, so no garbage index is followed and no state is touched."""
        real, outputs = {}, []

        def to_meta(tensor):
            meta = torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")
            real[meta] = tensor
            return meta

        def from_meta(meta):
            if meta not in real:
                real[meta] = poison(torch.empty_strided(meta.shape, meta.stride(), dtype=meta.dtype))
            outputs.append(real[meta].detach())
            return real[meta]

        meta_args, meta_kwargs = tree_map_only(Tensor, to_meta, (args, kwargs))
        if any(argument.name == "device" for argument in op._schema.arguments):
            meta_kwargs["device"] = torch.device("meta")
        result = tree_map_only(Tensor, from_meta, op(*meta_args, **meta_kwargs))
        self.nodes.append(functools.partial(_run_into, outputs, op, *_pinned((args, kwargs))))
        return result


def _run_into(outputs, op, args, kwargs):
    for output, value in zip(outputs, tensors_in(op(*args, **kwargs)), strict=True):
        if op.overloadpacket in UNINITIALISED:
            poison(output)
        elif value.data_ptr() != output.data_ptr():
            output.copy_(value)
