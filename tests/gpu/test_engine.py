"""Real capture, real streams and the core's own launches."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from bench.support import models
from bench.support.checkpoint import processor_inputs
from runtime.doctor import report
from runtime.loading.presets import preset_config
from tests.test_parity import CONVERSATIONS


@pytest.fixture(scope="module")
def omni():
    with (
        torch.backends.cudnn.flags(enabled=True, allow_tf32=False),
        models.load("tiny", device="cuda", dtype="float32", max_context=512) as loaded,
    ):
        yield loaded


@pytest.mark.parametrize("case", CONVERSATIONS)
def test_generate_matches_transformers(omni, case):
    saved = models.saved("tiny")
    models.assert_matches_transformers(
        omni, saved.reference, processor_inputs(saved.config, CONVERSATIONS[case], fps=1.83)
    )


def test_requests_together_give_what_each_gives_alone(omni):
    def ask(seed):
        return omni.chat(f"Question {seed}", seed=seed, temperature=1.0, max_tokens=8, max_audio_seconds=1)

    with ThreadPoolExecutor(8) as threads:
        together = list(threads.map(ask, range(8)))
    for ours, alone in zip(together, map(ask, range(8)), strict=True):
        models.assert_same_reply(ours, alone)


def test_graph_replay_equals_eager_at_the_real_widths():
    assert report.check_graphs(preset_config("random:30b"), torch.device("cuda", 0), torch.bfloat16)
