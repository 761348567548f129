"""Each kernel on the GPU against its reference: at awkward sizes, and at the 30B shapes."""

import pytest
import torch

from runtime.first_start.catalogue import catalogue
from runtime.first_start.check import check
from runtime.loading.presets import preset_config
from tests.kernels.cases import CASES

CUDA = torch.device("cuda", 0)
FULL_SIZE = catalogue(preset_config("random:30b"))


@pytest.mark.parametrize("name", FULL_SIZE)
def test_full_size(name):
    verdict = check(FULL_SIZE[name], CUDA, torch.bfloat16)
    assert verdict.passed, verdict


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=["float32", "bfloat16"])
@pytest.mark.parametrize("name", CASES)
def test_awkward_size(name, dtype):
    verdict = check(CASES[name], CUDA, dtype)
    assert verdict.passed, verdict
