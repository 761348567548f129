"""Dictates what the Thinker draws, and notes what the Talker is fed."""

import threading

from bench.support.waiting import eventually
from runtime._core import PlanField
from runtime.kernels.sampling import DRAWN

SPARE_IDS = range(304, 320)  # random:tiny gives these no meaning


class Script:
    def __init__(self, omni, monkeypatch):
        self.omni, self.tokens, self._fed = omni, [], []
        self._pieces = list(omni.tokenizer._pieces)
        self._sample, self._stages = omni._engine.model.ops.sample, omni._engine.runner
        monkeypatch.setattr(omni.tokenizer, "_pieces", self._pieces)
        monkeypatch.setattr(omni._engine.model.ops, "sample", self._draw)

    def write(self, *chunks):
        """The Thinker's next reply, a token for each chunk. The tokens of single bytes are the tokenizer's own."""
        spare = iter(SPARE_IDS)
        self.tokens, self._fed = [], []
        for chunk in chunks:
            piece = chunk.encode() if isinstance(chunk, str) else chunk
            self.tokens.append(self._pieces.index(piece) if piece in self._pieces[:256] else next(spare))
            self._pieces[self.tokens[-1]] = piece
        self.tokens.append(self.omni.config.tokens.im_end)

    @property
    def fed(self):
        """The text tokens that reached the Talker's steps, up to the mark that ends its text."""
        return self._fed[: self._fed.index(self.omni.config.tokens.tts_eos)]

    @property
    def said(self):
        return self.omni.tokenizer.decode(self.fed)

    def _draw(self, logits, draws, *rest):
        config = self.omni.config
        if logits.shape[1] == config.speech.talker_vocab:
            if not (draws.marks[draws.slots[0]] // DRAWN).any():  # a new request
                self._fed.clear()
            self._fed.append(int(self._stages.buffers.column(PlanField.TEXT, 1)))
        elif logits.shape[1] == config.vocab and self.tokens:
            for row, slot in zip(logits, draws.slots, strict=True):
                drawn = int((draws.marks[slot] // DRAWN).sum())
                row[self.tokens[min(drawn, len(self.tokens) - 1)]] += 1000
        return self._sample(logits, draws, *rest)


def frames(count):
    """Options for exactly so much speech."""
    return {"min_audio_seconds": count * 0.08, "max_audio_seconds": count * 0.08}


def settles(omni):
    """Waits until no request is left, nor any thread that worked for one."""
    names = {"omni-reply", "omni-text", "omni-speech"}
    eventually(lambda: omni.health().running + omni.health().waiting == 0)
    eventually(lambda: not names & {thread.name for thread in threading.enumerate()})


def drawn_by_slot(omni):
    """How many tokens the Thinker drew for the last request in each slot."""
    return (omni._engine.runner.think.sampler.marks[: omni._engine.slots] // DRAWN).sum(1).tolist()
