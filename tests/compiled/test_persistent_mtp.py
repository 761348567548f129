"""The persistent MTP kernel through NVRTC at the 30B sizes, and the launches that it leaves in a frame."""

import functools
import re
import subprocess
import tempfile
from dataclasses import dataclass, replace
from pathlib import Path

import cupy
import pytest
import torch
import triton
from cuda.bindings import nvrtc

from bench.support.compile import CARDS
from bench.support.full_size import runner_on
from runtime._core import StepKind, StepShape
from runtime.kernels.ops import Ops
from runtime.kernels.persistent_mtp import OPTIONS, Grid, Operands
from runtime.loading.presets import preset_config
from runtime.models.model import Speech
from runtime.models.weights import Weights

CONFIG = preset_config("random:30b")
FRAME = (StepShape(kind=StepKind.TALK, rows=1), StepShape(kind=StepKind.VOCODE, rows=1, frames=1))


@dataclass
class Compiled:
    log: str
    cubin: bytes

    @property
    def local_bytes(self):
        """Spills, and arrays that did not stay in registers."""
        sizes = re.findall(r"(\d+) bytes (?:stack frame|spill stores)", self.log)
        assert sizes
        return sum(map(int, sizes))

    def count(self, pattern):
        return sum(bool(re.match(pattern, opcode)) for opcode in self.opcodes)

    @functools.cached_property
    def opcodes(self):
        with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
            Path(file.name).write_bytes(self.cubin)
            sass = subprocess.check_output([triton.knobs.nvidia.nvdisasm.path, "-c", file.name], text=True)
        return re.findall(r"^\s*/\*[0-9a-f]{4,}\*/\s+(?:@\S+\s+)?([\w.]+)", sass, re.MULTILINE)


def source(capability, streams, dtype=torch.bfloat16, **changes):
    speech = Speech(Weights(torch.device("meta"), dtype), CONFIG.speech, CONFIG.thinker.hidden_size, Ops())
    grid = replace(Grid.on(CARDS[capability], CONFIG.speech.mtp.hidden_size), **changes)
    return Operands(speech.mtp.kernel_weights(), streams, grid).source()


@functools.cache
def compiled(capability, streams, dtype=torch.bfloat16, **changes):
    """With the headers and options that CuPy would add. Its own entry point needs a driver."""
    options = cupy._core.core.add_cupy_include_dirs(cupy._core.core.add_runtime_include_dirs(OPTIONS))
    options += ("-ftz=true", "--device-as-default-execution-space", f"-arch=sm_{capability}", "--ptxas-options=-v")
    _, program = nvrtc.nvrtcCreateProgram(source(capability, streams, dtype, **changes).encode(), b"mtp.cu", 0, [], [])
    [status] = nvrtc.nvrtcCompileProgram(program, len(options), [option.encode() for option in options])
    log, cubin = (bytearray(size(program)[1] or 0) for size in (nvrtc.nvrtcGetProgramLogSize, nvrtc.nvrtcGetCUBINSize))
    nvrtc.nvrtcGetProgramLog(program, log)
    if status != nvrtc.nvrtcResult.NVRTC_SUCCESS:
        raise ValueError(log.decode())
    nvrtc.nvrtcGetCUBIN(program, cubin)
    return Compiled(log.decode(), bytes(cubin))


@pytest.mark.parametrize(
    ("capability", "streams"), [*((capability, 1) for capability in CARDS), (90, 2), (90, 4), (90, 8), (120, 8)]
)
def test_it_compiles_with_nothing_in_local_memory(capability, streams):
    assert compiled(capability, streams).local_bytes == 0


@pytest.mark.parametrize("capability", CARDS)
def test_it_makes_no_system_call(capability):
    assert b"__cuda_syscall" not in compiled(capability, 1).cubin, "the driver would set gigabytes aside for it"


def test_float32_compiles_and_keeps_off_the_matrix_units():
    assert not compiled(90, 1, torch.float32).count("HMMA")


@pytest.mark.parametrize("streams", [1, 8])
def test_weights_move_128_bits_at_a_time_or_more_on_sm_90(streams):
    kernel, tiles = compiled(90, streams), 4 + 2 + 6 + 3 + 2  # a block's share of the five matrices
    assert kernel.count("UBLKCP")
    assert kernel.count(r"LDS\.128") >= 4 * tiles
    assert kernel.count("HMMA") == 8 * tiles
    # Narrower loads: the settings and the first code; the residual's start; the sum of embeddings and its slot.
    assert kernel.count(r"LDG(?!\S*\.128)") <= 6 + 1 + 16 + 1


@pytest.mark.parametrize(("capability", "changes"), [(80, {}), (90, {"bulk_copies": False})])
def test_without_the_copy_engine_each_thread_copies_128_bits(capability, changes):
    kernel = compiled(capability, 1, **changes)
    assert kernel.count(r"LDGSTS\S*\.128") == kernel.count(r"LDGSTS\.") > 0


def test_a_gpu_too_small_for_the_ring_is_refused():
    with pytest.raises(ValueError, match="too little shared memory"):
        compiled(90, 1, shared_bytes=16_384)


def test_a_frame_is_at_most_260_launches():
    with runner_on(90, CONFIG) as (gpu, runner):
        choice, calls = runner.talk.mtp_choice, []
        operands = Operands(choice.mtp.kernel_weights(), 1, Grid.on(gpu.info, CONFIG.speech.mtp.hidden_size))
        choice.kernels[1] = lambda *arguments: calls.append(operands.tensors(*arguments))
        trace = gpu.trace(lambda: [runner.run(shape) for shape in FRAME])
    [tensors] = calls
    assert all(tensor.is_cuda for tensor in tensors)
    assert trace.launches + len(calls) <= 260
    assert not trace.syncs
