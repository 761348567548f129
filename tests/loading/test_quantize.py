"""Quantising a plain checkpoint while it loads."""

import re

import pytest
import torch

from bench.support import models
from runtime.kernels import packed
from runtime.kernels.packed import SCHEMES, Codes
from tests.loading import files
from tests.loading.libraries import THINKER


# Rounding normal values to a step of (2.6 deviations) / 8 or (2.8) / 128, or to three bits of mantissa, by arithmetic.
@pytest.mark.parametrize(("kind", "error"), [("int4", 0.1), ("int8", 0.007), ("fp8", 0.027)])
def test_rounding_costs_what_the_format_must(kind, error):
    weight = 0.02 * torch.randn(64, 512, generator=torch.Generator().manual_seed(0))
    weight[0, :128] = 0
    rounded = packed.reference(packed.Packed.of(weight, SCHEMES[kind]), torch.float32)
    assert 0.8 * error < models.relative_error(rounded, weight) < error
    assert not rounded[0, :128].any()


@pytest.mark.parametrize("kind", SCHEMES)
def test_quantize_gives_what_transformers_gives_on_the_rounded_weights(kind):
    saved, rounded = files.packable(), {}
    for name, weight in files.tensors_of(saved).items():
        if re.fullmatch(rf"{THINKER}|talker\.model\..*mlp\..*_proj\.weight", name):
            # A group divides the row: 64 here, but for the attention's output and the Talker's shared expert.
            group = 32 if re.match("talker.*down_proj", name) else SCHEMES[kind].group if "o_proj" in name else 64
            rounded[name] = Codes.nearest(weight, SCHEMES[kind]._replace(group=group)).dense()
    reference = files.reference_with(saved, rounded)
    model = files.assert_runs_as(reference, saved, saved.folder, quantize=kind, quantize_talker=kind)
    assert files.kinds(model.thinker.decoder) == [kind] * 4
    assert files.kinds(model.speech.talker.decoder) == ["plain", "plain", kind, kind]
    assert files.kinds(model.speech.mtp.decoder) == files.kinds(model.speech.code2wav.decoder) == ["plain"] * 4


@pytest.mark.parametrize("kind", ["int8", "fp8"])
def test_quantize_head_rounds_the_head_alone(kind):
    saved, name = files.packable(), "thinker.lm_head.weight"
    rounded = Codes.nearest(files.tensors_of(saved)[name], SCHEMES[kind]._replace(group=64)).dense()
    files.assert_runs_as(files.reference_with(saved, {name: rounded}), saved, saved.folder, quantize_head=kind)
    ours, stored = files.loaded_tensors(saved.folder, quantize_head=kind), files.tensors_of(saved)
    assert [name for name, tensor in ours.items() if not tensor.equal(stored[name])] == [name]
    assert ours[name].equal(rounded)


def test_the_head_is_never_rounded_to_four_bits():
    with pytest.raises(ValueError, match="quantize_head must be 'fp8' or 'int8', not 'int4'"):
        models.load("random:tiny", quantize_head="int4")


def test_nothing_is_quantised_unless_asked():
    plain, thinker_only = (files.load_weights(files.packable().folder, quantize=kind) for kind in (None, "int4"))
    assert files.kinds(plain.thinker.decoder) == files.kinds(thinker_only.speech.talker.decoder) == ["plain"] * 4


def test_a_built_in_model_is_quantised_where_its_rows_allow():
    with models.load("random:tiny", quantize="int4", quantize_talker="fp8") as omni:
        assert len(omni.chat("Hi", max_tokens=2, voice="ethan", max_audio_seconds=0.2).audio)
        assert files.kinds(omni._engine.model.speech.talker.decoder) == ["plain", "plain", "plain", "fp8"]


def test_an_unknown_kind_lists_the_choices():
    with pytest.raises(ValueError, match="quantize_talker must be one of 'fp8', 'int8', 'int4', not True"):
        models.load("random:tiny", quantize_talker=True)
