"""Real capture, real streams and the core's own launches."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from bench.support import models
from bench.support.checkpoint import processor_inputs, sound, turn
from bench.support.waiting import eventually
from runtime.doctor import report
from runtime.engine.device import capture_graph, empty_on_host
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


def test_a_history_comes_back_from_pinned_memory(omni):
    question, options = [turn("user", sound(6), "Well?")], {"seed": 0, "max_tokens": 8, "max_audio_seconds": 1}
    with models.load("tiny", device="cuda", dtype="float32", max_context=256, cache_tokens=256) as small:
        eventually(lambda: small.health().host_pages)
        small.chat(question, **options)
        small.chat("x" * 225, **options)
        models.assert_same_reply(small.chat(question, **options), omni.chat(question, **options))
        assert small.health().host_hit_tokens > 0


def test_a_graph_reads_a_table_on_the_host():
    device, values = torch.device("cuda", 0), torch.randn(4096, 2048, dtype=torch.bfloat16)
    before = torch.cuda.memory_allocated(device)
    table = empty_on_host(tuple(values.shape), values.dtype, device)
    assert (table.device, torch.cuda.memory_allocated(device)) == (device, before)
    table.copy_(values.to(device))
    rows, found = torch.tensor([7, 4095], device=device), table.new_zeros(2, 2048)
    capture_graph(lambda: found.copy_(table.index_select(0, rows)), torch.cuda.Stream(device))
    assert torch.equal(found.cpu(), values[[7, 4095]])
