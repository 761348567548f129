"""A linear layer with its neighbours fused in.

    out = residual + scale * activation(rms_norm(x) @ weight.T + bias)

x is [rows, depth] and weight [columns, depth], plain or packed. Every other part is optional. With "swiglu" the weight
is [gate; up] and the output half as wide. `wide` keeps the output in float32, for logits. `varying` says that
the rows may be of any number: one launch config then serves them all, so that none compiles while serving.
"""

from __future__ import annotations

from dataclasses import replace
from typing import Literal

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from runtime.kernels import hardware, packed, prefetch, tiling, unpack
from runtime.kernels import norm as norms
from runtime.kernels.hardware import DeviceInfo, await_inputs
from runtime.kernels.matmul import gated_rows, project, project_row, swiglu
from runtime.kernels.norm import Norm
from runtime.kernels.packed import Matrix, Packed
from runtime.kernels.tiling import FOLDED_NORM_ROWS, Product, matrix_config, packed_bits, tuned_as, vector_config
from runtime.kernels.tuning import LaunchConfig

Activation = Literal["", "silu", "swiglu", "gelu", "gelu_tanh"]

# Up to this many rows a product waits for its weights, and our kernel keeps the chain of dependent launches whole.
LIBRARY_ROWS = 256
# cuBLAS needs a plain copy of a packed weight, which costs about as much as a product of a few hundred rows.
PACKED_LIBRARY_ROWS = 512
_VARYING_ROWS = 4096


def reference(
    x: Tensor, weight: Matrix, bias: Tensor | None = None, *, norm: Norm | None = None, activation: Activation = "",
    scale: Tensor | None = None, residual: Tensor | None = None, wide: bool = False, varying: bool = False,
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


@triton.jit(do_not_specialize=["rows", *prefetch.UNSPECIALISED])
def linear_kernel(
    x_ptr, x_stride, weight_ptr, scales_ptr, KIND: tl.constexpr, GROUP: tl.constexpr, bias_ptr, gain_ptr, eps,
    scale_ptr, residual_ptr, out_ptr, ahead_ptr, ahead_bytes, ahead_share, rows, N, depth, K: tl.constexpr,
    RAGGED: tl.constexpr, ACTIVATION: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr, CHAINED: tl.constexpr,
):  # fmt: skip
    # Neighbours share rows of x, which may be too large for the L2 cache.
    column_tile, row_tile = tl.program_id(0), tl.program_id(1)
    m = row_tile * BLOCK_M + tl.arange(0, BLOCK_M)
    if ACTIVATION == "swiglu":
        n = column_tile * (BLOCK_N // 2) + tl.arange(0, BLOCK_N // 2)
        w_rows, w_mask = gated_rows(column_tile, N, BLOCK_N)
    else:
        n = column_tile * BLOCK_N + tl.arange(0, BLOCK_N)
        w_rows, w_mask = n, n < N
    if BLOCK_M == 1:
        y = project_row(x_ptr, weight_ptr, scales_ptr, KIND, GROUP, w_rows, w_mask, gain_ptr, eps, K, BLOCK_K, CHAINED)
    else:
        prefetch.prefetch(ahead_ptr, ahead_bytes, ahead_share, row_tile * tl.num_programs(0) + column_tile)
        await_inputs(CHAINED)
        tl.assume(depth > 0)  # or the path around the loop can make the assembler serialise its `wgmma`
        y = project(
            x_ptr + m * x_stride, m < rows, weight_ptr, scales_ptr, KIND, GROUP, w_rows, w_mask, gain_ptr, eps,
            depth if K is None else K, BLOCK_K, RAGGED,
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
    scale: Tensor | None = None, residual: Tensor | None = None, wide: bool = False, varying: bool = False,
) -> Tensor:  # fmt: skip
    rows, (columns, depth) = x.shape[0], weight.shape
    gpu = hardware.device_info(x.device)
    # cuBLAS adds a bias, with GELU's tanh form if asked, or else a residual. Anything more is a pass over the output.
    fusable = (bias is None and not activation) if residual is not None else activation in ("", "gelu_tanh")
    config = _config(
        gpu, x, weight, normed=norm is not None, wide=wide, varying=varying, fusable=fusable and scale is None
    )
    if norm is not None and (config.library or config.m > FOLDED_NORM_ROWS):
        x, norm = norms.launch(x, norm), None
    if config.library:
        plain = unpack.launch(weight, x.dtype)
        if x.is_cuda and activation == "gelu_tanh" and bias is not None and scale is None and residual is None:
            return torch._addmm_activation(bias, x, plain.t(), use_gelu=True)  # on a CPU this GELU is the other form
        return reference(x, plain, bias, activation=activation, scale=scale, residual=residual)
    width = columns // 2 if activation == "swiglu" else columns
    out = torch.empty((rows, width), dtype=torch.float32 if wide else x.dtype, device=x.device)
    gain, eps = (None, 0.0) if norm is None else (norm.gain, norm.eps)
    grid = triton.cdiv(columns, config.n), triton.cdiv(rows, config.m)
    stored = weight.words if isinstance(weight, Packed) else weight
    # Unpacking takes every register on offer. This many, and no more weights, let two programs share a multiprocessor.
    registers = {"maxnreg": 128} if config.m == 1 and isinstance(weight, Packed) else tiling.headroom(gpu, config)
    # A loop over plain weights takes its depth as it runs, so that matrices of every size share its binary.
    fixed_depth = depth if config.m == 1 or isinstance(weight, Packed) else None
    linear_kernel[grid](
        x_ptr=x, x_stride=x.stride(0), **unpack.arguments(weight), bias_ptr=bias, gain_ptr=gain, eps=eps,
        scale_ptr=scale, residual_ptr=residual, out_ptr=out,
        **prefetch.arguments(gpu, stored if config.m > 1 else None, grid[0] * grid[1]), rows=rows, N=width,
        depth=depth, K=fixed_depth, RAGGED=depth % config.k != 0, ACTIVATION=activation, BLOCK_M=config.m,
        BLOCK_N=config.n, BLOCK_K=config.k, **config.options, **registers, **hardware.chained(gpu),
    )  # fmt: skip
    return out


def _config(
    gpu: DeviceInfo, x: Tensor, weight: Matrix, *, normed: bool, wide: bool, varying: bool, fusable: bool
) -> LaunchConfig:
    rows, (columns, depth) = _VARYING_ROWS if varying else x.shape[0], weight.shape
    if rows == 1:
        return vector_config(gpu, "linear", weight, columns, depth, most_weights=32_768)
    work = Product(rows, columns, depth, x.element_size(), packed_bits=packed_bits(weight), normed=normed)
    if wide:  # cuBLAS would round the logits to x's type
        return matrix_config(gpu, tuned_as("logits normed" if normed else "logits", weight), work)
    tall = rows > (PACKED_LIBRARY_ROWS if work.packed_bits else LIBRARY_ROWS)
    name = " ".join(word for word, holds in {"linear": True, "normed": normed, "fused": not fusable}.items() if holds)
    return matrix_config(
        gpu, tuned_as(name, weight), replace(work, cublas="default" if tall and fusable else "candidate")
    )
