"""What the sampling kernel keeps for each slot."""

from __future__ import annotations

import numpy as np
import torch
from numpy.typing import ArrayLike

from runtime._core import PlanField
from runtime.engine.buffers import StepBuffers
from runtime.engine.device import Stream
from runtime.kernels.sampling import DRAWN, SamplingBatch, SamplingParams


class SamplerState:
    """Each slot's SamplingParams, and its marks: for every id, whether it is barred, ends the reply or was seen."""

    def __init__(self, vocab: int, slots: int, stream: Stream) -> None:
        self._stream = stream
        self.params = torch.tensor([SamplingParams()] * (slots + 1), device=stream.device)
        self.marks = torch.zeros((slots + 1, vocab), dtype=torch.int32, device=stream.device)

    def open(self, slot: int, params: SamplingParams, marks: dict[int, ArrayLike], drawn: ArrayLike) -> None:
        """Sets up a slot. `marks` gives the ids that carry each flag, and `drawn` those sampled in an earlier slot."""
        self._stream.copy(self.params[slot], torch.tensor(params, dtype=torch.float32))
        flags = np.zeros(self.marks.shape[1], np.int32)
        for flag, ids in marks.items():
            flags[np.asarray(ids, np.int64)] |= flag
        np.add.at(flags, np.asarray(drawn, np.int64), DRAWN)
        self._stream.copy(self.marks[slot], torch.from_numpy(flags))

    def batch(self, buffers: StepBuffers, rows: int, *, with_chunks: bool = False) -> SamplingBatch:
        fields = PlanField.SLOT, PlanField.KEY, PlanField.MAY_END
        columns = (buffers.column(field, rows, with_chunks=with_chunks) for field in fields)
        return SamplingBatch(self.params, self.marks, *columns)
