"""Small and awkward calls of every kernel, for the interpreter and for a real GPU."""

from dataclasses import replace

import torch

from runtime.first_start import calls
from runtime.kernels.packed import Scheme
from runtime.kernels.rope import Heads
from runtime.kernels.sampling import SamplingParams
from runtime.models.config import DecoderConfig, VisionConfig

STACK = {"layers": 1, "hidden_size": 80, "intermediate_size": 48, "eps": 1e-6, "rope_theta": 1e4}
GROUPED = DecoderConfig(**STACK, heads=6, kv_heads=2, head_dim=32, experts=6, experts_per_token=3)
SHARED = DecoderConfig(
    **STACK,
    heads=2,
    kv_heads=1,
    head_dim=16,
    experts=5,
    experts_per_token=2,
    shared_intermediate_size=64,
    normalize_routing=False,
)
WINDOWED = DecoderConfig(**STACK, heads=2, kv_heads=2, head_dim=16, window=21, head_norms=False)
PACKABLE = replace(SHARED, hidden_size=192, intermediate_size=64, experts=3)
SCHEMES = [Scheme("int4", 32, torch.bfloat16), Scheme("int8", 64, torch.float16), Scheme("fp8", 64, torch.float32)]
ZERO_POINTS = Scheme("int4", 32, torch.float32, zero_points=True)
VISION = VisionConfig(1, 40, 1, 16, 16, 2, 2, 5, (), 1e4, 0.45, 0.3, 0, 0)
SETTINGS = [
    SamplingParams(),
    SamplingParams(1.0),
    SamplingParams(0.7, 5),
    SamplingParams(1.3, 0, 0.6),
    SamplingParams(0.9, 50, 0.8, 1.3, 0.4, 0.2),
    SamplingParams(0.0, 3, 0.5, 2.0),
    SamplingParams(2.0, 100_000, 0.01),
]


def _case(function, *arguments, **keywords):
    return lambda make: function(make, *arguments, **keywords)


CASES = {
    "norm rms": _case(calls.norm, 3, 80, bias=False),
    "norm layer": _case(calls.norm, 3, 72, bias=True),
    **{
        f"linear x{rows} {parts} {activation}": _case(calls.linear, rows, 74, 176, parts, activation)
        for rows in (1, 5, 37)
        for parts, activation in [
            ("norm wide", ""),
            ("norm", "swiglu"),
            ("bias", "gelu"),
            ("bias", "gelu_tanh"),
            ("bias", "silu"),
            ("bias scale residual", ""),
        ]
    },
    "linear of any rows": _case(calls.linear, 1, 48, 64, "bias residual varying"),
    "linear by library with GELU": _case(calls.linear, 260, 48, 64, "bias", "gelu_tanh"),
    "linear by library": _case(calls.linear, 260, 48, 64, "norm residual"),
    **{
        f"experts x{tokens} {name}": _case(calls.experts, config, tokens, unused=1)
        for tokens in (1, 3, 5, 75)
        for name, config in {"routed": GROUPED, "shared": SHARED}.items()
    },
    **{
        f"linear {scheme.kind} x{rows}": _case(calls.linear, rows, 42, 320, parts, activation, scheme)
        for rows, parts, activation in [(1, "norm", "swiglu"), (5, "norm", ""), (37, "residual", ""), (600, "", "")]
        for scheme in SCHEMES
    },
    **{
        f"experts {scheme.kind} x{tokens}": _case(calls.experts, PACKABLE, tokens, unused=1, scheme=scheme)
        for tokens in (1, 7)
        for scheme in SCHEMES
    },
    **{f"experts zero points x{n}": _case(calls.experts, PACKABLE, n, scheme=ZERO_POINTS) for n in (1, 7)},
    "experts and the next qkv": _case(calls.experts_then_qkv, GROUPED),
    "rope 72": _case(calls.rope, Heads(9, 9, 72), 3),
    "decode empty and short": _case(calls.decode_attention, GROUPED, [0, 15, 16, 70]),
    "decode two rows": _case(calls.decode_attention, GROUPED, [0, 0], rows=2),
    "decode split": _case(calls.decode_attention, SHARED, [0, 300, 257]),
    "decode split long": _case(calls.decode_attention, SHARED, [2300]),
    "decode ring": _case(calls.decode_attention, WINDOWED, [0, 19, 30, 1001], rows=8),
    "prefill ragged": _case(calls.prefill_attention, GROUPED, [(0, 37), (70, 1), (0, 0), (131, 20)]),
    "prefill alone": _case(calls.prefill_attention, GROUPED, [(4150, 9)], eager=True),
    "window short clip": _case(calls.window_attention, 2, 16, rows=39, window=26, length=30),
    "window 72": _case(calls.window_attention, 2, 72, rows=140, window=70),
    "window 24": _case(calls.window_attention, 1, 24, rows=300, window=300),
    "patches of a picture": _case(calls.patch_embed, VISION, 1, 2, 6),
    "patches of a video": _case(calls.patch_embed, VISION, 4, 6, 8),
    "patches as floats": _case(calls.patch_embed, VISION, 4, 4, 2, floats=True),
    "conv plain": _case(calls.causal_conv, [0, 1, 9], 2, 3, (24, 7, 48)),
    "conv dilated": _case(calls.causal_conv, [0, 2, 40], 3, 10, (24, 7, 24), dilation=9),
    "conv transposed": _case(calls.causal_conv, [0, 4], 2, 7, (12, 2, 80), stride=5),
    "conv pointwise": _case(calls.causal_conv, [0, 4], 1, 20, (40, 1, 40)),
    "conv 96 wide": _case(calls.causal_conv, [0, 4], 2, 60, (96, 3, 32)),
    "conv to samples": _case(calls.causal_conv, [0, 4], 2, 30, (1, 7, 6)),
    "depthwise": _case(calls.depthwise_conv, [0, 1, 9], 2, 2, 7, 48),
    "embedding": _case(calls.embedding, 3, 5, 4, 144),
    "sample one block": _case(calls.sample, 300, SETTINGS, width=48),
    "sample blocks": _case(calls.sample, 9000, SETTINGS),
}
