"""The benchmarks' baselines compute what the kernels do, so that the comparison is fair."""

import pytest
import torch

from bench.kernels.baselines import baselines
from runtime.first_start import calls
from runtime.first_start.catalogue import catalogue
from runtime.kernels.ops import Ops
from runtime.kernels.patch_embed import merge_order
from runtime.loading.presets import preset_config
from tests.kernels.cases import CASES, GROUPED


def fresh(case):
    return case(calls.Inputs(torch.device("cpu"), torch.float32, torch.float32))


def close(ours, expected):
    torch.testing.assert_close(ours, expected, atol=1e-4, rtol=1e-4)


def test_grouped_mm():
    call = fresh(CASES["experts x75 shared"])
    close(baselines("experts")["grouped_mm"](call)(), call(Ops())[0])


@pytest.mark.parametrize("shape", [(8, 7, 16), (8, 1, 8), (8, 2, 16), (1, 7, 16)])
def test_conv1d(shape):
    call = fresh(lambda make: calls.causal_conv(make, [50, 60], 1, 10, shape, dilation=3, stride=4 * (shape[1] == 2)))
    theirs = baselines("causal_conv")["cudnn"](call)()
    close(theirs.mT.flatten(0, 1), call(Ops())[0])


def test_conv3d():
    call = fresh(CASES["patches of a video"])
    call.arguments[2].table.zero_()
    by_place = baselines("patch_embed")["cudnn"](call)()[0].permute(2, 3, 1, 0)
    close(merge_order(by_place, 2).transpose(0, 1).flatten(0, 1), call(Ops())[0])


def test_prefill():
    first, second = (fresh(lambda make: calls.prefill_attention(make, GROUPED, [(20, 9)])) for _ in range(2))
    theirs = baselines("prefill_attention")["sdpa"](first)().flatten(2)[0]
    close(theirs, second(Ops())[0][:, : theirs.shape[1]])


def test_every_baseline_runs_on_the_catalogue():
    small = {
        name: case
        for name, case in catalogue(preset_config("random:tiny")).items()
        if not name.endswith(("x4096", "x1024", "14 frames"))
    }
    ran = [side(fresh(case))() for name, case in small.items() for side in baselines(name.split()[0]).values()]
    assert len(ran) > 60
