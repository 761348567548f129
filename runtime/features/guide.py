"""Steers a reply so that it keeps to its constraint.

Reasoning, and text before a call that the model chooses to make, run free at the engine's full pace until their closing
token. From there each token waits for its mask.
"""

from __future__ import annotations

import numpy as np

from runtime._core import Steering
from runtime.errors import EngineError, InputError
from runtime.features.parser import CALL, CALL_END, THINK, THINK_END
from runtime.inputs.constraint import Constraint, summary
from runtime.inputs.tokenizer import Tokenizer
from runtime.models.config import Config


class Guide:
    """One reply's place in its grammar. `first` goes with the task, and `after` then gets every token but an end."""

    def __init__(
        self, constraint: Constraint, tokenizer: Tokenizer, config: Config, prompt_end: str, *, spoken: bool
    ) -> None:
        """Compiles the grammar, or raises InputError."""
        self._constraint, self._tokenizer, self._config = constraint, tokenizer, config
        self._text = bytearray()  # of the free stretch
        self._awaited: str | None = None  # the tag that ends that stretch
        self._opened = prompt_end.endswith(THINK)
        # The checkpoints that reason have no Talker, and open the block themselves.
        [think, *more] = tokenizer.tag(THINK)
        may_open = not (config.speech or more or self._opened or prompt_end.endswith(THINK_END))
        self._think = think if may_open and constraint.forced else None

        grammars = tokenizer.grammars
        tags = grammars.terminal(CALL), grammars.terminal(CALL_END)
        grammar = constraint.grammar(*tags, spoken=spoken, reasons=may_open or self._opened)
        self._matcher = grammars.matcher(grammar, constraint.cache_salt, config.vocab, config.tokens.im_end)
        mask = self._mask()
        if not constraint.forced:
            self.first = self._free_until(CALL)
        elif self._opened:
            self.first = self._free_until(THINK_END)
        else:
            self.first = Steering(mask=mask if self._think is None else _with_bit(mask, self._think, allowed=True))

    def after(self, token: int) -> Steering | None:
        """The next Steering, if the last has lapsed at this token."""
        think, self._think = self._think, None
        if token == think:
            return self._free_until(THINK_END)
        if self._awaited:
            return self._after_free(token, self._awaited)
        self._matcher.consume_token(token)
        return Steering(mask=self._mask())

    def _after_free(self, token: int, tag: str) -> Steering | None:
        piece, spelling, ids = self._tokenizer.piece(token), tag.encode(), self._tokenizer.tag(tag)
        self._text += piece
        found = spelling in self._text[1 - len(spelling) - len(piece) :] and not (tag == CALL and self._reasoning())
        if token != ids[-1]:
            if found:  # the Thinker has not stopped, so what follows would be unchecked
                raise EngineError(f"the model spelled {tag} in pieces, so its reply cannot be kept to the schema")
            return None
        if not found:
            return self._free_until(tag)
        self._awaited = None
        if tag == CALL:
            self._matcher.consume_tokens(ids)
        return Steering(mask=self._mask())

    def _reasoning(self) -> bool:
        began = self._opened or self._text.lstrip().startswith(THINK.encode())
        return began and THINK_END.encode() not in self._text

    def _free_until(self, tag: str) -> Steering:
        self._awaited = tag
        until = self._tokenizer.tag(tag)[-1]
        if tag == CALL:
            return Steering(until=until)
        everything = np.packbits(np.ones(self._config.vocab, bool), bitorder="little").tobytes()
        return Steering(mask=_with_bit(everything, self._config.tokens.im_end, allowed=False), until=until)

    def _mask(self) -> bytes:
        mask = self._matcher.compute_bitmask()
        if self._matcher.is_error():
            problem = summary(self._matcher.get_error())
            raise InputError(f"{self._constraint.keyword} cannot be honoured: {problem}")
        return mask[: -(-self._config.vocab // 8)]  # llguidance may keep a word to spare


def _with_bit(mask: bytes, token: int, *, allowed: bool) -> bytes:
    bits = np.unpackbits(np.frombuffer(mask, np.uint8), bitorder="little")
    bits[token] = allowed
    return np.packbits(bits, bitorder="little").tobytes()
