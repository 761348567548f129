"""Asking for weights before the dependent-launch wait, where a kernel cannot yet hold them.

A product of several rows streams its weights through a loop that cannot start without its inputs. So its first programs
have the copy engine bring the whole matrix into the L2 cache, while the launch before them still runs.
"""

from __future__ import annotations

import triton
import triton.language as tl
from torch import Tensor

from runtime.kernels.hardware import DeviceInfo

_MOST_BYTES = 24 << 20  # half of an H100's L2 cache
_MOST_SHARE = 256 << 10


def arguments(gpu: DeviceInfo, weight: Tensor | None, programs: int) -> dict[str, object]:
    """The launch arguments for `prefetch`. Only the first wave of programs starts early enough to take a share."""
    if weight is None or gpu.capability < 90 or weight.storage_offset() * weight.element_size() % 16:
        return {"ahead_ptr": None, "ahead_bytes": 0, "ahead_share": 0}
    size, sharers = min(weight.nbytes, _MOST_BYTES) // 16 * 16, min(programs, gpu.multiprocessors)
    share = min(triton.cdiv(size, 128 * sharers) * 128, _MOST_SHARE)
    return {"ahead_ptr": weight, "ahead_bytes": min(size, share * sharers), "ahead_share": share}


UNSPECIALISED = ["ahead_bytes", "ahead_share"]
INSTRUCTION = tl.constexpr(
    "{ .reg .pred first; .reg .u32 thread; mov.u32 thread, %tid.x; setp.eq.u32 first, thread, 0;"
    " @first cp.async.bulk.prefetch.L2.global [$1], $2; mov.u32 $0, 0; }"
)


@triton.jit
def prefetch(ahead_ptr, ahead_bytes, ahead_share, program):
    if ahead_ptr is not None:
        start = program.to(tl.int64) * ahead_share
        if start < ahead_bytes:
            share_ptr = ahead_ptr.to(tl.pointer_type(tl.int8)) + start
            size = tl.minimum(ahead_bytes - start, ahead_share).to(tl.int32)
            tl.inline_asm_elementwise(INSTRUCTION, "=r,l,r", [share_ptr, size], tl.int32, is_pure=False, pack=1)
