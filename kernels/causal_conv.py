"""Code2Wav's plain, dilated and transposed causal convolutions as one implicit GEMM, with streaming state.

    y[t]      = bias + residual[t] + sum over taps j of weight[:, j] @ x[t - delay - j * step]
    activated = y + sin(y * exp(alpha))^2 / (exp(beta) + 1e-9)

A transposed convolution of stride s is two taps with s * channels outputs, which are the next s rows. Snake is computed
once an element, here in the producer, for the convolution that follows.
"""

from __future__ import annotations

from typing import NamedTuple

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor
from triton import cdiv, next_power_of_2

from runtime.kernels import hardware, prefetch
from runtime.kernels.hardware import await_inputs
from runtime.kernels.history import History, Packets, extend, load_rows, save_tails, stream_places
from runtime.kernels.tiling import Product, headroom, matrix_config
from runtime.kernels.tuning import LaunchConfig


class Conv(NamedTuple):
    """One convolution's weights, where its taps lie in time, and the Snake activation that follows it."""

    weight: Tensor  # [phases * channels out, taps, channels in]
    bias: Tensor  # [channels out]
    delay: int  # of the first tap
    step: int  # from each tap's delay to the next
    snake: Tensor | None  # [2, channels out]: alpha and beta. The last convolution has none: float32 in [-1, 1].

    @property
    def reach(self) -> int:
        return max(self.delay, self.delay + (self.weight.shape[1] - 1) * self.step)


def reference(
    x: Tensor, conv: Conv, history: History | None, packets: Packets, residual: Tensor | None = None,
    *, plain: bool = False,
) -> tuple[Tensor, Tensor | None]:  # fmt: skip
    """Returns the activated rows and, if `plain`, y too. A convolution of one tap has no history."""
    if history is None:
        y = F.linear(x, conv.weight.flatten(1), conv.bias)
    else:
        # As images one row high, which torch convolves channels last as they lie.
        taps = conv.weight if conv.step < 0 else conv.weight.flip(1)
        streams, taps = (part.unsqueeze(1).permute(0, 3, 1, 2) for part in (extend(x, history, packets), taps))
        y = F.conv2d(streams, taps, dilation=(1, abs(conv.step))).permute(0, 2, 3, 1)
        y = y.reshape(-1, conv.bias.shape[0]).add_(conv.bias)
    if residual is not None:
        y.add_(residual)
    if conv.snake is None:
        return y.float().clamp(-1, 1), y if plain else None
    alpha, beta = conv.snake.float().exp()
    return torch.addcdiv(y, (y * alpha).sin_().square_(), beta + 1e-9).to(y.dtype), y if plain else None


@triton.jit
def _sine_squared(x):
    """The library's sine has a slow path for huge arguments that costs every thread local memory."""
    turns = tl.floor(x * 0.3183098861837907 + 0.5)
    r = x - turns * 3.140625 - turns * 9.67653589793e-4  # pi in two parts; |r| <= pi / 2
    s = r * r
    sine = r + r * s * (-1 / 6 + s * (1 / 120 + s * (-1 / 5040 + s * (1 / 362880 - s * (1 / 39916800)))))
    return sine * sine


@triton.jit
def _load_weights(weight_ptr, n, tap, c, taps, N, C):
    w_ptrs = weight_ptr + (n[:, None] * taps + tap) * C + c[None, :]
    return tl.trans(tl.load(w_ptrs, mask=(n < N)[:, None] & (c < C)[None, :], other=0.0))


@triton.jit
def _finish(y, m, n, real, bias_ptr, snake_ptr, residual_ptr, activated_ptr, plain_ptr, N, OUT):
    place, inside = m[:, None] * N + n[None, :], real[:, None] & (n < N)[None, :]
    y += tl.load(bias_ptr + n % OUT).to(tl.float32)[None, :]
    if residual_ptr is not None:
        y += tl.load(residual_ptr + place, mask=inside, other=0.0).to(tl.float32)
    if plain_ptr is not None:
        tl.store(plain_ptr + place, y, mask=inside)
    if snake_ptr is None:
        tl.store(activated_ptr + place, tl.minimum(tl.maximum(y, -1.0), 1.0), mask=inside)
    else:
        alpha = tl.exp(tl.load(snake_ptr + n % OUT).to(tl.float32))[None, :]
        depth = 1 / (tl.exp(tl.load(snake_ptr + OUT + n % OUT).to(tl.float32)) + 1e-9)[None, :]
        tl.store(activated_ptr + place, y + depth * _sine_squared(y * alpha), mask=inside)


# No size is a compile-time constant, so that the network's thirty convolutions share a few binaries.
@triton.jit(
    do_not_specialize=["streams", "length", "rate", "start", "delay", "step", "reach", "taps", *prefetch.UNSPECIALISED]
)
def causal_conv_kernel(
    x_ptr, weight_ptr, bias_ptr, snake_ptr, residual_ptr, activated_ptr, plain_ptr, tails_ptr, slots_ptr, done_ptr,
    counts_ptr, parity_ptr, ahead_ptr, ahead_bytes, ahead_share, streams, length, rate, start, delay, step, reach, N,
    OUT, C, taps, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_REST: tl.constexpr, BLOCK_K: tl.constexpr,
    CHAINED: tl.constexpr,
):  # fmt: skip
    """A tile is BLOCK_N + BLOCK_REST columns wide, so that 96 channels fit it. One column is a dot product."""
    column_tiles, depth_tiles = tl.cdiv(N, BLOCK_N + BLOCK_REST), tl.cdiv(C, BLOCK_K)
    tile, k = tl.program_id(0), tl.arange(0, BLOCK_K)
    if tails_ptr is not None:
        extra = tile - tl.cdiv(streams * length, BLOCK_M) * column_tiles
        if extra >= 0:  # the programs after the product's own keep the state
            await_inputs(CHAINED)
            row, channel = extra // depth_tiles * BLOCK_M + tl.arange(0, BLOCK_M), extra % depth_tiles * BLOCK_K + k
            save_tails(
                x_ptr, tails_ptr, slots_ptr, done_ptr, counts_ptr, parity_ptr, streams, length, rate, start, row,
                channel, reach, C,
            )  # fmt: skip
            return
    prefetch.prefetch(ahead_ptr, ahead_bytes, ahead_share, tile)
    m = tile // column_tiles * BLOCK_M + tl.arange(0, BLOCK_M)
    first_column = tile % column_tiles * (BLOCK_N + BLOCK_REST)
    n, real = first_column + tl.arange(0, BLOCK_N), m < streams * length
    if tails_ptr is not None:
        in_packet_ptrs, in_tail_ptrs, first = stream_places(
            x_ptr, tails_ptr, slots_ptr, done_ptr, parity_ptr, m // length, real, length, rate, start, reach, C
        )
    await_inputs(CHAINED)
    y = tl.zeros((BLOCK_M, BLOCK_K if BLOCK_N == 1 else BLOCK_N), tl.float32)
    if BLOCK_REST > 0:
        n_rest, y_rest = first_column + BLOCK_N + tl.arange(0, BLOCK_REST), tl.zeros((BLOCK_M, BLOCK_REST), tl.float32)
    tap, turn = 0, 0
    for _ in range(taps * depth_tiles):  # one loop, so that loads run ahead across taps
        c = turn * BLOCK_K + k
        if tails_ptr is None:
            rows = tl.load(x_ptr + m[:, None] * C + c[None, :], mask=real[:, None] & (c < C)[None, :], other=0.0)
        else:
            rows = load_rows(in_packet_ptrs, in_tail_ptrs, first, m % length - delay - tap * step, real, c, C)
        if BLOCK_N == 1:
            y += rows.to(tl.float32) * tl.load(weight_ptr + tap * C + c, mask=c < C, other=0.0).to(tl.float32)[None, :]
        else:
            y = tl.dot(rows, _load_weights(weight_ptr, n, tap, c, taps, N, C), y, input_precision="ieee")
        if BLOCK_REST > 0:
            y_rest = tl.dot(rows, _load_weights(weight_ptr, n_rest, tap, c, taps, N, C), y_rest, input_precision="ieee")
        tap, turn = tl.where(turn + 1 < depth_tiles, tap, tap + 1), tl.where(turn + 1 < depth_tiles, turn + 1, 0)
    if BLOCK_N == 1:
        y = tl.sum(y, 1)[:, None]
    _finish(y, m, n, real, bias_ptr, snake_ptr, residual_ptr, activated_ptr, plain_ptr, N, OUT)
    if BLOCK_REST > 0:
        _finish(y_rest, m, n_rest, real, bias_ptr, snake_ptr, residual_ptr, activated_ptr, plain_ptr, N, OUT)


def launch(
    x: Tensor, conv: Conv, history: History | None, packets: Packets, residual: Tensor | None = None,
    *, plain: bool = False,
) -> tuple[Tensor, Tensor | None]:  # fmt: skip
    (columns, taps, channels), rows, streams = conv.weight.shape, x.shape[0], packets.slots.shape[0]
    gpu = hardware.device_info(x.device)
    width = conv.bias.shape[0]
    if columns == 1:  # a program's taps read the same rows again, from its L1 cache
        config = LaunchConfig(m=32, n=1, k=min(128, next_power_of_2(channels)))
    else:
        work = Product(rows, columns, channels, x.element_size(), uneven=True)
        config = matrix_config(gpu, f"causal_conv{taps}", work)
    shape = (rows * columns // width, width)
    activated = x.new_empty(shape, dtype=torch.float32 if conv.snake is None else x.dtype)
    y = x.new_empty(shape) if plain else None
    products = cdiv(rows, config.m) * cdiv(columns, config.n)
    keepers = cdiv(streams * conv.reach, config.m) * cdiv(channels, config.k)
    tails, rate, start = history or (None, 0, 0)
    main = 1 << (config.n.bit_length() - 1)
    causal_conv_kernel[products + keepers,](
        x_ptr=x, weight_ptr=conv.weight, bias_ptr=conv.bias, snake_ptr=conv.snake, residual_ptr=residual,
        activated_ptr=activated, plain_ptr=y, tails_ptr=tails, **packets.pointers,
        **prefetch.arguments(gpu, conv.weight, products), streams=streams, length=rows // streams, rate=rate,
        start=start, delay=conv.delay, step=conv.step, reach=conv.reach, N=columns, OUT=width, C=channels, taps=taps,
        BLOCK_M=config.m, BLOCK_N=main, BLOCK_REST=config.n - main, BLOCK_K=config.k, **config.options,
        **headroom(gpu, config), **hardware.chained(gpu),
    )  # fmt: skip
    return activated, y
