"""Block-window attention: rows attend to every row of their own block of `window`, and to no other.

A block is 8 s of audio for AuT and one frame pair for the vision encoder. qkv is [rows, 3 * heads * size], and the
result replaces its queries. Only the first `length` rows exist; that count is on the device, so one graph serves
shorter clips. A head size such as 72 is handled as 64 + 16, not padded to 128.
"""

from __future__ import annotations

import triton
import triton.language as tl
from torch import Tensor
from triton import cdiv, next_power_of_2

from runtime.kernels import hardware, library_attention, tuning
from runtime.kernels.attention import NO_SCORE, flash_configs, softmax_step
from runtime.kernels.hardware import await_inputs
from runtime.kernels.tuning import LaunchConfig


def reference(qkv: Tensor, heads: int, window: int, length: Tensor | None = None) -> None:
    _attend_blocks(qkv if length is None else qkv[: int(length)], heads, window)


def _attend_blocks(qkv: Tensor, heads: int, window: int, library: str = "") -> None:
    whole = qkv.shape[0] // window * window
    for part in (qkv[:whole], qkv[whole:]):
        if rows := min(window, part.shape[0]):
            q, k, v = part.view(-1, rows, 3, heads, qkv.shape[1] // (3 * heads)).unbind(2)
            if library:
                q.copy_(library_attention.attend(library, q, k, v, causal=False)[0])
            else:
                q.copy_(library_attention.reference(q, k, v, causal=False))


@triton.jit(do_not_specialize=["rows", "window"])
def window_attention_kernel(
    qkv_ptr, length_ptr, rows, window, HEADS: tl.constexpr, HEAD_DIM: tl.constexpr, MAIN: tl.constexpr,
    REST: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, CHAINED: tl.constexpr,
):  # fmt: skip
    HIDDEN_SIZE: tl.constexpr = HEADS * HEAD_DIM
    first = tl.program_id(2) * window
    top = first + tl.program_id(0) * BLOCK_M
    await_inputs(CHAINED)
    end = tl.minimum(first + window, rows if length_ptr is None else tl.load(length_ptr))
    if top >= end:
        return
    head_ptr, m = qkv_ptr + tl.program_id(1) * HEAD_DIM, (top + tl.arange(0, BLOCK_M))[:, None]
    d = tl.arange(0, MAIN)[None, :]
    q = tl.load(head_ptr + m * 3 * HIDDEN_SIZE + d, mask=(m < end) & (d < HEAD_DIM), other=0.0)
    out = tl.zeros((BLOCK_M, MAIN), tl.float32)
    if REST > 0:
        e = MAIN + tl.arange(0, REST)[None, :]
        q_rest = tl.load(head_ptr + m * 3 * HIDDEN_SIZE + e, mask=(m < end) & (e < HEAD_DIM), other=0.0)
        out_rest = tl.zeros((BLOCK_M, REST), tl.float32)
    peak, mass = tl.full((BLOCK_M,), NO_SCORE, tl.float32), tl.zeros((BLOCK_M,), tl.float32)
    for start in range(first, end, BLOCK_N):
        n = start + tl.arange(0, BLOCK_N)
        k_ptrs, real = head_ptr + n[:, None] * 3 * HIDDEN_SIZE + HIDDEN_SIZE, (n < end)[:, None]
        k = tl.load(k_ptrs + d, mask=real & (d < HEAD_DIM), other=0.0)
        scores = tl.dot(q, tl.trans(k), input_precision="ieee")
        if REST > 0:
            k_rest = tl.load(k_ptrs + e, mask=real & (e < HEAD_DIM), other=0.0)
            scores = tl.dot(q_rest, tl.trans(k_rest), scores, input_precision="ieee")
        scores = tl.where((n < end)[None, :], scores, float("-inf"))
        weights, decay, peak, mass = softmax_step(scores, peak, mass, HEAD_DIM)
        weights = weights.to(q.dtype)
        v = tl.load(k_ptrs + HIDDEN_SIZE + d, mask=real & (d < HEAD_DIM), other=0.0)
        out = tl.dot(weights, v, out * decay, input_precision="ieee")
        if REST > 0:
            v_rest = tl.load(k_ptrs + HIDDEN_SIZE + e, mask=real & (e < HEAD_DIM), other=0.0)
            out_rest = tl.dot(weights, v_rest, out_rest * decay, input_precision="ieee")
    tl.store(head_ptr + m * 3 * HIDDEN_SIZE + d, out / mass[:, None], mask=(m < end) & (d < HEAD_DIM))
    if REST > 0:
        tl.store(head_ptr + m * 3 * HIDDEN_SIZE + e, out_rest / mass[:, None], mask=(m < end) & (e < HEAD_DIM))


def launch(qkv: Tensor, heads: int, window: int, length: Tensor | None = None) -> None:
    gpu = hardware.device_info(qkv.device)
    rows, size = qkv.shape[0], qkv.shape[1] // (3 * heads)
    # Two regimes, so that start-up can compile both: a few small windows, or enough rows to fill the GPU.
    large = window > 256
    eager = length is None
    mode = " eager" if eager else ""
    key = f"window_attention {'large' if large else 'small'} {heads}x{size} b{qkv.element_size()}{mode}"

    def candidates() -> list[LaunchConfig]:
        ours = flash_configs(gpu, qkv.element_size(), crowded=large, paged=False)
        return ours + library_attention.candidates() if eager and large and qkv.element_size() == 2 else ours

    config = tuning.choose(gpu, key, candidates)
    if config.library:
        _attend_blocks(qkv, heads, window, config.library)
        return
    main = max(16, 1 << (size.bit_length() - 1))
    rest = max(16, next_power_of_2(size - main)) if size > main else 0
    window_attention_kernel[cdiv(min(window, rows), config.m), heads, cdiv(rows, window)](
        qkv_ptr=qkv, length_ptr=length, rows=rows, window=window, HEADS=heads, HEAD_DIM=size, MAIN=main, REST=rest,
        BLOCK_M=config.m, BLOCK_N=config.n, **config.options, **hardware.chained(gpu),
    )  # fmt: skip
