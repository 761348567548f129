"""Attention by other libraries: torch's, which is the reference, and cuDNN and FlashAttention 4, which are candidates.

Tensors are [batch, rows, heads, head dim], and may be strided views: nothing is copied.
"""

from __future__ import annotations

import importlib
import importlib.metadata

import torch
import torch.nn.functional as F
from torch import Tensor

from runtime.kernels.tuning import LaunchConfig


def candidates() -> list[LaunchConfig]:
    installed = any(importlib.metadata.distributions(name="flash-attn-4"))
    return [LaunchConfig(library=name) for name in (("cudnn", "flash") if installed else ("cudnn",))]


def reference(q: Tensor, k: Tensor, v: Tensor, *, causal: bool) -> Tensor:
    """Causal queries are the last rows of the keys."""
    q, k, v = (part.transpose(1, 2) for part in (q, k, v))
    rows, keys = q.shape[2], k.shape[2]
    if not causal or rows == keys:
        return F.scaled_dot_product_attention(q, k, v, is_causal=causal, enable_gqa=True).transpose(1, 2)
    if q.is_cuda:
        # This mask reaches the fused kernels. It takes a second to import.
        from torch.nn.attention.bias import causal_lower_right

        mask: Tensor = causal_lower_right(rows, keys)
    else:
        mask = q.new_ones((rows, keys), dtype=torch.bool).tril_(keys - rows)
    k, v = (part.repeat_interleave(q.shape[1] // part.shape[1], 1) for part in (k, v))  # not all take grouped heads
    return F.scaled_dot_product_attention(q, k, v, mask).transpose(1, 2)


def attend(library: str, q: Tensor, k: Tensor, v: Tensor, *, causal: bool) -> tuple[Tensor, Tensor]:
    """The result, and the log-sum-exp of its scores as [batch, heads, rows]. Causal attention must be square."""
    if library == "flash":
        out, lse = importlib.import_module("flash_attn.cute").flash_attn_func(q, k, v, causal=causal, return_lse=True)
        return out, lse
    q, k, v = (part.transpose(1, 2) for part in (q, k, v))
    if q.is_cuda:
        out, lse, *_ = torch.ops.aten._scaled_dot_product_cudnn_attention(q, k, v, None, True, is_causal=causal)
    else:  # with Triton's interpreter
        out, lse = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(q, k, v, is_causal=causal)
    return out.transpose(1, 2), lse.reshape(q.shape[:3])


def merged(first: tuple[Tensor, Tensor], second: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
    """Attention over two sets of keys, from what `attend` gave for each. It overwrites the first."""
    (out, lse), (other, other_lse) = first, second
    share = (other_lse - lse).sigmoid_().transpose(1, 2).to(out.dtype)
    return out.lerp_(other, share[..., None]), torch.logaddexp(lse, other_lse)
