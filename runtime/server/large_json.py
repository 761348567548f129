"""Reads a large JSON document a piece at a time. Parsers hold the GIL from the first byte to the last."""

from __future__ import annotations

import re
from typing import Any

from pydantic_core import from_json

from runtime import Cancellation, RequestCancelledError
from runtime.server.errors import ApiError

PIECE_BYTES = 256 << 10  # about a millisecond's work

# Each costs a prompt a token or so, and is checked on the event loop.
_MAX_COMMAS, _MAX_CONTAINERS = 50_000, 16_000
_MAX_BYTES_BETWEEN_STRINGS = 8 << 20
_MAX_TEXT_CHARACTERS = 8_000_000  # more than a prompt may have; a file in base64 is ASCII
_REST_OF_CHARACTER = re.compile(rb"[\x80-\xbf]{1,3}")
_WHOLE_CHARACTERS = re.compile(rb'(?:[^"\\]++|\\u[dD][89abAB]..\\u....|\\u(?![dD][89abAB])....|\\[^u])*+', re.DOTALL)


def is_large(document: bytes) -> bool:
    """Whether it needs `parse`, for its length or for the limits."""
    return len(document) > PIECE_BYTES or document.count(b",") > _MAX_COMMAS or _containers(document) > _MAX_CONTAINERS


def _containers(text: bytes) -> int:
    return text.count(b"[") + text.count(b"{")


def parse(document: bytes, cancellation: Cancellation) -> object:
    """Each string is read by itself, and stands as its number in the outline that is left. Raises ValueError."""
    strings: list[str] = []
    outline = bytearray()
    position = commas = containers = 0
    while position < len(document):
        quote = document.find(b'"', position, position + PIECE_BYTES)
        between = document[position : position + PIECE_BYTES if quote < 0 else quote]
        outline += between
        commas += between.count(b",")
        containers += _containers(between)
        if commas > _MAX_COMMAS or containers > _MAX_CONTAINERS:
            raise _too_large(f"over {_MAX_COMMAS:,} commas or {_MAX_CONTAINERS:,} opening brackets")
        if len(strings) > 2 * (commas + containers) + 1:
            raise ValueError("a comma is missing")
        if len(outline) > _MAX_BYTES_BETWEEN_STRINGS:
            raise _too_large(f"over {_MAX_BYTES_BETWEEN_STRINGS:,} bytes outside its strings")
        position += len(between)
        if quote >= 0:
            outline += b'"%d"' % len(strings)
            text, position = _string(document, quote + 1, cancellation)
            strings.append(text)
    return _filled(from_json(outline, allow_inf_nan=False, cache_strings=False), strings)


def _string(document: bytes, start: int, cancellation: Cancellation) -> tuple[str, int]:
    """The string that opens at `start`, and the position after its closing quote."""
    text = ""
    while True:  # Python 3.11 specialises the `+=` below in this kind of loop, and not in one with a condition
        if cancellation.cancelled:
            raise RequestCancelledError
        end = _piece_end(document, start)
        piece: str = from_json(b'"%b"' % document[start:end], cache_strings=False)
        if len(text) > _MAX_TEXT_CHARACTERS and not (piece.isascii() and text.isascii()):
            raise _too_large(f"a text of over {_MAX_TEXT_CHARACTERS:,} characters")
        text += piece  # CPython grows it in place, where a join would copy all of it with the GIL held
        if document[end : end + 1] == b'"':
            return text, end + 1
        if end == start:
            raise ValueError("a string is unfinished, or has a bad escape")
        start = end


def _piece_end(document: bytes, start: int) -> int:
    """At the closing quote if that is near, and never inside an escape or a character."""
    end = min(start + PIECE_BYTES, len(document))
    if rest := _REST_OF_CHARACTER.match(document, end):
        end = rest.end()
    quote = document.find(b'"', start, end)
    plain_end = end if quote < 0 else quote
    if document.find(b"\\", start, plain_end) < 0:
        return plain_end
    found = _WHOLE_CHARACTERS.match(document, start, end)
    return found.end() if found else start


def _filled(value: Any, strings: list[str]) -> object:
    if isinstance(value, dict):
        return {_name(strings[int(number)]): _filled(inner, strings) for number, inner in value.items()}
    if isinstance(value, list):
        return [_filled(inner, strings) for inner in value]
    return strings[int(value)] if isinstance(value, str) else value


def _name(text: str) -> str:
    if len(text) > PIECE_BYTES:
        raise _too_large(f"a field whose name has over {PIECE_BYTES:,} characters")
    return text


def _too_large(problem: str) -> ApiError:
    return ApiError(413, f"the JSON is too large: it has {problem}", "body_too_large")
