"""LoRA adapters saved by PEFT, against PEFT's own merge."""

import json
from functools import partial

import peft
import pytest
import torch
from safetensors.torch import load_file, save_file

from bench.support import checkpoint, models
from runtime.kernels import packed
from runtime.loading.adapter import FILE
from runtime.models.config import CheckpointError
from tests.loading import files
from tests.loading.libraries import THINKER, compressed_tensors, pack

# As ms-swift spells its targets: one pattern over the whole model.
ATTENTION = {"target_modules": r"^(thinker\.model.*\.(q_proj|k_proj|v_proj|o_proj))$"}
EXPERTS = [f"thinker.model.layers.{i}.mlp.experts.{part}_proj" for i in range(2) for part in ("gate_up", "down")]
# The last is square, so only the others tell which way round its factors are.
EXPERTS.append("talker.model.layers.0.mlp.experts.down_proj")
ADAPTERS = {
    "attention": ATTENTION,
    "fused experts": ATTENTION | {"target_parameters": EXPERTS, "alpha_pattern": {"experts.down_proj": 3}},
    "patterns": ATTENTION | {"use_rslora": True, "rank_pattern": {"q_proj": 2}, "alpha_pattern": {r"1\..*v_proj": 1}},
    "routers": ATTENTION | {"target_parameters": ["mlp.gate.weight"], "alpha_pattern": {"gate.weight": 3}},
    "dora": ATTENTION | {"use_dora": True},
    "beyond the layers": {
        "target_modules": r"thinker\.(model\.embed_tokens|audio_tower\.(conv2d2|proj1))|talker\.codec_head",
        "modules_to_save": ["thinker.lm_head"],
    },
}
QUERY = "base_model.model.thinker.model.layers.0.self_attn.q_proj"


def train(folder, settings, base=None, part=""):
    """Saves an adapter of random values for `part` of the model, and gives the whole with it merged."""
    model, generator = files.reference_with(files.packable(), base or {}), torch.Generator().manual_seed(1)
    torch.manual_seed(0)
    adapted = peft.get_peft_model(model.get_submodule(part), peft.LoraConfig(r=4, lora_alpha=8, **settings))
    for parameter in adapted.parameters():
        if parameter.requires_grad:
            parameter.data += 0.05 * torch.randn(parameter.shape, generator=generator)
    adapted.save_pretrained(folder, save_embedding_layers=False)
    adapted.merge_and_unload()
    return model.requires_grad_(False)


@pytest.mark.parametrize("name", ADAPTERS)
def test_an_adapter_gives_what_pefts_merge_gives(name, tmp_path):
    saved, merged = files.packable(), train(tmp_path, ADAPTERS[name])
    model = files.assert_runs_as(merged, saved, saved.folder, adapter=tmp_path)
    torch.testing.assert_close(model.audio.convs[1].weight.mT, merged.thinker.audio_tower.conv2d2.weight)


def test_an_adapter_of_the_thinker_alone(tmp_path):
    merged = train(tmp_path, {"target_modules": r"model\..*q_proj"}, part="thinker")
    files.assert_runs_as(merged, files.packable(), files.packable().folder, adapter=tmp_path)


def test_factors_of_square_experts_alone_are_refused(tmp_path):
    train(tmp_path, ATTENTION | {"target_parameters": ["talker.model.layers.0.mlp.experts.down_proj"]})
    with pytest.raises(CheckpointError, match=r"transposed.*square tensors: talker\.model\.layers\.0\.mlp\.experts"):
        files.load_weights(files.packable().folder, adapter=tmp_path)


def test_an_adapter_of_single_experts_as_transformers_4_held_them(tmp_path):
    saved, module = files.packable(), "thinker.model.layers.1.mlp.experts.2.up_proj"
    a, b = torch.randn(4, 192), torch.randn(64, 4)
    save_file(
        {f"base_model.model.{module}.lora_{side}.weight": x for side, x in {"A": a, "B": b}.items()}, tmp_path / FILE
    )
    peft.LoraConfig(r=4, lora_alpha=2).save_pretrained(tmp_path)
    ours = files.load_weights(saved.folder, adapter=tmp_path).thinker.decoder.layers[1].mlp.gate_up[2, 64:]
    torch.testing.assert_close(ours, files.tensors_of(saved)[f"{module}.weight"] + b @ a / 2)


def test_what_an_adapter_changes_in_a_packed_checkpoint_is_held_plain(tmp_path):
    saved = files.packable()
    stored, unpacked = pack(files.tensors_of(saved), {THINKER: partial(compressed_tensors, bits=4)})
    folder = files.store(saved, stored, tmp_path / "model", quantization_config={"quant_method": "compressed-tensors"})
    model = files.assert_runs_as(train(tmp_path, ATTENTION, unpacked), saved, folder, adapter=tmp_path)
    assert files.kinds(model.thinker.decoder) == ["plain", "plain", "int4", "int4"]


def test_an_adapter_is_merged_before_quantising(tmp_path):
    merged = checkpoint.hub_tensors(train(tmp_path, ATTENTION))["thinker.model.layers.0.self_attn.o_proj.weight"]
    ours = (
        files.load_weights(files.packable().folder, adapter=tmp_path, quantize="int8").thinker.decoder.layers[0].output
    )
    assert 0 < models.relative_error(packed.reference(ours, torch.float32), merged) < 0.01


@pytest.mark.parametrize(
    ("settings", "tensors", "message"),
    [
        ({"peft_type": "IA3"}, {}, "peft_type LORA"),
        ({"init_lora_weights": "pissa"}, {}, "init_lora_weights='pissa'"),
        ({}, {f"{QUERY}.lora_B.weight": None}, r"adapter lacks.*q_proj\.lora_B"),
        ({}, {f"{QUERY}.lora_A.weight": torch.ones(4, 5)}, r"adapter has misshapen.*layers\.0\.self_attn\.q_proj"),
        ({}, {f"{QUERY}.lora_B.bias": torch.ones(128)}, r"adapter has unexpected.*q_proj\.lora_B\.bias"),
    ],
)
def test_an_adapter_that_cannot_be_merged_is_refused_by_name(settings, tensors, message, tmp_path):
    train(tmp_path, ATTENTION)
    path = tmp_path / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | settings))
    changed = load_file(tmp_path / FILE) | tensors
    save_file({name: tensor.clone() for name, tensor in changed.items() if tensor is not None}, tmp_path / FILE)
    with pytest.raises(CheckpointError, match=message):
        files.load_weights(files.packable().folder, adapter=tmp_path)
