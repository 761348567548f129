"""Writes the folders in `saved`, each with a library or version that the tests' environment lacks.

    uv pip install --no-deps --target NEW transformers==5.27.1
    uv pip install --target NEW "huggingface-hub>=2.4,<3" kernels==0.19.1
    uv pip install --no-deps --target OLD peft==0.18.1
    uv pip install --no-deps --target OPT nvidia-modelopt==0.49.0
    uv pip install --target OPT nvidia-ml-py omegaconf "pulp<4" ninja

    python -m tests.loading.make_saved base BASE
    PYTHONPATH=NEW python -m tests.loading.make_saved transformers BASE
    PYTHONPATH=OLD python -m tests.loading.make_saved peft BASE
    PYTHONPATH=OPT python -m tests.loading.make_saved modelopt BASE

All come from one very small random model. Beside each, `expected.json` has a fingerprint of every weight that the
library itself holds, merged or dequantised, by its published name.
"""

import copy
import json
import math
import shutil
import sys
import tempfile
from pathlib import Path

import torch
import transformers
from safetensors.torch import load_file, save_file

from bench.support import checkpoint

SAVED = Path(__file__).parent / "saved"
EXPERTS = ["experts.gate_up_proj", "experts.down_proj"]


def fingerprints(tensors):
    """A sum in which each place has its own weight, so that it moves if any value does, or changes places."""
    return {name: (x.double().flatten() @ torch.arange(x.numel()).double().cos()).item() for name, x in tensors.items()}


def keep(name, folder, files, tensors):
    (SAVED / name).mkdir(parents=True, exist_ok=True)
    for file in files:
        shutil.copyfile(folder / file, SAVED / name / file)
    thinker = {name: tensor for name, tensor in tensors.items() if name.startswith("thinker.")}
    (SAVED / name / "expected.json").write_text(json.dumps(fingerprints(thinker)))


def load(base):
    return transformers.Qwen3OmniMoeForConditionalGeneration.from_pretrained(base, dtype=torch.float32)


def make_base(base, scratch):
    config = checkpoint.tiny_json()
    thinker, talker = config["thinker_config"], config["talker_config"]
    thinker["text_config"] |= {"hidden_size": 32, "num_hidden_layers": 2, "num_experts": 2, "num_experts_per_tok": 1}
    thinker["text_config"] |= {"moe_intermediate_size": 8, "num_attention_heads": 1, "num_key_value_heads": 1}
    thinker["audio_config"] |= {"encoder_layers": 1, "d_model": 8, "encoder_ffn_dim": 8, "output_dim": 32}
    thinker["audio_config"] |= {"downsample_hidden_size": 2, "encoder_attention_heads": 1}
    thinker["vision_config"] |= {"depth": 1, "hidden_size": 4, "num_heads": 1, "intermediate_size": 8}
    thinker["vision_config"] |= {"deepstack_visual_indexes": [0], "out_hidden_size": 32}
    talker |= {"thinker_hidden_size": 32, "accept_hidden_layer": 1}
    checkpoint.save_in_hub_layout(checkpoint.make_reference(config).bfloat16(), config, base, shards=1)


def make_adapter(name, base, scratch, part="", **settings):
    import peft

    model = load(base)
    model.name_or_path = "random"  # PEFT records it
    adapted = peft.get_peft_model(model.get_submodule(part), peft.LoraConfig(r=2, lora_alpha=3, **settings))
    for parameter in adapted.parameters():
        if parameter.requires_grad:
            parameter.data += 0.1 * torch.randn(parameter.shape)
    adapted.save_pretrained(scratch, save_embedding_layers=False)
    adapted.merge_and_unload()
    model.save_pretrained(scratch)
    keep(name, scratch, ["adapter_config.json", "adapter_model.safetensors"], load_file(scratch / "model.safetensors"))


def with_transformers(base, scratch):
    model = load(base).bfloat16()
    model.disable_talker()
    model.save_pretrained(scratch, save_original_format=False)
    published = load_file(next(base.glob("*.safetensors")))
    keep("transformers-5.27", scratch, ["config.json", "model.safetensors"], published)
    for name, part, prefix in (("whole", "", r"thinker\."), ("thinker", "thinker", "")):
        make_adapter(
            f"adapter-transformers-5.27-{name}",
            base,
            scratch,
            part,
            target_modules=rf"{prefix}model\..*\.(q_proj|qkv|embed_tokens)",
            target_parameters=[f"language_model.layers.1.mlp.{tensor}" for tensor in EXPERTS],
            alpha_pattern={rf"^{prefix}model\.language_model\.layers\.0\.self_attn\.q_proj": 7},
        )


def with_peft(base, scratch):
    experts = [f"thinker.model.layers.{layer}.mlp.{tensor}" for layer in range(2) for tensor in EXPERTS]
    settings = {"target_modules": r"thinker\.model\..*q_proj", "alpha_pattern": {"experts.down_proj": 5}}
    make_adapter("adapter-peft-0.18", base, scratch, target_parameters=experts, **settings)


def with_modelopt(base, scratch):
    """Of each export, only the decoder's layers are kept: the rest is the base's."""
    import modelopt.torch.quantization as mtq
    from modelopt.torch.export import export_hf_checkpoint
    from modelopt.torch.quantization.qtensor import FP8QTensor

    recipes = {
        "tensor": mtq.utils.update_quant_cfg_with_kv_cache_quant(mtq.FP8_DEFAULT_CFG, mtq.FP8_KV_CFG["quant_cfg"]),
        "row": mtq.FP8_PER_CHANNEL_PER_TOKEN_CFG,
        "block": mtq.FP8_2D_BLOCKWISE_WEIGHT_ONLY_CFG,
    }
    for name, shared_recipe in recipes.items():
        model, recipe = load(base), copy.deepcopy(shared_recipe)
        recipe["quant_cfg"] += [{"quantizer_name": f"*{part}*", "enable": False} for part in ("audio_tower", "visual")]
        for rule in recipe["quant_cfg"]:
            if "block_sizes" in rule.get("cfg", ()):
                rule["cfg"]["block_sizes"] = {-1: 8, -2: 8}  # so that a matrix has several
        model.thinker.config.architectures = [type(model.thinker).__name__]
        mtq.quantize(model.thinker, recipe, lambda thinker: thinker(torch.arange(256)[None]))
        export_hf_checkpoint(model.thinker, export_dir=scratch)
        layers = {key: x for key, x in load_file(scratch / "model.safetensors").items() if "model.layers." in key}
        save_file(layers, scratch / "layers.safetensors")
        weights = load_file(next(base.glob("*.safetensors")))
        for key, codes in layers.items():
            if codes.dtype == torch.float8_e4m3fn:
                tall, wide = {"tensor": codes.shape, "row": (1, codes.shape[1]), "block": (8, 8)}[name]
                scales = layers[f"{key}_scale"].view(math.ceil(len(codes) / tall), -1)
                rounded = FP8QTensor(codes.shape, torch.float32, codes)
                weight = rounded.dequantize(scale=scales, block_sizes={-2: tall, -1: wide})
                assert (weight - weights[f"thinker.{key}"]).norm() < 0.04 * weight.norm()
                weights[f"thinker.{key}"] = weight
        keep(f"modelopt-{name}", scratch, ["config.json", "hf_quant_config.json", "layers.safetensors"], weights)


if __name__ == "__main__":
    steps = {"base": make_base, "transformers": with_transformers, "peft": with_peft, "modelopt": with_modelopt}
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as folder:
        steps[sys.argv[1]](Path(sys.argv[2]), Path(folder))
