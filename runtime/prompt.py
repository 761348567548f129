"""What `inputs` hands to `engine`: one conversation as tokens, positions and media, all on the host."""

from __future__ import annotations

from dataclasses import dataclass, field

import numpy as np
import torch
from numpy.typing import NDArray

from runtime.errors import InputError
from runtime.models.config import Config

# For each model, the rows that the engine last made page keys from, and those keys.
Chains = dict[str, tuple[NDArray[np.int32], NDArray[np.int32]]]


@dataclass(frozen=True, eq=False)
class AudioInput:
    """A clip or a soundtrack, or the features of some whole blocks of one."""

    data: torch.Tensor  # float32: mono samples [n], or the processor's log-mel features [frames, bins]
    frames: int  # the whole clip's mel frames; samples hold at least one, that is `frames == n // hop >= 1`
    key: bytes  # 16 bytes that cover the whole content and every option that changed it


@dataclass(eq=False)
class EncoderOutput:
    """Where the encoder leaves its rows, on the device, for a prompt that is still to come."""

    rows: torch.Tensor | None = None
    wanted: bool = True

    def drop(self) -> None:
        self.wanted, self.rows = False, None


@dataclass(frozen=True, eq=False)
class VisualInput:
    """An image or a video's frames."""

    # uint8 RGB [frames, height, width, 3], contiguous, with one frame for an image,
    # or the processor's normalised float patches [t * h * w, 3 * patch_frames * patch * patch].
    data: torch.Tensor
    grid: tuple[int, int, int]  # t, h, w in patches
    key: bytes
    encoded: EncoderOutput | None = None  # for a single step of the grid


def require_vision(config: Config) -> None:
    if not config.sees:
        raise InputError("this model was loaded with enable_vision=False, so it takes no images or video")


@dataclass(frozen=True, eq=False)
class Span:
    """Where a medium's encoder rows go. A video with audio has two spans, whose rows interleave."""

    medium: AudioInput | VisualInput
    rows: NDArray[np.int64]  # ascending indexes into the prompt, one for each encoder row


@dataclass(frozen=True, eq=False)
class Positions:
    """Rotary positions of a sequence."""

    axes: NDArray[np.float32]  # [3, rows]: time, height, width
    following: float  # of the first generated row, on all axes; each later row adds one


@dataclass(frozen=True, eq=False)
class Prompt:
    """All that the engine needs of one conversation: its tokens, their positions, and the media still to encode."""

    token_ids: NDArray[np.int64]
    positions: Positions
    spans: tuple[Span, ...]  # in order of their first rows
    user_rows: NDArray[np.int64]  # ascending indexes of the user turns, which are the Talker's prompt
    talker_positions: Positions  # of those rows and the REPLY_START_ROWS after them
    reply_header: NDArray[np.int64] | None  # the ids of the closing "<|im_start|>assistant\n", if it ends so
    chains: Chains = field(default_factory=dict)  # shared by a conversation's prompts, so that each page is hashed once


# The Talker's prompt ends with these rows; only the last holds a generated token.
REPLY_START_ROWS = 9
