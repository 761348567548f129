"""The inputs of a chunked prefill: the host worker stages them, and the captured pass reads them."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from runtime._core import MAX_CHUNKS, PrefillChunk
from runtime.engine.device import Stream
from runtime.engine.kv_cache import PagedKVCache, kv_slots_of
from runtime.engine.prefix_cache import Ints, PromptRows
from runtime.kernels.attention import PAGE_SIZE
from runtime.kernels.prefill_attention import EXTENT, LoneChunk, PrefillBatch
from runtime.kernels.rope import Rotation

_HEADER = 4 * MAX_CHUNKS  # each chunk's slot, cached positions, first row and rows
_COMMON_FIELDS = 4  # a row's KV slot and its three positions


class PrefillInputs:
    """One device buffer for the next pass. Each row also carries `fields` integers of its stage's choosing."""

    def __init__(self, kv_cache: PagedKVCache, fields: int, most_rows: int, stream: Stream) -> None:
        self._kv_cache = kv_cache
        self._stream = stream
        self._row_words = _COMMON_FIELDS + fields
        self.staged = torch.zeros(_HEADER + most_rows * self._row_words, dtype=torch.int32, device=stream.device)
        # What start-up warms with: enough cached pages for a library to meet every shape that it will be given.
        self._lone: LoneChunk | None = LoneChunk(
            np.arange(min(EXTENT, kv_cache.layers.shape[2]) // PAGE_SIZE, dtype=np.int32)
        )

    def stage(self, chunks: Sequence[tuple[PrefillChunk, PromptRows, Ints]], padded_rows: int) -> None:
        """Uploads each chunk's pages and its rows' own fields. Padding rows are all zero, which is the spare page."""
        staged = np.zeros(_HEADER + padded_rows * self._row_words, np.int32)
        header = staged[:_HEADER].reshape(MAX_CHUNKS, 4)
        body = staged[_HEADER:].reshape(padded_rows, -1)
        first = 0
        for index, (chunk, rows, fields) in enumerate(chunks):
            end = chunk.start + chunk.rows
            header[index] = chunk.slot, chunk.start, first, chunk.rows
            kv_slots = kv_slots_of(chunk.pages, np.arange(chunk.start, end, dtype=np.int32))
            positions = rows.positions_with(len(chunk.tokens))[chunk.start : end].view(np.int32)
            body[first : first + chunk.rows] = np.column_stack((kv_slots, positions, fields))
            self._stream.copy(self._kv_cache.page_table[chunk.slot, : len(chunk.pages)], torch.from_numpy(chunk.pages))
            first += chunk.rows
        self._stream.copy(self.staged[: len(staged)], torch.from_numpy(staged))
        first_chunk = chunks[0][0]
        self._lone = LoneChunk(first_chunk.pages[: first_chunk.start // PAGE_SIZE]) if len(chunks) == 1 else None

    def read(self, rows: int, *, eager: bool) -> tuple[tuple[PrefillBatch, Rotation], Tensor]:
        """The staged chunks, and their rows' own fields as [fields, rows]."""
        columns = self.staged[_HEADER : _HEADER + rows * self._row_words].view(rows, -1).T.contiguous()
        header = self.staged[:_HEADER].view(MAX_CHUNKS, 4)
        batch = PrefillBatch(self._kv_cache.page_table, header, columns[0], self._lone if eager else None)
        rotation = self._kv_cache.rotary(columns[1:_COMMON_FIELDS].view(torch.float32))
        return (batch, rotation), columns[_COMMON_FIELDS:]
