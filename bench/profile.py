"""Profile one warm request, a 5 s question with a short spoken reply.

    python -m bench.profile nsys                          # a timeline, with a range for each step and request
    python -m bench.profile ncu --kernel expert_up_kernel # one kernel's hardware counters
    python -m bench.profile torch                         # a timeline without Nsight, on a CPU too

Reports go to --out (results/).
"""

from __future__ import annotations

import os
import shlex
import shutil
import subprocess
import sys
from collections.abc import Sequence
from unittest import mock

import torch

from bench import report, workload
from bench.subject import chosen, parser_for, positive
from runtime.engine import profiling

# ncu saves and restores device memory around each pass over a kernel.
_SMALL_CACHES = {"max_context": 4096, "max_streams": 1}


def nsight_command(tool: str, kernel: str | None, launches: int) -> list[str]:
    """Both record only between the request's calls to start and stop the profiler, which leaves out start-up."""
    folder = report.results_folder()
    if tool == "nsys":
        # By default a graph is one bar, with no kernels in it.
        watch = ["--trace=cuda,nvtx", "--cuda-graph-trace=node", "--capture-range=cudaProfilerApi"]
        return [
            "nsys",
            "profile",
            *watch,
            "--capture-range-end=stop",
            "--force-overwrite=true",
            f"--output={folder}/omni",
        ]
    watch = ["--profile-from-start=off", f"--kernel-name={kernel}", f"--launch-count={launches}"]
    return ["ncu", *watch, "--set=full", "--clock-control=none", "--force-overwrite", f"--export={folder}/kernel"]


def main(argv: Sequence[str]) -> int:
    parser = parser_for(__doc__)
    parser.add_argument("tool", choices=("nsys", "ncu", "torch"))
    parser.add_argument("--kernel", help="for ncu: a Triton function's name, or regex:PATTERN")
    parser.add_argument("--launches", type=positive, default=2, help="for ncu: how many of that kernel's to measure")
    parser.add_argument("--tokens", type=positive, default=8)
    parser.add_argument("--frames", type=positive, default=8)
    parser.add_argument("--attached", action="store_true", help="Nsight has started this process: run the request")
    arguments = parser.parse_args(argv)
    if arguments.tool != "torch" and not arguments.attached:
        if arguments.tool == "ncu" and not arguments.kernel:
            parser.error("ncu needs --kernel")
        command = nsight_command(arguments.tool, arguments.kernel, arguments.launches)
        command += [sys.executable, "-m", "bench.profile", *argv, "--attached"]
        print(shlex.join(command), flush=True)
        if not shutil.which(arguments.tool):
            parser.error(f"{arguments.tool} is not on the PATH; `python -m bench.profile torch` needs no Nsight")
        return subprocess.run(command, check=False).returncode

    path, options = (
        report.results_folder() / "trace.json",
        workload.Lengths(arguments.tokens, arguments.frames).options(),
    )
    warm_up, question = (workload.asking(workload.sound(5, seed)) for seed in range(2))
    with (
        mock.patch.dict(os.environ, OMNI_PROFILE="1"),
        chosen(arguments) as subject,
        subject.with_defaults(**_SMALL_CACHES).load() as omni,
    ):
        omni.chat(warm_up, **options)
        with torch.cuda.profiler.profile() if arguments.attached else profiling.trace(path) as profile:
            omni.chat(question, **options)
        order = "device_time_total" if omni.device.type == "cuda" else "cpu_time_total"
    if profile:
        print(profile.key_averages().table(order, row_limit=25), f"Open {path} in Perfetto.", sep="\n")
    return 0


if __name__ == "__main__":
    raise SystemExit(main(sys.argv[1:]))
