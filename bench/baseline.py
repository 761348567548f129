"""transformers' model and processor, on the very weights that the runtime loads or draws."""

from __future__ import annotations

import copy
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers.initialization import no_init_weights
from transformers.models.qwen2_vl.video_processing_qwen2_vl import Qwen2VLVideoProcessor

from bench.report import Json
from bench.subject import Subject
from bench.support import checkpoint
from runtime.kernels.ops import Ops
from runtime.loading import random_weights
from runtime.loading.presets import preset_json
from runtime.models.config import Config
from runtime.models.model import Model
from runtime.models.weights import Weights

_MODEL: Any = transformers.Qwen3OmniMoeForConditionalGeneration
_PROCESSOR: Any = transformers.Qwen3OmniMoeProcessor


def load_model(subject: Subject) -> Any:
    transformers.logging.set_verbosity_error()
    if subject.source.folder is None:
        model = _random_model(preset_json(subject.model), subject.device, subject.dtype)
    else:
        revision = subject.options.get("revision")
        model = _MODEL.from_pretrained(subject.model, revision=revision, dtype=subject.dtype, device_map=subject.device)
    if model.has_talker:  # without this it raises when it speaks about both sound and pictures
        model.talker.config.audio_config = model.thinker.config.audio_config
    return model.eval().requires_grad_(False)


def _random_model(config_json: Json, device: torch.device, dtype: torch.dtype) -> Any:
    with no_init_weights(), device:
        model = _MODEL._from_config(transformers.Qwen3OmniMoeConfig(**copy.deepcopy(config_json)), dtype=dtype)
    # The runtime's names in the runtime's order, so that the generator gives each tensor the same numbers.
    ours, theirs, tensors = Weights(torch.device("meta"), dtype), Weights(device, dtype), checkpoint.hub_tensors(model)
    Model(Config.from_json(config_json, {}, {}), ours, Ops())
    for name in ours.destinations:
        theirs.bind(name, tensors[name])
    random_weights.fill(theirs)
    return model.to(device)


def save_random(config_json: Json, folder: Path) -> None:
    checkpoint.save_in_hub_layout(_random_model(config_json, torch.device("cpu"), torch.float32), config_json, folder)


class Processor:
    """Messages whose media are arrays, to the arguments of `generate`."""

    def __init__(self, subject: Subject) -> None:
        self._subject, source = subject, subject.source
        self._end, self._rate = source.config.tokens.im_end, source.config.positions_per_second
        if source.folder:
            self._processor = _PROCESSOR.from_pretrained(source.folder)
        else:
            self._processor = _PROCESSOR(
                transformers.Qwen2VLImageProcessor(**checkpoint.PICTURE_SETTINGS),
                Qwen2VLVideoProcessor(**checkpoint.PICTURE_SETTINGS),
                transformers.WhisperFeatureExtractor(**checkpoint.SOUND_SETTINGS),
                checkpoint.make_tokenizer(preset_json(subject.model)),
                checkpoint.CHAT_TEMPLATE,
            )

    def __call__(self, *conversations: list[Json]) -> Json:
        """A row for each, padded on the left."""
        parts = [part for messages in conversations for message in messages for part in message["content"]]
        audio, images, videos = ([p[kind] for p in parts if kind in p] or None for kind in ("audio", "image", "video"))
        text = self._processor.apply_chat_template(list(conversations), add_generation_prompt=True, tokenize=False)
        rest = {"fps": 2.0, "position_id_per_seconds": self._rate, "padding": True, "padding_side": "left"}
        tensors = self._processor(text=text, audio=audio, images=images, videos=videos, return_tensors="pt", **rest)
        return dict(tensors) | {"thinker_eos_token_id": self._end}


def placed(arguments: Json, model: Any) -> Json:
    """On the model's device, with the media in its type."""
    moved = {name: value.to(model.device) for name, value in arguments.items() if isinstance(value, torch.Tensor)}
    media = moved.keys() & {"input_features", "pixel_values", "pixel_values_videos"}
    return arguments | moved | {name: moved[name].to(model.dtype) for name in media}
