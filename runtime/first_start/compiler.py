"""Filling Triton's cache on disk from every core, while the caller does something else.

Compiling holds the GIL for much of its time, so it takes processes. One is started as `python -m`, which asks nothing
of the caller's script and never touches the GPU. It collects the launches, and forks the others.
"""

from __future__ import annotations

import contextlib
import logging
import multiprocessing
import os
import pickle
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor, as_completed
from types import SimpleNamespace
from typing import Any, Self

import torch
import triton
from tqdm.auto import tqdm
from triton.backends.compiler import GPUTarget
from triton.backends.nvidia import driver as nvidia

from runtime.first_start import cases, choices
from runtime.first_start.catalogue import Case
from runtime.first_start.check import failure
from runtime.first_start.rehearsal import Blueprint, Launch, collecting
from runtime.kernels import hardware, tuning
from runtime.kernels.hardware import DeviceInfo
from runtime.kernels.ops import TritonOps
from runtime.kernels.tuning import LaunchConfig

# Makes launches on meta tensors, for a GPU. It is pickled, so it is a module's function or a `partial` of one.
Job = Callable[[DeviceInfo], object]

_MOST_WORKERS = 32  # a container may see far more cores than it has the time or memory for
_PATIENCE_SECONDS = 1800

_log = logging.getLogger(__name__)
_launches: list[Launch] = []  # the workers inherit these


def start_up(blueprint: Blueprint, chosen: dict[str, LaunchConfig], gpu: DeviceInfo) -> None:
    """A job: what an engine launches as it starts."""
    tuning.adopt(gpu, chosen)
    for step, _ in blueprint.steps(TritonOps()):
        step()


def checks(blueprint: Blueprint, gpu: DeviceInfo) -> None:
    """A job: what a first start's checks and short trial launch."""
    for selected in cases.select(blueprint, gpu).cases:
        cases.on_meta(selected.case, blueprint.dtype)(TritonOps())
        if selected.timed:
            candidates(selected.case, blueprint.dtype, choices.shortlist, gpu)


def candidates(
    case: Case, dtype: torch.dtype, keep: Callable[[list[LaunchConfig]], list[LaunchConfig]], gpu: DeviceInfo
) -> None:
    """A job: one case with its defaults, and with those of the other candidates that `keep` keeps."""
    call = cases.on_meta(case, dtype)
    with tuning.trial({}) as defaults:
        call(TritonOps())
    for key, offered in defaults.faced.items():
        for candidate in keep(offered)[1:]:
            if not candidate.library:
                with tuning.trial({key: candidate}):
                    call(TritonOps())


class Compilation:
    """Begins at once. Leaving the context stops it. Whatever it leaves undone is compiled when it is first launched."""

    def __init__(self, gpu: DeviceInfo, jobs: Sequence[Job], workers: int | None = None) -> None:
        self.done = 0
        workers = workers or min(_MOST_WORKERS, len(os.sched_getaffinity(0)))
        environment = os.environ | {
            "CUDA_VISIBLE_DEVICES": "",
            "OMP_NUM_THREADS": "1",
            "PYTHONPATH": os.pathsep.join(sys.path),
            "TRITON_CACHE_DIR": triton.knobs.cache.dir,
            "TRITON_INTERPRET": "0",
        }
        self._errors = tempfile.TemporaryFile()  # noqa: SIM115 (closed on leaving the context)
        with tempfile.TemporaryFile() as order:
            pickle.dump((gpu, gpu in hardware.unchained, jobs, workers), order)
            order.seek(0)
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", __name__],
                stdin=order,
                stdout=subprocess.PIPE,
                stderr=self._errors,
                env=environment,
                process_group=0,
            )
        self._progress = threading.Thread(target=self._show_progress, name="omni-compile", daemon=True)
        self._progress.start()

    def _show_progress(self) -> None:
        assert self._process.stdout is not None
        with self._process.stdout as lines, tqdm(desc="Compiling kernels", unit="kernel", disable=None) as bar:
            for line in lines:
                if line.startswith(b"compiled "):
                    self.done, bar.total = map(int, line.split()[1:])
                    bar.update()

    def wait(self) -> bool:
        """Whether everything was compiled."""
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(_PATIENCE_SECONDS)
        if self._process.returncode == 0:
            self._progress.join()
            return True
        self._errors.seek(0)
        cause = self._errors.read().decode(errors="replace")[-2000:]
        _log.warning("Some kernels were not compiled in parallel, so they will be one at a time:\n%s", cause)
        return False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        if self._process.returncode != 0:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()
        self._progress.join()
        self._errors.close()


def _warm_up(launch: Launch) -> Any:
    return launch.kernel.run(*launch.arguments, grid=(1,), warmup=True, **launch.keywords)


def _distinct(launches: list[Launch]) -> list[Launch]:
    """By Triton's own key. Its hook is called before each compilation, and a true result skips that."""
    found: dict[tuple[object, str], Launch] = {}

    def note(*, key: str, **_: object) -> bool:
        found.setdefault((launch.kernel, key), launch)
        return True

    triton.knobs.runtime.jit_cache_hook = note
    for launch in launches:
        _warm_up(launch)
    triton.knobs.runtime.jit_cache_hook = None
    return list(found.values())


def _compile(index: int) -> None:
    kernel = _warm_up(_launches[index])
    # Older Tritons build a launcher in C for each signature. It is cached before it is loaded, which needs the driver.
    if hasattr(nvidia, "make_launcher"):
        with contextlib.suppress(Exception):
            nvidia.CudaLauncher(kernel.src, kernel.metadata)


def _main() -> int:
    gpu, unchained, jobs, workers = pickle.load(sys.stdin.buffer)
    if unchained:
        hardware.unchained.add(gpu)
    target = GPUTarget("cuda", gpu.capability, 32)
    triton.runtime.driver.set_active(
        SimpleNamespace(get_current_device=lambda: 0, get_current_stream=lambda _: 0, get_current_target=lambda: target)
    )
    with collecting(gpu) as launches:
        for job in jobs:
            job(gpu)
    _launches.extend(_distinct(launches))
    failures = 0
    pool = ProcessPoolExecutor(workers, multiprocessing.get_context("fork"))
    try:
        futures = [pool.submit(_compile, index) for index in range(len(_launches))]
        for done, future in enumerate(as_completed(futures), start=1):
            if error := future.exception():
                failures += 1
                print(failure(error), file=sys.stderr)
            print(f"compiled {done} {len(futures)}", flush=True)  # this raises once the caller has died
    finally:
        pool.shutdown(cancel_futures=True)
    return int(failures > 0)


if __name__ == "__main__":
    raise SystemExit(_main())
