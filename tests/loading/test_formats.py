"""Checkpoints packed by each format's own library, against transformers on the weights that the library unpacks."""

import functools
from functools import partial

import pytest
import torch

from runtime.kernels import packed
from runtime.loading import formats
from runtime.loading.formats import Entry
from runtime.models.config import CheckpointError
from tests.loading import files
from tests.loading.libraries import (
    ALL_DECODERS,
    THINKER,
    auto_round,
    block_fp8,
    compressed_bytes,
    compressed_tensors,
    pack,
)

COMPRESSED = {"quant_method": "compressed-tensors", "format": "pack-quantized"}
AUTO_ROUND = {"quant_method": "auto-round", "packing_format": "auto_round:auto_gptq", "sym": True}
FP8 = {"quant_method": "fp8", "weight_block_size": [16, 32]}
PLAIN = ["plain"] * 4
QUERY = "thinker.model.layers.0.self_attn.q_proj"


def stating(layout, **weights):
    return COMPRESSED | {"format": layout, "config_groups": {"group_0": {"targets": ["Linear"], "weights": weights}}}


def in_bytes(kind, held, **weights):
    packers = {THINKER: partial(compressed_bytes, type=kind, **weights)}
    return stating(f"{kind}-quantized", type=kind, **weights), packers, [held] * 4, PLAIN


# Settings, packers, and how the Thinker's and the Talker's matrices are then held.
CHECKPOINTS = {
    "compressed-tensors 4": (COMPRESSED, {THINKER: partial(compressed_tensors, bits=4)}, ["int4"] * 4, PLAIN),
    "compressed-tensors 8": (COMPRESSED, {THINKER: partial(compressed_tensors, bits=8)}, ["int8"] * 4, PLAIN),
    "asymmetric 4": (
        stating("pack-quantized", symmetric=False),
        {ALL_DECODERS: partial(compressed_tensors, bits=4, symmetric=False)},
        ["int4"] * 4,
        ["int4"] * 4,
    ),
    "fp8 by row": in_bytes("float", "fp8", strategy="channel"),
    "auto-round 4": (AUTO_ROUND, {THINKER: partial(auto_round, bits=4)}, ["int4"] * 4, PLAIN),
    "gptq 8": ({"quant_method": "gptq"}, {THINKER: partial(auto_round, bits=8, g_idx=True)}, ["int8"] * 4, PLAIN),
    "fp8 multiplied": (FP8, {ALL_DECODERS: block_fp8}, ["fp8"] * 4, ["fp8"] * 4),
    "fp8 divided": (FP8, {ALL_DECODERS: partial(block_fp8, divide=True)}, ["fp8"] * 4, ["fp8"] * 4),
    "mixed": (
        COMPRESSED,
        {
            r"thinker\.model\..*[ko]_proj\.weight": partial(compressed_tensors, bits=8, group=None),
            r"thinker\.(lm_head|model\..*mlp\.gate)\.weight": partial(compressed_tensors, bits=8),
            ALL_DECODERS: partial(compressed_tensors, bits=4),
        },
        ["plain", "int8", "int4", "int4"],
        ["int4"] * 4,
    ),
}

# These are held in ways that those above run, so their weights are all there is to compare.
VARIANTS = {
    "asymmetric 8": (COMPRESSED, {THINKER: partial(compressed_tensors, bits=8, symmetric=False)}, PLAIN),
    "asymmetric 4 by row": (
        COMPRESSED,
        {THINKER: partial(compressed_tensors, bits=4, group=None, symmetric=False)},
        ["int4"] * 4,
    ),
    "fp8 by tensor": in_bytes("float", "fp8", strategy="tensor"),
    "fp8 by group": in_bytes("float", "fp8", strategy="group", group_size=32),
    # A row of 192 is a block and a half, not two of 96.
    "fp8 by block": in_bytes("float", "fp8", strategy="block", block_structure=[128, 128]),
    "int8 bytes": in_bytes("int", "int8", strategy="channel"),
    "asymmetric int8 bytes": in_bytes("int", "plain", strategy="channel", symmetric=False),
}


@functools.cache
def packed_as(name):
    return pack(files.tensors_of(files.packable()), (CHECKPOINTS | VARIANTS)[name][1])


@pytest.mark.parametrize("name", CHECKPOINTS)
def test_a_packed_checkpoint_gives_what_transformers_gives_unpacked(name, tmp_path):
    (settings, _, thinker, talker), (stored, unpacked), saved = CHECKPOINTS[name], packed_as(name), files.packable()
    files.store(saved, stored, tmp_path, quantization_config=settings)
    model = files.assert_runs_as(files.reference_with(saved, unpacked), saved, tmp_path)
    assert files.kinds(model.thinker.decoder) == thinker
    assert files.kinds(model.speech.talker.decoder) == talker
    assert files.kinds(model.speech.mtp.decoder) == PLAIN


@pytest.mark.parametrize("name", VARIANTS)
def test_a_variant_holds_what_its_library_unpacks(name, tmp_path):
    (settings, _, thinker, *_), (stored, unpacked) = VARIANTS[name], packed_as(name)
    ours = files.loaded_tensors(files.store(files.packable(), stored, tmp_path, quantization_config=settings))
    torch.testing.assert_close({name: ours[name] for name in unpacked}, unpacked, rtol=0, atol=0)
    assert files.kinds(files.load_weights(tmp_path).thinker.decoder) == thinker


def test_fp8_blocks_at_the_edges_may_be_short():
    codes, scales = torch.randn(130, 200).to(torch.float8_e4m3fn), torch.tensor([[0.01, 0.02], [0.03, 1.0]])
    entries = {"m.weight": Entry("", "", "F8_E4M3", (130, 200)), "m.weight_scale_inv": Entry("", "", "F32", (2, 2))}
    stored = formats.describe("m.weight", (130, 200), entries, {})
    assert stored.parts["m.weight_scale_inv"] == (2, 2)
    expected = codes.float() * torch.kron(scales, torch.ones(128, 128))[:130, :200]
    assert torch.equal(stored.decode(lambda tensor: tensor, codes, scales).dense(), expected)


def spoil_scales(stored):
    stored[f"{QUERY}.weight_scale_inv"] = stored[f"{QUERY}.weight_scale_inv"] + 0.9


def make_asymmetric(packer, stored):
    parts, _ = packer(torch.rand(128, 192) - 0.2, bits=4, symmetric=False)
    stored |= {f"{QUERY}.{part}": value for part, value in parts.items()}


def changing(part, change):
    return lambda stored: stored.update({f"{QUERY}.{part}": change(stored[f"{QUERY}.{part}"])})


@pytest.mark.parametrize(
    ("name", "spoil", "message"),
    [
        ("fp8 multiplied", spoil_scales, f"multiply or divide by {QUERY}.weight_scale_inv"),
        (
            "fp8 multiplied",
            changing("weight", lambda w: w.view(torch.float8_e5m2)),
            f"{QUERY}.weight is stored as F8_E5M2",
        ),
        ("fp8 multiplied", changing("weight_scale_inv", lambda s: s[:1]), f"misshapen.*{QUERY}.weight_scale_inv"),
        ("auto-round 4", partial(make_asymmetric, auto_round), f"{QUERY}.qzeros holds asymmetric"),
        ("auto-round 4", lambda stored: stored.pop(f"{QUERY}.scales"), f"lacks.*{QUERY}.scales"),
        ("gptq 8", changing("g_idx", lambda groups: groups.flip(0)), f"{QUERY}.g_idx reorders"),
        ("asymmetric 4", lambda stored: stored.pop(f"{QUERY}.weight_zero_point"), f"lacks.*{QUERY}.weight_zero_point"),
        ("fp8 by row", changing("weight_scale", lambda s: s[:2]), f"does not tell.*{QUERY}.weight_scale"),
        ("fp8 by row", changing("weight_scale", torch.Tensor.byte), f"{QUERY}.weight_scale is stored as U8"),
        (
            "fp8 multiplied",
            changing("weight_scale_inv", torch.Tensor.byte),
            f"{QUERY}.weight_scale_inv is stored as U8",
        ),
        ("compressed-tensors 4", changing("weight_packed", lambda w: w[:, :18]), f"{QUERY}.weight_packed is I32"),
    ],
)
def test_what_cannot_be_read_exactly_is_refused_by_name(name, spoil, message, tmp_path):
    stored = dict(packed_as(name)[0])
    spoil(stored)
    files.store(files.packable(), stored, tmp_path, quantization_config=CHECKPOINTS[name][0])
    with pytest.raises(CheckpointError, match=message):
        files.load_weights(tmp_path)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"quant_method": "bitsandbytes"}, "quant_method='bitsandbytes'"),
        (COMPRESSED | {"format": "nvfp4-pack-quantized"}, "format='nvfp4-pack-quantized'"),
        ({"quant_method": "modelopt", "quant_algo": "NVFP4"}, "quant_algo='NVFP4'"),
        (AUTO_ROUND | {"packing_format": "auto_round:auto_awq"}, "auto_round:auto_awq"),
        (AUTO_ROUND | {"sym": False}, "sym=false"),
        ({"quant_method": "gptq", "desc_act": True}, "desc_act=true"),
    ],
)
def test_unsupported_settings_are_refused_by_name(settings, message, tmp_path):
    with pytest.raises(CheckpointError, match=message):
        files.load_weights(files.store(files.packable(), {}, tmp_path, quantization_config=settings))


def test_quantize_keeps_the_stored_kind_and_rounds_another_again(tmp_path):
    stored, unpacked = packed_as("compressed-tensors 8")
    files.store(files.packable(), stored, tmp_path, quantization_config=COMPRESSED)
    same, smaller = (files.load_weights(tmp_path, quantize=kind).thinker.decoder for kind in ("int8", "int4"))
    assert torch.equal(packed.reference(same.layers[0].qkv, torch.float32)[:128], unpacked[f"{QUERY}.weight"])
    assert files.kinds(smaller) == ["int4"] * 4
