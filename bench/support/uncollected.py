"""`omni`, with Python's cyclic collector off, and a way to ask how much memory it has in use."""

import ctypes
import gc
import re
import signal
import sys

from bench.support.serving import Server
from bench.support.waiting import eventually
from runtime.cli import main

_TOTAL = re.compile(r"Total.*?in use bytes += +(\d+)\n", re.DOTALL)


def bytes_in_use(server: Server) -> int:
    """By malloc's count. The resident size also has what glibc keeps of freed memory: up to 64 MiB for each thread."""
    start = len(server.log.read_text())
    server.process.send_signal(signal.SIGUSR1)
    return int(eventually(lambda: _TOTAL.search(server.log.read_text(), start))[1])


if __name__ == "__main__":
    gc.disable()
    signal.signal(signal.SIGUSR1, lambda *_: ctypes.CDLL(None).malloc_stats())
    sys.exit(main())
