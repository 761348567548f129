"""Whether a file is audio, an image or a video, by its content alone."""

from __future__ import annotations

import os
from contextlib import suppress
from pathlib import Path
from typing import Literal

from PIL import UnidentifiedImageError

from runtime.errors import InputError
from runtime.inputs import containers, images

_ANIMATIONS = ("GIF", "PNG", "WEBP")  # the further frames of other formats are pages or previews


def kind_of(path: Path) -> Literal["audio", "image", "video"]:
    """An animation is a video, and a song with a cover is audio. Raises InputError if the file is none of them."""
    try:
        file = os.fdopen(os.open(path, os.O_RDONLY), "rb")  # with no name, which FFmpeg would take as a hint
    except OSError as error:
        raise InputError(f"cannot be read: {error.strerror}") from None
    with file:
        if file.peek(12)[8:12] == b"WAVE":  # FFmpeg's probe costs twice what decoding a short clip does
            return "audio"
        with images.decoding(), suppress(UnidentifiedImageError):
            image = images.identify(file)
            return "video" if image.format in _ANIMATIONS and getattr(image, "is_animated", False) else "image"
        with containers.opened(file) as container:
            return "video" if containers.video_track(container) else "audio"
