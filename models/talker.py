"""The Talker: predicts each frame's first code from the text to be spoken and the frame before."""

from __future__ import annotations

import torch
from torch import Tensor

from runtime.kernels.ops import Ops
from runtime.models.config import SpeechConfig
from runtime.models.decoder import Decoder
from runtime.models.weights import Weights


class Projection:
    """From the Thinker's width to the Talker's."""

    def __init__(self, weights: Weights, prefix: str, config: SpeechConfig, thinker_width: int, ops: Ops) -> None:
        self.ops = ops
        self.first = weights.affine(f"{prefix}.linear_fc1", config.projection_width, thinker_width)
        self.second = weights.affine(f"{prefix}.linear_fc2", config.talker.hidden_size, config.projection_width)

    def __call__(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        return self.ops.linear(self.ops.linear(x, *self.first, activation="silu"), *self.second, residual=residual)


class Talker:
    """The Talker's embeddings, decoder and head. The caller runs `decoder` between `embed` and `state_and_logits`."""

    def __init__(self, weights: Weights, config: SpeechConfig, thinker_width: int, ops: Ops) -> None:
        self.ops = ops
        width = config.talker.hidden_size
        self.text_projection = Projection(weights, "talker.text_projection", config, thinker_width, ops)
        self.media_projection = Projection(weights, "talker.hidden_projection", config, thinker_width, ops)
        books = {"talker.model.codec_embedding.weight": config.talker_vocab}
        for book in range(config.codebooks - 1):
            books[f"talker.code_predictor.model.codec_embedding.{book}.weight"] = config.mtp_vocab
        sizes = list(books.values())
        self.embedding = weights.joined(books, width)
        self.books = self.embedding.split(sizes)
        self.offsets = torch.tensor([0, *sizes[:-1]]).cumsum(0).int().to(weights.device)
        self.decoder = Decoder(weights, "talker.model", config.talker, ops)
        self.head = weights.tensor("talker.codec_head.weight", config.talker_vocab, width)

    def embed(self, text: Tensor, codes: Tensor) -> Tensor:
        """Input rows from the Thinker's token embeddings and codes [rows, codebooks], where -1 is no code."""
        return self.text_projection(text, self.ops.embedding(self.embedding, codes, self.offsets))

    def state_and_logits(self, x: Tensor) -> tuple[Tensor, Tensor]:
        state = self.ops.norm(x, self.decoder.norm)
        return state, self.ops.linear(state, self.head, wide=True)
