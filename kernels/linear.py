"""A linear layer with its neighbours fused in.

    out = residual + scale * activation(rms_norm(x) @ weight.T + bias)

x is [rows, depth] and weight [columns, depth], plain or packed. Every other part is optional. With "swiglu" the weight
is [gate; up] and the output half as wide. `wide` keeps the output in float32, for logits.
"""

from __future__ import annotations

from typing import Literal

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from runtime.kernels import hardware, packed
from runtime.kernels import norm as norms
from runtime.kernels.matmul import gated_rows, matrix_config, project, swiglu, tuned_as, vector_config
from runtime.kernels.norm import Norm
from runtime.kernels.packed import Matrix, Packed

Activation = Literal["", "silu", "swiglu", "gelu", "gelu_tanh"]

# From this many rows, the product itself outweighs the launches that fusion saves, and cuBLAS is the default.
LIBRARY_ROWS = 128
# cuBLAS needs a plain copy of a packed weight, which costs about as much as a product of a few hundred rows.
PACKED_LIBRARY_ROWS = 1024


def reference(
    x: Tensor, weight: Matrix, bias: Tensor | None = None, *, norm: Norm | None = None, activation: Activation = "",
    scale: Tensor | None = None, residual: Tensor | None = None, wide: bool = False,
) -> Tensor:  # fmt: skip
    weight = packed.reference(weight, x.dtype)
    if norm is not None:
        x = norms.reference(x, norm)
    if residual is not None and bias is None and scale is None and not (activation or wide):
        return torch.addmm(residual, x, weight.t())
    out = F.linear(x, weight, bias)
    if activation == "swiglu":
        gate, up = out.chunk(2, -1)
        out = F.silu(gate).mul_(up)
    elif activation == "silu":
        out = F.silu(out)
    elif activation:
        out = F.gelu(out, approximate="tanh" if activation == "gelu_tanh" else "none")
    if scale is not None:
        out.mul_(scale)
    if residual is not None:
        out.add_(residual)
    return out.float() if wide else out


@triton.jit(do_not_specialize=["rows"])
def linear_kernel(
    x_ptr, x_stride, weight_ptr, scales_ptr, KIND: tl.constexpr, GROUP: tl.constexpr, bias_ptr, gain_ptr, eps,
    scale_ptr, residual_ptr, out_ptr, rows, N, K: tl.constexpr, ACTIVATION: tl.constexpr, BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, CHAINED: tl.constexpr,
):  # fmt: skip
    # Neighbours on the first axis share a tile of weights. One row has too many tiles for any other axis.
    ROW_AXIS: tl.constexpr = 1 if BLOCK_M == 1 else 0
    column_tile = tl.program_id(1 - ROW_AXIS)
    m = tl.program_id(ROW_AXIS) * BLOCK_M + tl.arange(0, BLOCK_M)
    if ACTIVATION == "swiglu":
        n = column_tile * (BLOCK_N // 2) + tl.arange(0, BLOCK_N // 2)
        w_rows, w_mask = gated_rows(column_tile, N, BLOCK_N)
    else:
        n = column_tile * BLOCK_N + tl.arange(0, BLOCK_N)
        w_rows, w_mask = n, n < N
    y = project(
        x_ptr + m * x_stride, m < rows, weight_ptr, scales_ptr, KIND, GROUP, w_rows, w_mask, gain_ptr, eps, K, BLOCK_K,
        CHAINED,
    )  # fmt: skip
    if bias_ptr is not None:
        y += tl.load(bias_ptr + w_rows, mask=w_mask, other=0.0).to(tl.float32)[None, :]
    if ACTIVATION == "swiglu":
        y = swiglu(y)
    elif ACTIVATION == "silu":
        y *= tl.sigmoid(y)
    elif ACTIVATION == "gelu":
        y *= 0.5 + 0.5 * tl.erf(y * 0.7071067811865476)
    elif ACTIVATION == "gelu_tanh":
        y *= tl.sigmoid(1.5957691216057308 * (y + 0.044715 * y * y * y))
    if scale_ptr is not None:
        y *= tl.load(scale_ptr + n, mask=n < N, other=0.0).to(tl.float32)[None, :]
    place, inside = m[:, None] * N + n[None, :], (m < rows)[:, None] & (n < N)[None, :]
    if residual_ptr is not None:
        y += tl.load(residual_ptr + place, mask=inside, other=0.0).to(tl.float32)
    tl.store(out_ptr + place, y, mask=inside)


def launch(
    x: Tensor, weight: Matrix, bias: Tensor | None = None, *, norm: Norm | None = None, activation: Activation = "",
    scale: Tensor | None = None, residual: Tensor | None = None, wide: bool = False,
) -> Tensor:  # fmt: skip
    (rows, depth), columns = x.shape, weight.shape[0]
    gpu = hardware.device_info(x.device)
    # Unpacking takes every register on offer. This many, and no more weights, let two programs share a multiprocessor.
    registers = {"maxnreg": 128} if rows == 1 and isinstance(weight, Packed) else {}
    if rows == 1:
        config = vector_config(gpu, "linear", weight, columns, depth, most_weights=32_768)
    elif wide:  # cuBLAS would round the logits to x's type
        config = matrix_config(gpu, tuned_as("logits", weight), (rows, columns, depth), x.element_size())
    else:
        tall = PACKED_LIBRARY_ROWS if isinstance(weight, Packed) else LIBRARY_ROWS
        config = matrix_config(gpu, tuned_as("linear", weight), (rows, columns, depth), x.element_size(), 1, tall)
    if norm is not None and (config.library or rows > 32):  # scaling x in registers would stall the matrix units
        x, norm = norms.launch(x, norm), None
    if config.library:
        return reference(x, packed.launch(weight, x.dtype), bias, activation=activation, scale=scale, residual=residual)
    width = columns // 2 if activation == "swiglu" else columns
    out = torch.empty((rows, width), dtype=torch.float32 if wide else x.dtype, device=x.device)
    gain, eps = (None, 0.0) if norm is None else (norm.gain, norm.eps)
    row_tiles, column_tiles = triton.cdiv(rows, config.m), triton.cdiv(columns, config.n)
    linear_kernel[(column_tiles, 1) if rows == 1 else (row_tiles, column_tiles)](
        x_ptr=x, x_stride=x.stride(0), **packed.arguments(weight), bias_ptr=bias, gain_ptr=gain, eps=eps,
        scale_ptr=scale, residual_ptr=residual, out_ptr=out, rows=rows, N=width, K=depth, ACTIVATION=activation,
        BLOCK_M=config.m, BLOCK_N=config.n, BLOCK_K=config.k, **config.options, **registers, **hardware.chained(gpu),
    )  # fmt: skip
    return out
