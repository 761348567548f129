"""Decodes a picture in a process of its own, for the formats whose decoder holds the GIL from start to end.

That process runs this file alone, so it may import nothing of ours.
"""

from __future__ import annotations

import os
import subprocess
import sys
from collections.abc import Callable
from contextlib import suppress
from typing import BinaryIO

from PIL import ExifTags, Image

_POLL_SECONDS = 0.02


def decoded(data: bytes, header: Image.Image, check_cancelled: Callable[[], None]) -> Image.Image:
    """`header` is the file, opened. The result has its pixels and its metadata. Raises OSError for a damaged file."""
    command = [sys.executable, "-P", "-Wignore", __file__, str(header.format)]
    with _file_in_memory() as source, _file_in_memory() as pixels:
        source.write(data)
        source.seek(0)
        with subprocess.Popen(command, stdin=source, stdout=pixels, stderr=subprocess.PIPE, text=True) as process:
            try:
                while process.returncode is None:
                    check_cancelled()
                    with suppress(subprocess.TimeoutExpired):
                        _, errors = process.communicate(timeout=_POLL_SECONDS)
            finally:
                process.kill()
        if process.returncode:
            raise OSError(errors.strip().rpartition("\n")[2] or "its decoder was killed")
        image = Image.open(pixels, formats=["TIFF"])
        image.load()
    image.getexif()[ExifTags.Base.Orientation] = header.getexif().get(ExifTags.Base.Orientation, 1)
    image.info = header.info
    return image


def _file_in_memory() -> BinaryIO:
    return os.fdopen(os.memfd_create("picture"), "w+b")


if __name__ == "__main__":
    from PIL import Jpeg2KImagePlugin, TiffImagePlugin, WebPImagePlugin  # noqa: F401 (or Pillow would import all)

    with Image.open(sys.stdin.buffer, formats=sys.argv[1:]) as picture:
        picture.save(sys.stdout.buffer, "TIFF")  # uncompressed
