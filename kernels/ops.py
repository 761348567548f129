"""The operations that models are written in, as torch references and as Triton kernels."""

from __future__ import annotations

from runtime.kernels import (
    causal_conv,
    decode_attention,
    depthwise_conv,
    embedding,
    linear,
    moe_gemm,
    norm,
    patch_embed,
    prefill_attention,
    rope,
    sampling,
    window_attention,
)


class Ops:
    """The references. They are the CPU path, and may read values back, so no graph can hold them."""

    causal_conv = staticmethod(causal_conv.reference)
    decode_attention = staticmethod(decode_attention.reference)
    depthwise_conv = staticmethod(depthwise_conv.reference)
    embedding = staticmethod(embedding.reference)
    experts = staticmethod(moe_gemm.reference)
    linear = staticmethod(linear.reference)
    norm = staticmethod(norm.reference)
    patch_embed = staticmethod(patch_embed.reference)
    prefill_attention = staticmethod(prefill_attention.reference)
    rope = staticmethod(rope.reference)
    sample = staticmethod(sampling.reference)
    window_attention = staticmethod(window_attention.reference)


class TritonOps(Ops):
    """The kernels, with the references' signatures. None reads a value back, so a CUDA graph can hold them."""

    causal_conv = staticmethod(causal_conv.launch)
    decode_attention = staticmethod(decode_attention.launch)
    depthwise_conv = staticmethod(depthwise_conv.launch)
    embedding = staticmethod(embedding.launch)
    experts = staticmethod(moe_gemm.launch)
    linear = staticmethod(linear.launch)
    norm = staticmethod(norm.launch)
    patch_embed = staticmethod(patch_embed.launch)
    prefill_attention = staticmethod(prefill_attention.launch)
    rope = staticmethod(rope.launch)
    sample = staticmethod(sampling.launch)
    window_attention = staticmethod(window_attention.launch)
