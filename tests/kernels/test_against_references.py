"""Each kernel in Triton's interpreter against its torch reference."""

from unittest import mock

import pytest
import torch

from runtime.first_start import calls
from runtime.first_start.check import check
from runtime.kernels import patch_embed, tuning
from runtime.kernels.ops import Ops, TritonOps
from tests.kernels.cases import CASES, VISION

CPU = torch.device("cpu")


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=["float32", "bfloat16"])
@pytest.mark.parametrize("name", CASES)
def test_kernel_matches_its_reference(name, dtype):
    verdict = check(CASES[name], CPU, dtype)
    assert verdict.passed, verdict


def test_every_operation_has_a_case():
    covered = {case(calls.Inputs(CPU, torch.float32, torch.float32)).operation for case in CASES.values()}
    assert covered == {name for name in vars(Ops) if not name.startswith("_")}


@pytest.mark.parametrize(
    "name",
    [
        "experts x1 shared",
        "experts x5 routed",
        "conv dilated",
        "window 72",
        "linear x37 norm swiglu",
        "window 24",
        "prefill alone",
        "conv 96 wide",
    ],
)
def test_every_candidate_that_the_tuner_may_choose_is_right(name):
    with tuning.trial({}) as first:
        check(CASES[name], CPU, torch.bfloat16)
    assert first.faced
    for turn in range(1, max(map(len, first.faced.values()))):
        imposed = {key: offered[turn % len(offered)] for key, offered in first.faced.items()}
        with tuning.trial(imposed):
            assert check(CASES[name], CPU, torch.bfloat16).passed, imposed


@pytest.mark.parametrize("fault", [0.1, float("nan")])
def test_one_wrong_element_fails_the_check(fault):
    def faulty(x, norm):
        out = Ops.norm(x, norm)
        out[1, 2] += fault * out.abs().max()
        return out

    with mock.patch.object(TritonOps, "norm", staticmethod(faulty)):
        assert not check(CASES["norm rms"], CPU, torch.bfloat16).passed


def test_frames_and_the_processors_patches_give_the_same_embedding():
    from transformers import Qwen2VLVideoProcessor

    frames, grid, weights = calls.patch_embed(
        calls.Inputs(CPU, torch.float32, torch.float32), VISION, 4, 4, 6
    ).arguments
    processor = Qwen2VLVideoProcessor(patch_size=16, image_mean=[0.45] * 3, image_std=[0.3] * 3, do_resize=False)
    patches = processor(videos=[frames.numpy()], return_tensors="pt")["pixel_values_videos"]
    torch.testing.assert_close(
        patch_embed.launch(frames, grid, weights), patch_embed.launch(patches, grid, weights), atol=1e-5, rtol=1e-5
    )


@pytest.mark.parametrize("tokens", [1, 6])
def test_tied_and_invalid_router_logits_still_choose_real_experts(tokens):
    call = CASES[f"experts x{5 if tokens > 1 else 1} routed"](calls.Inputs(CPU, torch.float32, torch.float32))
    logits = call.arguments[2].zero_()
    torch.testing.assert_close(call(TritonOps()), call(Ops()), atol=1e-5, rtol=1e-5)
    expected = call(Ops())[0]
    logits[0] = float("nan")
    torch.testing.assert_close(
        call(TritonOps())[0][1:], expected[1:], atol=1e-5, rtol=1e-5
    )  # and no access is out of bounds


@pytest.mark.parametrize("name", ["experts x75 shared", "experts x5 routed", "decode split"])
def test_scratch_counters_are_left_at_zero_for_the_next_call(name):
    call = CASES[name](calls.Inputs(CPU, torch.float32, torch.float32))
    call(TritonOps())
    counters = call.arguments[-1].counts if call.operation == "experts" else call.arguments[-1].arrivals
    assert not counters.any()
