"""Reads a large JSON document a piece at a time. Parsers hold the GIL from the first byte to the last."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import Any

import pybase64
from pydantic_core import from_json

from runtime import Cancellation
from runtime.server.errors import ApiError

_Way = tuple[str, ...]

WHOLE_BYTES = 256 << 10  # about a millisecond's work
_PIECE_BYTES = 32 << 10  # a stream may wait for a piece each time that it takes the GIL

# Each costs a prompt a token or so.
_MAX_COMMAS, _MAX_CONTAINERS = 50_000, 16_000
WHOLE_VALUES = min(_MAX_COMMAS, _MAX_CONTAINERS)  # so many are within both
_MAX_BYTES_BETWEEN_STRINGS = 8 << 20
_MAX_NAME_CHARACTERS = 1 << 18
# More than a prompt may have. Text is copied, compared and echoed whole, and only files are handled in pieces.
_MAX_TEXT_CHARACTERS = 8_000_000
_FILE_FIELDS = {"audio", "audio_url", "input_audio", "image", "image_url", "video", "video_url"}
_FILE_FIELDS |= {"url", "path", "data", "file_data"}
_WAY_TO_FILES = {"messages", "input", "item", "response", "content", "output", *_FILE_FIELDS}
# Where the routes take a file's bytes in place of its base64, bare or in a data URI.
_WAY_TO_BASE64 = re.compile(r"audio|image|(item|response\.input)\.content\.audio|.*\.(input_audio\.data|file_data)")
_WAY_TO_DATA_URI = re.compile(r"(messages|input)\..*(?<!file_data)|(item|response\.input)\.content\.image_url")
_DATA_URI = re.compile(rb"data:(?!video/jpeg;)[\w/.+-]{0,256};base64,")  # that one is a list of frames
_REST_OF_CHARACTER = re.compile(rb"[\x80-\xbf]{1,3}")
_WHOLE_CHARACTERS = re.compile(rb'(?:[^"\\]++|\\u[dD][89abAB]..\\u....|\\u(?![dD][89abAB])....|\\[^u])*+', re.DOTALL)


def as_bytes(document: bytes | str) -> bytes:
    if isinstance(document, bytes):
        return document
    return b"".join([document[at : at + _PIECE_BYTES].encode() for at in range(0, len(document), _PIECE_BYTES)])


def most_values(document: bytes) -> int:
    """A bound on the values in its lists and objects. Commas and brackets in strings count too."""
    return document.count(b",") + _containers(document)


def _containers(text: bytes) -> int:
    return text.count(b"[") + text.count(b"{")


class Reader:
    """Reads one document. Its strings are first passed over, and each stands as its position in the outline left."""

    def __init__(self, document: bytes, cancellation: Cancellation) -> None:
        self.text_characters = 0  # in all strings but files
        self._document, self._cancellation = document, cancellation

    def read(self) -> object:
        """Raises ValueError for what is not JSON."""
        return self._filled(from_json(self._outline(), allow_inf_nan=False, cache_strings=False), ())

    def _outline(self) -> bytearray:
        document, outline = self._document, bytearray()
        position = commas = containers = strings = 0
        while position < len(document):
            quote = document.find(b'"', position, position + _PIECE_BYTES)
            between = document[position : position + _PIECE_BYTES if quote < 0 else quote]
            outline += between
            commas += between.count(b",")
            containers += _containers(between)
            if commas > _MAX_COMMAS or containers > _MAX_CONTAINERS:
                raise _too_large(f"over {_MAX_COMMAS:,} commas or {_MAX_CONTAINERS:,} opening brackets")
            if strings > 2 * (commas + containers) + 1:
                raise ValueError("a comma is missing")
            if len(outline) > _MAX_BYTES_BETWEEN_STRINGS:
                raise _too_large(f"over {_MAX_BYTES_BETWEEN_STRINGS:,} bytes outside its strings")
            position += len(between)
            if quote >= 0:
                strings += 1
                outline += b'"%d"' % (quote + 1)
                position = self._closing_quote(quote + 1) + 1
        return outline

    def _closing_quote(self, start: int) -> int:
        return max(end for _, end in self._pieces(start))

    def _pieces(self, start: int) -> Iterator[tuple[int, int]]:
        """The stretches of the string that opens at `start`."""
        while True:
            self._cancellation.check()
            yield start, (end := _piece_end(self._document, start))
            if self._document[end : end + 1] == b'"':
                return
            if end == start:
                raise ValueError("a string is unfinished, or has a bad escape")
            start = end

    def _filled(self, value: Any, way: _Way | None) -> object:
        """`way` has the fields that hold the value, and is None once they can lead to no file."""
        if isinstance(value, list):
            return [self._filled(inner, way) for inner in value]
        if isinstance(value, str):
            if way and way[-1] in _FILE_FIELDS:
                return self._decoded(int(value), ".".join(way)) or self._string(int(value), is_file=True)
            return self._string(int(value), is_file=False)
        if not isinstance(value, dict):
            return value
        filled = {}
        for start, inner in value.items():
            if len(name := self._string(int(start), is_file=False)) > _MAX_NAME_CHARACTERS:
                raise _too_large(f"a field whose name has over {_MAX_NAME_CHARACTERS:,} characters")
            filled[name] = self._filled(inner, (*way, name) if way is not None and name in _WAY_TO_FILES else None)
        return filled

    def _decoded(self, start: int, way: str) -> bytes | None:
        """A file in plain base64, as nearly all are, decoded in place and without the GIL."""
        if _WAY_TO_DATA_URI.fullmatch(way) and (header := _DATA_URI.match(self._document, start)):
            start = header.end()
        elif not _WAY_TO_BASE64.fullmatch(way):
            return None
        try:
            return pybase64.b64decode(memoryview(self._document)[start : self._closing_quote(start)], validate=True)
        except ValueError:  # whatever reads the string knows the other spellings, and what to say of a bad one
            return None

    def _string(self, opening: int, *, is_file: bool) -> str:
        text = ""
        for start, end in self._pieces(opening):
            piece: str = from_json(b'"%b"' % self._document[start:end], cache_strings=False)
            if not (is_file and piece.isascii() and text.isascii()):
                self._count(len(text) + len(piece) if is_file else len(piece))
                is_file = False  # one wide character has Python copy all the rest
            text += piece  # CPython grows it in place, where a join would copy all of it with the GIL held
        return text

    def _count(self, characters: int) -> None:
        self.text_characters += characters
        if self.text_characters > _MAX_TEXT_CHARACTERS:
            raise _too_large(f"over {_MAX_TEXT_CHARACTERS:,} characters of text, which is all but its media")


def _piece_end(document: bytes, start: int) -> int:
    """At the closing quote if that is near, and never inside an escape or a character."""
    end = min(start + _PIECE_BYTES, len(document))
    if rest := _REST_OF_CHARACTER.match(document, end):
        end = rest.end()
    quote = document.find(b'"', start, end)
    plain_end = end if quote < 0 else quote
    if document.find(b"\\", start, plain_end) < 0:
        return plain_end
    found = _WHOLE_CHARACTERS.match(document, start, end)
    return found.end() if found else start


def _too_large(problem: str) -> ApiError:
    return ApiError(413, f"the JSON is too large: it has {problem}", "body_too_large")
