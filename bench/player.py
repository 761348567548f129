"""A simulated player, and so the one definition of first audio and of a gap for every runtime measured."""

from __future__ import annotations

from dataclasses import dataclass, field

from runtime._core import PlaybackClock


@dataclass
class Player:
    """Starts on the first packet, with no buffer of its own. Timestamps are on the caller's clock, in seconds."""

    asked: float
    first_audio: float | None = None  # after `asked`
    first_packet: float = 0.0  # its length
    gaps: int = 0
    dry_at: float = 0.0
    _clock: PlaybackClock = field(default_factory=PlaybackClock)

    @property
    def speech(self) -> float:
        return self._clock.received

    @property
    def silence(self) -> float:
        """The gaps' lengths together."""
        return self._clock.gaps

    def receive(self, now: float, seconds: float) -> None:
        if not seconds:
            return
        if self.first_audio is None:
            self.first_audio, self.first_packet = now - self.asked, seconds
        elif now > self.dry_at:
            self.gaps += 1
        self._clock.add(seconds, now)
        self.dry_at = now + self._clock.in_hand(now)
