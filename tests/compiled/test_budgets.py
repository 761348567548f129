"""What one request costs at the 30B shapes, counted on fake tensors."""

from functools import partial

import pytest
import torch

from bench.support import full_size
from runtime._core import StepKind, StepShape
from runtime.engine.memory import GIB
from runtime.loading.presets import preset_config

CONFIG = preset_config("random:30b")
TOKEN = [StepShape(kind=StepKind.THINK, rows=1)]
FRAME = [StepShape(kind=StepKind.TALK, rows=1), StepShape(kind=StepKind.VOCODE, rows=1, frames=1)]


def run(runner, shapes):
    for shape in shapes:
        runner.run(shape)


@pytest.fixture(scope="module")
def traces():
    def largest_image():
        side = int(CONFIG.vision.max_pixels**0.5)
        frame = torch.empty((1, side, side, 3), dtype=torch.uint8, device="cuda")
        list(runner.encode.model.vision(frame, (1, side // 16, side // 16)))

    with full_size.runner_on(90, CONFIG, full_size.full_plan().cache_tokens) as (gpu, runner):
        steps = {
            "idle": lambda: None,
            "token": partial(run, runner, TOKEN),
            "frame": partial(run, runner, FRAME),
            "shared pass": partial(
                run, runner, [StepShape(kind=StepKind.THINK, rows=64, thinker_rows=1024, talker_rows=1024)]
            ),
            "longest graph": partial(
                run, runner, [StepShape(kind=StepKind.THINK, thinker_rows=2048, talker_rows=2048)]
            ),
            "longest pass": partial(run, runner, [StepShape(kind=StepKind.THINK, thinker_rows=4096, talker_rows=4096)]),
            "largest packet": partial(run, runner, [StepShape(kind=StepKind.VOCODE, rows=16, frames=8)]),
            "longest audio": partial(runner.encode.encode_audio, 32),
            "largest image": largest_image,
        }
        return {name: gpu.trace(step) for name, step in steps.items()}


def test_launches(traces):
    assert 7 * 48 <= traces["token"].launches <= 350
    assert 7 * 20 + 5 * (15 * 5 + 8) <= traces["frame"].launches <= 650


def test_no_step_waits_for_the_device(traces):
    assert {name: trace.syncs for name, trace in traces.items() if trace.syncs} == {}


def test_the_headline_kernels_are_on_the_models_path(traces):
    expected = {
        "token": "expert_up_kernel",
        "shared pass": "grouped_gemm_kernel",
        "largest image": "patch_embed_kernel",
        "longest audio": "window_attention_kernel",
        "frame": "causal_conv_kernel",
    }
    for name, kernel in expected.items():
        assert kernel in {launch.name for launch in traces[name].kernels}


def test_default_settings_fit_an_80_gb_gpu(traces):
    plan, at_rest = full_size.full_plan(), traces["idle"].peak_bytes
    extra = {name: trace.peak_bytes - at_rest for name, trace in traces.items()}
    # The graphs' pool is always held, and the allocator may keep an encode's blocks beside a long pass's.
    pool = max(extra[name] for name in ("shared pass", "longest graph", "largest packet", "longest audio"))
    activations = pool + extra["largest image"] + extra["longest pass"]
    assert plan.cache_tokens >= 65_536
    assert at_rest == pytest.approx(plan.used - plan.activations, abs=0.02 * GIB)
    assert activations <= plan.activations
    assert at_rest + activations <= 76 * GIB
