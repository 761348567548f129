"""The model gets what a player would show and play, at the same times. What is cut short is refused."""

import functools
import io
import struct
from fractions import Fraction

import av
import numpy as np
import pytest
from PIL import Image, ImageCms, PngImagePlugin

from bench.support import media
from runtime import InputError
from tests.inputs.asking import ask, count, decoded, part
from tests.inputs.test_audio import error, tone
from tests.inputs.test_video import AS_IS, chosen, evenly, numbered, soundtrack

RATE = 16_000
SCENE = media.picture(64, 96)
SLIDES = np.array([0, 20, 22, 24, 26, 50, 60])


def remuxed(data, container, **options):
    file = io.BytesIO()
    with av.open(io.BytesIO(data)) as source, av.open(file, "w", container, options=options) as out:
        streams = [out.add_stream_from_template(stream) for stream in source.streams]
        for packet in (packet for packet in source.demux() if packet.size):
            packet.stream = streams[packet.stream.index]
            out.mux(packet)
    return file.getvalue()


def damaged(data, *numbers):
    with av.open(io.BytesIO(data)) as container:
        packets = [bytes(packet) for packet in container.demux()]
    for number in numbers:
        data = data.replace(packets[number], b"\xff" * len(packets[number]))
    return data


def animation(frames, container, duration=100):
    first, *rest = map(Image.fromarray, frames)
    return media.picture_file(first, container, save_all=True, append_images=rest, duration=duration, lossless=True)


@pytest.mark.parametrize("container", ["mp4", "matroska"])
def test_each_slide_is_seen_for_as_long_as_it_is_shown(container):
    data = numbered(7, times=SLIDES, container=container, codec_options={"bf": "0"})
    for fps in 2, 10:
        seen = np.bincount(chosen(data, fps=fps, max_frames=2000))
        np.testing.assert_allclose(seen[:6], np.diff(SLIDES) * fps, atol=1)
    assert chosen(data, video_start=20, video_end=24) == [1, 1, 1, 1, 2, 2, 2, 3]
    assert chosen(data, video_start=30, video_end=32) == [4] * 4


@pytest.mark.parametrize("container", ["GIF", "PNG", "WEBP"])
def test_an_animation_holds_each_frame_for_its_own_time(container):
    assert chosen(animation(media.numbered_frames(3), container, [1000, 1000, 3000])) == [0, 0, 1, 1] + [2] * 6


def test_a_range_in_which_no_frame_begins_has_the_one_on_screen():
    assert chosen(numbered(4, Fraction(1, 10)), video_start=21, video_end=24) == [2, 2]
    assert chosen(numbered(2, 1, soundtrack=tone(RATE, 5)), video_start=3) == [1, 1]


@pytest.mark.parametrize(("container", "codec"), [("avi", "libx264"), ("h264", "libx264"), ("avi", "mpeg4")])
def test_b_frames_are_in_order_where_the_file_does_not_record_it(container, codec):
    data = numbered(90, container=container, codec=codec, codec_options={"g": "40", "bf": "3", "b_strategy": "0"})
    assert chosen(data, nframes=14) == evenly(90, 14)


@pytest.mark.parametrize("offsets", [(0, 0), (0, 600), (600, 0), (0, 1), (0, 600, 0)], ids=str)
def test_joined_broadcast_pieces_play_one_after_another(offsets):
    frames = media.numbered_frames(50 * len(offsets))
    pieces = (
        media.video_file(frames[50 * n :][:50], 25, container="mpegts", soundtrack=tone(RATE, 2))
        for n in range(len(offsets))
    )
    data = b"".join(
        remuxed(piece, "mpegts", output_ts_offset=str(at)) for piece, at in zip(pieces, offsets, strict=True)
    )
    np.testing.assert_allclose(chosen(data), evenly(len(frames), 4 * len(offsets)), atol=3)
    for samples in soundtrack(data), decoded("audio", data):
        assert len(samples) / RATE == pytest.approx(2.11 * len(offsets), abs=0.1)
    assert len(decoded("audio", data, audio_start=3, audio_end=4)) == RATE


def test_the_sound_of_a_video_starts_when_its_pictures_do():
    data = numbered(8, 1, soundtrack=tone(RATE), sound_start=5, container="matroska", sound_codec="pcm_f32le")
    np.testing.assert_array_equal(decoded("audio", data), np.pad(tone(RATE), (5 * RATE, 0)))


@pytest.mark.parametrize(("container", "codec"), [("ipod", "aac"), ("matroska", "flac"), ("ipod", "alac")])
def test_a_bad_packet_of_sound_leaves_the_rest_in_its_place(container, codec):
    data = media.audio_file(tone(RATE, 3), RATE, container, codec)
    whole, heard = decoded("audio", data), decoded("audio", damaged(data, 4))
    assert len(heard) == len(whole)
    assert error(heard, whole) > 0.05 > error(heard[-RATE:], whole[-RATE:])


def test_sound_that_is_all_bad_packets_is_refused():
    with pytest.raises(InputError, match="is damaged"):
        count(part("audio", damaged(media.audio_file(tone(RATE), RATE, "ipod", "aac"), *range(1, 16))))


def test_a_bad_frame_leaves_the_one_before_it_on_screen():
    data = numbered(6, 2, container="mov", codec="mjpeg", pixel_format="yuvj420p")
    assert chosen(damaged(data, 2, 5)) == [0, 1, 1, 3, 4, 4]


@pytest.mark.parametrize("size", [2_000_000_000, 1_000_000_000, 0x3FFF_FFFF, 0x7FFF_F000, 0x8000_0000])
def test_a_streamed_wav_has_a_placeholder_for_its_size(size):
    data = bytearray(media.wav(tone(RATE)))
    data[4:8], data[40:44] = struct.pack("<I", size + 36), struct.pack("<I", size)
    assert len(decoded("audio", data)) == RATE


def sound_file(container, codec, **options):
    return "audio", functools.partial(media.audio_file, media.sound(3), RATE, container, codec, **options)


PICTURES = [media.picture(64, 96, seed) for seed in range(10)]
WHOLE = {
    "aiff": sound_file("aiff", "pcm_s16be"),
    "caf": sound_file("caf", "pcm_s16le"),
    "au": sound_file("au", "pcm_s16be"),
    "w64": sound_file("w64", "pcm_s16le"),
    "rf64": sound_file("wav", "pcm_s16le", rf64="always"),
    "mp3": sound_file("mp3", "libmp3lame"),
    "flac": sound_file("flac", "flac"),
    "tta": sound_file("tta", "tta"),
    "flv": sound_file("flv", "aac"),
    "asf": sound_file("asf", "pcm_s16le"),
    "fragments": sound_file("mp4", "aac", movflags="empty_moov", frag_duration="100000"),
    **{name: ("video", functools.partial(animation, PICTURES, name)) for name in ("GIF", "PNG", "WEBP")},
}


@pytest.mark.parametrize("name", WHOLE)
def test_a_file_that_states_its_length_is_refused_when_cut(name):
    kind, make = WHOLE[name]
    data = make()
    count(part(kind, data))
    count(part(kind, data + bytes(128)))
    for share in 0.3, 0.5, 0.9:
        with pytest.raises(InputError, match="truncated"):
            count(part(kind, data[: int(share * len(data))]))


def test_an_mp3_with_a_damaged_stretch_is_not_taken_for_a_cut_one():
    data = bytearray(WHOLE["mp3"][1]())
    data[4000:5000] = bytes(1000)
    assert len(decoded("audio", data)) > 2.5 * RATE


def test_the_default_track_is_heard_unless_another_is_chosen():
    file, tracks = io.BytesIO(), [tone(RATE), media.sound(1)]
    with av.open(file, "w", "matroska") as out, av.open(io.BytesIO(numbered(30))) as source:
        pictures = out.add_stream_from_template(source.streams.video[0])
        streams = [out.add_stream("pcm_f32le", RATE, layout="mono") for _ in tracks]
        streams[1].disposition = av.stream.Disposition.default
        for packet in (packet for packet in source.demux() if packet.size):
            packet.stream = pictures
            out.mux(packet)
        for stream, samples in zip(streams, tracks, strict=True):
            media.write_sound(out, stream, samples, 0)
    numbers = None, 0, 1
    parts = [part(kind, file.getvalue(), audio_track=number) for kind in ("audio", "video") for number in numbers]
    heard = [span.medium.data for span in ask(*parts)[0].spans if span.medium.data.ndim == 1]
    np.testing.assert_array_equal(np.stack(heard), [tracks[1], tracks[0], tracks[1]] * 2)
    with pytest.raises(InputError, match="audio_track is 2, and it has 2"):
        count(part("audio", file.getvalue(), audio_track=2))


@pytest.mark.parametrize("gains", [(1, -1), (1, -0.9), (0, 1, 1, -1, -1, 0)], ids=str)
def test_channels_in_opposite_phase_do_not_cancel(gains):
    channels = np.outer(tone(RATE), gains)
    eight_bit = np.rint(channels * 128 + 128).astype(np.uint8)
    for source in channels, eight_bit, media.wav(channels), remuxed(media.wav(channels), "matroska"):
        assert error(decoded("audio", source), np.abs(gains).mean() * tone(RATE)) < 0.01


def marks():
    layers = np.zeros((4, 64, 96, 4), np.uint8)
    for number, layer in enumerate(layers):
        layer[:, : 16 * (number + 1), 3] = 255
    return layers


@pytest.mark.parametrize(
    "make",
    [
        *(functools.partial(animation, marks(), name, 500) for name in ("PNG", "GIF", "WEBP")),
        lambda: media.video_file(marks(), 2, container="mov", codec="qtrle", pixel_format="argb"),
        lambda: media.video_file(marks(), 2, container="webm", codec="libvpx-vp9", pixel_format="yuva420p"),
    ],
)
def test_a_transparent_video_is_over_white(make):
    assert np.abs(decoded("video", make(), **AS_IS).astype(int) - (255 - marks()[..., 3:])).mean() < 1


def test_an_unused_fourth_byte_is_not_transparency():
    data = media.video_file(
        [np.dstack((SCENE, 0 * SCENE[..., 0]))] * 2, container="avi", codec="ffv1", pixel_format="bgra"
    )
    np.testing.assert_array_equal(decoded("video", data, **AS_IS), [SCENE] * 2)


@pytest.mark.parametrize(("matrix", "size"), [(None, (192, 64)), ((0, 1, -1, 0), (64, 192))])
def test_wide_pixels_give_a_wide_picture(matrix, size):
    data = numbered(4, codec_options={"x264-params": "sar=2/1"}, matrix=matrix)
    (item,) = ask(part("video", data, min_pixels=4096))[1].items
    assert (item.width, item.height) == size


def test_hdr_videos_and_pictures_have_the_colours_of_their_scene():
    """The scene goes to HLG by BT.2087's matrix and BT.2100's curves, with white at BT.2408's 203 of 1,000 nits."""
    to_wide = np.array([[0.6274, 0.3293, 0.0433], [0.0691, 0.9195, 0.0114], [0.0164, 0.0880, 0.8956]])
    shown = 0.203 * (SCENE / 255) ** 2.4 @ to_wide.T
    light = shown * (shown @ [0.2627, 0.6780, 0.0593])[..., None] ** (-0.2 / 1.2)
    signal = np.where(light <= 1 / 12, np.sqrt(3 * light), 0.17883 * np.log(np.abs(12 * light - 0.28467)) + 0.55991)
    # The helper turns RGB into YUV with BT.601's matrix.
    tags = {"x264-params": "colorprim=bt2020:transfer=arib-std-b67:colormatrix=smpte170m", "qp": "0"}
    coded = np.rint(255 * signal).astype(np.uint8)
    data = media.video_file([coded] * 2, pixel_format="yuv444p10le", codec_options=tags)
    assert np.abs(255 * signal - SCENE).mean() > 12
    assert np.abs(decoded("video", data, **AS_IS).astype(int) - SCENE).mean() < 3

    chunks = PngImagePlugin.PngInfo()
    chunks.add(b"cICP", bytes([9, 18, 0, 1]))
    avif = media.picture_file(coded, "AVIF", quality=100, subsampling="4:4:4")
    for data in (
        media.picture_file(coded, pnginfo=chunks),
        avif.replace(b"nclx" + bytes([0, 1, 0, 13]), b"nclx" + bytes([0, 9, 0, 18])),
    ):
        assert np.abs(decoded("image", data).astype(int) - SCENE).mean() < 3


SRGB = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
SWAPPED = SRGB.replace(b"rXYZ", b"????").replace(b"bXYZ", b"rXYZ").replace(b"????", b"bXYZ")  # red is blue


@pytest.mark.parametrize(
    ("profile", "expected"),
    [(SWAPPED, SCENE[..., ::-1]), (SRGB, SCENE), (b"broken", SCENE)],
    ids=["swapped", "sRGB", "broken"],
)
def test_a_colour_profile_is_applied(profile, expected):
    opaque = Image.fromarray(SCENE).convert("RGBA")
    files = [media.picture_file(SCENE, name, icc_profile=profile, lossless=True) for name in ("PNG", "TIFF", "WEBP")]
    for source in *files, media.picture_file(opaque, icc_profile=profile), Image.open(io.BytesIO(files[0])):
        np.testing.assert_allclose(decoded("image", source)[0], expected, atol=int(profile is SWAPPED))
    np.testing.assert_allclose(decoded("video", files[0], **AS_IS)[0], expected, atol=1)
