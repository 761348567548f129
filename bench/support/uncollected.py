"""`omni`, with Python's cyclic collector off. On SIGUSR1, glibc prints how much of its memory is in use."""

import ctypes
import gc
import signal
import sys

from runtime.cli import main

if __name__ == "__main__":
    gc.disable()
    signal.signal(signal.SIGUSR1, lambda *_: ctypes.CDLL(None).malloc_stats())
    sys.exit(main())
