import io
import signal
import struct
import subprocess
import zlib

import numpy as np
import psutil
import pytest
import torch
from PIL import ExifTags, Image, ImageCms

from bench.support import media
from runtime.errors import InputError, RequestCancelledError
from runtime.inputs import images
from runtime.inputs.cancellation import Cancellation, watching
from runtime.inputs.options import Limits
from tests.inputs.asking import ask, count, decoded, part

SCENE = media.picture(64, 96)
GREY = SCENE[..., 0]

# How a camera stores the scene under each EXIF orientation.
STORED = {
    1: SCENE,
    2: SCENE[:, ::-1],
    3: SCENE[::-1, ::-1],
    4: SCENE[::-1],
    5: SCENE.swapaxes(0, 1),
    6: np.rot90(SCENE),
    7: SCENE[::-1, ::-1].swapaxes(0, 1),
    8: np.rot90(SCENE, -1),
}


def tagged(orientation):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    return exif


def shown(source, **options):
    (frame,) = decoded("image", source, **options)
    return frame


@pytest.mark.parametrize("orientation", STORED)
@pytest.mark.parametrize(("container", "bound"), [("JPEG", 4), ("PNG", 0), ("TIFF", 0), ("WEBP", 0)])
def test_exif_orientation_is_undone(orientation, container, bound):
    best = {"JPEG": {"quality": 100, "subsampling": 0}, "WEBP": {"lossless": True}}.get(container, {})
    data = media.picture_file(STORED[orientation], container, exif=tagged(orientation), **best)
    for source in data, Image.open(io.BytesIO(data)):
        assert np.abs(shown(source).astype(int) - SCENE).max() <= bound


@pytest.mark.parametrize(
    ("make", "expected"),
    [
        (lambda: media.picture_file(GREY), GREY[..., None]),
        (lambda: media.picture_file(Image.fromarray(GREY.astype(np.uint16) * 257)), GREY[..., None]),
        (lambda: media.picture_file(Image.fromarray(GREY.astype(np.uint16) * 257), "PPM"), GREY[..., None]),
        (lambda: media.picture_file(Image.fromarray(GREY / np.float32(255)), "TIFF"), GREY[..., None]),
        (lambda: media.picture_file(Image.fromarray(GREY > 128)), 255 * (GREY[..., None] > 128)),
        (lambda: media.picture_file(Image.fromarray(SCENE).convert("CMYK"), "TIFF"), SCENE),
        (lambda: media.picture_file(SCENE // 64 * 64, "GIF"), SCENE // 64 * 64),
        (lambda: media.picture_file(SCENE, "BMP"), SCENE),
        (lambda: SCENE, SCENE),
        (lambda: GREY, GREY[..., None]),
        (lambda: SCENE / 255, SCENE),
        (lambda: torch.from_numpy(SCENE).permute(2, 0, 1).float(), SCENE),
    ],
)
def test_every_kind_of_pixel_becomes_rgb(make, expected):
    np.testing.assert_array_equal(shown(make()), np.broadcast_to(expected, SCENE.shape))


@pytest.mark.parametrize("mode", ["RGBA", "LA", "P"])
def test_what_is_transparent_is_white(mode):
    layer = np.zeros((64, 64, 4), np.uint8)
    layer[:, 32:] = 9, 9, 9, 255
    pixels = shown(media.picture_file(Image.fromarray(layer).convert(mode)))
    assert np.unique(pixels[:, :32]).tolist() == [255]
    assert np.unique(pixels[:, 32:]).tolist() == [9]


def test_heic_is_read_upright():
    pixels = shown(media.heic_file(STORED[6], quarter_turns=3))
    assert np.abs(pixels.astype(int) - SCENE).mean() < 4


def test_counting_decodes_no_pixels():
    data = media.picture_file(media.picture(640, 960))[:2000]
    assert count(part("image", data)).image_tokens == 600
    with pytest.raises(InputError, match=r"content\[0\]: the picture is damaged or truncated"):
        ask(part("image", data))


def test_the_token_cap_comes_from_the_environment_unless_the_item_has_one(monkeypatch):
    monkeypatch.setenv("IMAGE_MAX_TOKEN_NUM", "24")
    image = media.picture(640, 960)
    assert count(part("image", image)).image_tokens == 24
    assert count(part("image", image, max_pixels=96 * 1024)).image_tokens == 96


def claiming(width, height):
    data = bytearray(media.picture_file(SCENE))
    data[16:24] = struct.pack(">II", width, height)
    data[29:33] = struct.pack(">I", zlib.crc32(data[12:29]))
    return bytes(data)


@pytest.mark.parametrize(
    ("source", "problem"),
    [
        (media.wav(media.sound(0.1)), "is not a picture"),
        (b"%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 64 64\n", "is not a picture"),
        (claiming(60_000, 60_000), "too many pixels"),
        (claiming(2000, 2000), "is 2000x2000; a picture or frame may have 1 to 1,000,000 pixels"),
        (np.zeros((2, 500, 3), np.uint8), "at most 200 times"),
        (np.zeros((8, 8, 8), np.uint8), "1, 3 or 4 channels"),
        (SCENE - 128.0, "from 0 to 1 or from 0 to 255"),
        (Image.new("RGB", (0, 0)), "is 0x0"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_picture_is_named_with_its_cause(source, problem):
    with pytest.raises(InputError, match=rf"^messages\[0\]\.content\[0\]: .*{problem}"):
        count(part("image", source), limits=Limits(pixels=1_000_000))


@pytest.mark.parametrize(
    ("container", "mode", "options"),
    [
        ("WEBP", "RGB", {}),
        ("WEBP", "RGBA", {"lossless": True}),
        ("WEBP", "RGB", {"exif": tagged(6)}),
        ("WEBP", "RGB", {"xmp": b'<x tiff:Orientation="8"/>'}),
        ("WEBP", "RGB", {"icc_profile": ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()}),
        ("WEBP", "RGB", {"save_all": True, "append_images": [Image.new("RGB", (96, 64))]}),
        *(("JPEG2000", mode, {}) for mode in ("RGB", "RGBA", "L", "LA", "I;16")),
    ],
)
def test_a_picture_from_a_child_process_is_the_same(monkeypatch, container, mode, options):
    picture = Image.fromarray(np.random.default_rng(0).integers(0, 256, (64, 96, 4), np.uint8))
    picture = Image.fromarray(np.asarray(picture)[..., 0] * np.uint16(257)) if mode == "I;16" else picture.convert(mode)
    picture.save(file := io.BytesIO(), container, **options)
    expected = images.ImageFile(file.getvalue(), 10_000).pixels()
    monkeypatch.setitem(images._MOST_WITH_THE_GIL, container, 0)
    monkeypatch.setattr(type(Image.open(file)), "load", None)  # so it is not decoded here
    np.testing.assert_array_equal(images.ImageFile(file.getvalue(), 10_000).pixels(), expected)


def test_a_child_process_reports_damage_and_ends_with_its_request(monkeypatch):
    Image.fromarray(np.random.default_rng(0).integers(0, 256, (800, 800), np.uint8)).save(
        file := io.BytesIO(), "JPEG2000"
    )
    with pytest.raises(InputError, match=r"damaged or truncated: .*broken data stream"):
        images.ImageFile(file.getvalue()[:100_000], 10**6).pixels()
    before, cancellation, started, popen = psutil.Process().children(), Cancellation(), [], subprocess.Popen

    def start_and_cancel(*given, **named):
        started.append(popen(*given, **named))
        cancellation.cancel()
        return started[-1]

    monkeypatch.setattr(subprocess, "Popen", start_and_cancel)
    with watching(cancellation), pytest.raises(RequestCancelledError):
        images.ImageFile(file.getvalue(), 10**6).pixels()
    assert [child.returncode for child in started] == [-signal.SIGKILL]
    assert psutil.Process().children() == before
