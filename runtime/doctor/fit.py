"""What fits a GPU. Each function prints it, and returns whether the model fits as it was asked for."""

from __future__ import annotations

import torch

from runtime.engine.memory import Capacity, Memory, WontFitError, memory_of
from runtime.loading.source import ModelSource

_CUDA_CONTEXT_MIB = 600


def idle_gpu(mebibytes: int) -> Memory:
    """Of the size that nvidia-smi gives."""
    if mebibytes <= _CUDA_CONTEXT_MIB:
        raise ValueError(f"a card's memory is given in MiB, such as 24564, and {mebibytes} is too little for CUDA")
    return Memory(free=(mebibytes - _CUDA_CONTEXT_MIB) << 20, total=mebibytes << 20)


def show_for_card(source: ModelSource, capacity: Capacity, mebibytes: int, *, shorten: bool) -> bool:
    return _show(source, capacity, torch.bfloat16, idle_gpu(mebibytes), shorten=shorten)


def show_for_device(
    source: ModelSource, capacity: Capacity, device: torch.device, dtype: torch.dtype, *, shorten: bool
) -> bool:
    return _show(source, capacity, dtype, memory_of(device), shorten=shorten)


def _show(source: ModelSource, capacity: Capacity, dtype: torch.dtype, memory: Memory, *, shorten: bool) -> bool:
    fits = True
    try:
        print(source.footprint(dtype, capacity).plan(memory, fill=memory.on_gpu, shorten=shorten))
    except WontFitError as error:
        print(error)
        fits = False
    print("\nThe longest context that fits, as asked and with smaller weights")
    print(*source.fits(dtype, capacity, memory), sep="\n")
    return fits
