"""The built-in `random:*` models, described in the hub's config format. Their output is noise."""

from __future__ import annotations

from runtime.models.config import CONTROL_CODES, CheckpointError, Config, Json

PREFIX = "random:"


def _stack(layers: int, width: int, heads: int, kv_heads: int, head_dim: int, **rest: object) -> Json:
    return {
        "num_hidden_layers": layers,
        "hidden_size": width,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "head_dim": head_dim,
        "rms_norm_eps": 1e-6,
        "rope_theta": 1e6,
        "max_position_embeddings": 65_536,
    } | rest


def _experts(count: int, per_token: int, width: int, sections: list[int]) -> Json:
    return {
        "num_experts": count,
        "num_experts_per_tok": per_token,
        "moe_intermediate_size": width,
        "norm_topk_prob": True,
        "rope_scaling": {"rope_type": "default", "mrope_section": sections, "interleaved": True},
    }


def _audio(layers: int, width: int, heads: int, intermediate_size: int, channels: int) -> Json:
    return {
        "encoder_layers": layers,
        "d_model": width,
        "encoder_attention_heads": heads,
        "encoder_ffn_dim": intermediate_size,
        "downsample_hidden_size": channels,
        "num_mel_bins": 128,
        "n_window": 50,
        "n_window_infer": 800,
    }


def _vision(layers: int, width: int, heads: int, intermediate_size: int, taps: list[int], table: int) -> Json:
    return {
        "depth": layers,
        "hidden_size": width,
        "num_heads": heads,
        "intermediate_size": intermediate_size,
        "deepstack_visual_indexes": taps,
        "num_position_embeddings": table,
        "patch_size": 16,
        "temporal_patch_size": 2,
        "spatial_merge_size": 2,
    }


def _assemble(parts: Json, roles: tuple[int, int, int], im_start: int, codes: int, codebooks: int, tap: int) -> Json:
    """Special ids keep the published model's distances from `<|im_start|>` and from the last speech code."""
    width = parts["thinker"]["hidden_size"]
    media = {"vision_start": 8, "vision_end": 9, "image": 11, "video": 12, "audio_start": 25, "audio_end": 26}
    shared = {f"{name}_token_id": im_start + step for name, step in (media | {"audio": 31}).items()}
    shared["position_id_per_seconds"] = 13
    turns = {"im_start": 0, "im_end": 1, "tts_pad": 27, "tts_bos": 28, "tts_eos": 29}
    control = {"pad": 100, "bos": 101, "eos_token": 102, "nothink": 107, "think_bos": 108, "think_eos": 109}
    return {
        "model_type": "qwen3_omni_moe",
        "enable_audio_output": True,
        **{f"{name}_token_id": im_start + step for name, step in turns.items()},
        **{f"{name}_token_id": id_ for name, id_ in zip(("system", "user", "assistant"), roles, strict=True)},
        "thinker_config": {
            **shared,
            "text_config": parts["thinker"],
            "audio_config": parts["audio"] | {"output_dim": width},
            "vision_config": parts["vision"] | {"out_hidden_size": width},
        },
        "talker_config": {
            **shared,
            **{f"codec_{name}_id": codes + step for name, step in control.items()},
            "text_config": parts["talker"] | {"vocab_size": codes + CONTROL_CODES},
            "code_predictor_config": parts["mtp"] | {"vocab_size": codes, "num_code_groups": codebooks},
            "speaker_id": {"chelsie": codes + 253, "ethan": codes + 254, "aiden": codes + 255},
            "accept_hidden_layer": tap,
            "num_code_groups": codebooks,
            "thinker_hidden_size": width,
            "spatial_merge_size": 2,
        },
        "code2wav_config": parts["code2wav"]
        | {
            "codebook_size": codes,
            "num_quantizers": codebooks,
            "rms_norm_eps": 1e-5,
            "rope_theta": 1e4,
            "sliding_window": 72,
            "upsampling_ratios": [2, 2],
            "upsample_rates": [8, 5, 4, 3],
        },
    }


def _tiny() -> Json:
    experts = _experts(8, 2, 32, [6, 5, 5])
    parts = {
        "thinker": _stack(3, 64, 4, 2, 32, vocab_size=320, **experts),
        "talker": _stack(2, 48, 2, 1, 32, intermediate_size=64, shared_expert_intermediate_size=64, **experts),
        "mtp": _stack(1, 48, 2, 1, 32, intermediate_size=64),
        "code2wav": _stack(1, 32, 2, 2, 16, intermediate_size=64, decoder_dim=64),
        "audio": _audio(2, 32, 2, 64, 8),
        "vision": _vision(3, 48, 2, 80, [0, 1], 64),
    }
    return _assemble(parts, roles=(256, 257, 258), im_start=272, codes=64, codebooks=4, tap=2)


def _full_size() -> Json:
    sections = [24, 20, 20]
    talker_mlp = {"intermediate_size": 2048, "shared_expert_intermediate_size": 768}
    parts = {
        "thinker": _stack(48, 2048, 32, 4, 128, vocab_size=152_064, **_experts(128, 8, 768, sections)),
        "talker": _stack(20, 1024, 16, 2, 128, **talker_mlp, **_experts(128, 6, 384, sections)),
        "mtp": _stack(5, 1024, 16, 8, 128, intermediate_size=3072),
        "code2wav": _stack(8, 1024, 16, 16, 64, intermediate_size=3072, decoder_dim=1536),
        "audio": _audio(32, 1280, 20, 5120, 480),
        "vision": _vision(27, 1152, 16, 4304, [8, 16, 24], 2304),
    }
    return _assemble(parts, roles=(8948, 872, 77091), im_start=151_644, codes=2048, codebooks=16, tap=24)


_PRESETS = {f"{PREFIX}tiny": _tiny, f"{PREFIX}30b": _full_size}


def preset_json(name: str) -> Json:
    if name not in _PRESETS:
        raise CheckpointError(f"no built-in model {name!r}; choose from {', '.join(_PRESETS)}")
    return _PRESETS[name]()


def preset_config(name: str) -> Config:
    # Noise has no reason to end, so replies are short unless the caller asks for more.
    return Config.from_json(preset_json(name), {}, {"max_new_tokens": 32})
