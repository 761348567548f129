"""Every launch of start-up at the 30B shapes, compiled for each supported GPU."""

import pytest

from bench import machine_code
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


def describe(binary):
    arguments = binary.launch.arguments
    return f"{binary.launch.name} { {name: value for name, value in arguments.items() if name.isupper()} }"


def named(found, *kernels):
    chosen = [binary for binary in found if binary.launch.name in kernels]
    assert {binary.launch.name for binary in chosen} == set(kernels)
    return chosen


@pytest.mark.parametrize("capability", CARDS)
def test_every_launch_compiles_and_fits_and_waits_for_its_inputs(capability):
    trace = traced(capability, full_size.start_up_steps)
    found = trace.binaries()
    assert hazards(trace) == []
    assert len({binary.launch.name for binary in found}) == 17
    assert [describe(binary) for binary in found if binary.spilled_bytes] == []
    assert [describe(binary) for binary in found if binary.warnings] == []
    if capability != 100:  # there Triton drains them in attention's loops, and in a few others
        assert [describe(binary) for binary in found if binary.waits_for_all_copies] == []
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
    # The last layer's experts have only the few rows that sample.
    found = [binary for binary in found if binary.launch.arguments.get("tokens", 1024) == 1024]
    for binary in named(found, *kernels):
        assert binary.count("HGMMA"), binary.launch.name
    assert {binary.launch.name for binary in found if binary.matrix_loops} >= set(kernels)
    for binary in named(found, "grouped_gemm_kernel", "window_attention_kernel"):
        assert binary.blocks_per_multiprocessor >= 2, describe(binary)


def test_the_experts_ask_for_their_weights_at_once():
    found = binaries(90, running(StepShape(kind=StepKind.THINK, rows=1), StepShape(kind=StepKind.TALK, rows=1)))
    for binary in named(found, "expert_up_kernel"):
        assert 0 < binary.first_weight_load <= 150
    for binary in named(found, "expert_down_kernel", "decode_attention_kernel"):
        assert binary.first_weight_load < 0, describe(binary)


def test_the_report_gives_each_launchs_resources_and_work(capsys):
    machine_code.main(["token"])
    header, _, *rows = (
        [cell.strip() for cell in line.split("|")] for line in capsys.readouterr().out.splitlines() if "|" in line
    )
    [up] = [dict(zip(header, row, strict=True)) for row in rows if "expert_up" in row]
    assert (up["Count"], up["Grid"].count("x")) == ("48", 1)
    assert float(up["MB"]) == pytest.approx(8 * 2 * 768 * 2048 * 2 / 1e6, rel=0.01)
    assert int(up["Registers"]) * int(up["Blocks an SM"]) * int(up["Warps"]) * 32 <= 65_536
