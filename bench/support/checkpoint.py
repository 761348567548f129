"""The oracle for parity tests: transformers' model on lively random weights, its inputs, and its files.

Nothing here goes through the runtime's loader or input pipeline.
"""

import copy
import json
import math
import re
from contextlib import ExitStack
from dataclasses import dataclass
from unittest import mock

import numpy as np
import tokenizers
import torch
import transformers
from safetensors.torch import save_file
from torch import nn
from transformers.initialization import no_init_weights

from runtime.loading.presets import preset_json

# Configs, in the hub's spelling.


def tiny_json():
    return preset_json("random:tiny")


def unlike_json():
    """Shares no size with `tiny_json` that it need not, and avoids powers of two wherever the kernels allow."""

    def stack(layers, width, heads, kv_heads, head_dim, **rest):
        sizes = {"num_hidden_layers": layers, "hidden_size": width, "head_dim": head_dim}
        return sizes | {"num_attention_heads": heads, "num_key_value_heads": kv_heads} | rest

    def experts(count, per_token, width, sections):
        sizes = {"num_experts": count, "num_experts_per_tok": per_token, "moe_intermediate_size": width}
        return sizes | {"rope_scaling": {"mrope_section": sections}}

    def moved_ids(section):
        return {key: id_ + 21 for key, id_ in _text_ids(section).items()}

    tiny = tiny_json()
    thinker = stack(5, 80, 6, 2, 16, vocab_size=336, rope_theta=5e4, rms_norm_eps=1e-4, **experts(6, 3, 48, [4, 2, 2]))
    talker = stack(1, 112, 3, 3, 64, vocab_size=48 + 1024, rope_theta=2e3, **experts(5, 2, 48, [12, 10, 10]))
    talker |= {"intermediate_size": 96, "shared_expert_intermediate_size": 80, "norm_topk_prob": False}
    mtp = stack(2, 112, 5, 1, 16, intermediate_size=144, vocab_size=48, num_code_groups=3, rope_theta=1e2)
    audio = {"encoder_layers": 1, "d_model": 48, "encoder_attention_heads": 3, "encoder_ffn_dim": 112}
    audio |= {"downsample_hidden_size": 24, "n_window_infer": 300, "output_dim": 80}
    vision = {"depth": 4, "hidden_size": 80, "num_heads": 2, "intermediate_size": 112, "out_hidden_size": 80}
    vision |= {"deepstack_visual_indexes": [0, 2, 3], "num_position_embeddings": 25}
    code2wav = stack(2, 96, 3, 1, 32, intermediate_size=80, codebook_size=48, num_quantizers=3, sliding_window=3)
    code2wav |= {"decoder_dim": 96, "upsampling_ratios": [3], "upsample_rates": [5, 2, 3]}
    shared = moved_ids(tiny["thinker_config"]) | {"position_id_per_seconds": 10}
    speech = {"accept_hidden_layer": 4, "num_code_groups": 3, "thinker_hidden_size": 80}
    changes = {
        "thinker_config": shared | {"text_config": thinker, "audio_config": audio, "vision_config": vision},
        "talker_config": shared | speech | {"text_config": talker, "code_predictor_config": mtp},
        "code2wav_config": code2wav,
    }
    return _merged(tiny, changes | moved_ids(tiny))


def real_widths_json():
    """The published widths, with few layers and experts and `tiny_json`'s text vocabulary: 2 GB in float32."""
    tiny = tiny_json()
    vocab = tiny["thinker_config"]["text_config"]["vocab_size"]
    thinker = {
        "text_config": {"num_hidden_layers": 3, "num_experts": 10, "vocab_size": vocab},
        "audio_config": {"encoder_layers": 2},
        "vision_config": {"depth": 2, "deepstack_visual_indexes": [0]},
    }
    talker = {
        "text_config": {"num_hidden_layers": 2, "num_experts": 10},
        "code_predictor_config": {"num_hidden_layers": 2},
        "accept_hidden_layer": 2,
    }
    changes = {
        "thinker_config": thinker | _text_ids(tiny["thinker_config"]),
        "talker_config": talker | _text_ids(tiny["talker_config"]),
        "code2wav_config": {"num_hidden_layers": 2},
    }
    return _merged(preset_json("random:30b"), changes | _text_ids(tiny))


def _text_ids(section):
    return {key: id_ for key, id_ in section.items() if key.endswith("_token_id") and not key.startswith("codec")}


def _merged(base, changes):
    return base | {key: _merged(base[key], new) if isinstance(new, dict) else new for key, new in changes.items()}


# Weights.


def build_model(config_json):
    """transformers' model with its parameters left unset."""
    with no_init_weights():
        config = transformers.Qwen3OmniMoeConfig(**copy.deepcopy(config_json))
        model = transformers.Qwen3OmniMoeForConditionalGeneration(config)
    if model.has_talker:  # without this it raises when it speaks about both sound and pictures
        model.talker.config.audio_config = model.thinker.config.audio_config
    return model.eval().requires_grad_(False)


def make_reference(config_json, seed=0):
    """Every tensor is random and matters: the default gains of 1, zero biases and tiny scales hide whole branches."""
    model = build_model(config_json)
    generator = torch.Generator().manual_seed(seed)
    for path, module in model.named_modules():
        for name, parameter in module.named_parameters(path, recurse=False):
            parameter.normal_(*_mean_and_spread(name, module, parameter), generator=generator)
    if model.has_talker:
        _set_volume(model.code2wav, generator)
    return model


def _mean_and_spread(name, module, parameter):
    if name.endswith(".bias"):
        return 0.0, 0.1
    if name.endswith((".alpha", ".beta")):  # Snake's, as logarithms
        return 0.0, 0.3
    if name.endswith((".scale", ".gamma")):
        return 0.5, 0.1
    if parameter.ndim == 1:
        return 1.0, 0.2
    if isinstance(module, nn.Embedding):
        return 0.0, 1.0
    if isinstance(module, nn.ConvTranspose1d):
        fan_in = module.in_channels * module.kernel_size[0] // module.stride[0]
    else:
        fan_in = parameter.shape[-1] if ".experts." in name else parameter[0].numel()
    if name.startswith("code2wav.decoder"):  # twelve residual units with no norm between them
        gain = 0.3 if ".conv2." in name else 0.7
    else:  # decisive heads and routers; and GELU halves what passes through the audio convolutions
        gain = 2.0 if re.search(r"_head\.|\.gate\.|\.conv2d", name) else 1.0
    return 0.0, gain / math.sqrt(fan_in)


def as_if_trained(model):
    """Gives the decoders what makes trained weights hard to round: outliers, sharp attention and skewed routing."""
    common, outliers = 0, [3, 17]  # channels
    for embedding in (model.thinker.model.embed_tokens, model.talker.model.codec_embedding):
        embedding.weight[:, common] += 8
        embedding.weight[::7, outliers] *= 1000  # in the residual stream, only some tokens have them
    for decoder in (model.thinker.model, model.talker.model, model.talker.code_predictor.model):
        for layer in decoder.layers:
            attention = layer.self_attn
            attention.q_norm.weight *= 3
            layer.input_layernorm.weight[outliers] *= 1000
            for projection in (attention.q_proj, attention.k_proj, attention.v_proj):
                projection.weight[:, outliers] /= 1000
            if router := getattr(layer.mlp, "gate", None):
                router.weight[:, common] = torch.linspace(1, -1, len(router.weight))
    return model


def _set_volume(code2wav, generator):
    """Centres the waveform and gives it a spread of 0.15, so that the final clamp hides no error."""
    last = code2wav.decoder[-1].conv
    codes = torch.randint(code2wav.config.codebook_size, (1, code2wav.config.num_quantizers, 4), generator=generator)
    unclamped = []
    with last.register_forward_hook(lambda module, args, output: unclamped.append(output)):
        code2wav(codes)
    spread, mean = torch.std_mean(unclamped[0])
    last.bias.sub_(mean).mul_(0.15 / spread)
    last.weight.mul_(0.15 / spread)


# Files.

PICTURE_SETTINGS = {
    "patch_size": 16,
    "temporal_patch_size": 2,
    "merge_size": 2,
    "image_mean": [0.5] * 3,
    "image_std": [0.5] * 3,
    "min_pixels": 3136,
    "max_pixels": 12_845_056,
}
SAMPLE_RATE = 16_000
SOUND_SETTINGS = {"feature_size": 128, "sampling_rate": SAMPLE_RATE, "hop_length": 160, "n_fft": 400}


def hub_tensors(model):
    """The model's tensors as the hub names them: transformers fuses the experts, and the hub stores them one by one."""
    tensors = {}
    for name, tensor in model.state_dict().items():
        experts, _, fused = name.rpartition(".")
        if not experts.endswith(".experts"):
            tensors[name] = tensor
            continue
        parts = fused.removesuffix("_proj").split("_")
        for index, expert in enumerate(tensor):
            for part, weight in zip(parts, expert.chunk(len(parts)), strict=True):
                tensors[f"{experts}.{index}.{part}_proj.weight"] = weight
    return tensors


def save_in_hub_layout(model, config_json, folder, shards=3):
    """Tensors are dealt to the shards in turn, so no layer or expert is whole in any one of them."""
    folder.mkdir(parents=True, exist_ok=True)
    tensors = hub_tensors(model)
    weight_map = {}
    for shard in range(shards):
        file = f"model-{shard + 1:05}-of-{shards:05}.safetensors"
        names = list(tensors)[shard::shards]
        save_file({name: tensors[name].clone() for name in names}, folder / file, {"format": "pt"})
        weight_map |= dict.fromkeys(names, file)
    size = sum(tensor.nbytes for tensor in tensors.values())
    documents = {
        "model.safetensors.index.json": {"metadata": {"total_size": size}, "weight_map": weight_map},
        "config.json": config_json,
        "preprocessor_config.json": PICTURE_SETTINGS | SOUND_SETTINGS,
        "chat_template.json": {"chat_template": CHAT_TEMPLATE},
    }
    for file, document in documents.items():
        (folder / file).write_text(json.dumps(document, indent=2))
    make_tokenizer(config_json).save_pretrained(folder)
    return folder


# Inputs.

CHAT_TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role + '\n' }}"
    "{% if message.content is string %}{{ message.content }}{% else %}{% for part in message.content %}"
    "{% if part.type == 'text' %}{{ part.text }}"
    "{% elif part.type == 'audio' %}<|audio_start|><|audio_pad|><|audio_end|>"
    "{% else %}<|vision_start|><|{{ part.type }}_pad|><|vision_end|>{% endif %}"
    "{% endfor %}{% endif %}<|im_end|>{{ '\n' }}{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant{{ '\n' }}{% endif %}"
)


def make_tokenizer(config_json):
    """An ASCII character's id is its code. Roles and special tokens have the config's ids; padding is id 0."""
    ids = config_json | config_json["thinker_config"]
    media = {f"{kind}_token": f"<|{kind}_pad|>" for kind in ("audio", "image", "video")}
    special = {token: ids[f"{name}_id"] for name, token in media.items()}
    for kind in ("im", "audio", "vision"):
        special |= {f"<|{kind}_{edge}|>": ids[f"{kind}_{edge}_token_id"] for edge in ("start", "end")}
    roles = {role: ids[f"{role}_token_id"] for role in ("system", "user", "assistant")}
    tokens = {id_: chr(id_) if 0 < id_ < 128 else f"<{id_}>" for id_ in range(ids["text_config"]["vocab_size"])}
    tokens |= {id_: token for token, id_ in (special | roles).items()}
    backend = tokenizers.Tokenizer(tokenizers.models.BPE({token: id_ for id_, token in tokens.items()}, merges=[]))
    backend.decoder = tokenizers.decoders.Fuse()
    backend.add_special_tokens(list(special))
    backend.add_tokens(list(roles))
    for kind in ("audio", "vision"):
        media |= {f"{kind}_bos_token": f"<|{kind}_start|>", f"{kind}_eos_token": f"<|{kind}_end|>"}
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, pad_token="<0>", eos_token="<|im_end|>", extra_special_tokens=media
    )


def sound(seconds, seed=0):
    """A message part: noise and a gliding tone, whose loudness comes and goes."""
    random = np.random.default_rng(seed)
    time = np.arange(round(seconds * SAMPLE_RATE)) / SAMPLE_RATE
    tone = np.sin(2 * np.pi * random.uniform(200, 900) * (time + 0.1 * np.sin(3 * time)))
    samples = (0.3 * tone + 0.05 * random.standard_normal(len(time))) * (0.55 + 0.45 * np.sin(7 * time))
    return {"type": "audio", "audio": samples.astype(np.float32)}


def picture(height, width, seed=0):
    """A message part. Sides that are multiples of 32, with an area of at least 64 x 64, are not resized."""
    return {"type": "image", "image": np.random.default_rng(seed).integers(256, size=(height, width, 3), dtype="u1")}


def video(frames, height, width, sound_seconds=0, seed=0):
    """A message part; see `picture`. In one call, every video has sound or none has."""
    pixels = np.random.default_rng(seed).integers(256, size=(frames, height, width, 3), dtype="u1")
    return (sound(sound_seconds, seed) if sound_seconds else {}) | {"type": "video", "video": pixels}


def turn(role, *parts):
    content = [{"type": "text", "text": part} if isinstance(part, str) else part for part in parts]
    return {"role": role, "content": content}


def processor_inputs(config_json, *conversations, fps=2.0):
    """The arguments for `generate`, from transformers' processor. Each conversation, a list of turns, is one row."""
    processor = transformers.Qwen3OmniMoeProcessor(
        image_processor=transformers.Qwen2VLImageProcessor(**PICTURE_SETTINGS),
        video_processor=transformers.Qwen2VLVideoProcessor(**PICTURE_SETTINGS),
        feature_extractor=transformers.WhisperFeatureExtractor(**SOUND_SETTINGS),
        tokenizer=make_tokenizer(config_json),
    )
    texts = processor.tokenizer.apply_chat_template(
        list(conversations), chat_template=CHAT_TEMPLATE, add_generation_prompt=True, tokenize=False
    )
    parts = [part for turns in conversations for message in turns for part in message["content"]]
    media = {kind: [part[kind] for part in parts if kind in part] or None for kind in ("audio", "image", "video")}
    with_sound = any("audio" in part and "video" in part for part in parts)
    inputs = processor(
        text=texts,
        audio=media["audio"],
        images=media["image"],
        videos=media["video"],
        padding=True,
        return_tensors="pt",
        fps=fps,
        use_audio_in_video=with_sound,
        position_id_per_seconds=config_json["thinker_config"]["position_id_per_seconds"],
        size={"shortest_edge": PICTURE_SETTINGS["min_pixels"], "longest_edge": PICTURE_SETTINGS["max_pixels"]},
    )
    return dict(inputs) | {"use_audio_in_video": with_sound}


# Runs.


@dataclass
class ReferenceRun:
    ids: torch.Tensor | None = None  # [rows, prompt + reply]
    codes: torch.Tensor | None = None  # [rows, codebooks, frames]
    waveform: torch.Tensor | list[torch.Tensor] | None = None  # [1, 1, samples], or for a batch a list of [samples]
    router_margin: float = math.inf  # least gap between the logits of the last expert taken and the first left out
    logit_margin: float = math.inf  # least gap between the best two scores, over Thinker, Talker and MTP


def reference_run(model, inputs, **kwargs):
    """A greedy `generate`, with Code2Wav in one pass. A margin near rounding error makes a poor exact test."""
    run = ReferenceRun()

    def gap(scores, rank):
        best = scores.topk(rank + 1).values
        return (best[..., -2] - best[..., -1]).min().item()

    def watch_router(router, args, output):
        run.router_margin = min(run.router_margin, gap(output[0], router.top_k))

    def watch_scores(ids, scores):
        run.logit_margin = min(run.logit_margin, gap(scores, 1))
        return scores

    def watch_mtp(module, args, output):
        watch_scores(None, output.logits[:, -1])

    def vocode(codes, **chunking):
        run.codes = codes
        return model.code2wav(codes)

    settings = {
        "thinker_eos_token_id": model.config.im_end_token_id,
        "thinker_do_sample": False,
        "talker_do_sample": False,
        "thinker_logits_processor": [watch_scores],
        "talker_logits_processor": [watch_scores],
    }
    with ExitStack() as hooks:
        for module in model.modules():
            if type(module).__name__.endswith("TopKRouter"):
                hooks.enter_context(module.register_forward_hook(watch_router))
        if model.has_talker:
            hooks.enter_context(model.talker.code_predictor.register_forward_hook(watch_mtp))
            hooks.enter_context(mock.patch.object(model.code2wav, "chunked_decode", vocode))
        output = model.generate(**inputs, **settings | kwargs)
    run.ids, run.waveform = output if isinstance(output, tuple) else (output, None)
    return run
