"""`omni`, with Python's cyclic collector off, and a way to ask how much memory it has in use."""

import gc
import os
import re
import signal
import sys

from bench.support.heap import heap_bytes
from bench.support.serving import Server
from bench.support.waiting import eventually
from runtime.cli import main

_TOLD = re.compile(r"heap in use: (\d+)\n")


def bytes_in_use(server: Server) -> int:
    """The `heap_bytes` of a server that runs this module."""
    start = len(server.log.read_text())
    server.process.send_signal(signal.SIGUSR1)
    return int(eventually(lambda: _TOLD.search(server.log.read_text(), start))[1])


if __name__ == "__main__":
    gc.disable()
    signal.signal(signal.SIGUSR1, lambda *_: os.write(1, b"heap in use: %d\n" % heap_bytes()))
    sys.exit(main())
