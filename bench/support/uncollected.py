"""`omni`, with Python's cyclic collector off."""

import gc
import sys

from runtime.cli import main

if __name__ == "__main__":
    gc.disable()
    sys.exit(main())
