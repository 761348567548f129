"""transformers' side of the comparisons."""

import functools
from types import SimpleNamespace

import numpy as np
import torch
from hypothesis import HealthCheck, settings
from transformers import Qwen3OmniMoeProcessor
from transformers.models.qwen3_omni_moe.modeling_qwen3_omni_moe import (
    Qwen3OmniMoePreTrainedModelForConditionalGeneration as Model,
)

from runtime.inputs.tokenizer import Tokenizer
from runtime.loading.checkpoint import read_config
from runtime.prompt import REPLY_START_ROWS


def seeded(examples):
    return settings(
        max_examples=examples, derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
    )


@functools.cache
def load(folder):
    config = read_config(folder)
    return config, Tokenizer.from_folder(folder, config), Qwen3OmniMoeProcessor.from_pretrained(folder)


def rope_index(config, token_ids, tensors, use_audio_in_video):
    """Positions [3, rows] and the offset of later rows, with no model built."""
    names = ("image", "video", "audio", "vision_start", "audio_start")
    model = SimpleNamespace(
        spatial_merge_size=config.vision.merge,
        get_llm_pos_ids_for_vision=functools.partial(Model.get_llm_pos_ids_for_vision, None),
        config=SimpleNamespace(
            **{f"{name}_token_id": getattr(config.tokens, name) for name in names},
            position_id_per_seconds=config.positions_per_second,
            audio_config=SimpleNamespace(n_window=config.audio.chunk_frames // 2),
        ),
    )
    ids, mask = torch.as_tensor(token_ids)[None], tensors.get("feature_attention_mask")
    positions, offset = Model.get_rope_index(
        model,
        ids,
        tensors.get("image_grid_thw"),
        tensors.get("video_grid_thw"),
        torch.ones_like(ids),
        use_audio_in_video,
        None if mask is None else mask.sum(1),
        tensors.get("video_second_per_grid"),
    )
    return positions[:, 0].numpy(), offset


def assert_same_positions(config, prompt, tensors, use_audio_in_video):
    axes, _ = rope_index(config, prompt.token_ids, tensors, use_audio_in_video)
    np.testing.assert_array_equal(prompt.positions.axes, axes, strict=True)
    assert prompt.positions.following == axes[0, -1] + 1

    talker_ids = [*prompt.token_ids[prompt.user_rows], *[config.tokens.tts_pad] * REPLY_START_ROWS]
    axes, offset = rope_index(config, talker_ids, tensors, None)
    np.testing.assert_array_equal(prompt.talker_positions.axes, axes, strict=True)
    assert prompt.talker_positions.following == (len(talker_ids) + offset).item()


def unpatch(patches, grid):
    """The processor's normalised patches as uint8 frames [2 t, height, width, 3]."""
    t, h, w = map(int, grid)
    frames = patches.reshape(t, h // 2, w // 2, 2, 2, 3, 2, 16, 16).permute(0, 6, 1, 3, 7, 2, 4, 8, 5)
    return ((frames.reshape(2 * t, 16 * h, 16 * w, 3) + 1) * 127.5).round().byte().numpy()
