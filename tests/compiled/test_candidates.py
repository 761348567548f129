"""What the doctor and the tuner launch, at the 30B shapes."""

import pytest
import torch

from bench.support.candidates import every_candidate
from bench.support.compile import CARDS, LaunchError, fake_gpu
from runtime.first_start.catalogue import catalogue
from runtime.first_start.check import launched
from runtime.loading.presets import preset_config

CASES = catalogue(preset_config("random:30b"), batches=True)


@pytest.mark.parametrize("capability", CARDS)
def test_every_candidate_that_the_tuner_offers_launches(capability):
    refused, tried = {}, 0
    with fake_gpu(capability) as gpu:
        for name, case in CASES.items():
            try:
                tried += sum(trace.launches > 0 for trace in every_candidate(gpu, case, torch.bfloat16))
            except LaunchError as error:
                refused[name] = str(error)
    assert refused == {}
    assert tried > 3 * len(CASES)


def test_the_doctor_launches_on_the_gpu_that_was_named():
    with fake_gpu(90) as gpu:
        trace = gpu.trace(lambda: launched(CASES["linear thinker qkv x1"], torch.device("cuda", 1), torch.bfloat16))
        assert len(trace.kernels) == 1
        assert gpu.current_device == 0
