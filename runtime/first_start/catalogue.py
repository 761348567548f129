"""The calls that a model makes, at the sizes that set its latency and its throughput."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from functools import partial

from runtime.engine import sizes
from runtime.engine.mtp_choice import MTP_SAMPLING
from runtime.first_start import calls
from runtime.first_start.calls import Call, Inputs
from runtime.kernels.packed import SCHEMES
from runtime.kernels.rope import Heads
from runtime.kernels.sampling import SamplingParams
from runtime.models.code2wav import DILATIONS, KERNEL_SIZE
from runtime.models.config import Config, DecoderConfig, SpeechConfig

Case = Callable[[Inputs], Call]
Cases = Iterator[tuple[str, partial[Call]]]


def catalogue(config: Config, *, batches: bool = False) -> dict[str, Case]:
    """Each name starts with the operation's. `batches` adds the sizes that only several streams reach."""
    rows = (1, 16, 32, 64) if batches else (1,)
    cases = [*_thinker(config, rows), *_encoders(config), *_quantised(config.thinker, rows)]
    if config.speech:
        cases += [*_speech(config.speech, rows), *_convolutions(config.speech, (1, 2, 8, 64) if batches else (1, 8))]
    return {f"{case.func.__name__.partition('_then_')[0]} {name}": case for name, case in cases}


def _layer(
    name: str, config: DecoderConfig, batches: tuple[int, ...], cached: int, prompts: tuple[int, ...] = ()
) -> Cases:
    width, attended = config.hidden_size, config.heads * config.head_dim
    packed = attended + 2 * config.kv_heads * config.head_dim
    for rows in batches + prompts[:1]:
        linear = partial(calls.linear, rows=rows)
        yield f"{name} qkv x{rows}", partial(linear, columns=packed, depth=width, parts="norm")
        yield f"{name} output x{rows}", partial(linear, columns=width, depth=attended, parts="residual")
        if config.experts:
            columns = config.experts + bool(config.shared_intermediate_size)
            yield f"{name} router x{rows}", partial(linear, columns=columns, depth=width, parts="norm wide")
        else:
            inner = config.intermediate_size
            yield (
                f"{name} up x{rows}",
                partial(linear, columns=2 * inner, depth=width, parts="norm", activation="swiglu"),
            )
            yield f"{name} down x{rows}", partial(linear, columns=width, depth=inner, parts="residual")
    for rows in batches:
        yield f"{name} {cached} x{rows}", partial(calls.decode_attention, config=config, cached=[cached] * rows)
    for rows in (batches + prompts) * bool(config.experts):
        yield f"{name} x{rows}", partial(calls.experts, config=config, tokens=rows)
    if config.experts:
        yield f"{name} and the next qkv x1", partial(calls.experts_then_qkv, config=config)
    for rows in prompts:
        eager = rows > sizes.GRAPH_ROWS
        spans = [(2 * rows * eager, rows)]
        yield f"{name} x{rows}", partial(calls.prefill_attention, config=config, spans=spans, eager=eager)


def _thinker(config: Config, batches: tuple[int, ...]) -> Cases:
    yield from _layer("thinker", config.thinker, batches, 1024, (96, 512, sizes.SHARED_CHUNK, sizes.LONE_CHUNK))
    for rows in batches:
        head = partial(
            calls.linear, rows=rows, columns=config.vocab, depth=config.thinker.hidden_size, parts="norm wide"
        )
        yield f"thinker head x{rows}", head
    for name, settings in {"greedy": SamplingParams(), "top-k top-p": SamplingParams(0.6, 20, 0.95)}.items():
        yield f"thinker {name}", partial(calls.sample, vocab=config.vocab, settings=[settings])
    yield "thinker x96", partial(calls.norm, rows=96, width=config.thinker.hidden_size, bias=False)


def _quantised(config: DecoderConfig, batches: tuple[int, ...]) -> Cases:
    """The Thinker's products in each format that its widths allow."""
    width, attended = config.hidden_size, config.heads * config.head_dim
    shapes = {
        "qkv": (attended + 2 * config.kv_heads * config.head_dim, width, "norm"),
        "output": (width, attended, "residual"),
    }
    for kind, scheme in SCHEMES.items():
        if math.gcd(width, attended, config.intermediate_size) % scheme.group:
            continue
        yield f"thinker {kind} and the next qkv x1", partial(calls.experts_then_qkv, config=config, scheme=scheme)
        for rows in (*batches, 32, sizes.SHARED_CHUNK):
            for name, (columns, depth, parts) in shapes.items():
                linear = partial(calls.linear, rows=rows, columns=columns, depth=depth, parts=parts, scheme=scheme)
                yield f"thinker {kind} {name} x{rows}", linear
            yield f"thinker {kind} x{rows}", partial(calls.experts, config=config, tokens=rows, scheme=scheme)


def _encoders(config: Config) -> Cases:
    audio, vision = config.audio, config.vision
    for chunks in (6, 32):
        rows, window = chunks * audio.chunk_tokens, audio.block_chunks * audio.chunk_tokens
        attend = partial(calls.window_attention, heads=audio.heads, size=audio.hidden_size // audio.heads, rows=rows)
        yield f"audio {chunks} s", partial(attend, window=window, length=rows - 5)
    linear = partial(calls.linear, rows=6 * audio.chunk_tokens)
    yield "audio qkv", partial(linear, columns=3 * audio.hidden_size, depth=audio.hidden_size, parts="bias")
    yield "audio output", partial(linear, columns=audio.hidden_size, depth=audio.hidden_size, parts="bias residual")
    yield (
        "audio up",
        partial(linear, columns=audio.intermediate_size, depth=audio.hidden_size, parts="bias", activation="gelu"),
    )
    yield "audio down", partial(linear, columns=audio.hidden_size, depth=audio.intermediate_size, parts="bias residual")
    yield "audio", partial(calls.norm, rows=6 * audio.chunk_tokens, width=audio.hidden_size, bias=True)
    size, height, width = vision.hidden_size // vision.heads, 24, 46
    for pairs in (1, 7):
        rows = pairs * height * width
        frames = pairs * vision.patch_frames
        yield f"{frames} frames", partial(calls.patch_embed, config=vision, frames=frames, height=height, width=width)
        yield (
            f"{frames} frames",
            partial(calls.window_attention, heads=vision.heads, size=size, rows=rows, window=height * width),
        )
    linear = partial(calls.linear, rows=height * width)
    narrow, wide = vision.hidden_size, vision.intermediate_size
    yield "vision qkv", partial(linear, columns=3 * narrow, depth=narrow, parts="bias varying")
    yield "vision output", partial(linear, columns=narrow, depth=narrow, parts="bias residual varying")
    yield "vision up", partial(linear, columns=wide, depth=narrow, parts="bias varying", activation="gelu_tanh")
    yield "vision down", partial(linear, columns=narrow, depth=wide, parts="bias residual varying")
    yield "vision", partial(calls.rope, heads=Heads(vision.heads, vision.heads, size), rows=height * width)


def _speech(config: SpeechConfig, batches: tuple[int, ...]) -> Cases:
    yield from _layer("talker", config.talker, batches, 200, (96, sizes.SHARED_CHUNK))
    yield from _layer("mtp", config.mtp, batches, config.codebooks - 1)
    yield from _layer("code2wav", config.code2wav.decoder, batches, 200)
    yield "mtp", partial(calls.sample, vocab=config.mtp_vocab, settings=[MTP_SAMPLING], width=config.mtp.hidden_size)
    yield (
        "talker",
        partial(
            calls.embedding, rows=1, books=config.codebooks, codes=config.mtp_vocab, width=config.talker.hidden_size
        ),
    )


def _convolutions(speech: SpeechConfig, packets: tuple[int, ...]) -> Cases:
    config = speech.code2wav
    for total in packets:
        frames = min(total, sizes.PACKET_FRAMES)
        rate, channels, done = math.prod(config.convnext_strides), config.channels, [5] * (total // frames)
        width, conv = config.decoder.hidden_size, partial(calls.causal_conv, done=done, frames=frames)
        yield (
            f"x{total}",
            partial(calls.depthwise_conv, done=done, frames=frames, rate=rate, taps=KERNEL_SIZE, channels=width),
        )
        yield f"first x{total}", partial(conv, rate=rate, shape=(channels, KERNEL_SIZE, width))
        for stride in config.block_strides:
            yield (
                f"{channels} transposed x{total}",
                partial(conv, rate=rate, shape=(channels // 2, 2, channels), stride=stride),
            )
            rate, channels = rate * stride, channels // 2
            shape = channels, KERNEL_SIZE, channels
            yield f"{channels} dilated x{total}", partial(conv, rate=rate, shape=shape, dilation=DILATIONS[-1])
            yield f"{channels} pointwise x{total}", partial(conv, rate=rate, shape=(channels, 1, channels))
        yield f"last x{total}", partial(conv, rate=rate, shape=(1, KERNEL_SIZE, channels))
