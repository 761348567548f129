"""Whisper's log-mel features, computed on the device."""

from __future__ import annotations

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from runtime.models.config import AudioConfig

# The FFT only ever sees these numbers of frames, so that start-up can make every plan.
FFT_BATCHES = (128, 512, 1024, 4096)
DYNAMIC_RANGE = 8  # powers of ten from a clip's loudest level down to its floor

# Slaney's scale is linear up to 1 kHz and logarithmic above.
_KNEE_HZ, _KNEE_MEL, _LOG_STEP = 1000.0, 15.0, math.log(6.4) / 27


def _filters(config: AudioConfig) -> Tensor:
    """Triangles of equal area, [frequencies, bins]."""
    nyquist = config.sample_rate / 2
    mels = torch.linspace(
        0, _KNEE_MEL + math.log(nyquist / _KNEE_HZ) / _LOG_STEP, config.mel_bins + 2, dtype=torch.float64
    )
    corners = _KNEE_HZ * torch.where(mels < _KNEE_MEL, mels / _KNEE_MEL, ((mels - _KNEE_MEL) * _LOG_STEP).exp())
    low, centre, high = corners[:-2], corners[1:-1], corners[2:]
    hertz = torch.linspace(0, nyquist, config.fft_size // 2 + 1, dtype=torch.float64)[:, None]
    triangles = torch.minimum((hertz - low) / (centre - low), (high - hertz) / (high - centre)).clamp(min=0)
    return (triangles * 2 / (high - low)).float()


class LogMel:
    """Turns mono samples at the config's rate into AuT's input. It keeps nothing between calls."""

    def __init__(self, config: AudioConfig, device: torch.device) -> None:
        self.config = config
        self.window = torch.hann_window(config.fft_size).to(device)
        self.filters = _filters(config).repeat_interleave(2, 0).to(device)  # for real and imaginary parts alike

    def __call__(self, samples: Tensor) -> Tensor:
        """float32 [n] to [n // hop, bins]. The floor follows the loudest moment, so this takes a whole clip."""
        half = self.config.fft_size // 2
        level = self.levels(F.pad(samples[None], (half, half), "reflect")[0], len(samples) // self.config.hop)
        return features(level, level.max() - DYNAMIC_RANGE)

    def levels(self, samples: Tensor, count: int) -> Tensor:
        """The log power of `count` frames, [count, bins]. The samples begin half a window before the first."""
        size = self.config.fft_size
        frames = samples.unfold(0, size, self.config.hop)[:count]
        power = samples.new_empty((len(frames), self.config.mel_bins))
        for some, out in zip(frames.split(FFT_BATCHES[-1]), power.split(FFT_BATCHES[-1]), strict=True):
            # Zeros, since cuFFT may transform two rows as one complex row, and a stray NaN would spoil both.
            windowed = samples.new_zeros((next(n for n in FFT_BATCHES if n >= len(some)), size))
            torch.mul(some, self.window, out=windowed[: len(some)])
            spectrum = torch.view_as_real(torch.fft.rfft(windowed)[: len(some)])
            torch.mm(spectrum.square().flatten(1), self.filters, out=out)
        return power.clamp_(min=1e-10).log10_()


def features(level: Tensor, floor: Tensor | float) -> Tensor:
    return level.clamp(min=floor).div_(4).add_(1)
