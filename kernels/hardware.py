"""What launchers need to know about the GPU, and programmatic dependent launch."""

from __future__ import annotations

import contextlib
import functools
from contextvars import ContextVar
from dataclasses import dataclass

import torch
import triton
import triton.language as tl


@dataclass(frozen=True)
class DeviceInfo:
    """The facts about a GPU that launch configs depend on."""

    name: str
    capability: int  # 90 for sm_90
    multiprocessors: int
    shared_memory: int  # bytes that one block may use


# Few multiprocessors give few, large programs, which is what Triton's interpreter runs fastest.
_INTERPRETER = DeviceInfo("interpreter", 0, 2, 101_376)

# The GPU that meta tensors stand for, while launches are collected and not made.
rehearsed: ContextVar[DeviceInfo] = ContextVar("rehearsed", default=_INTERPRETER)
# The GPUs on which a first start found right results only without dependent launch.
unchained: set[DeviceInfo] = set()


def device_info(device: torch.device) -> DeviceInfo:
    return _cuda_info(device) if device.type == "cuda" else rehearsed.get()


@functools.cache
def _cuda_info(device: torch.device) -> DeviceInfo:
    found = torch.cuda.get_device_properties(device)
    capability = 10 * found.major + found.minor
    return DeviceInfo(found.name, capability, found.multi_processor_count, found.shared_memory_per_block_optin)  # type: ignore[attr-defined]


def selected(device: torch.device) -> contextlib.AbstractContextManager[object]:
    """Triton launches on the current device, wherever a kernel's tensors are."""
    return torch.cuda.device(device) if device.type == "cuda" else contextlib.nullcontext()


def chained(gpu: DeviceInfo) -> dict[str, bool]:
    """Launch arguments that let a kernel start while the one before it still runs."""
    if gpu.capability >= 90 and gpu not in unchained:
        return {"CHAINED": True, "launch_pdl": True}
    return {"CHAINED": False}


@triton.jit
def await_inputs(CHAINED: tl.constexpr):
    """Every program of a chained kernel calls this. Before it, read only weights and the plan, and write nothing."""
    if CHAINED:
        tl.extra.cuda.gdc_wait()
        tl.extra.cuda.gdc_launch_dependents()
