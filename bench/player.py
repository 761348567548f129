"""A simulated player, and so the one definition of first audio and of a gap for every runtime measured."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass
class Player:
    """Starts on the first packet, with no buffer of its own. Timestamps are on the caller's clock, in seconds."""

    asked: float
    first_audio: float | None = None  # after `asked`
    first_packet: float = 0.0  # its length
    speech: float = 0.0
    gaps: int = 0
    silence: float = 0.0  # the gaps' lengths together
    dry_at: float = 0.0

    def receive(self, now: float, seconds: float) -> None:
        if not seconds:
            return
        if self.first_audio is None:
            self.first_audio, self.first_packet, self.dry_at = now - self.asked, seconds, now
        if now > self.dry_at:
            self.gaps += 1
            self.silence += now - self.dry_at
        self.dry_at = max(self.dry_at, now) + seconds
        self.speech += seconds
