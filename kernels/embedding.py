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
    rows = table[ids.clamp(min=0) + offsets].float().masked_fill_((ids < 0)[..., None], 0)
    return (rows.sum(1) * scale).to(table.dtype)


@triton.jit
def embedding_kernel(
    table_ptr, ids_ptr, offsets_ptr, scale, out_ptr, BOOKS: tl.constexpr, HIDDEN_SIZE: tl.constexpr,
    BLOCK: tl.constexpr, CHAINED: tl.constexpr,
):  # fmt: skip
    row, book = tl.program_id(0), tl.arange(0, triton.next_power_of_2(BOOKS))
    n = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    offset = tl.load(offsets_ptr + book, mask=book < BOOKS, other=0)
    await_inputs(CHAINED)
    code = tl.load(ids_ptr + row * BOOKS + book, mask=book < BOOKS, other=-1)
    row_ptrs = table_ptr + (offset + code)[:, None] * HIDDEN_SIZE + n[None, :]
    rows = tl.load(row_ptrs, mask=(code >= 0)[:, None] & (n < HIDDEN_SIZE)[None, :], other=0.0)
    tl.store(out_ptr + row * HIDDEN_SIZE + n, tl.sum(rows.to(tl.float32), 0) * scale, mask=n < HIDDEN_SIZE)


def launch(table: Tensor, ids: Tensor, offsets: Tensor, scale: float = 1.0) -> Tensor:
    (rows, books), width = ids.shape, table.shape[1]
    out = table.new_empty((rows, width))
    chained = hardware.chained(hardware.device_info(table.device))
    embedding_kernel[rows, triton.cdiv(width, 128)](
        table_ptr=table, ids_ptr=ids, offsets_ptr=offsets, scale=scale, out_ptr=out, BOOKS=books, HIDDEN_SIZE=width,
        BLOCK=128, **chained,
    )  # fmt: skip
    return out
