"""AuT, the audio encoder: convolutions on each second of mel frames, then attention in blocks of eight seconds."""

from __future__ import annotations

import math
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from runtime.kernels.ops import Ops
from runtime.models.config import AudioConfig
from runtime.models.encoder_block import EncoderBlock
from runtime.models.weights import Affine, Weights

_PREFIX = "thinker.audio_tower"
_EPS = 1e-5


def _block(weights: Weights, prefix: str, config: AudioConfig, ops: Ops) -> EncoderBlock:
    width = config.hidden_size
    weight, bias = ({f"{prefix}.self_attn.{part}_proj.{kind}": width for part in "qkv"} for kind in ("weight", "bias"))
    return EncoderBlock(
        ops,
        attention_norm=weights.layer_norm(f"{prefix}.self_attn_layer_norm", width, _EPS),
        qkv=Affine(weights.joined(weight, width), weights.joined(bias)),
        output=weights.affine(f"{prefix}.self_attn.out_proj", width, width),
        mlp_norm=weights.layer_norm(f"{prefix}.final_layer_norm", width, _EPS),
        widen=weights.affine(f"{prefix}.fc1", config.intermediate_size, width),
        narrow=weights.affine(f"{prefix}.fc2", width, config.intermediate_size),
        activation="gelu",
    )


class AudioEncoder:
    """Turns log-mel frames into rows of the Thinker's hidden size. Attention blocks do not see each other."""

    def __init__(self, weights: Weights, config: AudioConfig, out_width: int, ops: Ops) -> None:
        self.ops, self.config = ops, config
        width, channels, bands = config.hidden_size, config.conv_channels, math.ceil(config.mel_bins / 8)
        # Time, frequency, channel in memory: the convolutions' output is then the next layer's input as it lies.
        self.convs = []
        for index, inputs in enumerate((1, channels, channels), start=1):
            weight = weights.allocate(channels, 3, 3, inputs).permute(0, 3, 1, 2)
            weights.bind(f"{_PREFIX}.conv2d{index}.weight", weight.transpose(2, 3))
            self.convs.append(Affine(weight, weights.tensor(f"{_PREFIX}.conv2d{index}.bias", channels)))
        self.merge = weights.allocate(width, bands * channels)
        weights.bind(
            f"{_PREFIX}.conv_out.weight", self.merge.view(width, bands, channels).transpose(1, 2), self.merge.shape
        )
        self.blocks = [_block(weights, f"{_PREFIX}.layers.{i}", config, ops) for i in range(config.layers)]
        self.norm = weights.layer_norm(f"{_PREFIX}.ln_post", width, _EPS)
        self.first = weights.affine(f"{_PREFIX}.proj1", width, width)
        self.second = weights.affine(f"{_PREFIX}.proj2", out_width, width)
        rates = torch.exp(-math.log(10_000) / (width // 2 - 1) * torch.arange(width // 2))
        angles = torch.arange(config.chunk_tokens)[:, None] * rates
        self.positions = torch.cat((angles.sin(), angles.cos()), 1).to(weights.device, weights.dtype)
        self.times = torch.arange(0, config.chunk_frames, dtype=torch.int32, device=weights.device)[:, None]

    def __call__(self, mel: Tensor, clip_frames: Tensor, tokens: Tensor) -> Tensor:
        """Whole chunks of mel frames, from the start of a block and zero past the clip's end, to their rows.

        The counts are on the device: the frames of the whole clip, and the rows here that are real.
        """
        config = self.config
        x = mel.view(-1, 1, config.chunk_frames, config.mel_bins)
        # A clip shorter than a chunk is not padded, so the convolutions must see their own zeros past its end.
        inside = self.times < clip_frames
        for conv in self.convs:
            x = F.gelu(F.conv2d(x, *conv, stride=2, padding=1)).contiguous(memory_format=torch.channels_last)
            inside = inside[::2]
            x *= inside
        rows = x.permute(0, 2, 3, 1).reshape(-1, self.merge.shape[1])
        x = self.ops.linear(rows, self.merge, residual=self.positions.repeat(x.shape[0], 1))
        window = config.block_chunks * config.chunk_tokens
        attend = partial(self.ops.window_attention, heads=config.heads, window=window, length=tokens)
        for block in self.blocks:
            x = block(x, attend, self.ops.linear)
        hidden = self.ops.linear(self.ops.norm(x, self.norm), *self.first, activation="gelu")
        return self.ops.linear(hidden, *self.second)
