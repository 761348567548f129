"""The latency benchmark measures what it says, on the same weights as its baseline."""

import gc
import json
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from unittest import mock

import pytest
import torch

from bench import baseline, latency, routing, workload
from bench.subject import Subject
from bench.support import checkpoint
from bench.timing import Runtime
from bench.workload import Lengths
from runtime.loading import presets

pytestmark = pytest.mark.filterwarnings("ignore:.*random weights")

TINY = Subject("random:tiny", {"device": "cpu", "max_context": 2048, "max_streams": 1})


@pytest.fixture
def short_replies(monkeypatch):
    for name, case in latency.CASES.items():
        lengths = Lengths(min(3, case.lengths.tokens), min(3, case.lengths.frames))
        monkeypatch.setitem(latency.CASES, name, replace(case, lengths=lengths))


@pytest.mark.usefixtures("short_replies")
def test_both_sides_with_no_media_library(out, monkeypatch, capsys):
    for absent in ("av", "soxr", "pi_heif"):
        monkeypatch.setitem(sys.modules, absent, None)
    monkeypatch.setattr(latency, "ProcessPoolExecutor", lambda workers, context: ThreadPoolExecutor(workers))
    shorter = replace(latency.CASES["long-video"], request=partial(latency._film, 2, 384, 736, 1))
    monkeypatch.setitem(latency.CASES, "long-video", shorter)
    names = ["question", "frame", "token", "cached", "speak", "long-video"]
    options = ["--option", "device=cpu", "--option", "max_context=2048", "--repeats", "1", "--vs-repeats", "1"]
    latency.main(["--model", "random:tiny", "--vs", "transformers", "--cases", *names, *options])
    document = json.loads((out / "latency.json").read_text())
    ours, theirs = (side["cases"] for side in document["sides"].values())
    assert list(ours) == names
    prompts = {"question": 75, "frame": 32, "token": 1008, "long-video": 301}
    assert {name: case["prompt_tokens"] for name, case in theirs.items()} == prompts
    assert {name: ours[name]["prompt_tokens"] for name in prompts} == prompts
    assert ours["cached"]["cached_tokens"] > 380
    assert ours["question"]["first_packet_ms"] == pytest.approx(1365 / 24)
    for case in (ours["question"], theirs["question"]):
        assert sum(case["stages_ms"].values()) == pytest.approx(case["ms"]["First audio"]["p50"], rel=1e-3)
    assert document["about"]["torch"] in torch.__version__
    assert "Speed-up" in capsys.readouterr().out
    assert (out / "latency.png").exists()


@pytest.mark.usefixtures("short_replies")
def test_a_request_that_a_cache_answered_is_refused():
    with TINY.load() as omni:
        latency.measure(Runtime(omni), "question", omni.tokenizer, 1)
        with pytest.raises(RuntimeError, match="a cache answered"):
            latency.measure(Runtime(omni), "question", omni.tokenizer, 1)


@pytest.mark.parametrize(("name", "tokens"), [("video", 1_076), ("long-video", 23_417)])
def test_the_videos_have_the_sizes_that_the_targets_name(name, tokens):
    with replace(TINY, options=TINY.options | {"max_context": 32_768}).load() as omni:
        usage = omni.count_tokens(next(latency.requests(name, omni.tokenizer)))
    assert usage.video_tokens + usage.audio_tokens == tokens


def test_transformers_gets_the_same_random_weights():
    inputs = baseline.Processor(TINY)(workload.asking(workload.sound(0.5, 0), workload.picture(64, 64, 0)))
    arguments = inputs | Lengths(4, 3).generate_arguments() | {"talker_do_sample": False}
    expected_ids, expected_samples = baseline.load_model(TINY).generate(**arguments)
    with TINY.load() as omni:
        ids, samples = omni.generate(**arguments)
    assert torch.equal(ids, expected_ids)
    torch.testing.assert_close(samples, expected_samples)


def test_the_weights_are_freed_before_the_next_model_is_loaded():
    gc.collect()
    with TINY.load() as omni:
        Runtime(omni)(workload.asking(workload.sound(0.5, 0)), Lengths(2, 2))
        weights = weakref.ref(omni._engine.model.thinker.head)
    assert weights() is None


def test_random_weights_route_about_uniformly_at_the_real_widths():
    config = checkpoint.real_widths_json()
    for part in ("thinker_config", "talker_config"):
        config[part]["text_config"] |= {"num_hidden_layers": 5, "num_experts": 128, "moe_intermediate_size": 16}
    config["code2wav_config"] = checkpoint.tiny_json()["code2wav_config"] | {
        "codebook_size": 2048,
        "num_quantizers": 16,
    }
    config["talker_config"]["code_predictor_config"] |= {"num_hidden_layers": 1, "intermediate_size": 64}
    config["thinker_config"]["vision_config"] |= {"hidden_size": 64, "intermediate_size": 64}
    with mock.patch.object(presets, "preset_json", return_value=config), TINY.load_eager() as omni:
        for part in (workload.text(omni.tokenizer, 67, 0), workload.sound(5, 0)):
            request = workload.asking(part)
            touched = routing.experts_touched(omni, lambda: Runtime(omni).listen(request, Lengths(1, 1)))  # noqa: B023
            # The first layer sees the rows as they come, and here it is a quarter of the mean.
            assert touched["thinker"]["touched"] > 0.88 * touched["thinker"]["if_uniform"]
            assert touched["talker"]["touched"] > 0.85 * touched["talker"]["if_uniform"]
