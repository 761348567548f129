"""Code2Wav, streaming: packets of codec frames to samples, equal to one pass and computing nothing twice.

Every layer runs on a causal timeline of exactly `rate` rows a frame. The published model trims the first `stride`
outputs of each overlapping transposed convolution; here those rows stay on the timeline, later layers read them as
zero, and the caller drops the first `trimmed_samples` of a stream.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from runtime.kernels.causal_conv import Conv
from runtime.kernels.decode_attention import DecodeBatch
from runtime.kernels.history import History, Packets
from runtime.kernels.norm import Norm
from runtime.kernels.ops import Ops
from runtime.models.config import Code2WavConfig
from runtime.models.decoder import Decoder, ForwardBatch
from runtime.models.weights import Weights

KERNEL_SIZE = 7
DILATIONS = (1, 3, 9)


class Code2WavState(NamedTuple):
    """What every slot's stream carries from one packet to the next. A pass updates it in place."""

    cache: Tensor  # the attention window, as a ring of pages
    table: Tensor
    histories: list[History]  # in the order that the layers run


class ConvNext:
    """A transposed convolution whose taps do not overlap, which is a linear layer, and a ConvNeXt block."""

    def __init__(self, weights: Weights, prefix: str, width: int, stride: int, ops: Ops) -> None:
        self.ops = ops
        spread, bias = weights.allocate(stride, width, width), weights.allocate(stride, width)
        weights.bind(f"{prefix}.0.conv.weight", spread.permute(2, 1, 0))
        weights.bind_repeated(f"{prefix}.0.conv.bias", bias)
        self.spread = spread.flatten(0, 1), bias.flatten()
        self.taps = weights.allocate(KERNEL_SIZE, width)
        weights.bind(f"{prefix}.1.dwconv.conv.weight", self.taps.T, (width, 1, KERNEL_SIZE))
        self.tap_bias = weights.tensor(f"{prefix}.1.dwconv.conv.bias", width)
        self.norm = weights.layer_norm(f"{prefix}.1.norm", width, 1e-6)
        self.widen = weights.affine(f"{prefix}.1.pwconv1", 4 * width, width)
        self.narrow = weights.affine(f"{prefix}.1.pwconv2", width, 4 * width)
        self.scale = weights.tensor(f"{prefix}.1.gamma", width)

    def __call__(self, x: Tensor, norm: Norm | None, history: History, packets: Packets) -> Tensor:
        x = self.ops.linear(x, *self.spread, norm=norm).view(-1, x.shape[1])
        mixed = self.ops.depthwise_conv(x, self.taps, self.tap_bias, self.norm, history, packets)
        hidden = self.ops.linear(mixed, *self.widen, activation="gelu")
        return self.ops.linear(hidden, *self.narrow, scale=self.scale, residual=x)


def _snake(weights: Weights, prefix: str | None, channels: int) -> Tensor | None:
    return None if prefix is None else weights.stacked([f"{prefix}.alpha", f"{prefix}.beta"], channels)


def _conv(weights: Weights, prefix: str, shape: tuple[int, int, int], snake: str | None, dilation: int = 1) -> Conv:
    """`shape` is channels out, taps and channels in. `snake` names the activation that follows."""
    weight = weights.allocate(*shape)
    weights.bind(f"{prefix}.conv.weight", weight.transpose(1, 2))
    bias = weights.tensor(f"{prefix}.conv.bias", shape[0])
    return Conv(weight, bias, (shape[1] - 1) * dilation, -dilation, _snake(weights, snake, shape[0]))


class Block:
    """An overlapping transposed convolution that halves the channels, then residual units."""

    def __init__(self, weights: Weights, prefix: str, channels: int, stride: int, next_snake: str, ops: Ops) -> None:
        self.ops = ops
        out = channels // 2
        units = [f"{prefix}.{2 + i}" for i in range(len(DILATIONS))]
        snakes = [f"{unit}.act1" for unit in units] + [next_snake]
        weight = weights.allocate(stride, out, 2, channels)
        weights.bind(f"{prefix}.1.conv.weight", weight.permute(3, 1, 2, 0), (channels, out, 2 * stride))
        bias = weights.tensor(f"{prefix}.1.conv.bias", out)
        self.upsample = Conv(weight.flatten(0, 1), bias, 0, 1, _snake(weights, snakes[0], out))
        self.units = [
            (
                _conv(weights, f"{unit}.conv1", (out, KERNEL_SIZE, out), f"{unit}.act2", dilation),
                _conv(weights, f"{unit}.conv2", (out, 1, out), snake),
            )
            for unit, dilation, snake in zip(units, DILATIONS, snakes[1:], strict=True)
        ]

    def __call__(self, x: Tensor, histories: Iterator[History], packets: Packets) -> Tensor:
        x, plain = self.ops.causal_conv(x, self.upsample, next(histories), packets, plain=True)
        for unit in self.units:
            x, _ = self.ops.causal_conv(x, unit[0], next(histories), packets)
            x, plain = self.ops.causal_conv(x, unit[1], None, packets, plain, plain=unit is not self.units[-1])
        return x


class Code2Wav:
    """The vocoder's weights and one pass over a packet. The caller owns the state, which `new_state` makes."""

    def __init__(self, weights: Weights, config: Code2WavConfig, codebooks: int, ops: Ops) -> None:
        self.ops, self.config = ops, config
        width, blocks = config.decoder.hidden_size, len(config.block_strides)
        self.embedding = weights.tensor("code2wav.code_embedding.weight", codebooks * config.codebook_size, width)
        self.offsets = (torch.arange(codebooks, dtype=torch.int32) * config.codebook_size).to(weights.device)
        self.decoder = Decoder(weights, "code2wav.pre_transformer", config.decoder, ops)
        self.convnexts = [
            ConvNext(weights, f"code2wav.upsample.{i}", width, stride, ops)
            for i, stride in enumerate(config.convnext_strides)
        ]
        snakes = [f"code2wav.decoder.{i + 1}.block.0" for i in range(blocks)] + [f"code2wav.decoder.{blocks + 1}"]
        self.first = _conv(weights, "code2wav.decoder.0", (config.channels, KERNEL_SIZE, width), snakes[0])
        self.blocks = [
            Block(weights, f"code2wav.decoder.{i + 1}.block", config.channels >> i, stride, snakes[i + 1], ops)
            for i, stride in enumerate(config.block_strides)
        ]
        self.last = _conv(weights, f"code2wav.decoder.{blocks + 2}", (1, KERNEL_SIZE, config.channels >> blocks), None)

    def _timeline(self) -> Iterator[tuple[int, int, int, int]]:
        """Reach, channels, rate and start of each layer that has a history."""
        rate, start = 1, 0
        for stride in self.config.convnext_strides:
            rate *= stride
            yield KERNEL_SIZE - 1, self.config.decoder.hidden_size, rate, start
        overlapping = (conv for block in self.blocks for conv in (block.upsample, *(unit[0] for unit in block.units)))
        for conv in (self.first, *overlapping, self.last):
            yield conv.reach, conv.weight.shape[2], rate, start
            if conv.step > 0:  # transposed
                stride = conv.weight.shape[0] // conv.bias.shape[0]
                rate, start = rate * stride, (start + 1) * stride

    @property
    def trimmed_samples(self) -> int:
        return list(self._timeline())[-1][3]

    def new_state(self, slots: int, packet_frames: int) -> Code2WavState:
        histories = [
            History(self.embedding.new_zeros((slots, 2, reach, channels)), rate, start)
            for reach, channels, rate, start in self._timeline()
        ]
        return Code2WavState(*self.decoder.private_cache(slots, self.config.decoder.window + packet_frames), histories)

    def __call__(self, codes: Tensor, state: Code2WavState, packets: Packets) -> Tensor:
        """codes [streams, frames, codebooks] to float32 [streams, frames * frame_samples]."""
        streams, frames, codebooks = codes.shape
        x = self.ops.embedding(self.embedding, codes.flatten(0, 1), self.offsets, 1 / codebooks)
        positions = packets.done
        if frames > 1:
            positions = (positions[:, None] + torch.arange(frames, device=x.device)).flatten()
        batch = DecodeBatch(state.table, packets.slots, packets.done, frames, self.config.decoder.window)
        x = self.decoder(x, state.cache, ForwardBatch(decode=(batch, self.decoder.rotary(positions))))
        histories = iter(state.histories)
        for convnext in self.convnexts:
            x = convnext(x, self.decoder.norm if convnext is self.convnexts[0] else None, next(histories), packets)
        x, _ = self.ops.causal_conv(x, self.first, next(histories), packets)
        for block in self.blocks:
            x = block(x, histories, packets)
        return self.ops.causal_conv(x, self.last, next(histories), packets)[0].view(streams, -1)
