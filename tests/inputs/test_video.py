import io
import itertools
import struct
from fractions import Fraction

import av
import numpy as np
import pytest
import torch
from PIL import Image

from bench.support import media
from runtime.errors import InputError
from runtime.inputs import video
from runtime.inputs.options import Limits
from runtime.inputs.report import describe
from runtime.prompt import AudioInput
from tests.inputs.asking import CONFIG, ask, count, decoded, part

AS_IS = {"min_pixels": 4096, "max_pixels": 64 * 96}


def numbered(frames, fps=30, **settings):
    return media.video_file(media.numbered_frames(frames), fps, **settings)


def chosen(source, **options):
    return media.frame_numbers(decoded("video", source, **AS_IS, **options))


def evenly(total, frames):
    return np.linspace(0, total - 1, frames).round().tolist()


def test_the_worked_example(monkeypatch):
    clip = media.video_file([np.zeros((720, 1280, 3), np.uint8)] * 31, codec_options={"preset": "ultrafast"})
    item = part("video", media.looped(clip, 79, np.zeros(round(81.593 * 16_000), np.float32), 16_000))
    monkeypatch.setenv("VIDEO_MAX_TOKEN_NUM", "300")
    usage = count(item)
    assert (usage.video_tokens, usage.audio_tokens) == (22_356, 1061)
    assert describe(usage).splitlines() == [
        "messages[0].content[0]",
        "  video   22,356 tokens  162 frames at 1.984 a second, 736x384",
        "  audio    1,061 tokens  81.593 s",
        "  order  276 video, 14 audio, 276 video, 13 audio, 276 video, 13 audio, ..., 276 video, 12 audio (162 runs)",
        "23,429 tokens: 23,417 of media, 12 of text and markers",
    ]
    usage = count(item, frame_sampling="vllm")
    assert (usage.items[0].frames, usage.video_tokens + usage.audio_tokens) == (164, 23_693)


@pytest.mark.parametrize(
    "settings",
    [
        {"codec_options": {"x264-params": "keyint=40:scenecut=0:bframes=3:b-adapt=0"}},
        {"codec_options": {"x264-params": "keyint=12:scenecut=0:bframes=3:b-adapt=0:open-gop=1"}},
        {"codec_options": {"x264-params": "keyint=20:intra-refresh=1:bframes=0"}},
        {"container_options": {"movflags": "frag_keyframe+empty_moov"}},
        {"container": "matroska", "pixel_format": "yuv420p10le"},
        {"container": "mpegts"},
        {"container": "flv"},
        {"container": "avi", "codec": "mpeg4"},
        {"container": "avi", "codec": "mjpeg", "pixel_format": "yuvj420p"},
        {"container": "webm", "codec": "libvpx", "container_options": {"live": "1"}},
        {"codec": "libx265", "codec_options": {"x265-params": "keyint=20:log-level=none", "preset": "ultrafast"}},
    ],
    ids=str,
)
def test_skipping_packets_gives_the_frames_of_a_plain_decode(settings):
    scene = media.picture(32, 200)
    frames = [np.vstack((scene[:, n : n + 96], bars)) for n, bars in enumerate(media.numbered_frames(90, 32))]
    data = media.video_file(frames, **settings)
    with av.open(io.BytesIO(data)) as container:
        plain = np.stack([frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)])
    for wanted in 6, 14, 38:
        ours = decoded("video", data, nframes=wanted, **AS_IS)
        assert media.frame_numbers(ours) == evenly(90, wanted)
        np.testing.assert_array_equal(ours, plain[media.frame_numbers(ours)])
    assert count(part("video", data)).items[0].frames == 6


def test_frames_that_nothing_needs_are_not_decoded(monkeypatch):
    data = numbered(300, codec_options={"x264-params": "keyint=30:scenecut=0:bframes=3:b-adapt=0"})
    seen, decode = [], video._decode
    monkeypatch.setattr(video, "_decode", lambda *given: (seen.append(out[0]) or out for out in decode(*given)))
    assert chosen(data, nframes=2) == [0, 299]
    assert len(seen) < 20


@pytest.mark.parametrize(("frames", "expected"), [(1, [0, 0]), (3, [0, 2]), (31, [0, 10, 20, 30])])
def test_a_very_short_video_makes_whole_pairs(frames, expected):
    assert chosen(numbered(frames)) == expected


def test_vllms_odd_count_repeats_the_last_frame():
    prompt, _ = ask(part("video", numbered(47), **AS_IS), frame_sampling="vllm")
    assert media.frame_numbers(prompt.spans[0].medium.data) == [0, 23, 46, 46]


@pytest.mark.parametrize("claim", [0, 7, 100_000])
def test_a_wrong_frame_count_in_the_header_changes_nothing(claim):
    data = bytearray(numbered(90, container="avi", codec="mpeg4"))
    struct.pack_into("<I", data, data.index(b"avih") + 24, claim)
    struct.pack_into("<I", data, data.index(b"strh") + 40, claim)
    with av.open(io.BytesIO(data)) as container:
        assert container.streams.video[0].frames == claim
    assert chosen(data) == evenly(90, 6)


def test_a_bare_stream_is_timed_by_its_codec():
    assert chosen(numbered(100, 50, container="h264", codec_options={"bf": "0"})) == evenly(100, 4)


@pytest.mark.parametrize("container", ["mp4", "matroska"])
def test_a_variable_rate_is_sampled_by_time(container):
    times = np.array([*np.arange(100) / 50, *(2 + np.arange(20) / 5)])
    shown = times[chosen(numbered(120, 5, times=times, container=container), nframes=6)]
    np.testing.assert_allclose(shown, np.linspace(0, 5.9, 6), atol=0.2)


def test_each_video_has_its_own_timing():
    items = [part("video", numbered(10 * seconds, 10), max_frames=4, **AS_IS) for seconds in (2, 20)]
    prompt, usage = ask(*items)
    assert [item.fps for item in usage.items] == [2, 0.2]
    assert [np.ptp(prompt.positions.axes[0, span.rows]) for span in prompt.spans] == [13, 130]


@pytest.mark.parametrize(
    ("matrix", "store"),
    [
        ((0, 1, -1, 0), np.rot90),
        ((0, -1, 1, 0), lambda scene: np.rot90(scene, -1)),
        ((-1, 0, 0, -1), lambda scene: scene[::-1, ::-1]),
        ((-1, 0, 0, 1), np.fliplr),
        ((1, 0, 0, -1), np.flipud),
        ((0, 1, 1, 0), lambda scene: scene.swapaxes(0, 1)),
        ((0, -1, -1, 0), lambda scene: scene[::-1, ::-1].swapaxes(0, 1)),
    ],
)
def test_a_turned_or_mirrored_video_is_upright(matrix, store):
    scene, lossless = (
        media.picture(64, 96),
        {"codec": "libx264rgb", "pixel_format": "rgb24", "codec_options": {"qp": "0"}},
    )
    data = media.video_file([store(scene)] * 2, matrix=matrix, **lossless)
    np.testing.assert_array_equal(decoded("video", data, **AS_IS), [scene] * 2)


def with_sound(samples, start=0.0, frames=90, **settings):
    settings |= {"container": "matroska", "sound_codec": "pcm_f32le"}
    return numbered(frames, soundtrack=samples, sound_start=start, **settings)


def soundtrack(data, **options):
    return ask(part("video", data, **AS_IS, **options))[0].spans[1].medium.data.numpy()


def test_a_soundtrack_that_starts_late_or_ends_early_keeps_its_time():
    samples = media.sound(1)
    np.testing.assert_array_equal(soundtrack(with_sound(samples, 1.25)), np.pad(samples, (20_000, 0)))


def test_pictures_that_start_late_keep_their_time():
    samples = media.sound(4)
    data = with_sound(samples, frames=20, fps=10, times=2 + np.arange(20) / 10)
    np.testing.assert_array_equal(soundtrack(data), samples)
    assert chosen(data) == [0, 0, 0, 0, 2, 8, 13, 19]


def test_a_time_range_cuts_pictures_and_sound_alike():
    samples = media.sound(5)
    data, span = with_sound(samples, frames=150), {"video_start": 3, "video_end": 4}
    np.testing.assert_array_equal(soundtrack(data, **span), samples[48_000:64_000])
    assert chosen(data, **span) == [90, 100, 110, 120]
    assert count(part("video", with_sound(samples[:16_000], frames=150), **span)).audio_tokens == 0


@pytest.mark.parametrize(
    ("variable", "request_", "item", "tokens"),
    [("", None, None, 39), ("", False, None, 0), ("", True, False, 0), ("False", None, None, 0), ("0", True, None, 39)],
)
def test_the_soundtrack_is_used_unless_switched_off(monkeypatch, variable, request_, item, tokens):
    monkeypatch.setenv("USE_AUDIO_IN_VIDEO", variable)
    clip = part("video", with_sound(media.sound(3)), use_audio_in_video=item)
    assert count(clip, use_audio_in_video=request_).audio_tokens == tokens


def test_a_silent_video_is_pictures_only():
    prompt, _ = ask(part("video", numbered(30)), use_audio_in_video=True)
    assert len(prompt.spans) == 1
    assert CONFIG.tokens.audio_start not in prompt.token_ids


def test_every_item_owns_its_span_and_its_sound_in_any_order():
    items = [
        part("video", numbered(60), **AS_IS),
        part("video", with_sound(media.sound(3)), **AS_IS),
        part("image", media.picture(64, 128)),
        part("audio", media.sound(0.7, seed=1)),
    ]
    alone = [ask(item)[0] for item in items]
    for order in itertools.permutations(range(4)):
        prompt, _ = ask(*(items[index] for index in order))
        expected = [(alone[index], span) for index in order for span in alone[index].spans]
        for span, (single, own) in zip(prompt.spans, expected, strict=True):
            assert torch.equal(span.medium.data, own.medium.data)
            assert prompt.token_ids[span.rows].tolist() == single.token_ids[own.rows].tolist()
            assert isinstance(span.medium, AudioInput) == (prompt.token_ids[span.rows[0]] == CONFIG.tokens.audio)
            shift = prompt.positions.axes[:, span.rows] - single.positions.axes[:, own.rows]
            assert np.ptp(shift) < 1e-4


@pytest.mark.parametrize(
    "form",
    [
        list,
        np.stack,
        lambda frames: [Image.fromarray(frame) for frame in frames],
        lambda frames: [media.picture_file(frame) for frame in frames],
        lambda frames: torch.from_numpy(np.stack(frames)).permute(0, 3, 1, 2).float(),
    ],
)
def test_a_list_of_frames_is_used_whole_at_its_rate(form):
    prompt, usage = ask(part("video", form(media.numbered_frames(5)), sample_fps=4, **AS_IS))
    assert media.frame_numbers(prompt.spans[0].medium.data) == [0, 1, 2, 3, 4, 4]
    assert np.unique(prompt.positions.axes[0, prompt.spans[0].rows]).tolist() == [4, 10.5, 17]
    assert usage.items[0].fps == 4


def test_videos_with_no_budget_are_scaled_to_fit_with_room_for_the_reply():
    clip = media.video_file([np.zeros((720, 1280, 3), np.uint8)] * 8, Fraction(1, 2))
    assert count(part("video", clip)).video_tokens == 4 * 720
    usage = count(part("video", clip), part("video", clip), context=4000, reply_tokens=500)
    assert [(item.width, item.height) for item in usage.items] == [(896, 480)] * 2
    assert 3300 < usage.prompt_tokens <= 3500
    assert count(part("video", clip), context=400).items[0].width == 384
    with pytest.raises(InputError, match=r"takes 2,890 tokens.*holds 2,000.*content\[0\] takes 2,880"):
        count(part("video", clip), context=2000, video_max_tokens=768)
    with pytest.raises(InputError, match="holds 50"):
        count(part("video", clip), context=50)


@pytest.mark.parametrize(
    ("variables", "frames", "size"),
    [
        ({"FPS": "5"}, 14, (448, 320)),
        ({"FPS_MIN_FRAMES": "9"}, 10, (448, 320)),
        ({"FPS_MAX_FRAMES": "2"}, 2, (448, 320)),
        ({"VIDEO_MAX_TOKEN_NUM": "2"}, 6, (32, 32)),
    ],
)
def test_the_variables_give_the_defaults(monkeypatch, variables, frames, size):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    (item,) = count(part("video", numbered(90))).items
    assert (item.frames, (item.width, item.height)) == (frames, size)


def test_total_pixels_are_shared_between_the_pairs(monkeypatch):
    monkeypatch.setenv("VIDEO_TOTAL_PIXELS", "1.2e6")
    assert count(part("video", np.zeros((8, 720, 1280), np.uint8))).video_tokens == 4 * 12 * 22


def cut(**settings):
    data = media.video_file([media.picture(64, 96, seed) for seed in range(30)], **settings)
    return data[: len(data) * 3 // 4]


@pytest.mark.parametrize(
    ("make", "options", "problem"),
    [
        (cut, {}, "truncated"),
        (lambda: cut(container_options={"movflags": "frag_keyframe+empty_moov"}), {}, "truncated"),
        (lambda: cut(container="matroska"), {}, "truncated"),
        (lambda: cut(container="avi", codec="mpeg4"), {}, "truncated"),
        (lambda: media.wav(media.sound(1)), {}, "has no video track"),
        (lambda: numbered(30), {"video_start": 2}, "no frame in the time range asked for; it lasts 1.00 s"),
        (lambda: numbered(30), {"nframes": 40}, "only 30 frames"),
        (lambda: numbered(30), {"fps": 30}, "gives 30 frames; a video may give 1 to 20"),
        (lambda: numbered(11, 1), {}, "longer than the limit of 10 s"),
        (lambda: media.video_file([media.picture(128, 128)]), {}, "is 128x128"),
        (list, {}, "gives 0 frames"),
        (lambda: [media.picture(64, 64), b"junk"], {}, "frame 1: is not a picture"),
        (lambda: media.numbered_frames(4), {"nframes": 2}, "nframes applies to video files"),
    ],
)
def test_a_bad_video_is_named_with_its_cause(make, options, problem):
    with pytest.raises(InputError, match=rf"^messages\[0\]\.content\[0\]: .*{problem}"):
        count(part("video", make(), **options), limits=Limits(pixels=10_000, seconds=10, frames=20))


@pytest.mark.parametrize("lossless", [False, True])
def test_an_animated_webp_is_a_video(lossless):
    first, *rest = map(Image.fromarray, media.numbered_frames(20))
    data = media.picture_file(first, "WEBP", save_all=True, append_images=rest, duration=100, lossless=lossless)
    assert chosen(data) == chosen(numbered(20, 10)) == [0, 6, 13, 19]
