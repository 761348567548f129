"""The persistent MTP kernel's own source, built by g++ and run with a host thread for each CUDA thread."""

import functools
import subprocess
import tempfile
from pathlib import Path

import torch

from bench.support import native
from runtime.kernels.persistent_mtp import FILES, Operands

_FLAGS = (
    "-std=c++20",
    f"-I{Path(__file__).parent}",
    "-fno-strict-aliasing",
    "-Wall",
    "-Werror",
    "-Wno-unknown-pragmas",
)
_SANITIZER_OPTIONS = {"TSAN_OPTIONS": "halt_on_error=1:symbolize=0", "ASAN_OPTIONS": "detect_leaks=0"}
_folder = tempfile.TemporaryDirectory()


class KernelError(RuntimeError):
    pass


@functools.cache
def build(source, sanitizer=""):
    path = Path(_folder.name) / f"mtp{abs(hash(source))}.cpp"
    path.write_text(f'#include "host_ptx.h"\n{source}\n#include "host_main.h"\n')
    return native.build(path, *_FLAGS, *([f"-fsanitize={sanitizer}", "-fno-sanitize-recover=all"] if sanitizer else []))


def launch(program, tensors, removed_grid_barrier=-1, removed_block_barrier=-1):
    tensors = [tensor.view(-1).view(torch.uint8) for tensor in tensors]
    done = subprocess.run(
        [program, str(removed_grid_barrier), str(removed_block_barrier)],
        input=b"".join(len(tensor).to_bytes(8, "little") + tensor.numpy().tobytes() for tensor in tensors),
        env=_SANITIZER_OPTIONS,
        capture_output=True,
        timeout=300,
        check=False,
    )
    if done.returncode:
        raise KernelError(done.stderr.decode())
    results = torch.frombuffer(bytearray(done.stdout), dtype=torch.uint8).split(list(map(len, tensors)))
    for tensor, result in zip(tensors, results, strict=True):
        tensor.copy_(result)


class HostMtp:
    """Takes the place of `PersistentMtp`."""

    def __init__(self, mtp, streams, grid, sanitizer=""):
        self.operands = Operands(mtp.kernel_weights(), streams, grid)
        self.program = build(self.operands.source(FILES[1:]), sanitizer)

    def __call__(self, state, sampling_batch, codes, sums, **faults):
        for tensor in (*self.operands.scratch, self.operands.logits):
            tensor.fill_(torch.nan)
        launch(self.program, self.operands.tensors(state, sampling_batch, codes, sums), **faults)
