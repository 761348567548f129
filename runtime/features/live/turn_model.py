"""Smart Turn v3, on the CPU: tells from a turn's sound whether the speaker has finished or only paused."""

from __future__ import annotations

import functools
import os
import threading
import warnings
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch

from runtime.features.voice_activity import SAMPLE_RATE, WINDOW
from runtime.inputs.audio import Samples
from runtime.models.config import AudioConfig
from runtime.models.mel import LogMel

VARIABLE = "OMNI_TURN_MODEL"
REPOSITORY, FILE = "pipecat-ai/smart-turn-v3", "smart-turn-v3.2-cpu.onnx"
_SAMPLES = 8 * SAMPLE_RATE  # it hears the end of a turn
_MEL_BINS = 80

_loading = threading.Lock()


class Eagerness(NamedTuple):
    """How readily a pause is taken for the end of a turn."""

    threshold: float  # of the model's probability that the speaker has finished
    limit: float  # seconds of silence that end the turn whatever the model says

    def is_ending(self, finished: float, *, hasty: bool) -> bool | None:
        """None for a hasty verdict that is nearer to the threshold than to either certainty."""
        if hasty and self.threshold / 2 < finished < (self.threshold + 1) / 2:
            return None
        return finished > self.threshold


EAGERNESS = {"low": Eagerness(0.8, 4.0), "medium": Eagerness(0.5, 2.0), "high": Eagerness(0.3, 1.2)}


class TurnModel:
    """The loaded model. Any number of threads may ask it at once; each takes one core, and not the GIL."""

    def __init__(self, path: str, audio: AudioConfig) -> None:
        import onnxruntime

        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        self._session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
        self._mel = LogMel(replace(audio, mel_bins=_MEL_BINS), torch.device("cpu"))
        self.finished([np.zeros(WINDOW, np.float32)])  # the first run is slow, and another model's file fails here

    def finished(self, pieces: Sequence[Samples]) -> float:
        """The probability that a turn is over, given its audio so far in pieces of at least a window."""
        samples = np.concatenate(pieces[-_SAMPLES // WINDOW :])[-_SAMPLES:]
        samples = np.pad(samples, (_SAMPLES - len(samples), 0))
        samples = (samples - samples.mean()) / np.sqrt(samples.var() + 1e-7)
        features = self._mel(torch.from_numpy(samples)).T[None].contiguous().numpy()
        return float(self._session.run(None, {"input_features": features})[0].item())


def load(audio: AudioConfig) -> TurnModel | None:
    """None if it cannot be had. A process tries once, and warns once."""
    with _loading:
        return _load(os.environ.get(VARIABLE, ""), audio)


@functools.cache
def _load(path: str, audio: AudioConfig) -> TurnModel | None:
    try:
        from huggingface_hub import hf_hub_download

        return TurnModel(os.path.expanduser(path) or hf_hub_download(REPOSITORY, FILE), audio)  # noqa: PTH111 (a Path is never empty)
    except Exception as error:  # noqa: BLE001 (onnxruntime's errors have no base of their own)
        problem = f"the turn model could not be loaded from {path or REPOSITORY}, so a timer ends turns"
        warnings.warn(f"{problem}. Set {VARIABLE} to a copy of {FILE}. The cause: {error}", stacklevel=1)
        return None
