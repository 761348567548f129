"""glibc's count of this process's memory."""

import ctypes


class _Mallinfo(ctypes.Structure):
    _fields_ = (("counts", ctypes.c_size_t * 10),)


def heap_bytes() -> int:
    """What it has handed out and not got back. Resident memory also counts what it keeps: up to 64 MiB a thread."""
    mallinfo = ctypes.CDLL(None).mallinfo2
    mallinfo.restype = _Mallinfo
    counts = mallinfo().counts
    return int(counts[4] + counts[7])  # hblkhd and uordblks
