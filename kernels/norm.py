"""RMS and layer normalisation of each row of [rows, width].

RMS:   x / sqrt(mean(x^2) + eps) * gain
layer: the same of x - mean(x), plus bias
"""

from __future__ import annotations

from typing import NamedTuple

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from runtime.kernels import hardware
from runtime.kernels.hardware import await_inputs


class Norm(NamedTuple):
    """The weights of an RMS norm or a layer norm."""

    gain: Tensor
    eps: float
    bias: Tensor | None = None  # a layer norm has one, an RMS norm none


def rms_scale(x: Tensor, eps: float) -> Tensor:
    """float32 1 / sqrt(mean(x^2) + eps), over the last axis."""
    length = torch.linalg.vector_norm(x, dim=-1, keepdim=True, dtype=torch.float32)
    return torch.full_like(length, eps).addcmul_(length, length, value=1 / x.shape[-1]).rsqrt_()


def reference(x: Tensor, norm: Norm) -> Tensor:
    if norm.bias is not None:
        return F.layer_norm(x, norm.gain.shape, norm.gain, norm.bias, norm.eps)
    if x.is_cuda:  # only there is it one kernel; on a CPU it is twice the operations below
        return F.rms_norm(x, norm.gain.shape, norm.gain, norm.eps)
    return (x * rms_scale(x, norm.eps)).mul_(norm.gain).type_as(x)


@triton.jit
def normalize_row(x, gain_ptr, bias_ptr, eps, HIDDEN_SIZE: tl.constexpr):
    """x is a float32 row, zero past HIDDEN_SIZE."""
    i = tl.arange(0, x.shape[0])
    if bias_ptr is not None:
        x = tl.where(i < HIDDEN_SIZE, x - tl.sum(x) / HIDDEN_SIZE, 0.0)
    x *= tl.rsqrt(tl.sum(x * x) / HIDDEN_SIZE + eps) * tl.load(gain_ptr + i, mask=i < HIDDEN_SIZE, other=0.0).to(
        tl.float32
    )
    if bias_ptr is not None:
        x += tl.load(bias_ptr + i, mask=i < HIDDEN_SIZE, other=0.0).to(tl.float32)
    return x


@triton.jit
def norm_kernel(
    x_ptr, x_stride, gain_ptr, bias_ptr, eps, out_ptr, HIDDEN_SIZE: tl.constexpr, BLOCK: tl.constexpr,
    CHAINED: tl.constexpr,
):  # fmt: skip
    row, i = tl.program_id(0), tl.arange(0, BLOCK)
    await_inputs(CHAINED)
    values = tl.load(x_ptr + row * x_stride + i, mask=i < HIDDEN_SIZE, other=0.0).to(tl.float32)
    out_ptrs = out_ptr + row * HIDDEN_SIZE + i
    tl.store(out_ptrs, normalize_row(values, gain_ptr, bias_ptr, eps, HIDDEN_SIZE), mask=i < HIDDEN_SIZE)


def launch(x: Tensor, norm: Norm) -> Tensor:
    rows, width = x.shape
    out = torch.empty((rows, width), dtype=x.dtype, device=x.device)
    chained = hardware.chained(hardware.device_info(x.device))
    norm_kernel[rows,](
        x_ptr=x, x_stride=x.stride(0), gain_ptr=norm.gain, bias_ptr=norm.bias, eps=norm.eps, out_ptr=out,
        HIDDEN_SIZE=width, BLOCK=triton.next_power_of_2(width), **chained,
    )  # fmt: skip
    return out
