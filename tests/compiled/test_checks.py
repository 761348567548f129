"""The checks of bench/support/compile.py pass sound code and catch a planted fault."""

import pytest
import torch
import triton
import triton.language as tl
from triton.compiler import CompilationError

from bench.support.compile import CARDS, LaunchError, fake_gpu
from runtime.kernels import hardware
from tests.support.ordering import hazards


@triton.jit
def scale_kernel(x, weights, count, EARLY: tl.constexpr, CHAINED: tl.constexpr):
    lanes = tl.arange(0, 1024)
    if EARLY:
        weight = tl.load(weights + lanes)
    hardware.await_inputs(CHAINED)
    if not EARLY:
        weight = tl.load(weights + lanes)
    tl.store(x + lanes, weight * tl.sin(tl.load(x).to(tl.float32)) / count.to(tl.float32))


@triton.jit
def matmul_kernel(x, y, out, steps, SIDE: tl.constexpr, CALLS: tl.constexpr = False):
    square = tl.arange(0, SIDE)[:, None] * SIDE + tl.arange(0, SIDE)
    total = tl.zeros((SIDE, SIDE), tl.float32)
    for step in range(steps):
        total = tl.dot(tl.load(x + step * SIDE * SIDE + square), tl.load(y + step * SIDE * SIDE + square), total)
    if CALLS:  # a call makes the assembler serialise the matrix instructions
        tl.device_print("steps", steps)
    tl.store(out + square, total)


@triton.jit
def hasty_kernel(x, FAULT: tl.constexpr, CHAINED: tl.constexpr):
    if FAULT == "write":
        tl.store(x + 1, 0.0)
    if FAULT == "return":  # noqa: SIM102 (the first is settled at compile time)
        if tl.program_id(0) > 0:
            return
    if FAULT == "branch":
        if tl.program_id(0) > 0:
            hardware.await_inputs(CHAINED)
    else:
        hardware.await_inputs(CHAINED)
    tl.store(x, 1.0)


def empty(*shape):
    return torch.empty(shape, dtype=torch.bfloat16, device="cuda")


def scale(weights, count=2, early=True, grid=(1,)):
    x = empty(1024)
    scale_kernel[grid](x, weights, count, EARLY=early, **hardware.chained(hardware.device_info(x.device)))


def matmul(side, **options):
    matmul_kernel[(1,)](empty(8, side, side), empty(8, side, side), empty(side, side), 8, SIDE=side, **options)


def traced(function, capability=90):
    with fake_gpu(capability) as gpu:
        return gpu.trace(function)


def compiled(function, capability=90):
    (binary,) = traced(function, capability).binaries()
    return binary


@pytest.mark.parametrize("capability", CARDS)
def test_a_sound_launch_compiles_for_every_gpu(capability):
    binary = compiled(lambda: [scale(empty(1024)) for _ in range(2)], capability)
    assert binary.fits
    assert binary.spilled_bytes == 0
    assert binary.wide_loads() == 1
    assert binary.count("ACQBULK") == (capability >= 90)


def test_a_fault_that_shows_only_when_an_integer_is_one():
    with pytest.raises(CompilationError):
        compiled(lambda: scale(empty(1024), count=1))


@pytest.mark.parametrize(("offset", "loads"), [(8, 1), (4, 0)])
def test_a_misaligned_view_loses_its_wide_loads(offset, loads):
    assert compiled(lambda: scale(empty(2048)[offset:])).wide_loads() == loads


@pytest.mark.parametrize("early", [True, False])
def test_loads_are_placed_before_or_after_the_wait(early):
    assert compiled(lambda: scale(empty(1024), early=early)).wide_loads(before_wait=True) == early


@pytest.mark.parametrize("early", [True, False])
@pytest.mark.parametrize("writer", ["aten.add_.Tensor", "matmul_kernel", None])
def test_an_early_read_of_what_the_launch_before_writes_is_caught(writer, early):
    def step():
        weights = empty(32, 32)
        if writer == "matmul_kernel":
            matmul_kernel[(1,)](empty(32, 32), empty(32, 32), weights, 2, SIDE=32)
        else:
            (weights if writer else empty(4)).add_(1)
        scale(weights, early=early)

    caught = [f"scale_kernel reads `weights` before its wait, while {writer} writes it"]
    assert hazards(traced(step)) == (caught if early and writer else [])


@pytest.mark.parametrize(
    ("fault", "expected"),
    [
        ("", []),
        ("write", ["writes `x` before its wait"]),
        ("return", ["has a path with no wait"]),
        ("branch", ["has a path with no wait", "writes `x` before its wait"]),
    ],
)
def test_a_kernel_that_does_not_wait_first_is_caught(fault, expected):
    trace = traced(lambda: hasty_kernel[(2,)](empty(2), FAULT=fault, **hardware.chained(CARDS[90])))
    assert hazards(trace) == [f"hasty_kernel {words}" for words in expected]


@pytest.mark.parametrize(("capability", "hopper"), [(89, False), (90, True)])
def test_shared_memory_and_matrix_instructions_depend_on_the_gpu(capability, hopper):
    binary = compiled(lambda: matmul(64, num_stages=10), capability)
    assert binary.fits == hopper
    assert bool(binary.count("HGMMA")) == hopper


def test_spills_are_counted():
    binary = compiled(lambda: matmul(64, num_warps=4, maxnreg=32), 80)
    assert binary.registers == 32
    assert binary.spilled_bytes > 0


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (lambda: scale(torch.empty(1024)), "CPU tensor as `weights`"),
        (lambda: scale(torch.empty(1024, device="cuda:1")), "runs on cuda:0, and `weights` is elsewhere"),
        (lambda: scale(empty(1024), grid=(1, 65_536)), "grid"),
    ],
)
def test_a_launch_that_cuda_would_refuse_raises(fault, message):
    with pytest.raises(LaunchError, match=message):
        traced(fault)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_launches_are_counted_and_views_are_not(mode):
    def step():
        x = torch.nn.functional.linear(empty(2, 4, 256), empty(256, 256))
        scale(x.reshape(-1).contiguous().to("cuda")[1024:])
        x.transpose(0, 1).contiguous()
        torch.nn.functional.scaled_dot_product_attention(x, x, x)
        torch.zeros(4)

    with mode():
        trace = traced(step)
    assert [launch.name for launch in trace.kernels] == ["scale_kernel"]
    assert (trace.launches, trace.syncs) == (4, [])


@pytest.mark.parametrize(
    ("step", "syncs"),
    [
        (lambda: empty(1).item(), 1),
        (lambda: empty(4).cpu(), 1),
        (lambda: torch.tensor([1, 2], device="cuda"), 1),
        (lambda: empty(4).copy_(torch.empty(4)), 1),
        (lambda: empty(4).copy_(torch.empty(4), non_blocking=True), 0),
        (lambda: empty(4).copy_(empty(4)).float(), 0),
    ],
)
def test_syncs_are_counted(step, syncs):
    assert len(traced(step).syncs) == syncs


def test_peak_memory_follows_lifetimes():
    gibibyte = 2**30

    def step():
        for _ in range(3):
            scale((weights[0] + 1).view(-1))

    with fake_gpu(90) as gpu:
        weights = empty(60, gibibyte // 2)
        assert gpu.trace(step).peak_bytes == 61 * gibibyte + 2048
        assert gpu.allocated_bytes == 60 * gibibyte


@pytest.mark.parametrize(("stages", "drains"), [(2, True), (4, False)])
def test_a_loop_that_waits_for_all_of_its_copies_is_caught(stages, drains):
    assert compiled(lambda: matmul(64, num_stages=stages)).waits_for_all_copies == drains


def test_the_assemblers_warnings_are_seen():
    assert not compiled(lambda: matmul(64)).warnings
    [warning] = compiled(lambda: matmul(64, CALLS=True)).warnings
    assert "serialized" in warning
