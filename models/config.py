"""Every size and special id of the model, from the contents of a checkpoint's JSON files."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

Json = dict[str, Any]

# The last ids of the Talker's vocabulary are control codes and never speech.
CONTROL_CODES = 1024


class CheckpointError(ValueError):
    """The files are not a Qwen3-Omni checkpoint that this runtime can run."""


@dataclass(frozen=True)
class DecoderConfig:
    """A stack of decoder layers: Thinker, Talker, MTP or Code2Wav's transformer."""

    layers: int
    hidden_size: int
    heads: int
    kv_heads: int
    head_dim: int
    intermediate_size: int  # of one expert, where there are experts
    eps: float
    rope_theta: float
    rope_sections: tuple[int, ...] = ()  # frequencies given to time, height and width
    experts: int = 0
    experts_per_token: int = 0
    normalize_routing: bool = True
    shared_intermediate_size: int = 0
    window: int = 0  # positions that a row sees, itself included; 0 for all
    head_norms: bool = True
    layer_scales: bool = False


@dataclass(frozen=True)
class AudioConfig:
    """AuT's sizes, and those of the log-mel features that it reads."""

    layers: int
    hidden_size: int
    heads: int
    intermediate_size: int
    conv_channels: int
    mel_bins: int
    chunk_frames: int  # mel frames that the convolutions see at once
    block_chunks: int  # chunks in one attention block
    sample_rate: int
    fft_size: int
    hop: int

    @property
    def chunk_tokens(self) -> int:
        return math.ceil(self.chunk_frames / 8)

    def tokens(self, frames: int) -> int:
        chunks, rest = divmod(frames, self.chunk_frames)
        return chunks * self.chunk_tokens + math.ceil(rest / 8)


@dataclass(frozen=True)
class VisionConfig:
    """The vision encoder's sizes, and how images are scaled and normalised for it."""

    layers: int
    hidden_size: int
    heads: int
    intermediate_size: int
    patch: int
    patch_frames: int
    merge: int
    table_side: int  # of the learned position table
    taps: tuple[int, ...]  # layers whose output feeds DeepStack
    rope_theta: float
    pixel_mean: float
    pixel_std: float
    min_pixels: int
    max_pixels: int


@dataclass(frozen=True)
class Code2WavConfig:
    """The vocoder's sizes. Its strides multiply to the samples in a frame."""

    decoder: DecoderConfig
    codebook_size: int
    channels: int
    convnext_strides: tuple[int, ...]
    block_strides: tuple[int, ...]
    sample_rate: int = 24_000

    @property
    def frame_samples(self) -> int:
        return math.prod(self.convnext_strides + self.block_strides)


@dataclass(frozen=True)
class SpeechConfig:
    """The Talker, MTP and Code2Wav, with the voices and the codec's control ids."""

    talker: DecoderConfig
    mtp: DecoderConfig
    code2wav: Code2WavConfig
    tap_layer: int  # the Talker reads media from the Thinker's state after this many layers
    projection_width: int
    talker_vocab: int
    mtp_vocab: int
    codebooks: int
    voices: dict[str, int]
    codec_preamble: tuple[int, int, int]
    codec_pad: int
    codec_bos: int
    codec_eos: int


@dataclass(frozen=True)
class TokenIds:
    """The special ids of the Thinker's vocabulary."""

    im_start: int
    im_end: int
    system: int
    user: int
    assistant: int
    audio: int
    audio_start: int
    audio_end: int
    image: int
    video: int
    vision_start: int
    vision_end: int
    tts_pad: int
    tts_bos: int
    tts_eos: int


@dataclass(frozen=True)
class Config:
    """The whole model. `speech` is None when it has no Talker or is loaded without one."""

    thinker: DecoderConfig
    audio: AudioConfig
    vision: VisionConfig
    speech: SpeechConfig | None
    tokens: TokenIds
    vocab: int
    max_positions: int
    positions_per_second: float
    generation: Json  # the checkpoint's sampling defaults
    quantization: Json  # as the checkpoint states it; each weight's format is told from its tensors
    sees: bool = True  # False when it is loaded without the vision encoder

    @classmethod
    def from_json(cls, model: Json, processor: Json, generation: Json) -> Config:
        """`processor` has the sections of a processor_config.json."""
        try:
            thinker = model["thinker_config"]
            text = thinker["text_config"]
            return cls(
                thinker=_decoder(text),
                audio=_audio(thinker["audio_config"], processor.get("feature_extractor", {})),
                vision=_vision(thinker["vision_config"], processor.get("image_processor", {})),
                speech=_speech(model) if model.get("enable_audio_output", True) else None,
                tokens=_token_ids(thinker | model),
                vocab=text["vocab_size"],
                max_positions=text["max_position_embeddings"],
                positions_per_second=thinker["position_id_per_seconds"],
                generation=generation,
                quantization=model.get("quantization_config") or {},
            )
        except KeyError as error:
            raise CheckpointError(f"config.json lacks {error}") from None


def _require(raw: Json, **supported: object) -> None:
    for key, value in supported.items():
        if raw.get(key, value) != value:
            raise CheckpointError(f"the checkpoint sets {key}={raw[key]!r}; only {value!r} is supported")


def _rope(raw: Json) -> Json:
    """The hub spreads these over two keys; transformers 5 saves them under one."""
    return {"rope_theta": raw.get("rope_theta")} | (raw.get("rope_parameters") or raw.get("rope_scaling") or {})


def _decoder(raw: Json, **traits: Any) -> DecoderConfig:
    rope = _rope(raw)
    _require(raw, hidden_act="silu", attention_bias=False, decoder_sparse_step=1, mlp_only_layers=[])
    _require(rope, rope_type="default")
    experts = raw.get("num_experts") or raw.get("num_local_experts") or 0
    return DecoderConfig(
        layers=raw["num_hidden_layers"],
        hidden_size=raw["hidden_size"],
        heads=raw["num_attention_heads"],
        kv_heads=raw["num_key_value_heads"],
        head_dim=raw.get("head_dim") or raw["hidden_size"] // raw["num_attention_heads"],
        intermediate_size=raw["moe_intermediate_size" if experts else "intermediate_size"],
        eps=raw["rms_norm_eps"],
        rope_theta=rope["rope_theta"],
        rope_sections=tuple(rope.get("mrope_section", ())),
        experts=experts,
        experts_per_token=raw["num_experts_per_tok"] if experts else 0,
        normalize_routing=raw.get("norm_topk_prob", True),
        shared_intermediate_size=raw.get("shared_expert_intermediate_size") or 0,
        **traits,
    )


def _audio(raw: Json, processor: Json) -> AudioConfig:
    _require(raw, activation_function="gelu")
    return AudioConfig(
        layers=raw["encoder_layers"],
        hidden_size=raw["d_model"],
        heads=raw["encoder_attention_heads"],
        intermediate_size=raw["encoder_ffn_dim"],
        conv_channels=raw["downsample_hidden_size"],
        mel_bins=raw["num_mel_bins"],
        chunk_frames=2 * raw["n_window"],
        block_chunks=raw["n_window_infer"] // (2 * raw["n_window"]),
        sample_rate=processor.get("sampling_rate", 16_000),
        fft_size=processor.get("n_fft", 400),
        hop=processor.get("hop_length", 160),
    )


def _vision(raw: Json, processor: Json) -> VisionConfig:
    _require(raw, hidden_act="gelu_pytorch_tanh", in_channels=3)
    _require(processor, do_rescale=True, rescale_factor=1 / 255, do_normalize=True)
    size = processor.get("size") or {}
    means, stds = (set(processor.get(key, [0.5])) for key in ("image_mean", "image_std"))
    if len(means) > 1 or len(stds) > 1:
        raise CheckpointError("image_mean and image_std must be the same for every colour")
    return VisionConfig(
        layers=raw["depth"],
        hidden_size=raw["hidden_size"],
        heads=raw["num_heads"],
        intermediate_size=raw["intermediate_size"],
        patch=raw["patch_size"],
        patch_frames=raw["temporal_patch_size"],
        merge=raw["spatial_merge_size"],
        table_side=math.isqrt(raw.get("num_position_embeddings", 2304)),
        taps=tuple(raw["deepstack_visual_indexes"]),
        rope_theta=_rope(raw)["rope_theta"] or 10_000.0,
        pixel_mean=means.pop(),
        pixel_std=stds.pop(),
        min_pixels=processor.get("min_pixels") or size.get("shortest_edge") or 3136,
        max_pixels=processor.get("max_pixels") or size.get("longest_edge") or 12_845_056,
    )


def _speech(model: Json) -> SpeechConfig:
    talker, vocoder = model["talker_config"], model["code2wav_config"]
    if not 0 < talker["accept_hidden_layer"] < model["thinker_config"]["text_config"]["num_hidden_layers"]:
        raise CheckpointError("config.json's accept_hidden_layer must lie between two Thinker layers")
    return SpeechConfig(
        talker=_decoder(talker["text_config"]),
        mtp=_decoder(talker["code_predictor_config"]),
        code2wav=Code2WavConfig(
            decoder=_decoder(vocoder, window=vocoder["sliding_window"], head_norms=False, layer_scales=True),
            codebook_size=vocoder["codebook_size"],
            channels=vocoder["decoder_dim"],
            convnext_strides=tuple(vocoder["upsampling_ratios"]),
            block_strides=tuple(vocoder["upsample_rates"]),
        ),
        tap_layer=talker["accept_hidden_layer"],
        projection_width=talker["text_config"]["intermediate_size"],
        talker_vocab=talker["text_config"]["vocab_size"],
        mtp_vocab=talker["code_predictor_config"]["vocab_size"],
        codebooks=talker["num_code_groups"],
        voices={name.lower(): code for name, code in talker["speaker_id"].items()},
        codec_preamble=(talker["codec_nothink_id"], talker["codec_think_bos_id"], talker["codec_think_eos_id"]),
        codec_pad=talker["codec_pad_id"],
        codec_bos=talker["codec_bos_id"],
        codec_eos=talker["codec_eos_token_id"],
    )


def _token_ids(raw: Json) -> TokenIds:
    return TokenIds(**{name: raw[f"{name}_token_id"] for name in TokenIds.__dataclass_fields__})
