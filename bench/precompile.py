"""Fill Triton's cache on disk, on every core at once, as start-up does for itself.

    python -m bench.precompile               # what an engine launches at the 30B shapes
    python -m bench.precompile candidates    # what the tuner tries

It loads no weights, and with --sm it needs no GPU.
"""

from __future__ import annotations

import argparse
import time
from functools import partial
from operator import itemgetter

import torch

from bench.support.compile import CARDS
from bench.tune import cases_by_value
from runtime.engine.memory import Capacity
from runtime.first_start import compiler
from runtime.first_start.catalogue import catalogue
from runtime.first_start.rehearsal import Blueprint
from runtime.kernels import hardware
from runtime.loading.presets import preset_config
from runtime.loading.source import ModelSource

TARGETS = ("30b", "int4", "tiny", "defaults", "candidates")


def jobs_for(target: str, only: str) -> list[compiler.Job]:
    """Kernels are compiled in this order, so a run that is cut short has done what is needed first."""
    if target in ("defaults", "candidates"):
        cases = cases_by_value() if target == "candidates" else catalogue(preset_config("random:30b"))
        keep = itemgetter(slice(None if target == "candidates" else 1))
        return [
            partial(compiler.candidates, case, torch.bfloat16, keep) for name, case in cases.items() if only in name
        ]
    if target == "tiny":  # as tests/gpu loads it
        source, capacity = ModelSource.find("random:tiny"), Capacity(max_context=512, max_streams=4)
        blueprints = [Blueprint.of(source, dtype, capacity) for dtype in (torch.float32, torch.bfloat16)]
    else:
        source = ModelSource.find("random:30b", quantize="int4" if target == "int4" else None)
        blueprints = [Blueprint.of(source, torch.bfloat16, Capacity())]
    return [partial(compiler.start_up, blueprint, {}) for blueprint in blueprints]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("targets", nargs="*", default=["30b"], help=f"from {', '.join(TARGETS)}; default: 30b")
    parser.add_argument("--only", default="", metavar="TEXT", help="of the last two targets, the cases that hold this")
    parser.add_argument("--sm", type=int, choices=CARDS, help="compile for this architecture, not for the GPU here")
    parser.add_argument("--workers", type=int, help="processes; default: one for each core")
    arguments = parser.parse_args()
    if unknown := set(arguments.targets) - set(TARGETS):
        parser.error(f"no target is called {unknown.pop()!r}; choose from {', '.join(TARGETS)}")
    if not (arguments.sm or torch.cuda.is_available()):
        raise SystemExit("there is no CUDA device to compile for; name one with --sm")
    gpu = CARDS[arguments.sm] if arguments.sm else hardware.device_info(torch.device("cuda", 0))
    jobs = [job for target in arguments.targets for job in jobs_for(target, arguments.only)]
    began = time.monotonic()
    with compiler.Compilation(gpu, jobs, arguments.workers) as compilation:
        succeeded = compilation.wait()
    print(f"{compilation.done} kernels for {gpu.name} in {time.monotonic() - began:.1f} s")
    return int(not succeeded)


if __name__ == "__main__":
    raise SystemExit(main())
