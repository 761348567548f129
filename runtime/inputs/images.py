"""Images as upright uint8 RGB, and the one resize that images and video frames go through."""

from __future__ import annotations

import io
import math
import re
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, BinaryIO

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

from runtime.errors import InputError
from runtime.inputs import decoder_process
from runtime.inputs.cache import content_key
from runtime.inputs.cancellation import check_cancelled
from runtime.inputs.colour import Coding, flattened
from runtime.inputs.memory import ROOM
from runtime.inputs.sizing import Size

Pixels = NDArray[np.uint8]

# Not all that Pillow knows: it hands some formats to outside programs.
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "PPM", "ICO", "JPEG2000")
_HEIC_BRANDS = (b"ftypheic", b"ftypheix", b"ftyphevc", b"ftypheim", b"ftypheis", b"ftypmif1", b"ftypmsf1")
_QUARTER_TURNS = (5, 6, 7, 8)  # EXIF orientations
_WHOLE_PIXELS = 1 << 21  # a larger picture is read in bands
_BAND_PIXELS = 1 << 17  # Pillow holds the GIL for a band at a time
_SEARCH_BYTES = 1 << 18
# Pillow decodes these formats with the GIL held. So many pixels take less time than starting a process does.
_MOST_WITH_THE_GIL = {"WEBP": 1 << 21, "JPEG2000": 1 << 19}
# Where these formats state their primaries and transfer, which Pillow does not read.
_CODE_POINTS = {
    "PNG": re.compile(rb"\0\0\0\x04cICP(.)(.)", re.DOTALL),
    "AVIF": re.compile(rb"colrnclx\0(.)\0(.)", re.DOTALL),
}


class ImageFile:
    """A file's bytes, a PIL image or a uint8 array [height, width, channels], measured and not yet decoded."""

    def __init__(self, source: bytes | Image.Image | Pixels, max_pixels: int) -> None:
        self._source = source
        with decoding():
            image = _open(source) if isinstance(source, bytes) else source
            height, width = (image.height, image.width) if isinstance(image, Image.Image) else image.shape[:2]
            check_pixels((height, width), max_pixels)
            turned = isinstance(image, Image.Image) and _lies_on_its_side(image, source)
        self.size: Size = (width, height) if turned else (height, width)

    def key(self) -> bytes:
        return content_key("picture", content=self._source if isinstance(self._source, bytes) else self.pixels())

    def pixels(self, size: Size | None = None) -> Pixels:
        """A new array, resized to `size` if that is given."""
        check_cancelled()
        size = size or self.size
        with ROOM.holding(math.prod(self.size)), decoding():
            # A resize goes along the rows first, so a band at a time gives the same pixels with no full-size copy.
            narrowed = np.empty((self.size[0], size[1], 3), np.uint8)
            top = 0
            for band in _bands(_loaded(self._source) if isinstance(self._source, bytes) else self._source):
                if len(band) == self.size[0]:
                    return np.ascontiguousarray(resize(band, size).numpy())
                narrowed[top : top + len(band)] = resize(band, (len(band), size[1])).numpy()
                top += len(band)
            return narrowed if size[0] == self.size[0] else np.ascontiguousarray(resize(narrowed, size).numpy())


def check_pixels(size: Size, max_pixels: int) -> None:
    if not 0 < size[0] * size[1] <= max_pixels:
        raise InputError(f"is {size[1]}x{size[0]}; a picture or frame may have 1 to {max_pixels:,} pixels")


def resize(pixels: Pixels, size: Size) -> torch.Tensor:
    """A new [height, width, 3] tensor. Bicubic and antialiased on uint8, which is what the processor does."""
    frame = torch.from_numpy(np.require(pixels, requirements=("C", "W")))[None].permute(0, 3, 1, 2)
    return torch.nn.functional.interpolate(frame, size, mode="bicubic", antialias=True)[0].permute(1, 2, 0)


def from_array(array: NDArray[Any], leading: int) -> Pixels:
    """uint8 [..., height, width, channels], from grey, RGB or RGBA with channels first or last."""
    if array.ndim == leading + 2:
        array = array[..., None]
    if array.ndim == leading + 3 and array.shape[-1] not in (1, 3, 4):
        array = np.moveaxis(array, leading, -1)
    if array.ndim != leading + 3 or array.shape[-1] not in (1, 3, 4) or not array.size:
        raise InputError(f"the array must be [{'frames, ' * leading}height, width, channels], with 1, 3 or 4 channels")
    if array.dtype == np.uint8:
        return array
    if array.dtype.kind == "u" and array.itemsize == 2:
        return np.asarray(array >> 8, np.uint8)
    if array.dtype.kind not in "biuf" or not 0 <= array.min() <= array.max() <= 255:
        raise InputError("pixels must be uint8, uint16, or numbers from 0 to 1 or from 0 to 255")
    scale = 255 if array.dtype.kind in "bf" and array.max() <= 1 else 1
    return np.asarray(np.rint(array * scale), dtype=np.uint8)


@contextmanager
def decoding() -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except UnidentifiedImageError:
        raise InputError(f"is not a picture in a known format ({', '.join(_FORMATS)}, HEIC)") from None
    except Image.DecompressionBombError as error:
        raise InputError(f"has too many pixels: {error}") from None
    except (OSError, ValueError, SyntaxError, EOFError, RuntimeError, struct.error) as error:
        raise InputError(f"the picture is damaged or truncated: {error}") from None


def identify(file: BinaryIO) -> Image.Image:
    """Reads the header of a file that is at its start."""
    Image.init()
    formats = [name for name in _FORMATS if name in Image.OPEN]
    if file.read(12)[4:] in _HEIC_BRANDS:
        import pi_heif

        pi_heif.register_heif_opener()
        formats.append("HEIF")
    return Image.open(file, formats=formats)


def _open(data: bytes) -> Image.Image:
    image = identify(io.BufferedReader(io.BytesIO(data)))  # Pillow would copy all of a bare BytesIO to measure it
    if image.format in _CODE_POINTS and (found := _CODE_POINTS[image.format].search(data, 0, 4096)):
        image.info["nclx_profile"] = {"color_primaries": ord(found[1]), "transfer_characteristics": ord(found[2])}
    return image


def _loaded(data: bytes) -> Image.Image:
    image = _open(data)
    if math.prod(image.size) > _MOST_WITH_THE_GIL.get(str(image.format), math.inf):
        return decoder_process.decoded(data, image, check_cancelled)
    return image


def _holds(data: bytes, mark: bytes) -> bool:
    """`mark in data`, which would hold the GIL for a whole file."""
    starts = range(0, len(data), _SEARCH_BYTES)
    return any(data.find(mark, start, start + _SEARCH_BYTES + len(mark)) >= 0 for start in starts)


def _lies_on_its_side(image: Image.Image, source: object) -> bool:
    if image.format == "TIFF":  # Pillow reports its upright size
        return False
    # PNG's own getexif decodes the pixels, in case the tag comes after them.
    untagged = image.format == "PNG" and isinstance(source, bytes) and not _holds(source, b"eXIf")
    exif = Image.Image.getexif(image) if untagged else image.getexif()
    return exif.get(ExifTags.Base.Orientation) in _QUARTER_TURNS


def _bands(image: Image.Image | Pixels) -> Iterator[Pixels]:
    """The upright image as sRGB, from the top down."""
    if not isinstance(image, Image.Image):
        if image.shape[-1] == 3:
            yield image
            return
        image = Image.fromarray(image[..., 0] if image.shape[-1] == 1 else image)
    image.load()
    profile, coding = image.info.get("icc_profile"), _coding(image)
    if image.getexif().get(ExifTags.Base.Orientation, 1) != 1:
        image = ImageOps.exif_transpose(image)
    if image.mode.startswith(("I", "F")):  # Pillow would clip deep grey to 255, not scale it
        deep = np.concatenate([np.asarray(band) for band in _strips(image)])
        yield from _bands(from_array(deep.astype(np.uint16) if image.mode == "I" and deep.max() > 255 else deep, 0))
        return
    yield from (np.array(flattened(band, profile, coding)) for band in _strips(image))


def _strips(image: Image.Image) -> Iterator[Image.Image]:
    rows = image.height if math.prod(image.size) <= _WHOLE_PIXELS else math.ceil(_BAND_PIXELS / image.width)
    for top in range(0, image.height, rows):
        check_cancelled()
        yield image if rows >= image.height else image.crop((0, top, image.width, min(top + rows, image.height)))


def _coding(image: Image.Image) -> Coding:
    """Some files have code points in place of a profile. `_open` or pi-heif has put them here."""
    stated = image.info.get("nclx_profile") or {}
    return Coding(stated.get("color_primaries", 1), stated.get("transfer_characteristics", 1))
