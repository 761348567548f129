"""A frame's MTP (multi-token prediction) passes, their sampling and its embeddings' sum, in one cooperative launch.

The kernel is CUDA C++ in csrc/cuda, which CuPy compiles for the model's sizes, the GPU and the number of streams. Its
reference is the graph path in models/mtp.py.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from importlib import resources
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from runtime.kernels.hardware import DeviceInfo
from runtime.kernels.rope import Heads, Rotation
from runtime.kernels.sampling import SamplingBatch, SamplingParams

MOST_STREAMS = 8
FILES = ("ptx.cuh", "values.cuh", "layout.cuh", "ring.cuh", "product.cuh", "attention.cuh", "sampling.cuh", "mtp.cu")
OPTIONS = ("--std=c++17",)

_VALUE_TYPES = {torch.bfloat16: "unsigned short", torch.float32: "float"}
# Hopper's second-largest split of a multiprocessor's memory. It leaves 60 KiB of L1 for loads in flight.
_MOST_SHARED_BYTES = 195 << 10


class LayerWeights(NamedTuple):
    """One MTP layer's tensors, in the order that the kernel's arguments list them."""

    qkv: Tensor
    output: Tensor
    gate_up: Tensor
    down: Tensor
    attention_gain: Tensor
    mlp_gain: Tensor
    head_gains: Tensor


class MtpWeights(NamedTuple):
    """All that the kernel reads of the model. The tensors are the model's own, not copies."""

    layers: Sequence[LayerWeights]
    final_gain: Tensor
    heads: Sequence[Tensor]
    books: Sequence[Tensor]
    rotation: Rotation  # of each position
    attention: Heads  # its eps is that of every norm


@dataclass(frozen=True)
class Grid:
    """The kernel's launch shape. It is compiled in, and all its blocks must be resident at once."""

    blocks: int
    shared_bytes: int
    bulk_copies: bool  # by the copy engine, where otherwise each thread copies 16 bytes at a time
    warps: int = 8
    steps: int = 4  # runs of 32 inputs that a warp takes from each tile

    @classmethod
    def on(cls, gpu: DeviceInfo, width: int) -> Grid:
        """At most one block on a multiprocessor, and no more than the narrowest matrix has groups of 8 columns."""
        blocks = min(gpu.multiprocessors, width // 8)
        return cls(blocks, min(gpu.shared_memory, _MOST_SHARED_BYTES), gpu.capability >= 90)


class Operands:
    """The kernel's source and memory for one number of streams. Only `logits` is of use after a launch."""

    def __init__(self, weights: MtpWeights, streams: int, grid: Grid) -> None:
        self.weights, self.streams, self.grid = weights, streams, grid
        layer, heads, new = weights.layers[0], weights.attention, weights.final_gain.new_empty
        passes, vocab = len(weights.heads), weights.heads[0].shape[0]
        widths = (layer.qkv.shape[1], layer.qkv.shape[0], layer.output.shape[1], layer.down.shape[1])
        self.logits = new((passes, streams, vocab), dtype=torch.float32)
        self.scratch = (
            *(new((2 * streams, width)) for width in widths),
            new((len(weights.layers), streams, heads.keys, passes + 1, 2, heads.size)),
            new((streams, 2, vocab), dtype=torch.float32),
        )

    def source(self, files: Sequence[str] = FILES) -> str:
        """One text with no includes of ours, so that CuPy's cache notices a change to any file."""
        weights, grid, heads = self.weights, self.grid, self.weights.attention
        width, intermediate_size = weights.layers[0].down.shape
        constants = {
            "Layers": len(weights.layers),
            "Books": len(weights.books),
            "Vocab": self.logits.shape[2],
            "Width": width,
            "MlpWidth": intermediate_size,
            "Heads": heads.queries,
            "KvHeads": heads.keys,
            "HeadSize": heads.size,
            "Eps": float(heads.eps),
            "AttentionScale": heads.size**-0.5,
            "Settings": len(SamplingParams._fields),
            "Streams": self.streams,
            "Blocks": grid.blocks,
            "Warps": grid.warps,
            "Steps": grid.steps,
            "SharedBytes": grid.shared_bytes,
            "BulkCopies": grid.bulk_copies,
        }
        folder = resources.files("runtime") / "cuda"
        lines = [
            f"using Value = {_VALUE_TYPES[weights.final_gain.dtype]};",
            *(f"constexpr {type(value).__name__} k{name} = {str(value).lower()};" for name, value in constants.items()),
            *(f'#line 1 "{name}"\n{(folder / name).read_text()}' for name in files),
        ]
        return "\n".join(lines)

    def tensors(self, state: Tensor, sampling_batch: SamplingBatch, codes: Tensor, sums: Tensor) -> list[Tensor]:
        """In the order of `Arguments` in layout.cuh."""
        weights, streams = self.weights, self.streams
        if state.shape != (streams, *weights.final_gain.shape) or codes.shape != (streams, len(weights.books)):
            raise ValueError(f"the kernel for {streams} streams got a state of {state.shape}, codes of {codes.shape}")
        tensors = [
            *(tensor for layer in weights.layers for tensor in layer),
            weights.final_gain, *weights.heads, *weights.books, *weights.rotation,
            *self.scratch, self.logits,
            state, sampling_batch.params, sampling_batch.slots, sampling_batch.keys, codes, sums,
        ]  # fmt: skip
        if not all(tensor.is_contiguous() for tensor in tensors):
            raise ValueError("the kernel takes only contiguous tensors")
        return tensors


class PersistentMtp:
    """Compiles when it is made, so that a call only launches, and a graph can hold it."""

    def __init__(self, operands: Operands) -> None:
        import cupy

        if not hasattr(cupy.cuda.Stream, "from_external"):
            raise ImportError(f"it needs CuPy 14 or later, not {cupy.__version__}")
        self.operands, self._cuda = operands, cupy.cuda
        grid, self._device = operands.grid, operands.logits.device
        self._kernel = cupy.RawKernel(operands.source(), "persistent_mtp", OPTIONS, enable_cooperative_groups=True)
        with cupy.cuda.Device(self._device.index) as gpu:
            self._kernel.compile()
            self._kernel.max_dynamic_shared_size_bytes = grid.shared_bytes
            occupancy = cupy.cuda.driver.occupancyMaxActiveBlocksPerMultiprocessor
            each = occupancy(self._kernel.kernel.ptr, 32 * grid.warps, grid.shared_bytes)
            resident = each * gpu.attributes["MultiProcessorCount"]
        if resident < grid.blocks:  # CuPy would shrink the grid, and some columns would have no owner
            raise RuntimeError(f"the card holds {resident} of the kernel's {grid.blocks} blocks at once")

    def __call__(self, state: Tensor, sampling_batch: SamplingBatch, codes: Tensor, sums: Tensor) -> None:
        """From the Talker's state and codes[:, 0], fill codes[:, 1:] and the rows of `sums` for the batch's slots."""
        grid, tensors = self.operands.grid, self.operands.tensors(state, sampling_batch, codes, sums)
        # CuPy passes an array of one element by value, as the bytes of a struct.
        arguments = np.zeros(1, [("pointers", np.uint64, len(tensors))])
        arguments["pointers"] = [tensor.data_ptr() for tensor in tensors]
        stream = self._cuda.Stream.from_external(torch.cuda.current_stream(self._device))
        with self._cuda.Device(self._device.index), stream:
            self._kernel((grid.blocks,), (32 * grid.warps,), (arguments,), shared_mem=grid.shared_bytes)
