"""Code2Wav's stage: a packet of frames to samples, for several streams at once."""

from __future__ import annotations

import torch

from runtime._core import EngineLimits, PlanField
from runtime.engine.buffers import StepBuffers
from runtime.kernels.history import Packets
from runtime.models.code2wav import Code2Wav


class VocoderStage:
    """Code2Wav's streaming state and its step, which reads codes from the plan and writes samples to the results."""

    def __init__(self, code2wav: Code2Wav, limits: EngineLimits, buffers: StepBuffers) -> None:
        self.code2wav, self.buffers, self.codebooks = code2wav, buffers, limits.codebooks
        self.state = code2wav.new_state(limits.slots + 1, limits.packet_frames)

    def tensors(self) -> list[torch.Tensor]:
        return [self.state.cache, *(history.tails for history in self.state.histories)]

    def __call__(self, rows: int, frames: int) -> None:
        fields = PlanField.SLOT, PlanField.INDEX, PlanField.COUNT, PlanField.PARITY
        packets = Packets(*(self.buffers.column(field, rows) for field in fields))
        codes = self.buffers.codes[: rows * frames * self.codebooks].view(rows, frames, -1)
        samples = self.code2wav(codes, self.state, packets)
        self.buffers.result_rows(*samples.shape).view(torch.float32).copy_(samples)
