"""The launches that read packed weights, at the 30B shapes: their machine code on each GPU, and their budgets."""

from contextlib import contextmanager
from dataclasses import replace
from functools import partial

import pytest
import torch

from bench.machine_code import instructions_per_weight
from bench.support.compile import CARDS, fake_gpu
from bench.support.full_size import shallow_config
from runtime._core import StepKind, StepShape
from runtime.doctor.fit import idle_gpu
from runtime.engine import sizes
from runtime.engine.device import Stream
from runtime.engine.memory import GIB, Capacity, limits_for
from runtime.engine.runner import ModelRunner
from runtime.kernels.ops import TritonOps
from runtime.kernels.packed import BITS, SCHEMES, Scheme
from runtime.loading.source import ModelSource
from runtime.models.model import Model
from runtime.models.weights import Weights
from tests.support.ordering import hazards

TOKEN, SHORT, LONG = (
    StepShape(kind=StepKind.THINK, **rows) for rows in ({"rows": 1}, {"thinker_rows": 32}, {"thinker_rows": 1024})
)
FRAME = StepShape(kind=StepKind.TALK, rows=1)
# One of each kind, with the groups and scales that published checkpoints and `quantize=` have between them.
HELD = {"int4": Scheme("int4", 32, torch.bfloat16), "int8": SCHEMES["int8"], "fp8": Scheme("fp8", 128, torch.float32)}


@contextmanager
def runner_on(capability, config, schemes, capacity):
    with fake_gpu(capability) as gpu, torch.inference_mode():
        device = torch.device("cuda", 0)
        model = Model(config, Weights(device, torch.bfloat16, schemes), TritonOps())
        yield (
            gpu,
            ModelRunner(model, limits_for(model, capacity, capacity.max_context), Stream(device, fixed_shapes=True)),
        )


def binaries(capability, scheme, *shapes):
    def schemes(name, shape):
        return scheme if name.startswith(("thinker.", "talker.model.")) else None

    with runner_on(capability, shallow_config(), schemes, Capacity(4096, 1)) as (gpu, runner):
        trace = gpu.trace(lambda: [runner.run(shape) for shape in shapes])
    packed = replace(trace, order=[launch for launch in trace.kernels if launch.arguments.get("KIND")])
    assert capability != 90 or hazards(trace) == []
    return packed.binaries()


# 8-bit integers differ from 4-bit ones only in their masks.
@pytest.mark.parametrize("kind", ["int4", "fp8"])
@pytest.mark.parametrize("capability", CARDS)
def test_packed_launches_compile_and_fit(capability, kind):
    found = binaries(capability, HELD[kind], TOKEN, LONG if kind == "fp8" else SHORT)
    assert {"linear_kernel", "expert_up_kernel", "expert_down_kernel", "grouped_gemm_kernel"} <= {
        binary.launch.name for binary in found
    }
    assert [binary.launch.name for binary in found if binary.spilled_bytes or not binary.fits] == []
    # Unpacking multiplies denormals, which these instructions would read as zero.
    assert [binary.launch.name for binary in found if binary.count(r"F(FMA|MUL)\S*\.FTZ")] == []


@pytest.mark.parametrize(
    "scheme", [*HELD.values(), SCHEMES["int4"]], ids=lambda scheme: f"{scheme.kind}/{scheme.group}"
)
def test_packed_decode_kernels_on_hopper(scheme):
    shapes = (TOKEN, FRAME) if scheme == SCHEMES["int4"] else (TOKEN,)
    found = binaries(90, scheme, *shapes)
    assert len(found) == 4 * len(shapes) + 1, "each decoder has four, and the Thinker a head"
    for binary in found:
        arguments = binary.launch.arguments
        weights = arguments["BLOCK_N"] * arguments["BLOCK_K"] // (32 * arguments["num_warps"])  # of each thread
        early = binary.launch.name == "linear_kernel"
        assert binary.wide_loads(before_wait=early) >= weights * BITS[scheme.kind] // 128, arguments
        assert binary.count("I2F|F2F") <= weights // 16, "conversions are slow, so only results have them"
        assert not binary.spilled_bytes, arguments
        assert binary.registers <= 128, "two programs fit a multiprocessor"


@pytest.mark.parametrize("kind", HELD)
def test_packed_prefill_on_hopper(kind):
    found = binaries(90, HELD[kind], SHORT, LONG)
    assert "unpack_kernel" in {binary.launch.name for binary in found}
    assert [binary.launch.name for binary in found if binary.spilled_bytes or not binary.fits] == []
    assert [binary.count("HGMMA") > 0 for binary in found if binary.launch.name == "grouped_gemm_kernel"] == [True] * 4


def test_the_4_bit_loop_takes_at_most_two_and_a_half_instructions_a_weight():
    grouped = [binary for binary in binaries(90, SCHEMES["int4"], SHORT) if binary.launch.name == "grouped_gemm_kernel"]
    assert len(grouped) == 2
    for binary in grouped:
        assert binary.matrix_loops
        assert 1 < instructions_per_weight(binary) <= 2.5
        assert not binary.warnings
        assert not binary.waits_for_all_copies


def test_the_24_gb_set_up_keeps_to_its_plan_and_to_the_launch_budget():
    source, capacity = ModelSource.find("random:30b", quantize="int4", quantize_talker="int4"), Capacity(4096, 1)
    plan = source.footprint(torch.bfloat16, capacity).plan(idle_gpu(24_564), fill=False)
    rows = sizes.lone_chunk(capacity.max_context)
    longest = StepShape(kind=StepKind.THINK, thinker_rows=rows, talker_rows=rows)
    with runner_on(89, source.config, source.schemes("int4", "int4"), capacity) as (gpu, runner):
        at_rest = gpu.allocated_bytes
        token, prefill = (gpu.trace(partial(runner.run, shape)) for shape in (TOKEN, longest))
    assert token.launches <= 350
    assert token.syncs == prefill.syncs == []
    assert at_rest == pytest.approx(plan.used - plan.activations, abs=0.02 * GIB)
    assert prefill.peak_bytes <= plan.used
