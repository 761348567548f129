"""Resampling for a call that is listening for the end of a turn."""

from __future__ import annotations

import numpy as np

from runtime.engine.handle import join_packets
from runtime.inputs.audio import Samples


class LowDelayResampler:
    """FFmpeg's resampler, which holds back 2 ms at most. `Resampler` works in blocks: up to 115 ms at 8 kHz."""

    def __init__(self, rate: int, target: int) -> None:
        self._rate, self._target = rate, target
        self._restart()

    def push(self, samples: Samples) -> Samples:
        import av

        frame = av.AudioFrame.from_ndarray(np.ascontiguousarray(samples)[None], "flt", "mono")
        frame.sample_rate = self._rate
        return join_packets([each.to_ndarray()[0] for each in self._filter.resample(frame)])

    def flush(self) -> Samples:
        """What it still holds. It then starts afresh."""
        rest = join_packets([each.to_ndarray()[0] for each in self._filter.resample(None)])
        self._restart()
        return rest

    def _restart(self) -> None:
        import av

        self._filter = av.AudioResampler("flt", "mono", self._target)
