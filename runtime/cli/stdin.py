"""Text on standard input: UTF-8, with or without a byte order mark, and with any system's line ends."""

from __future__ import annotations

import codecs
import io
import os
import sys
from collections.abc import Iterable, Iterator

from runtime.errors import InputError

_NOT_UTF8 = 'standard input is not UTF-8: save it so, and not as UTF-16 (Windows\' "Unicode") or in a code page'


def whole() -> str:
    _configure()
    return "".join(_checked(sys.stdin))


def lines(prompt: str) -> Iterator[str]:
    def typed() -> Iterator[str]:
        while True:
            try:
                yield input(prompt)
            except EOFError:
                return

    _configure()
    return _checked(typed())


def arriving() -> Iterator[str]:
    # Not through sys.stdin, which would wait for whole lines, and whose lock a thread must not hold at exit.
    def decoded() -> Iterator[str]:
        decoder = io.IncrementalNewlineDecoder(codecs.getincrementaldecoder("utf-8-sig")(), translate=True)
        while data := os.read(sys.stdin.fileno(), 1 << 16):
            yield decoder.decode(data)
        yield decoder.decode(b"", final=True)

    return _checked(decoded())


def _configure() -> None:
    """A terminal has an encoding of its own."""
    if isinstance(sys.stdin, io.TextIOWrapper) and not sys.stdin.isatty():
        sys.stdin.reconfigure(encoding="utf-8-sig", errors="strict", newline=None)


def _checked(pieces: Iterable[str]) -> Iterator[str]:
    try:
        for piece in pieces:
            if "\0" in piece:  # UTF-16 with no mark can be valid UTF-8
                raise InputError(_NOT_UTF8)
            yield piece
    except UnicodeDecodeError:
        raise InputError(_NOT_UTF8) from None
