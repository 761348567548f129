"""Colours as a screen shows them: sRGB, over white."""

from __future__ import annotations

import functools
import io
import itertools
from fractions import Fraction
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageCms, ImageFilter

# Code points of ITU-T H.273, which video, HEIC, AVIF and PNG share.
_HDR_TRANSFERS = (16, 18)  # PQ and HLG
_WIDE_PRIMARIES = (9, 11, 12)  # BT.2020, DCI-P3 and Display P3
_SAME_LEVELS = 2  # the many profiles that stand for sRGB differ by their rounding
_LATTICE = 52  # points along each side of a table, which puts one at every fifth level


class Coding(NamedTuple):
    """What the numbers of a picture or frame mean, as H.273 code points."""

    primaries: int
    transfer: int

    @property
    def is_wide(self) -> bool:
        """Others are taken as they are, as the references take them."""
        return self.transfer in _HDR_TRANSFERS or self.primaries in _WIDE_PRIMARIES


def flattened(image: Image.Image, profile: bytes | None, coding: Coding) -> Image.Image:
    """RGB, converted from the ICC `profile` or else from `coding`, and laid over white."""
    alpha = None
    if image.has_transparency_data:
        image = image.convert("LA" if image.mode in ("L", "LA") else "RGBA")
        alpha = image.getchannel("A")
    mode = {"L": "L", "LA": "L", "CMYK": "CMYK"}.get(image.mode, "RGB")
    if profile and (transform := _to_srgb(profile, mode)):
        image = transform.apply(image.convert(mode))
    elif image.mode != "RGB":
        image = image.convert("RGB")
    if not profile and coding.is_wide and (table := _to_bt709(coding)):
        image = image.filter(table)
    return image if alpha is None else Image.composite(image, Image.new("RGB", image.size, "white"), alpha)


@functools.lru_cache(64)
def _to_bt709(coding: Coding) -> ImageFilter.Color3DLUT | None:
    """FFmpeg's conversion, kept as a table, since its scaler takes seconds to start on one. None if it has none."""
    import av.filter

    blue, green, red = np.indices((_LATTICE,) * 3) * (0xFFFF // (_LATTICE - 1))
    lattice = np.stack((red, green, blue), axis=-1).astype(np.uint16).reshape(-1, _LATTICE, 3)
    frame = av.VideoFrame.from_ndarray(lattice, "rgb48le")
    frame.color_primaries, frame.color_trc = coding
    graph = av.filter.Graph()
    source = graph.add_buffer(frame, time_base=Fraction(1))
    scale = graph.add("scale", out_transfer="bt709", out_primaries="bt709")
    graph.link_nodes(source, scale, graph.add("format", "rgb48le"), graph.add("buffersink")).configure()
    try:
        graph.vpush(frame)
        table = graph.vpull().to_ndarray().astype(np.float32) / 0xFFFF
    except av.FFmpegError:
        return None
    return ImageFilter.Color3DLUT(_LATTICE, table.ravel())


@functools.lru_cache(4)
def _to_srgb(profile: bytes, mode: str) -> ImageCms.ImageCmsTransform | None:
    """None for a profile that changes nothing, and for one that is broken or does not fit, which viewers ignore."""
    try:
        transform = ImageCms.buildTransform(io.BytesIO(profile), ImageCms.createProfile("sRGB"), mode, "RGB")
    except ImageCms.PyCMSError:
        return None
    levels = bytes(itertools.chain(*itertools.product(range(0, 256, 51), repeat=len(mode))))
    probe = Image.frombytes(mode, (len(levels) // len(mode), 1), levels)
    change = np.asarray(transform.apply(probe), int) - np.asarray(probe.convert("RGB"))
    return transform if np.abs(change).max() > _SAME_LEVELS else None
