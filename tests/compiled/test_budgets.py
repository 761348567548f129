"""What one request costs at the 30B shapes, counted on fake tensors."""

from functools import partial

import pytest
import torch

from bench.support import full_size
from bench.support.compile import Launch
from runtime._core import StepKind, StepShape
from runtime.engine import sizes
from runtime.engine.memory import GIB
from runtime.loading.presets import preset_config

CONFIG = preset_config("random:30b")
TOKEN = [StepShape(kind=StepKind.THINK, rows=1)]
FRAME = [StepShape(kind=StepKind.TALK, rows=1), StepShape(kind=StepKind.VOCODE, rows=1, frames=1)]
FRAME_OF_64 = [StepShape(kind=StepKind.TALK, rows=64), StepShape(kind=StepKind.VOCODE, rows=64, frames=1)]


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
            "frame of 64": partial(run, runner, FRAME_OF_64),
            "short prompt": partial(run, runner, [StepShape(kind=StepKind.THINK, thinker_rows=96)]),
            "short Talker prompt": partial(run, runner, [StepShape(kind=StepKind.THINK, talker_rows=96)]),
            "five seconds of audio": partial(runner.encode.encode_audio, sizes.covering(sizes.AUDIO_CHUNK_SIZES, 5)),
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
    assert traces["frame"].launches <= traces["frame of 64"].launches <= 650
    assert 6 * 32 <= traces["five seconds of audio"].launches <= 250


def test_no_launch_inside_a_short_prompts_layers_breaks_the_chain(traces):
    def unchained(trace, last):
        names = [launch.name for launch in trace.order]
        layers = trace.order[names.index("rope_kernel") : len(names) - names[::-1].index(last)]
        assert len(layers) > 19 * 8
        return [launch.name for launch in layers if not (isinstance(launch, Launch) and launch.arguments["CHAINED"])]

    assert unchained(traces["short Talker prompt"], "rope_kernel") == []
    assert unchained(traces["short prompt"], "grouped_gemm_kernel") == [
        *["aten.add_.Tensor"] * 3,  # between layers: a picture's deep features join
        "aten.index_put_.default",  # between layers: the Talker's tap is stored
        "aten.index_select.default",  # once a pass: only the rows that sample go through the last experts
    ]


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
