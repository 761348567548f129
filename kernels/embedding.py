"""The scaled sum of one table row from each codebook.

    out[row] = scale * sum over books b of table[offsets[b] + ids[row, b]]

A negative id adds nothing.
"""

from __future__ import annotations

import triton
import triton.language as tl
from torch import Tensor

from runtime.kernels import hardware
from runtime.kernels.hardware import await_inputs


def reference(table: Tensor, ids: Tensor, offsets: Tensor, scale: float = 1.0) -> Tensor:
    rows = table[ids.clamp(min=0) + offsets].float() * (ids >= 0)[..., None]
    return (rows.sum(1) * scale).to(table.dtype)


@triton.jit
def embedding_kernel(
    table,
    ids,
    offsets,
    scale,
    out,
    BOOKS: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    CHAINED: tl.constexpr,
):
    row, book = tl.program_id(0), tl.arange(0, triton.next_power_of_2(BOOKS))
    n = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    offset = tl.load(offsets + book, book < BOOKS, 0)
    await_inputs(CHAINED)
    code = tl.load(ids + row * BOOKS + book, book < BOOKS, -1)
    rows = tl.load(
        table + (offset + code)[:, None] * WIDTH + n[None, :], (code >= 0)[:, None] & (n < WIDTH)[None, :], 0.0
    )
    tl.store(out + row * WIDTH + n, tl.sum(rows.to(tl.float32), 0) * scale, n < WIDTH)


def launch(table: Tensor, ids: Tensor, offsets: Tensor, scale: float = 1.0) -> Tensor:
    (rows, books), width = ids.shape, table.shape[1]
    out = table.new_empty((rows, width))
    chained = hardware.chained(hardware.device_info(table.device))
    embedding_kernel[rows, triton.cdiv(width, 128)](table, ids, offsets, scale, out, books, width, 128, **chained)
    return out
