"""The decoder layer that Thinker, Talker, MTP and Code2Wav's transformer share."""

from __future__ import annotations

import itertools
import math
from typing import NamedTuple

import torch
from torch import Tensor

from runtime.kernels import rope
from runtime.kernels.attention import PAGE_SIZE
from runtime.kernels.decode_attention import DecodeBatch
from runtime.kernels.norm import Norm
from runtime.kernels.ops import Ops
from runtime.kernels.packed import Matrix
from runtime.kernels.prefill_attention import PrefillBatch
from runtime.kernels.rope import Heads, Rotary, Rotation
from runtime.kernels.router import Routing
from runtime.models.config import DecoderConfig
from runtime.models.weights import Shape, Weights


class ForwardBatch(NamedTuple):
    """The rows of one pass: prefill chunks first, then decode rows. Either may be absent."""

    prefill: tuple[PrefillBatch, Rotation] | None = None
    decode: tuple[DecodeBatch, Rotation] | None = None

    @property
    def prefill_rows(self) -> int:
        return 0 if self.prefill is None else self.prefill[0].kv_slots.shape[0]


class DenseMlp:
    """A SwiGLU MLP, with the norm before it and the residual fused in."""

    def __init__(self, weights: Weights, prefix: str, config: DecoderConfig, ops: Ops, scale: Tensor | None) -> None:
        self.ops, self.scale = ops, scale
        self.gate_up = weights.joined(
            {f"{prefix}.{part}_proj.weight": config.intermediate_size for part in ("gate", "up")}, config.hidden_size
        )
        self.down = weights.tensor(f"{prefix}.down_proj.weight", config.hidden_size, config.intermediate_size)

    def __call__(self, x: Tensor, norm: Norm) -> Tensor:
        hidden = self.ops.linear(x, self.gate_up, norm=norm, activation="swiglu")
        return self.ops.linear(hidden, self.down, scale=self.scale, residual=x)


class ExpertMlp:
    """A shared expert is cut into ordinary ones, which is exact: its hidden units do not interact."""

    def __init__(self, weights: Weights, prefix: str, config: DecoderConfig, ops: Ops) -> None:
        count, inner, width = config.experts, config.intermediate_size, config.hidden_size
        shared = math.ceil(config.shared_intermediate_size / inner)
        counts = torch.zeros(count + shared, dtype=torch.int32, device=weights.device)
        self.ops = ops
        self.routing = Routing(count, config.experts_per_token, shared, config.normalize_routing, counts)
        self.upcoming: Matrix | None = None  # the next layer's first weight
        gates = {f"{prefix}.gate.weight": count} | ({f"{prefix}.shared_expert_gate.weight": 1} if shared else {})
        self.router = weights.joined(gates, width)
        widths = {f"experts.{index}": inner for index in range(count)}
        widths |= {"shared_expert": config.shared_intermediate_size} if shared else {}
        rising: dict[str, Shape] = {
            f"{prefix}.{expert}.{part}_proj.weight": (n, width)
            for expert, n in widths.items()
            for part in ("gate", "up")
        }
        falling: dict[str, Shape] = {f"{prefix}.{expert}.down_proj.weight": (width, n) for expert, n in widths.items()}
        self.gate_up = weights.allocate_matrix(rising, count + shared, 2 * inner, width)
        self.down = weights.allocate_matrix(falling, count + shared, width, inner)
        by_part = {"gate": self.gate_up[:, :inner], "up": self.gate_up[:, inner:], "down": self.down}
        for part, stacked in by_part.items():
            weights.bind_each(f"{prefix}.experts.{{}}.{part}_proj.weight", stacked[:count])
            if shared:
                name = f"{prefix}.shared_expert.{part}_proj.weight"
                weights.bind_cut(name, stacked[count:], 1 if part == "down" else 0, config.shared_intermediate_size)

    def __call__(self, x: Tensor, norm: Norm) -> Tensor:
        logits = self.ops.linear(x, self.router, norm=norm, wide=True)
        return self.ops.experts(x, norm, logits, self.gate_up, self.down, self.routing, self.upcoming)


class Layer:
    """Pre-norm attention over a paged KV cache, which the caller owns, then a dense or expert MLP."""

    def __init__(self, weights: Weights, prefix: str, config: DecoderConfig, ops: Ops) -> None:
        width, size, attention = config.hidden_size, config.head_dim, f"{prefix}.self_attn"
        counts = {"q": config.heads, "k": config.kv_heads, "v": config.kv_heads}
        norms = [f"{attention}.{part}_norm.weight" for part in "qk"]
        gains = weights.stacked(norms, size) if config.head_norms else None
        self.ops, self.heads = ops, Heads(config.heads, config.kv_heads, size, gains, config.eps)
        self.qkv = weights.matrix({f"{attention}.{part}_proj.weight": n * size for part, n in counts.items()}, width)
        self.output = weights.matrix({f"{attention}.o_proj.weight": width}, config.heads * size)
        self.attention_norm = weights.rms_norm(f"{prefix}.input_layernorm", width, config.eps)
        self.mlp_norm = weights.rms_norm(f"{prefix}.post_attention_layernorm", width, config.eps)
        self.scale, mlp_scale = (
            weights.tensor(f"{prefix}.{part}_layer_scale.scale", width) if config.layer_scales else None
            for part in ("self_attn", "mlp")
        )
        mlp = (weights, f"{prefix}.mlp", config, ops)
        self.mlp = ExpertMlp(*mlp) if config.experts else DenseMlp(*mlp, mlp_scale)

    def __call__(self, x: Tensor, cache: Tensor, batch: ForwardBatch, keep: Tensor | None = None) -> Tensor:
        """Every row is cached. With `keep`, only those rows go on through the MLP."""
        qkv = self.ops.linear(x, self.qkv, norm=self.attention_norm)
        if batch.prefill is not None:
            chunks, rotation = batch.prefill
            self.ops.prefill_attention(qkv[: batch.prefill_rows], rotation, self.heads, cache, chunks)
        if batch.decode is not None:
            sequences, rotation = batch.decode
            decode_rows = qkv[batch.prefill_rows :] if batch.prefill else qkv
            self.ops.decode_attention(decode_rows, rotation, self.heads, cache, sequences)
        x = self.ops.linear(qkv[:, : self.output.shape[1]], self.output, scale=self.scale, residual=x)
        return self.mlp(x if keep is None else x.index_select(0, keep), self.mlp_norm)


class Decoder:
    """A stack of layers and its RoPE. The final norm is left to the caller, whose next linear layer can absorb it."""

    def __init__(self, weights: Weights, prefix: str, config: DecoderConfig, ops: Ops) -> None:
        self.config = config
        self.layers = [Layer(weights, f"{prefix}.layers.{i}", config, ops) for i in range(config.layers)]
        for layer, following in itertools.pairwise(self.layers):
            if isinstance(layer.mlp, ExpertMlp):
                layer.mlp.upcoming = following.qkv
        self.norm = weights.rms_norm(f"{prefix}.norm", config.hidden_size, config.eps)
        # Height and width take turns with time among the fastest frequencies.
        axes = torch.zeros(config.head_dim // 2, dtype=torch.int64)
        for axis, count in enumerate(config.rope_sections):
            axes[axis : 3 * count : 3] = axis
        self.rotary = Rotary(rope.frequencies(config.rope_theta, config.head_dim), axes, weights.device)

    def new_cache(self, pages: int) -> Tensor:
        config = self.config
        return self.norm.gain.new_empty((config.layers, 2, pages * PAGE_SIZE, config.kv_heads, config.head_dim))

    def private_cache(self, sequences: int, positions: int) -> tuple[Tensor, Tensor]:
        """A KV cache in which each sequence owns its pages for good, and the table of them."""
        pages = math.ceil(positions / PAGE_SIZE)
        table = torch.arange(sequences * pages, dtype=torch.int32, device=self.norm.gain.device).view(sequences, pages)
        return self.new_cache(sequences * pages), table

    def __call__(self, x: Tensor, cache: Tensor, batch: ForwardBatch) -> Tensor:
        for layer, layer_cache in zip(self.layers, cache.unbind(), strict=True):
            x = layer(x, layer_cache, batch)
        return x

    def fill_cache(self, x: Tensor, cache: Tensor, batch: ForwardBatch) -> None:
        """A prefill whose output nobody reads: the last layer stops once it has written its keys and values."""
        assert batch.prefill is not None
        (chunks, rotation), last = batch.prefill, self.layers[-1]
        for layer, layer_cache in zip(self.layers[:-1], cache.unbind(), strict=False):
            x = layer(x, layer_cache, batch)
        qkv = last.ops.linear(x, last.qkv, norm=last.attention_norm)
        last.ops.rope(qkv, rotation, last.heads, cache[-1], chunks.kv_slots)
