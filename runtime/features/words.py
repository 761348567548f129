"""Text that arrives in pieces, cut again at places that depend on the text alone."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from runtime.errors import InputError
from runtime.inputs.tokenizer import WORD_BOUNDARY

LONGEST_WORD = 48


def words(pieces: Iterable[str]) -> Iterator[str]:
    """Each word, with the space before it, as soon as what follows shows that it is whole."""
    held = ""
    for piece in pieces:
        if not isinstance(piece, str):
            raise InputError(f"text to speak must come as strings, not as a {type(piece).__name__}")
        held, start = held + piece, 0
        while True:
            found = WORD_BOUNDARY.search(held, start + 1, start + LONGEST_WORD + 1)
            if not found and len(held) <= start + LONGEST_WORD:
                break
            end = found.start() if found else start + LONGEST_WORD
            yield held[start:end]
            start = end
        held = held[start:]
    if held:
        yield held
