"""MTP (multi-token prediction): a small dense decoder that fills in a frame's other codebooks, one pass each."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from runtime.kernels.decode_attention import DecodeBatch
from runtime.kernels.ops import Ops
from runtime.kernels.persistent_mtp import LayerWeights, MtpWeights
from runtime.kernels.sampling import SamplingBatch
from runtime.models.config import SpeechConfig
from runtime.models.decoder import Decoder, DenseMlp, ForwardBatch, Layer
from runtime.models.weights import Weights


class MtpPlan(NamedTuple):
    """Constant for a batch size. The cache is scratch: nothing in it outlives a frame."""

    cache: Tensor
    passes: list[ForwardBatch]


class Mtp:
    """Samples every codebook after the first. It shares the Talker's embedding tables, `books`."""

    def __init__(self, weights: Weights, config: SpeechConfig, books: Sequence[Tensor], ops: Ops) -> None:
        self.ops, self.books = ops, books
        self.decoder = Decoder(weights, "talker.code_predictor.model", config.mtp, ops)
        names = [f"talker.code_predictor.lm_head.{i}.weight" for i in range(config.codebooks - 1)]
        self.heads = weights.stacked(names, config.mtp_vocab, config.mtp.hidden_size).unbind()

    def plans(self, sizes: Sequence[int]) -> dict[int, MtpPlan]:
        cache, table = self.decoder.private_cache(max(sizes), len(self.books))

        def batch(size: int, start: int, rows: int) -> ForwardBatch:
            slots, starts = (
                torch.tensor(ints, dtype=torch.int32).to(table.device) for ints in (range(size), [start] * size)
            )
            rotation = self.decoder.rotary.constant([*range(start, start + rows)] * size)
            return ForwardBatch(decode=(DecodeBatch(table, slots, starts, rows), rotation))

        later = range(2, len(self.books))
        return {size: MtpPlan(cache, [batch(size, 0, 2), *(batch(size, at, 1) for at in later)]) for size in sizes}

    def __call__(
        self, state: Tensor, first_code: Tensor, plan: MtpPlan, sampling_batch: SamplingBatch, codes: Tensor
    ) -> None:
        """From the Talker's state and its code's embedding, fill codes[:, 1:]."""
        x: Tensor | None = first_code
        for book in range(1, len(self.books)):
            assert x is not None
            x = self.ops.sample(
                self.logits(book, state, x, plan), sampling_batch, codes[:, book], book, self.books[book]
            )

    def logits(self, book: int, state: Tensor, code: Tensor, plan: MtpPlan) -> Tensor:
        """One pass, from the embedding of the code before. The first also reads the Talker's state."""
        x = torch.stack((state, code), 1).flatten(0, 1) if book == 1 else code
        x = self.decoder(x, plan.cache, plan.passes[book - 1])
        return self.ops.linear(x[1::2] if book == 1 else x, self.heads[book - 1], norm=self.decoder.norm, wide=True)

    def kernel_weights(self) -> MtpWeights:
        """The same tensors, for the kernel that runs every pass."""

        def weights_of(layer: Layer) -> LayerWeights:
            mlp, gains = layer.mlp, (layer.attention_norm.gain, layer.mlp_norm.gain)
            assert isinstance(mlp, DenseMlp)
            assert isinstance(layer.qkv, Tensor)  # MTP is never packed
            assert isinstance(layer.output, Tensor)
            assert layer.heads.gains is not None
            return LayerWeights(layer.qkv, layer.output, mlp.gate_up, mlp.down, *gains, layer.heads.gains)

        layers, gain = self.decoder.layers, self.decoder.norm.gain
        rotation = self.decoder.rotary.constant(range(len(self.books)))
        return MtpWeights(list(map(weights_of, layers)), gain, self.heads, self.books, rotation, layers[0].heads)
