"""The pre-norm transformer block that the audio and vision encoders share."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor

from runtime.kernels.linear import Activation
from runtime.kernels.norm import Norm
from runtime.kernels.ops import Ops
from runtime.models.weights import Affine


@dataclass(frozen=True)
class EncoderBlock:
    """Attention and an MLP, each after a layer norm. The encoder supplies the attention and the linear operation."""

    ops: Ops
    attention_norm: Norm
    qkv: Affine
    output: Affine
    mlp_norm: Norm
    widen: Affine
    narrow: Affine
    activation: Activation

    def __call__(self, x: Tensor, attend: Callable[[Tensor], None], linear: Callable[..., Tensor]) -> Tensor:
        """`attend` replaces the queries of packed q, k and v with their results."""
        qkv = linear(self.ops.norm(x, self.attention_norm), *self.qkv)
        attend(qkv)
        x = linear(qkv[:, : x.shape[1]], *self.output, residual=x)
        hidden = linear(self.ops.norm(x, self.mlp_norm), *self.widen, activation=self.activation)
        return linear(hidden, *self.narrow, residual=x)
