"""The Thinker: a mixture-of-experts language model over text tokens and encoded media."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from torch import Tensor

from runtime.kernels.ops import Ops
from runtime.models.config import Config
from runtime.models.decoder import Decoder, ForwardBatch
from runtime.models.weights import Weights


class Thinker:
    """Embedding, decoder and head. With `embedding_only`, nothing but `embed` may be called."""

    def __init__(
        self, weights: Weights, config: Config, ops: Ops, embedding: Tensor | None, *, embedding_only: bool = False
    ) -> None:
        self.ops = ops
        self.tap_layer = config.speech.tap_layer if config.speech else None
        self.embedding = weights.allocate(config.vocab, config.thinker.hidden_size) if embedding is None else embedding
        weights.bind("thinker.model.embed_tokens.weight", self.embedding)
        if not embedding_only:
            self.decoder = Decoder(weights, "thinker.model", config.thinker, ops)
            self.head = weights.matrix({"thinker.lm_head.weight": config.vocab}, config.thinker.hidden_size)

    def embed(self, tokens: Tensor) -> Tensor:
        return self.embedding.index_select(0, tokens)

    def __call__(
        self, x: Tensor, cache: Tensor, batch: ForwardBatch, keep: Tensor | None = None,
        deepstack: Sequence[Tensor] = (), on_tap: Callable[[Tensor], None] | None = None,
    ) -> Tensor:  # fmt: skip
        """The last state of the rows in `keep`, or of all.

        `deepstack[i]` joins the prompt rows after layer i. `on_tap` gets those rows where the Talker reads them.
        """
        for index, layer in enumerate(self.decoder.layers[:-1]):
            x = layer(x, cache[index], batch)
            if on_tap is not None and index + 1 == self.tap_layer:
                on_tap(x[: batch.prefill_rows])
            if index < len(deepstack):
                x[: batch.prefill_rows].add_(deepstack[index])
        return self.decoder.layers[-1](x, cache[-1], batch, keep)

    def logits(self, x: Tensor) -> Tensor:
        return self.ops.linear(x, self.head, norm=self.decoder.norm, wide=True)
