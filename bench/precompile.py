"""Fill Triton's cache on disk, on every core at once.

    python -m bench.precompile               # what start-up needs at the 30B shapes
    python -m bench.precompile candidates    # what the tuner tries

A program that needs kernels compiles them one after another, which takes minutes from a cold cache. Here each process
traces some of the work on fake tensors, so no weights are loaded.
"""

from __future__ import annotations

import argparse
import itertools
import multiprocessing
import os
import traceback
from collections.abc import Callable, Iterable
from concurrent.futures import ProcessPoolExecutor
from functools import partial

import torch
from triton.backends.nvidia.driver import CudaLauncher

from bench.support import full_size
from bench.support.candidates import every_candidate
from bench.support.compile import CARDS, FakeGpu, Trace, fake_gpu
from bench.tune import cases_by_value
from runtime.engine.device import Stream
from runtime.engine.memory import Capacity, limits_for
from runtime.engine.runner import ModelRunner
from runtime.first_start.catalogue import Case, catalogue
from runtime.kernels import hardware
from runtime.kernels.hardware import DeviceInfo
from runtime.kernels.ops import TritonOps
from runtime.loading.presets import preset_config
from runtime.loading.source import ModelSource
from runtime.models.config import Config
from runtime.models.model import Model
from runtime.models.weights import Schemes, Weights

Job = Callable[[FakeGpu], Iterable[Trace]]


def _start_up(
    config: Config, dtype: torch.dtype, schemes: Schemes | None, capacity: Capacity, share: slice, gpu: FakeGpu
) -> list[Trace]:
    device = torch.device("cuda", 0)
    model = Model(config, Weights(device, dtype, schemes), TritonOps())
    runner = ModelRunner(model, limits_for(model, capacity, capacity.max_context), Stream(device, fixed_shapes=True))
    return [gpu.trace(step) for step in list(full_size.start_up_steps(runner))[share]]


def _full_size(share: slice, gpu: FakeGpu) -> list[Trace]:
    return _start_up(full_size.shallow_config(), torch.bfloat16, None, Capacity(), share, gpu)


def _int4(share: slice, gpu: FakeGpu) -> list[Trace]:
    schemes = ModelSource.find("random:30b").schemes("int4", None)
    return _start_up(full_size.shallow_config(), torch.bfloat16, schemes, Capacity(), share, gpu)


def _tiny(share: slice, gpu: FakeGpu) -> list[Trace]:
    """As tests/gpu loads it."""
    config, capacity = preset_config("random:tiny"), Capacity(max_context=512, max_streams=4)
    dtypes = (torch.float32, torch.bfloat16)
    return [trace for dtype in dtypes for trace in _start_up(config, dtype, None, capacity, share, gpu)]


def _default(case: Case, gpu: FakeGpu) -> list[Trace]:
    return list(itertools.islice(_candidates(case, gpu), 1))


def _candidates(case: Case, gpu: FakeGpu) -> list[Trace]:
    return list(every_candidate(gpu, case, torch.bfloat16))


def jobs_by_target(shares: int) -> dict[str, list[Job]]:
    """Jobs start in this order, so a run that is cut short has compiled what is needed first."""
    steps = [slice(first, None, shares) for first in range(shares)]
    return {
        "30b": [partial(_full_size, share) for share in steps],
        "int4": [partial(_int4, share) for share in steps],
        "tiny": [partial(_tiny, share) for share in steps],
        "defaults": [partial(_default, case) for case in catalogue(preset_config("random:30b")).values()],
        "candidates": [partial(_candidates, case) for case in cases_by_value().values()],
    }


def compile_job(card: DeviceInfo, job: Job, *, with_launchers: bool) -> set[str]:
    """Returns the kernels' hashes. A launcher is a piece of C that links to the driver."""
    CARDS[card.capability] = card
    with fake_gpu(card.capability) as gpu, torch.inference_mode():
        traces = job(gpu)
    kernels = {binary.compiled.hash: binary.compiled for trace in traces for binary in trace.binaries()}
    for kernel in kernels.values() if with_launchers else ():
        CudaLauncher(kernel.src, kernel.metadata)
    return set(kernels)


def compile_all(card: DeviceInfo, jobs: list[Job], cores: int, *, with_launchers: bool) -> bool:
    """A job that fails stops no other."""
    kernels: set[str] = set()
    failures = 0
    with ProcessPoolExecutor(cores, multiprocessing.get_context("spawn")) as workers:
        futures = [workers.submit(compile_job, card, job, with_launchers=with_launchers) for job in jobs]
        for count, future in enumerate(futures, start=1):
            if error := future.exception():
                failures += 1
                print(f"Job {count} FAILED", "".join(traceback.format_exception(error)), sep="\n", flush=True)
            else:
                kernels |= future.result()
            if not failures:  # or else progress would push the error out of the log's tail
                print(f"{len(kernels)} kernels for {card.name}, from {count} of {len(jobs)} jobs", flush=True)
    return not failures


def main() -> int:
    cores = min(16, len(os.sched_getaffinity(0)))
    jobs = jobs_by_target(cores)
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("targets", nargs="*", default=["30b"], help=f"from {', '.join(jobs)}; default: 30b")
    targets = parser.parse_args().targets
    if unknown := set(targets) - set(jobs):
        parser.error(f"no target is called {unknown.pop()!r}; choose from {', '.join(jobs)}")
    if not torch.cuda.is_available():
        raise SystemExit("there is no CUDA device to compile for")
    card = hardware.device_info(torch.device("cuda", 0))
    os.environ |= {"CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"}  # for the workers
    chosen = [job for target in targets for job in jobs[target]]
    return int(not compile_all(card, chosen, cores, with_launchers=True))


if __name__ == "__main__":
    raise SystemExit(main())
