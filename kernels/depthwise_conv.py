"""The head of a ConvNeXt block: a causal depthwise convolution with streaming state, then a layer norm.

    out[t] = layer_norm(bias + sum over taps j of weight[j] * x[t - taps + 1 + j])

The weight is [taps, channels].
"""

from __future__ import annotations

import torch
import triton
import triton.language as tl
from torch import Tensor

from runtime.kernels import hardware
from runtime.kernels import norm as norms
from runtime.kernels.hardware import await_inputs
from runtime.kernels.history import History, Packets, extend, load_rows, save_tails, stream_places
from runtime.kernels.norm import Norm, normalize_row


def reference(x: Tensor, weight: Tensor, bias: Tensor, norm: Norm, history: History, packets: Packets) -> Tensor:
    windows = extend(x, history, packets).unfold(1, weight.shape[0], 1)
    return norms.reference(((windows.float() * weight.T).sum(3) + bias).to(x.dtype).view_as(x), norm)


@triton.jit(do_not_specialize=["streams", "length", "rate", "start"])
def depthwise_conv_kernel(
    x_ptr, weight_ptr, bias_ptr, gain_ptr, norm_bias_ptr, eps, out_ptr, tails_ptr, slots_ptr, done_ptr, counts_ptr,
    parity_ptr, streams, length, rate, start, C: tl.constexpr, TAPS: tl.constexpr, CHAINED: tl.constexpr,
):  # fmt: skip
    row, c = tl.program_id(0), tl.arange(0, triton.next_power_of_2(C))
    tap = tl.arange(0, triton.next_power_of_2(TAPS))
    await_inputs(CHAINED)
    if row >= streams * length:  # the programs after the last row keep the state
        kept = (row - streams * length) * tap.shape[0] + tap
        save_tails(
            x_ptr, tails_ptr, slots_ptr, done_ptr, counts_ptr, parity_ptr, streams, length, rate, start, kept, c,
            TAPS - 1, C,
        )  # fmt: skip
        return
    stream, real = row // length + tl.zeros_like(tap), tap < TAPS
    in_packet_ptrs, in_tail_ptrs, first = stream_places(
        x_ptr, tails_ptr, slots_ptr, done_ptr, parity_ptr, stream, real, length, rate, start, TAPS - 1, C
    )
    rows = load_rows(in_packet_ptrs, in_tail_ptrs, first, row % length - (TAPS - 1) + tap, real, c, C)
    w = tl.load(weight_ptr + tap[:, None] * C + c[None, :], mask=real[:, None] & (c < C)[None, :], other=0.0)
    y = tl.sum(rows.to(tl.float32) * w.to(tl.float32), 0) + tl.load(bias_ptr + c, mask=c < C, other=0.0).to(tl.float32)
    tl.store(out_ptr + row * C + c, normalize_row(y, gain_ptr, norm_bias_ptr, eps, C), mask=c < C)


def launch(x: Tensor, weight: Tensor, bias: Tensor, norm: Norm, history: History, packets: Packets) -> Tensor:
    (taps, channels), rows, streams = weight.shape, x.shape[0], packets.slots.shape[0]
    out = torch.empty_like(x)
    keepers = triton.cdiv(streams * (taps - 1), triton.next_power_of_2(taps))
    depthwise_conv_kernel[rows + keepers,](
        x_ptr=x, weight_ptr=weight, bias_ptr=bias, gain_ptr=norm.gain, norm_bias_ptr=norm.bias, eps=norm.eps,
        out_ptr=out, tails_ptr=history.tails, **packets.pointers, streams=streams, length=rows // streams,
        rate=history.rate, start=history.start, C=channels, TAPS=taps,
        **hardware.chained(hardware.device_info(x.device)),
    )  # fmt: skip
    return out
