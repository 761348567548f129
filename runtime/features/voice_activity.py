"""Silero's voice activity detector, on the CPU, for audio that arrives in pieces.

The weights are those of the silero-vad package. Its code is not imported: that sets torch to one thread for the whole
process, and runs a window at a time, where here all but the recurrence runs on a whole piece at once.
"""

from __future__ import annotations

import functools
import importlib.metadata

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from safetensors.torch import load_file
from torch import Tensor

SAMPLE_RATE = 16_000
WINDOW = 512  # samples, or 32 ms
_CONTEXT = 64  # samples before a window that it also sees


@functools.cache
def _model() -> tuple[dict[str, Tensor], torch.nn.LSTM]:
    path = importlib.metadata.distribution("silero-vad").locate_file("silero_vad/data/silero_vad_16k.safetensors")
    weights = load_file(str(path))
    width = weights["lstm_cell.weight_hh"].shape[1]
    memory = torch.nn.LSTM(width, width, device="meta")
    cell = {f"{name.partition('.')[2]}_l0": value for name, value in weights.items() if name.startswith("lstm_cell.")}
    memory.load_state_dict(cell, assign=True)
    return weights, memory.eval()


class VoiceDetector:
    """Scores one audio stream for speech. How the stream is cut into pieces changes only the rounding."""

    def __init__(self) -> None:
        self._held = np.zeros(_CONTEXT, np.float32)
        self._state: tuple[Tensor, Tensor] | None = None

    @torch.inference_mode()
    def push(self, samples: NDArray[np.float32]) -> NDArray[np.float32]:
        """Takes mono samples at SAMPLE_RATE, and gives the probability of speech in each window that they complete."""
        audio = np.concatenate((self._held, samples), dtype=np.float32)
        count = (len(audio) - _CONTEXT) // WINDOW
        self._held = audio[count * WINDOW :].copy()
        if count == 0:
            return np.zeros(0, np.float32)
        weights, memory = _model()
        windows = F.pad(torch.from_numpy(audio).unfold(0, _CONTEXT + WINDOW, WINDOW), (0, _CONTEXT), "reflect")
        basis = weights["stft_conv.weight"][:, 0]
        size = basis.shape[1]
        x = torch.hypot(*F.linear(windows.unfold(1, size, size // 2), basis).mT.chunk(2, 1))
        for layer, stride in enumerate((1, 2, 2, 1), start=1):
            x = F.conv1d(x, weights[f"conv{layer}.weight"], weights[f"conv{layer}.bias"], stride, padding=1).relu()
        x, self._state = memory(x[..., 0], self._state)
        return (
            F.linear(x.relu(), weights["final_conv.weight"][..., 0], weights["final_conv.bias"]).sigmoid()[:, 0].numpy()
        )
