"""The length that a file states for itself. FFmpeg would stop at a cut without a word."""

from __future__ import annotations

import io
import struct
from contextlib import suppress
from typing import BinaryIO

from runtime.errors import InputError
from runtime.inputs.cancellation import check_cancelled

_MATROSKA, _SEGMENT = b"\x1a\x45\xdf\xa3", b"\x18\x53\x80\x67"
_ASF, _ASF_PROPERTIES = b"\x30\x26\xb2\x75", b"\xa1\xdc\xab\x8c\x47\xa9\xcf\x11"
_FLV_SIZE = b"\x08filesize\x00"
_SLACK = 64  # some writers count a header twice


def check_whole(file: BinaryIO) -> None:
    """Refuse a file that ends before its headers say. It is left at its start."""
    size = file.seek(0, io.SEEK_END)
    with suppress(struct.error):  # too short for its header, which FFmpeg will say
        check_stated(size, _stated_size(file, size))
    file.seek(0)


def check_stated(size: int, stated: float) -> None:
    if stated > size:
        raise InputError(f"is truncated: it has {size:,} bytes, and its header needs {stated:,.0f}")


def _stated_size(file: BinaryIO, size: int) -> float:
    """0 where it states none."""
    head = _read(file, 0, 4096)
    if head[4:8] in (b"ftyp", b"styp", b"moov", b"mdat", b"wide", b"free"):
        return _end_of_boxes(file, size)
    if head.startswith(b"GIF8"):
        return _end_of_gif(file, size)
    if head.startswith(b"\x89PNG"):
        return _end_of_png(file, size)
    if head.startswith(_MATROSKA) and 0 < (at := head.find(_SEGMENT, 0, 128) + 4) < len(head):
        width = 9 - head[at].bit_length()
        unknown = (1 << 7 * width) - 1  # what a live recorder writes
        length = int.from_bytes(head[at : at + width], "big") & unknown
        return 0 if length == unknown else at + width + length
    stated = _size_field(head)
    return stated if stated > size + _SLACK and not _is_placeholder(stated) else 0


def _size_field(head: bytes) -> float:
    def number(layout: str, at: int) -> float:
        return float(struct.unpack_from(layout, head, at)[0])

    magic = head[:4]
    if magic == b"RIFF":  # WAV, AVI and WebP
        return number("<I", 4)
    if magic in (b"FORM", b"RIFX"):  # AIFF and big-endian WAV
        return number(">I", 4)
    if magic in (b"RF64", b"BW64"):
        return number("<q", 20)
    if magic == b"riff":  # Wave64
        return number("<q", 16)
    if magic == b".snd":
        return number(">I", 4) + number(">I", 8)
    if magic == b"caff":
        at = 8
        while head[at : at + 4] != b"data":
            at += 12 + int(number(">I", at + 8))
        return at + 12 + number(">q", at + 4)
    if magic == _ASF and _ASF_PROPERTIES in head:
        return number("<q", head.index(_ASF_PROPERTIES) + 40)
    if magic == b"FLV\x01" and _FLV_SIZE in head:
        return number(">d", head.index(_FLV_SIZE) + len(_FLV_SIZE))
    return 0


def _is_placeholder(size: float) -> bool:
    """A writer to a pipe cannot go back, so it leaves a huge size or a large round one, give or take its header."""
    return size >= 0x7F00_0000 or any(size > unit / 2 and (size + 4096) % unit < 8192 for unit in (10**8, 1 << 28))


def _end_of_boxes(file: BinaryIO, size: int) -> int:
    at = 0
    while at + 8 <= size:
        length, kind = struct.unpack(">I4s", _read(file, at, 8))
        if length == 1:
            (length,) = struct.unpack(">Q", file.read(8))
        if length < 8:  # it runs to the end, wherever that is
            break
        at += length
        if at > size and kind in (b"moov", b"moof", b"mdat"):  # other bytes may be anything that was appended
            return int(at)
    return 0


def _end_of_png(file: BinaryIO, size: int) -> int:
    at, kind = 8, b""
    while kind != b"IEND" and at + 8 <= size:
        length, kind = struct.unpack(">I4s", _read(file, at, 8))
        at += 12 + length
    return 0 if kind == b"IEND" else at + 12


def _end_of_gif(file: BinaryIO, size: int) -> int:
    """A GIF has no total, but each of its blocks has a length."""

    def palette(flags: int) -> int:
        return 6 << (flags & 7) if flags & 0x80 else 0

    def byte(at: int) -> int:
        return int.from_bytes(_read(file, at, 1))

    at = 13 + palette(byte(10))
    while at < size and (kind := byte(at)) in b",!":  # an image or an extension
        at += 11 + palette(byte(at + 9)) if kind == ord(",") else 2
        while length := byte(at):
            at += 1 + length
        at += 1
    return at


def _read(file: BinaryIO, at: int, count: int) -> bytes:
    check_cancelled()
    file.seek(at)
    return file.read(count)
