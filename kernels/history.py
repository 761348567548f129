"""Streaming state of a causal convolution: the last input rows of each slot, and how kernels reach back into them.

Activations are channels last, [streams * frames * rate, channels]. Each slot has two tails: a packet reads one and
writes the other, so no program waits for another. Rows from before a stream's start read as zero, whatever the tail
holds, so a slot needs no clearing.
"""

from __future__ import annotations

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor


class Packets(NamedTuple):
    """The streams of one pass. Tensors are int32 [streams]."""

    slots: Tensor
    done: Tensor  # frames vocoded before
    counts: Tensor  # frames that are real; the rest is padding
    parity: Tensor  # the tail to read

    @property
    def pointers(self) -> dict[str, Tensor]:
        return {"slots_ptr": self.slots, "done_ptr": self.done, "counts_ptr": self.counts, "parity_ptr": self.parity}


class History(NamedTuple):
    """One convolution's streaming state, and where its rows lie on a stream's timeline."""

    tails: Tensor  # [slots, 2, reach, channels]
    rate: int  # rows a frame
    start: int  # rows at a stream's start that do not exist: transposed convolutions before this one trim them


def extend(x: Tensor, history: History, packets: Packets) -> Tensor:
    """The reference: [streams, reach + rows, channels], each stream behind its tail. Writes the next tails."""
    tails, rate, start = history
    reach = tails.shape[2]
    streams = []
    by_stream = x.view(packets.slots.shape[0], -1, x.shape[1]).unbind()
    for rows, slot, done, count, parity in zip(by_stream, *(part.tolist() for part in packets), strict=True):
        both = tails[slot].unbind()
        whole = torch.cat((both[parity], rows))
        if (missing := start + reach - done * rate) > 0:
            whole[:missing].zero_()
        both[1 - parity].copy_(whole.narrow(0, count * rate, reach))
        streams.append(whole)
    return torch.stack(streams)


@triton.jit
def stream_places(x_ptr, tails_ptr, slots_ptr, done_ptr, parity_ptr, stream, real, length, rate, start, reach, C):
    """For each lane's stream: row 0 of the packet, where that would be in the tail, and the first row that exists."""
    tail = 2 * tl.load(slots_ptr + stream, mask=real, other=0) + tl.load(parity_ptr + stream, mask=real, other=0)
    in_packet_ptrs, in_tail_ptrs = x_ptr + stream * length * C, tails_ptr + (tail + 1) * (reach * C)
    return in_packet_ptrs, in_tail_ptrs, start - tl.load(done_ptr + stream, mask=real, other=0) * rate


@triton.jit
def load_rows(in_packet_ptrs, in_tail_ptrs, first, time, real, channel, C):
    """Rows at `time`, counted from the packet's start; negative times reach into the tail."""
    row_ptrs = tl.where(time >= 0, in_packet_ptrs, in_tail_ptrs) + time * C
    ptrs = row_ptrs[:, None] + channel[None, :]
    return tl.load(ptrs, mask=(real & (time >= first))[:, None] & (channel < C)[None, :], other=0.0)


@triton.jit
def save_tails(
    x_ptr, tails_ptr, slots_ptr, done_ptr, counts_ptr, parity_ptr, streams, length, rate, start, row, channel, reach, C
):
    """Write a tile of the next tails, taken as [streams * reach, C]."""
    stream, back, real = row // reach, row % reach - reach, row < streams * reach
    in_packet_ptrs, in_tail_ptrs, first = stream_places(
        x_ptr, tails_ptr, slots_ptr, done_ptr, parity_ptr, stream, real, length, rate, start, reach, C
    )
    time = tl.load(counts_ptr + stream, mask=real, other=0) * rate + back
    kept = load_rows(in_packet_ptrs, in_tail_ptrs, first, time, real, channel, C)
    next_tail_ptrs = in_tail_ptrs + ((1 - 2 * tl.load(parity_ptr + stream, mask=real, other=0)) * reach + back) * C
    tl.store(next_tail_ptrs[:, None] + channel[None, :], kept, mask=real[:, None] & (channel < C)[None, :])
