"""What fits which GPU at the 30B shapes. Sizes are in MiB, as nvidia-smi gives them."""

import re
from dataclasses import replace

import pytest
import torch

from bench.support import models
from bench.support.checkpoint import picture, processor_inputs, sound, turn
from runtime import InputError, WontFitError, cli
from runtime.doctor.fit import idle_gpu
from runtime.engine.memory import GIB, Capacity, Footprint, Memory
from runtime.kernels.packed import Scheme
from runtime.loading import source as loading
from runtime.loading.source import ModelSource

L40S, RTX_5090, RTX_4090, L4 = 46_068, 32_607, 24_564, 23_034
FULL_SIZE = ModelSource.find("random:30b")


@pytest.mark.parametrize(
    ("gpu", "choices", "context"),
    [
        (L40S, {"quantize": "fp8"}, 16_384),
        (RTX_5090, {"quantize": "int4"}, 24_576),
        (RTX_4090, {"quantize": "int4", "quantize_talker": "int4"}, 3072),
    ],
)
def test_quantising_fits_the_model_with_speech(gpu, choices, context):
    plan = replace(FULL_SIZE, **choices).footprint(torch.bfloat16, Capacity(context)).plan(idle_gpu(gpu), fill=True)
    assert plan.cache_tokens >= context
    assert plan.used + plan.reserve <= idle_gpu(gpu).free


@pytest.mark.parametrize(
    ("gpu", "scheme", "parts", "context"),
    [
        (L40S, Scheme("fp8", 128, torch.float32), ("thinker.", "talker.model."), 32_768),
        (RTX_5090, Scheme("int4", 32, torch.bfloat16), "thinker.", 16_384),
        (RTX_5090, Scheme("int4", 128, torch.float16), "thinker.", 28_672),
    ],
    ids=["block FP8", "compressed-tensors", "AutoRound"],
)
def test_published_formats_fit_with_speech(gpu, scheme, parts, context):
    needs = Footprint(
        FULL_SIZE.config, torch.bfloat16, Capacity(), lambda name, _: scheme if name.startswith(parts) else None
    )
    assert needs.longest_context(idle_gpu(gpu)) >= context


def test_a_load_that_cannot_fit_names_what_would(monkeypatch):
    monkeypatch.setattr(loading, "memory_of", lambda device: idle_gpu(RTX_4090))

    def plan(context=65_536, **choices):
        return replace(FULL_SIZE, **choices).plan(torch.device("cpu"), torch.bfloat16, Capacity(context, 2))

    with pytest.raises(WontFitError, match="quantize='int4', enable_audio_output=False") as refusal:
        plan()
    assert "fp8" not in str(refusal.value)
    context = int(re.search(r"max_context=(\d+), quantize='int4', quantize_talker='int4'\n", str(refusal.value))[1])
    assert plan(context, quantize="int4", quantize_talker="int4").cache_tokens == context
    with pytest.raises(WontFitError, match=f"max_context={context}\n"):
        plan(context + 1024, quantize="int4", quantize_talker="int4")


def test_the_doctor_answers_for_another_gpu(capsys):
    command = ["doctor", "--model", "random:30b", "--max-context", "8192", "--max-streams", "2", "--memory", str(L40S)]
    assert cli.main(command) == 1
    assert "max_context=8192, quantize='fp8'\n" in capsys.readouterr().out
    assert cli.main([*command, "--quantize", "int8"]) == 0


def test_the_documented_command_fits_an_l4(capsys):
    command = "doctor --model random:30b --quantize int4 --quantize-talker int4 --no-enable-vision"
    assert cli.main([*command.split(), "--memory", str(L4)]) == 0
    assert "cache for 8,192 tokens" in capsys.readouterr().out


@pytest.mark.parametrize(("gpu", "streams"), [(L4, 64), (22 * 1024, 32)])
def test_a_card_of_22_gibibytes_holds_a_spoken_conversation(gpu, streams):
    source = replace(FULL_SIZE, quantize="int4", quantize_talker="int4").without_vision()
    plan = source.footprint(torch.bfloat16, Capacity(8192, streams)).plan(idle_gpu(gpu), fill=True)
    assert plan.cache_tokens >= 8192
    assert plan.host_weights == 152_064 * 2048 * 2
    assert not source.footprint(torch.bfloat16, Capacity(8192, streams)).plan(idle_gpu(L40S), fill=True).host_weights


def test_without_vision_speech_is_the_same_and_images_are_refused():
    question, options = [turn("user", sound(1), "Well?")], {"max_tokens": 4, "max_audio_seconds": 0.4, "seed": 0}
    with models.load() as whole, models.load(enable_vision=False) as blind:
        models.assert_same_reply(blind.chat(question, **options), whole.chat(question, **options))
        assert blind.memory.weights < whole.memory.weights
        assert blind.memory.activations < whole.memory.activations
        with pytest.raises(InputError, match="enable_vision=False"):
            blind.chat([turn("user", picture(64, 64))])
        with pytest.raises(InputError, match="enable_vision=False"):
            blind.generate(**processor_inputs(models.saved("tiny").config, [turn("user", picture(64, 64))]))
        with blind.live(detect_turns=False) as call, pytest.raises(InputError, match="enable_vision=False"):
            call.push_frame(picture(64, 64)["image"])


class TestAShortGpu:
    """It has room for so many tokens once the token embedding is left on the host."""

    @pytest.fixture
    def room_for(self, monkeypatch):
        def limit(tokens):
            needs = ModelSource.find("random:tiny").footprint(torch.float32, Capacity(max_streams=4))
            memory = Memory(-needs.least(Memory(0, 24 * GIB), tokens).spare, 24 * GIB)
            monkeypatch.setattr(loading, "memory_of", lambda device: memory)
            monkeypatch.setattr(loading, "empty_on_host", lambda shape, dtype, _: torch.full(shape, torch.nan))

        return limit

    def test_the_default_context_is_shortened_and_the_reply_is_the_same(self, room_for):
        options = {"max_tokens": 4, "max_audio_seconds": 0.4, "seed": 0}
        with models.load("random:tiny") as roomy:
            expected = roomy.chat("Hi", **options)
        room_for(6144)
        with pytest.warns(UserWarning, match="the context is 6,144 tokens"):
            omni = models.load("random:tiny", max_context=None)
        with omni:
            assert omni.memory.host_weights
            models.assert_same_reply(omni.chat("Hi", **options), expected)
            with pytest.raises(InputError, match="6,144"):
                omni.chat("x" * 7000)

    @pytest.mark.parametrize(("tokens", "max_context"), [(6144, 65_536), (3072, None)], ids=["given", "of no use"])
    def test_otherwise_it_is_refused(self, room_for, tokens, max_context):
        room_for(tokens)
        with pytest.raises(WontFitError, match=f"max_context={tokens}\n"):
            models.load("random:tiny", max_context=max_context)


def test_small_gpus_keep_a_gibibyte_in_reserve():
    needs = FULL_SIZE.footprint(torch.bfloat16, Capacity())
    assert needs.least(idle_gpu(L4), 1024).reserve == GIB


class TestAfterCapture:
    """The GPU says how much is free once the graphs exist."""

    @pytest.fixture
    def leaving(self, monkeypatch):
        def load(missing_tokens, **settings):
            with models.load("random:tiny", max_context=256, **settings) as omni:
                plan = omni.memory
            free = plan.eager_activations + GIB // 4 - missing_tokens * plan.token_bytes
            monkeypatch.setattr("runtime.omni.memory_of", lambda device: Memory(free, 24 * GIB))
            return models.load("random:tiny", max_context=256, **settings)

        return load

    @pytest.mark.parametrize(("missing_tokens", "cache_tokens"), [(0, 1024), (100, 912)])
    def test_the_cache_gives_way_to_what_graphs_took(self, leaving, missing_tokens, cache_tokens):
        with leaving(missing_tokens) as omni:
            assert omni.memory.cache_tokens == cache_tokens
            assert omni._engine.runner.limits.thinker_pages == cache_tokens // 16
            assert omni.chat("Hi", max_tokens=2, min_tokens=2, voice=None).usage.completion_tokens == 2

    @pytest.mark.parametrize(
        ("settings", "advice"), [({}, "max_context=224 would"), ({"cache_tokens": 2048}, "cache_tokens=1248 would")]
    )
    def test_what_was_asked_for_is_not_cut_in_silence(self, leaving, settings, advice):
        with pytest.raises(WontFitError, match=advice):
            leaving(800, **settings)
