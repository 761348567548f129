"""The vision encoder: attention inside each frame pair, a 2x2 merger, and DeepStack's taps on the way."""

from __future__ import annotations

from collections.abc import Generator
from functools import partial

import torch
from torch import Tensor

from runtime.kernels import rope
from runtime.kernels.ops import Ops
from runtime.kernels.patch_embed import PatchWeights, merge_order
from runtime.kernels.rope import Heads, Rotary
from runtime.models.config import VisionConfig
from runtime.models.encoder_block import EncoderBlock
from runtime.models.weights import Weights

_PREFIX = "thinker.visual"
_EPS = 1e-6


def _block(weights: Weights, prefix: str, config: VisionConfig, ops: Ops) -> EncoderBlock:
    return EncoderBlock(
        ops,
        attention_norm=weights.layer_norm(f"{prefix}.norm1", config.hidden_size, _EPS),
        qkv=weights.affine(f"{prefix}.attn.qkv", 3 * config.hidden_size, config.hidden_size),
        output=weights.affine(f"{prefix}.attn.proj", config.hidden_size, config.hidden_size),
        mlp_norm=weights.layer_norm(f"{prefix}.norm2", config.hidden_size, _EPS),
        widen=weights.affine(f"{prefix}.mlp.linear_fc1", config.intermediate_size, config.hidden_size),
        narrow=weights.affine(f"{prefix}.mlp.linear_fc2", config.hidden_size, config.intermediate_size),
        activation="gelu_tanh",
    )


class Merger:
    """Joins neighbouring patches into one token of the Thinker's hidden size."""

    def __init__(self, weights: Weights, prefix: str, widths: tuple[int, int, int], ops: Ops) -> None:
        """The widths that are normalised, joined and given out."""
        normed, joined, out = widths
        self.ops, self.norm = ops, weights.layer_norm(f"{prefix}.ln_q", normed, _EPS)
        self.first = weights.affine(f"{prefix}.mlp.0", joined, joined)
        self.second = weights.affine(f"{prefix}.mlp.2", out, joined)

    def __call__(self, x: Tensor) -> Tensor:
        joined = self.ops.norm(x.view(-1, self.norm.gain.shape[0]), self.norm).view(-1, self.first.weight.shape[1])
        linear = partial(self.ops.linear, varying=True)
        return linear(linear(joined, *self.first, activation="gelu"), *self.second)


class VisionEncoder:
    """Turns an image or a video's frames into the Thinker's input rows and its DeepStack rows."""

    def __init__(self, weights: Weights, config: VisionConfig, out_width: int, ops: Ops) -> None:
        self.ops, self.config = ops, config
        width = config.hidden_size
        joined = width * config.merge**2
        head_dim = width // config.heads
        kernel = weights.allocate(width, config.patch_frames, config.patch, config.patch, 3)
        weights.bind(f"{_PREFIX}.patch_embed.proj.weight", kernel.permute(0, 4, 1, 2, 3))
        bias = weights.tensor(f"{_PREFIX}.patch_embed.proj.bias", width)
        table = weights.tensor(f"{_PREFIX}.pos_embed.weight", config.table_side**2, width)
        self.patches = PatchWeights(kernel, bias, table, config.merge, config.pixel_mean, config.pixel_std)
        self.blocks = [_block(weights, f"{_PREFIX}.blocks.{i}", config, ops) for i in range(config.layers)]
        self.merger = Merger(weights, f"{_PREFIX}.merger", (width, joined, out_width), ops)
        self.taps = {
            layer: Merger(weights, f"{_PREFIX}.merger_list.{i}", (joined, joined, out_width), ops)
            for i, layer in enumerate(config.taps)
        }
        self.heads = Heads(config.heads, config.heads, head_dim)
        each_axis = rope.frequencies(config.rope_theta, head_dim // 2)
        self.rotary = Rotary(each_axis.repeat(2), torch.arange(2).repeat_interleave(len(each_axis)), weights.device)

    def __call__(self, pixels: Tensor, grid: tuple[int, int, int]) -> Generator[None, None, Tensor]:
        """Pauses before each block, so a huge image need not hold the GPU. Returns [tokens, 1 + taps, width]."""
        pairs, height, width = grid
        axes = (torch.arange(side, dtype=torch.float32, device=pixels.device) for side in (height, width))
        places = merge_order(torch.stack(torch.meshgrid(*axes, indexing="ij"), 2), self.config.merge)
        rotation = self.rotary(places.repeat(pairs, 1).T)

        def attend(qkv: Tensor) -> None:
            self.ops.rope(qkv, rotation, self.heads)
            self.ops.window_attention(qkv, self.config.heads, height * width)

        x = self.ops.patch_embed(pixels, grid, self.patches)
        tapped = []
        for layer, block in enumerate(self.blocks):
            yield
            x = block(x, attend, partial(self.ops.linear, varying=True))
            if layer in self.taps:
                tapped.append(self.taps[layer](x))
        return torch.stack((self.merger(x), *tapped), 1)
