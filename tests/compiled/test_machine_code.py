"""Every launch of start-up at the 30B shapes, compiled for each supported card."""

import pytest

from runtime._core import Kind, Shape
from tests.compiled import full_size
from tests.support.compile import CARDS
from tests.support.ordering import hazards


def traced(capability, choose_steps):
    with full_size.stages_on(capability, full_size.shallow_config()) as (gpu, stages):
        return gpu.trace(lambda: [step() for step in choose_steps(stages)])


def binaries(capability, choose_steps):
    return traced(capability, choose_steps).binaries()


def running(*shapes):
    return lambda stages: [lambda shape=shape: stages.run(shape) for shape in shapes]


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
        *(Shape(kind=kind, rows=1, frames=kind == Kind.VOCODE) for kind in (Kind.THINK, Kind.TALK, Kind.VOCODE))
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
    long_pass = running(Shape(kind=Kind.THINK, thinker_rows=1024, talker_rows=1024))
    found = binaries(90, lambda stages: [*long_pass(stages), stages.encode._run_the_rest])
    kernels = "grouped_gemm_kernel", "prefill_attention_kernel", "patch_embed_kernel", "window_attention_kernel"
    for binary in named(found, *kernels):
        assert binary.count("HGMMA"), binary.launch.name
        assert not binary.spilled_bytes, binary.launch.name
