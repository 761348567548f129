"""The two device buffers by which the core and the steps talk: each step's plan, and its results."""

from __future__ import annotations

import torch
from torch import Tensor

from runtime._core import MAX_CHUNKS, EngineLimits, PlanField


class StepBuffers:
    """Every graph reads `plan` and writes `results`, which the core copies before and after it. See csrc/step.h."""

    def __init__(self, limits: EngineLimits, device: torch.device) -> None:
        self.plan = torch.zeros(limits.plan_words, dtype=torch.int32, device=device)
        self.results = torch.zeros(limits.result_words, dtype=torch.int32, device=device)
        fields, self.codes = self.plan.tensor_split([int(PlanField.END) * limits.columns])
        self.masks = self.codes[: limits.slots * limits.mask_words].view(limits.slots, limits.mask_words)
        self._fields = fields.view(-1, limits.columns).unbind()

    def column(self, field: PlanField, rows: int, *, with_chunks: bool = False) -> Tensor:
        """One field of the decode rows, after that of the prefill chunks if asked for."""
        return self._fields[field][0 if with_chunks else MAX_CHUNKS : MAX_CHUNKS + rows]

    def result_rows(self, rows: int, words: int) -> Tensor:
        return self.results[: rows * words].view(rows, words)
