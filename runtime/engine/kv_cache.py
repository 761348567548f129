"""The paged KV cache of the Thinker or the Talker. The core's PagePool decides which request holds which page."""

from __future__ import annotations

import torch

from runtime._core import EngineLimits, PlanField
from runtime.engine.buffers import StepBuffers
from runtime.engine.prefix_cache import Ints
from runtime.kernels.attention import PAGE_SIZE
from runtime.kernels.decode_attention import DecodeBatch
from runtime.kernels.rope import Rotation
from runtime.models.decoder import Decoder


def kv_slots_of(pages: Ints, indexes: Ints) -> Ints:
    """Where in the cache a sequence with these pages keeps these positions."""
    return pages[indexes // PAGE_SIZE] * PAGE_SIZE + indexes % PAGE_SIZE


class PagedKVCache:
    """Keys and values of every layer, and each slot's page table. Padding rows use the last slot and page 0."""

    def __init__(self, decoder: Decoder, pages: int, limits: EngineLimits) -> None:
        self.rotary = decoder.rotary
        self.layers = decoder.new_cache(pages + 1)  # [layers, 2, KV slots, KV heads, head dim]
        self.page_table = self.layers.new_zeros((limits.slots + 1, limits.table_width), dtype=torch.int32)
        self._arrivals = self.page_table.new_zeros(limits.slots * decoder.config.kv_heads)

    def by_page(self) -> torch.Tensor:
        """A view of [layers x 2, pages, the rest]."""
        layers, _, kv_slots, *_ = self.layers.shape
        return self.layers.view(2 * layers, kv_slots // PAGE_SIZE, -1)

    def decode_batch(self, buffers: StepBuffers, rows: int) -> tuple[DecodeBatch, Rotation]:
        """Enters each decode row's page in the table, and describes the rows for attention."""
        self.page_table.view(-1)[buffers.column(PlanField.TABLE_ENTRY, rows)] = buffers.column(PlanField.PAGE, rows)
        slots, starts = buffers.column(PlanField.SLOT, rows), buffers.column(PlanField.INDEX, rows)
        batch = DecodeBatch(self.page_table, slots, starts, arrivals=self._arrivals)
        return batch, self.rotary(buffers.column(PlanField.POSITION, rows).view(torch.float32))
