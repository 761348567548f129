"""The prefix cache's second tier: pinned host memory. The core decides what is in it (csrc/tiered_cache.h)."""

from __future__ import annotations

import contextlib
import logging
import mmap
import threading
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import psutil
from numpy.typing import NDArray

from runtime._core import Driver, PageCopier, PagedTensor, StepLoop
from runtime.engine.runner import ModelRunner

logger = logging.getLogger(__name__)

_DEFAULT_MOST = 64 << 30
_SPARED_SHARE = 8  # a tier of the default size stops growing when under one part in this many of memory is available
# Pinning may hold up other threads' driver calls, so it is done a little at a time.
_BLOCK_BYTES = 32 << 20
_BLOCK_PAGES = 256
_MAX_PITCH = (1 << 31) - 1  # of CUDA's strided copies


class HostCache:
    """Gives the core pinned pages as it runs short of them, and the means to copy pages in and out.

    `copy` and `grow` each take a thread until the loop stops. Nothing waits for memory to be pinned: a page that finds
    no room is not saved.
    """

    def __init__(self, runner: ModelRunner, loop: StepLoop, size: int | None) -> None:
        """`size` is the most bytes to pin. None takes a share of this machine's memory."""
        self._loop = loop
        self._driver: Driver | None = runner.stream.copy_driver()
        self._yields_to_others = size is None
        self._copying_over = threading.Event()
        self._tensors: list[PagedTensor] = []
        self._page_bytes = 0
        for talker, tensor in runner.paged_tensors():
            rows, pages, _ = tensor.shape
            width = tensor[0, 0].nbytes
            self._tensors.append(
                PagedTensor(
                    talker=talker,
                    address=tensor.data_ptr(),
                    rows=rows,
                    pages=pages,
                    width=width,
                    host_offset=self._page_bytes,
                )
            )
            self._page_bytes += rows * width
        self._most_pages = (default_size() if size is None else size) // self._page_bytes
        if any(tensor.rows > 1 and tensor.pages * tensor.width > _MAX_PITCH for tensor in self._tensors):
            logger.warning("there is no host cache, as the GPU's is too large to copy from; lower cache_tokens for one")
            self._most_pages = 0

    def copy(self) -> None:
        try:
            self._loop.copy_pages(PageCopier(self._tensors, self._driver))
        finally:
            self._copying_over.set()

    def grow(self) -> None:
        blocks: list[NDArray[np.uint8]] = []
        block_pages = min(max(1, _BLOCK_BYTES // self._page_bytes), _BLOCK_PAGES)
        for pages in range(0, self._most_pages, block_pages):
            if not self._loop.await_host_shortage():
                break
            try:
                block = self._pin(min(block_pages, self._most_pages - pages) * self._page_bytes)
            except (MemoryError, OSError, RuntimeError) as error:
                logger.warning("the host cache stays at %.2f GiB: %s", pages * self._page_bytes / 2**30, error)
                break
            blocks.append(block)
            self._loop.add_host_pages(range(block.ctypes.data, block.ctypes.data + len(block), self._page_bytes))
        self._copying_over.wait()
        if self._driver:
            for block in blocks:
                self._driver.unpin(block.ctypes.data)

    def _pin(self, size: int) -> NDArray[np.uint8]:
        """torch's pinned allocator would round the size up to a power of two, and never give the memory back."""
        if self._yields_to_others:
            available, total = host_memory()
            if available < total // _SPARED_SHARE:
                raise MemoryError("little host memory is left")
        memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
        memory.madvise(mmap.MADV_DONTFORK)  # or a fork would copy it
        with contextlib.suppress(OSError):  # they pin faster, where the kernel has them
            memory.madvise(mmap.MADV_HUGEPAGE)
        block = np.frombuffer(memory, np.uint8)
        block.fill(0)  # so that the page faults are taken here, and not inside the driver
        if self._driver:
            self._driver.pin(block.ctypes.data, size)
        return block


def default_size(root: Path = Path("/")) -> int:
    """Half of the memory, shared out as if every GPU had a replica. CUDA_VISIBLE_DEVICES hides none of these files."""
    gpus = len(list(root.glob("dev/nvidia[0-9]*")))
    _, total = host_memory(root)
    return min(total // 2 // max(1, gpus), _DEFAULT_MOST)


def host_memory(root: Path = Path("/")) -> tuple[int, int]:
    """Available and total bytes, within the limit of every control group that this process is in."""
    machine = psutil.virtual_memory()
    available, total = machine.available, machine.total
    for limit, used in _control_groups(root):
        available, total = min(available, limit - used), min(total, limit)
    return available, total


def _control_groups(root: Path) -> Iterator[tuple[int, int]]:
    """Each one's limit, and what it uses beside the page cache, which gives way."""
    for line in (root / "proc/self/cgroup").read_text().splitlines():
        _, controllers, group = line.split(":", 2)
        if not controllers:
            mount, limit_name, used_name = root / "sys/fs/cgroup", "memory.max", "anon"
        elif "memory" in controllers.split(","):  # version 1
            mount, limit_name, used_name = root / "sys/fs/cgroup/memory", "memory.limit_in_bytes", "total_rss"
        else:
            continue
        own = Path(group.lstrip("/"))
        for folder in (mount / path for path in (own, *own.parents)):
            if (folder / limit_name).exists() and (limit := (folder / limit_name).read_text().strip()) != "max":
                stat = (folder / "memory.stat").read_text().split() if (folder / "memory.stat").exists() else []
                yield int(limit), int(stat[stat.index(used_name) + 1]) if used_name in stat else 0
