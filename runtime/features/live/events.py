"""What a call tells, besides the events of its replies."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from runtime.features.transcribe.transcript import Transcript
from runtime.types import Event

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray


@dataclass(frozen=True)
class SpeechStarted:
    id: str  # that the turn will have in the history
    seconds: float  # where its sound begins, in all that was pushed


@dataclass(frozen=True)
class SpeechStopped:
    id: str
    seconds: float  # where its sound is cut


@dataclass(frozen=True, eq=False)
class TurnCommitted:
    id: str
    pieces: list[NDArray[np.float32]] = field(repr=False)

    @property
    def samples(self) -> NDArray[np.float32]:
        """Exactly what the model hears, at 16 kHz."""
        import numpy as np

        return np.concatenate(self.pieces)


@dataclass(frozen=True)
class TurnTranscribed:
    id: str
    transcript: Transcript


@dataclass(frozen=True)
class ReplyStarted:
    """The reply's own events follow, up to a Reply, an Interrupted or a Failed."""

    id: str
    head_start: float  # seconds for which it had been worked on; the Reply's timings count from then


@dataclass(frozen=True)
class Interrupted:
    """Stop playing this reply. Its Reply may have come already."""

    id: str
    seconds: float  # taken to have been heard
    text: str  # what the history keeps
    by_speech: bool


@dataclass(frozen=True)
class Failed:
    """A reply or a turn's transcript came to nothing. The call goes on."""

    id: str
    error: Exception


@dataclass(frozen=True)
class Trimmed:
    ids: tuple[str, ...]  # dropped from the history


CallEvent = (
    Event
    | SpeechStarted
    | SpeechStopped
    | TurnCommitted
    | TurnTranscribed
    | ReplyStarted
    | Interrupted
    | Failed
    | Trimmed
)
