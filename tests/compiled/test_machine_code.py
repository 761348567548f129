"""Every launch of start-up at the 30B shapes, compiled for each supported GPU."""

import pytest

from bench.support import full_size
from bench.support.compile import CARDS
from runtime._core import StepKind, StepShape
from tests.support.ordering import hazards


def traced(capability, choose_steps):
    with full_size.runner_on(capability, full_size.shallow_config()) as (gpu, runner):
        return gpu.trace(lambda: [step() for step in choose_steps(runner)])


def binaries(capability, choose_steps):
    return traced(capability, choose_steps).binaries()


def running(*shapes):
    return lambda runner: [lambda shape=shape: runner.run(shape) for shape in shapes]


def named(found, *kernels):
    chosen = [binary for binary in found if binary.launch.name in kernels]
    assert {binary.launch.name for binary in chosen} == set(kernels)
    return chosen


@pytest.mark.parametrize("capability", CARDS)
def test_every_launch_compiles_and_fits_and_waits_for_its_inputs(capability):
    trace = traced(capability, full_size.start_up_steps)
    found = trace.binaries()
    assert hazards(trace) == []
    assert len({binary.launch.name for binary in found}) == 18
    assert [(binary.launch.name, binary.shared_memory) for binary in found if not binary.fits] == []
    assert [binary.launch.name for binary in found if b"__cuda_syscall" in binary.compiled.asm["cubin"]] == []
    assert len(found) <= 180, "each variant is compiled at a first start"


def test_decode_kernels_on_hopper():
    steps = running(
        *(
            StepShape(kind=kind, rows=1, frames=kind == StepKind.VOCODE)
            for kind in (StepKind.THINK, StepKind.TALK, StepKind.VOCODE)
        )
    )
    found = binaries(90, steps)
    assert [binary.launch.name for binary in found if binary.spilled_bytes] == []
    assert [binary.launch.name for binary in found if "ACQBULK" not in binary.opcodes] == []
    for binary in named(found, "linear_kernel", "expert_up_kernel", "expert_down_kernel", "causal_conv_kernel"):
        arguments = binary.launch.arguments
        # At least as many 128-bit loads as one tile of weights needs of each thread.
        needed = max(1, arguments["BLOCK_N"] * arguments["BLOCK_K"] * 2 // (16 * 32 * arguments["num_warps"]))
        early = binary.launch.name == "linear_kernel" and arguments["BLOCK_M"] == 1
        assert binary.wide_loads(before_wait=early) >= needed, arguments


def test_prefill_kernels_use_hoppers_matrix_instructions():
    long_pass = running(StepShape(kind=StepKind.THINK, thinker_rows=1024, talker_rows=1024))
    found = binaries(90, lambda runner: [*long_pass(runner), runner.encode.warm_eager_parts])
    kernels = "grouped_gemm_kernel", "prefill_attention_kernel", "patch_embed_kernel", "window_attention_kernel"
    for binary in named(found, *kernels):
        assert binary.count("HGMMA"), binary.launch.name
        assert not binary.spilled_bytes, binary.launch.name
