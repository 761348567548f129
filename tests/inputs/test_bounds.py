"""A request's work is bounded before it is spent, and stops when it is cancelled."""

import threading
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from PIL import Image

from bench.support import media
from runtime import Cancellation, InputError, Limits, RequestCancelledError
from runtime.inputs import audio, images, video
from runtime.inputs.cancellation import watching
from runtime.inputs.memory import ROOM, PixelRoom
from runtime.inputs.prepare import InputOptions, Preparer
from tests.inputs.asking import CONFIG, TOKENIZER, ask, count, decoded, part, user

PNG = media.picture_file(media.picture(64, 64))


def prepare(*parts, **options):
    return Preparer(CONFIG, TOKENIZER, 65_536).prepare(user(*parts), InputOptions(**options))


def test_a_thousand_large_pictures_are_refused_before_any_is_decoded(monkeypatch):
    large = media.picture_file(Image.new("1", (4000, 4000)))
    monkeypatch.delattr(images.ImageFile, "pixels")
    for parts in [part("image", large, max_pixels=4096)] * 1000, [part("video", [large] * 1000)]:
        with pytest.raises(InputError, match="total_image_pixels"):
            prepare(*parts)


def test_videos_share_a_limit_on_the_frames_that_they_need():
    clip = part("video", media.video_file(media.numbered_frames(30), codec_options={"bf": "0", "sc_threshold": "0"}))
    limits = Limits(total_video_pixels=30 * 64 * 96)
    ask(clip, limits=limits)
    with pytest.raises(InputError, match=r"content\[1\].*total_video_pixels"):
        count(clip, clip, limits=limits)


def test_frames_that_outgrow_the_first_count_at_their_own_size():
    sizes = (64, 96), (256, 384)
    data = b"".join(media.video_file(media.numbered_frames(25, *size), 25, container="mpegts") for size in sizes)
    assert decoded("video", data).shape[0] == 4
    with pytest.raises(InputError, match="total_video_pixels"):
        prepare(part("video", data), limits=Limits(total_video_pixels=60 * 64 * 96))


@pytest.mark.parametrize(
    ("make", "problem"),
    [
        (
            lambda: part(
                "video", media.video_file(media.numbered_frames(30), soundtrack=media.sound(1)), min_pixels=4e10
            ),
            "the context holds",
        ),
        (lambda: "<" * 120_000_000, "characters; the limit"),
    ],
)
def test_what_cannot_fit_is_refused_before_memory_is_spent(make, problem):
    content = make()
    tracemalloc.start()
    try:
        with pytest.raises(InputError, match=problem):
            prepare(content)
        assert tracemalloc.get_traced_memory()[1] < 8 << 20
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("size", [(320, 480), (1600, 1216), (1200, 320)])
def test_a_picture_resized_in_bands_is_the_one_resized_whole(size):
    pixels = media.picture(1200, 2000)
    banded = images.ImageFile(Image.fromarray(pixels), 10**7).pixels(size)
    np.testing.assert_array_equal(banded, images.resize(pixels, size))


def test_a_huge_picture_waits_for_room_while_small_ones_pass():
    room, entered, cancellation = PixelRoom(100), threading.Event(), Cancellation()

    def enter(pixels, cancellation=None):
        with watching(cancellation), room.holding(pixels):
            entered.set()

    with ThreadPoolExecutor(2) as pool:
        with room.holding(1000):
            patient, impatient = pool.submit(enter, 50), pool.submit(enter, 50, cancellation)
            assert not entered.wait(0.1)
            enter(6)
            cancellation.cancel()
            assert isinstance(impatient.exception(60), RequestCancelledError)
        patient.result(60)


@pytest.mark.parametrize(
    ("make", "module", "step"),
    [
        (lambda: [part("video", [PNG] * 50)], images, "resize"),
        (lambda: [part("image", media.picture_file(Image.new("1", (3000, 3000))))], images, "resize"),
        (lambda: [part("image", media.picture_file(Image.new("I;16", (3000, 3000))))], Image.Image, "crop"),
        (lambda: [part("video", [np.zeros((64, 64, 3), np.uint8)] * 50)], images, "resize"),
        (lambda: [part("video", media.video_file(media.numbered_frames(60)))], video, "_frames_of"),
        (lambda: [part("video", media.video_file(media.numbered_frames(60)), fps=30)], images, "resize"),
        (lambda: [part("audio", np.zeros(16_000 * 600, np.float32))], audio, "to_mono"),
        (
            lambda: [part("audio", media.audio_file(np.zeros(8000 * 60, np.float32), 8000, "flac", "flac"))],
            audio,
            "check_rate",
        ),
    ],
)
def test_decoding_stops_at_its_next_step_and_gives_back_its_room(monkeypatch, make, module, step):
    parts, cancellation, calls, original = make(), Cancellation(), [], getattr(module, step)
    monkeypatch.setattr(module, step, lambda *given: calls.append(cancellation.cancel()) or original(*given))
    free = ROOM._free
    with pytest.raises(RequestCancelledError) as caught:
        prepare(*parts, cancellation=cancellation)
    assert caught.traceback  # which still holds every frame of the call
    assert ROOM._free == free
    assert len(calls) <= 4  # a decoder may hand over a few frames at once
