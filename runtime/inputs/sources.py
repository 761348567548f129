"""The only place where a path or URL from a message is opened."""

from __future__ import annotations

import io
import os
import re
import string
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO
from urllib.parse import quote, unquote, unquote_to_bytes, urlsplit

from runtime.errors import InputError
from runtime.inputs.cancellation import check_cancelled

# Takes a path or URL and the most bytes that it may hold. Returns all of them or raises InputError.
Fetch = Callable[[str, int], bytes]

_TIMEOUT_SECONDS = 30
_MAX_LOCATION = 65_536
_DOWNLOAD_PIECE = 1 << 18  # a cancellation is seen between pieces
_TEXT_PIECE = 1 << 16  # a longer slice of a data URI would hold the GIL
# A type's parameters may hold commas, as in a browser's "video/webm;codecs=vp8,opus".
_BASE64_HEADER = re.compile(r"data:[^,;]{0,256}(;.{0,256}?)??; ?base64,", re.IGNORECASE)
_FRAMES_HEADER = "data:video/jpeg;base64,"  # vLLM's, before JPEG files with commas between them


@dataclass(frozen=True)
class Base64:
    """A file in base64, as a stretch of a string that may be too long to copy."""

    text: str
    start: int
    end: int


def fetch_any(location: str, limit: int) -> bytes:
    """Read whatever this process can. That suits a user's own program; a server needs a stricter `Fetch`."""
    try:
        if location.lower().startswith(("http://", "https://")):
            return _download(location, limit)
        if location.lower().startswith("file://"):
            # As written first: Qwen's examples put a bare path after the scheme.
            bare = location[len("file://") :]
            location = bare if Path(bare).exists() else unquote(urlsplit(location).path)
        elif "://" in location:
            raise OSError("only http, https, file and data URLs are supported")
        with Path(location).expanduser().open("rb") as file:
            return _drain(file, limit, os.fstat(file.fileno()).st_size)
    except InputError:
        raise
    except (OSError, ValueError, RuntimeError) as error:
        raise InputError(f"cannot be read: {getattr(error, 'strerror', None) or error}") from None


def fetch_within(
    *folders: str | os.PathLike[str], refusal: str = "is not a data URI, or a file in a folder that is allowed"
) -> Fetch:
    """A `Fetch` for strangers' messages. It reads absolute paths that lead to files in `folders`, and no URL."""
    allowed = [Path(folder).resolve() for folder in folders]

    def fetch(location: str, limit: int) -> bytes:
        if location.lower().startswith("file://"):
            location = unquote(location[len("file://") :].removeprefix("localhost"))
        if allowed and location.startswith("/") and "\0" not in location:
            with suppress(OSError, UnicodeError):
                # The file is pinned without being opened, so that no link can change between the check and the read.
                descriptor = os.open(location, os.O_PATH)
                try:
                    pinned = Path(f"/proc/self/fd/{descriptor}")
                    if pinned.is_file() and any(map(pinned.readlink().is_relative_to, allowed)):
                        return fetch_any(str(pinned), limit)
                finally:
                    os.close(descriptor)
        raise InputError(refusal)  # one answer for every case, or it would tell which files exist

    return fetch


def listed_frames(source: object, most: int) -> list[Base64] | None:
    """The frames of a video that is written as vLLM's clients write it. Past `most`, they are left joined."""
    if not (isinstance(source, str) and source.startswith(_FRAMES_HEADER)):
        return None
    frames: list[Base64] = []
    start = len(_FRAMES_HEADER)
    while len(frames) < most and (comma := source.find(",", start)) >= 0:
        frames.append(Base64(source, start, comma))
        start = comma + 1
    return [*frames, Base64(source, start, len(source))]


def read(source: object, fetch: Fetch, limit: int) -> bytes:
    """The bytes of a path, URL, data URI, buffer or binary file."""
    if isinstance(source, str) and source.startswith("data:"):
        data = _data_uri(source, limit)
    elif isinstance(source, Base64):
        data = _from_base64(source, limit)
    elif isinstance(source, str | os.PathLike):
        check_location(location := os.fspath(source))
        data = fetch(location, limit)
        if not isinstance(data, bytes):
            raise InputError(f"fetch must return bytes, not a {type(data).__name__}")
        _check_size(len(data), limit)
    elif isinstance(source, bytes | bytearray | memoryview):
        _check_size(memoryview(source).nbytes, limit)
        data = bytes(source)
    elif isinstance(source, io.BufferedIOBase | io.RawIOBase):
        if source.seekable():
            source.seek(0)  # a conversation is read again on every turn
        data = _drain(source, limit)
    else:
        raise InputError(f"a {type(source).__name__} cannot be used here: give a path, URL, data URI, bytes or array")
    if not data:
        raise InputError("is empty")
    return data


def open_local(source: object, fetch: Fetch) -> BinaryIO | None:
    """A plain file, left on disk. None for any other source, and whenever a stricter `fetch` must have its say."""
    if fetch is fetch_any and isinstance(source, str | os.PathLike):
        with suppress(OSError, ValueError, RuntimeError):  # `read` will tell why
            if (path := Path(source).expanduser()).is_file():
                return path.open("rb")
    return None


def check_location(location: str) -> None:
    if len(location) > _MAX_LOCATION:
        raise InputError(
            f'is over the {_MAX_LOCATION:,} characters of a path or URL; put "data:;base64," before base64'
        )


def _check_size(size: int, limit: int) -> None:
    if size > limit:
        raise InputError(f"is larger than the {limit:,} bytes left of the request's limit")


def _drain(file: io.BufferedIOBase | io.RawIOBase, limit: int, declared: int = 0, piece: int = sys.maxsize) -> bytes:
    _check_size(declared, limit)
    chunks, size = [], 0
    while chunk := file.read(min(max(declared - size, 1 << 16), piece)):
        check_cancelled()
        size += len(chunk)
        _check_size(size, limit)
        chunks.append(chunk)
    if size < declared:
        raise InputError(f"is truncated: {size:,} of {declared:,} bytes arrived")
    return b"".join(chunks)


def _download(url: str, limit: int) -> bytes:
    import http.client
    import urllib.request

    # As a browser sends it. What is already escaped stays as it is.
    parts = urlsplit(url)
    url = quote(parts._replace(netloc=parts.netloc.encode("idna").decode()).geturl(), string.punctuation)
    # Many hosts refuse urllib's own name.
    request = urllib.request.Request(url, headers={"User-Agent": "qwen3-omni-runtime"})
    try:
        with urllib.request.urlopen(request, timeout=_TIMEOUT_SECONDS) as response:
            return _drain(response, limit, response.length or 0, _DOWNLOAD_PIECE)
    except http.client.HTTPException as error:
        raise OSError(repr(error)) from None


def _data_uri(uri: str, limit: int) -> bytes:
    if header := _BASE64_HEADER.match(uri):
        return _from_base64(Base64(uri, header.end(), len(uri)), limit)
    start = uri.find(",") + 1 or len(uri)
    _check_size((len(uri) - start) * 3 // 4 - 2, limit)
    return b"".join(map(unquote_to_bytes, _pieces(uri, start, len(uri))))


def _from_base64(source: Base64, limit: int) -> bytes:
    import pybase64  # like the decoders, it is not needed for the GPU check

    _check_size((source.end - source.start) * 3 // 4 - 2, limit)
    decoded, held = [], ""  # what is held is short of a group of four
    try:
        for piece in _pieces(source.text, source.start, source.end):
            if not held:
                with suppress(ValueError):  # nearly all are in the standard form, which takes one pass
                    decoded.append(pybase64.b64decode(piece, validate=True))
                    continue
            held += "".join(unquote(piece).split()).replace("-", "+").replace("_", "/").rstrip("=")
            whole = len(held) - len(held) % 4
            decoded.append(pybase64.b64decode(held[:whole], validate=True))
            held = held[whole:]
        decoded.append(pybase64.b64decode(held + "=" * (-len(held) % 4), validate=True))
    except ValueError as error:
        raise InputError(f"is not valid base64: {error}") from None
    return b"".join(decoded)


def _pieces(text: str, start: int, end: int) -> Iterator[str]:
    """None of them ends inside a percent escape."""
    while start < end:
        check_cancelled()
        stop = min(start + _TEXT_PIECE, end)
        if stop < end and (escape := text.find("%", stop - 2, stop)) >= 0:
            stop = escape
        yield text[start:stop]
        start = stop
