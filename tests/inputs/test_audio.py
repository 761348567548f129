import numpy as np
import pytest
import torch

from bench.support import media
from runtime.errors import InputError
from runtime.inputs.options import Limits
from tests.inputs.asking import ask, count, decoded, part


def tone(rate, seconds=1.0):
    time = np.arange(round(rate * seconds)) / rate
    return (0.5 * np.sin(2 * np.pi * (200 + 60 * time) * time)).astype(np.float32)


def error(samples, expected):
    """Relative to the signal, away from the edges, where a resampler rings."""
    inner = slice(800, len(expected) - 800)
    return np.linalg.norm(samples[inner] - expected[inner]) / np.linalg.norm(expected[inner])


@pytest.mark.parametrize(
    ("container", "codec", "rate", "layout", "bound"),
    [
        ("wav", "pcm_u8", 44_100, "mono", 0.02),
        ("wav", "pcm_s24le", 96_000, "stereo", 1e-4),
        ("wav", "pcm_f32le", 48_000, "5.1", 1e-4),
        ("wav", "pcm_f64le", 11_025, "7.1", 1e-4),
        ("wav", "pcm_mulaw", 8000, "mono", 0.02),
        ("wav", "pcm_alaw", 8000, "mono", 0.02),
        ("aiff", "pcm_s16be", 22_050, "mono", 1e-4),
        ("flac", "flac", 44_100, "stereo", 1e-4),
        ("mp3", "libmp3lame", 44_100, "stereo", 0.1),
        ("ipod", "aac", 44_100, "stereo", 0.1),
        ("ogg", "libopus", 48_000, "stereo", 0.1),
        ("webm", "libopus", 48_000, "mono", 0.1),
    ],
)
def test_every_format_gives_the_same_sound(tmp_path, container, codec, rate, layout, bound):
    path = tmp_path / "misnamed.png"
    path.write_bytes(media.audio_file(tone(rate), rate, container, codec, layout))
    samples = decoded("audio", path)
    assert 16_000 <= len(samples) < 16_400  # AAC fills its last frame
    assert error(samples, tone(16_000)) < bound


def test_a_browsers_recording_has_no_length_in_its_header():
    recording = media.audio_file(tone(48_000), 48_000, "webm", "libopus", live="1")
    assert error(decoded("audio", recording), tone(16_000)) < 0.1


def test_a_wav_written_to_a_pipe_has_no_length_in_its_header():
    data = bytearray(media.wav(tone(16_000)))
    data[4:8] = data[40:44] = b"\xff" * 4
    assert len(decoded("audio", data)) == 16_000


@pytest.mark.parametrize(
    ("name", "raw", "rate"), [("g711_ulaw", "mulaw", 8000), ("g711_alaw", "alaw", 8000), ("pcm16", "s16le", 24_000)]
)
def test_headerless_bytes_are_read_by_their_named_format(name, raw, rate):
    data = media.audio_file(tone(rate), rate, raw, f"pcm_{raw}")
    assert error(decoded("audio", data, format=name), tone(16_000)) < 0.02


def test_mp3_files_joined_end_to_end_may_change_rate():
    joined = b"".join(
        media.audio_file(tone(rate), rate, "mp3", "libmp3lame", write_xing="0") for rate in (44_100, 24_000)
    )
    assert len(decoded("audio", joined)) / 16_000 == pytest.approx(2.1, abs=0.1)


@pytest.mark.parametrize(
    "source",
    [
        (tone(48_000), 48_000),
        {"array": tone(22_050).astype(np.float64), "sampling_rate": 22_050, "path": "gone.wav"},
        np.rint(tone(16_000) * 32768).astype(np.int16),
        np.stack([2 * tone(16_000), np.zeros(16_000, np.float32)]),
        np.stack([2 * tone(16_000), np.zeros(16_000, np.float32)], axis=1),
        torch.from_numpy(tone(16_000))[None],
    ],
)
def test_arrays_come_in_any_shape_type_and_rate(source):
    before = repr(source)
    samples = decoded("audio", source)
    assert len(samples) == 16_000
    assert error(samples, tone(16_000)) < 1e-4
    assert repr(source) == before


def test_a_prompt_does_not_share_the_callers_array():
    samples = tone(16_000)
    assert not np.shares_memory(decoded("audio", samples), samples)


@pytest.mark.parametrize(("seconds", "tokens"), [(29.9, 389), (30.0, 390), (30.1, 392), (301, 3913), (2400, 31_200)])
def test_long_sound_is_used_whole(seconds, tokens):
    samples = np.zeros(round(seconds * 16_000), np.float32)
    samples[-1] = 0.5
    prompt, usage = ask(part("audio", samples if seconds > 400 else media.wav(samples)))
    assert usage.audio_tokens == len(prompt.spans[0].rows) == tokens
    assert prompt.spans[0].medium.data[-1] == 0.5


@pytest.mark.parametrize("length", [1, 160, 200])
def test_a_click_is_padded_with_silence(length):
    assert decoded("audio", np.ones(length, np.float32)).tolist() == [1] * length + [0] * (320 - length)


def test_a_clip_is_the_same_alone_and_beside_a_longer_one():
    for clip, frames in (media.sound(0.5), 50), (media.sound(16_080 / 16_000), 100):
        alone = ask(part("audio", clip))[0].spans[0]
        beside = ask(part("audio", clip), part("audio", media.sound(3)))[0].spans[0]
        assert alone.medium.frames == beside.medium.frames == frames
        assert alone.rows.tolist() == beside.rows.tolist()
        assert torch.equal(alone.medium.data, beside.medium.data)


@pytest.mark.parametrize(("container", "codec"), [("wav", "pcm_s16le"), ("flac", "flac"), ("mp3", "libmp3lame")])
@pytest.mark.parametrize("start", [0.5, 1.0625, 2.0625, 4.5])
def test_a_time_range_is_that_part_of_the_whole(container, codec, start):
    data = media.audio_file(media.sound(6), 16_000, container, codec)
    expected = decoded("audio", data)[int(start * 16_000) :][:16_000]
    np.testing.assert_allclose(decoded("audio", data, audio_start=start, audio_end=start + 1), expected, atol=1e-6)


def half(container, codec, **options):
    data = media.audio_file(media.sound(3), 16_000, container, codec, **options)
    return data[: len(data) * 2 // 3]


@pytest.mark.parametrize(
    ("make", "options", "problem"),
    [
        (lambda: np.zeros(0, np.float32), {}, "has no sound"),
        (lambda: media.wav(np.zeros(0, np.float32)), {}, "has no sound"),
        (lambda: b"", {}, "is empty"),
        (lambda: b"<html>Not found</html>", {}, "is not audio or video"),
        (lambda: media.picture_file(media.picture(32, 32)), {}, "has no audio track"),
        (lambda: half("wav", "pcm_s16le"), {}, "truncated"),
        (lambda: half("flac", "flac"), {}, "truncated"),
        (lambda: half("ipod", "aac"), {}, "truncated"),
        (lambda: half("matroska", "flac"), {}, "truncated"),
        (lambda: media.wav(tone(16_000)), {"audio_start": 5}, "no sound in the time range"),
        (lambda: np.array([0, np.nan]), {}, "NaN"),
        (lambda: tone(16_000) * 51_296, {}, "reach 25648.*32768"),
        (lambda: np.full(500, -1e19), {}, r"reach 1e\+19"),
        (lambda: np.full(500, 1e300), {}, r"reach 1e\+300"),
        (lambda: media.audio_file(tone(16_000) * 32_768, 16_000, "wav", "pcm_f32le"), {}, "full scale is 1"),
        (lambda: np.arange(500), {}, "not int64"),
        (lambda: np.zeros((128, 300), np.float32), {}, r"not \[128, 300\]"),
        (lambda: (tone(16_000), 16), {}, "sample rate of 16 Hz"),
        (lambda: [0.0, 0.1], {}, "a list cannot be used"),
    ],
)
def test_bad_sound_is_named_with_its_cause(make, options, problem):
    with pytest.raises(InputError, match=rf"^messages\[0\]\.content\[1\]: .*{problem}"):
        ask("Listen:", part("audio", make(), **options))


def test_decoding_stops_at_the_limit_and_at_the_context():
    silence = media.audio_file(np.zeros(8000 * 120, np.float32), 8000, "flac", "flac")
    with pytest.raises(InputError, match=r"more than the 60\.0 s"):
        count(part("audio", silence), limits=Limits(seconds=60))
    assert count(part("audio", silence, audio_start=70), limits=Limits(seconds=60)).audio_tokens == 650
    with pytest.raises(InputError, match=r"content\[1\]: has more than the 33\.3 s"):
        count(part("audio", silence), part("audio", silence), context=2001)


@pytest.mark.parametrize(
    ("magic", "speech", "noise"),
    [(b"#!AMR\n", b"\x3c" + bytes(31), b"\x44" + bytes(5)), (b"#!AMR-WB\n", b"\x04" + bytes(17), b"\x4c" + bytes(5))],
    ids=["narrowband", "wideband"],
)
def test_a_pause_in_amr_keeps_its_length(magic, speech, noise):
    """RFC 4867's frames of 20 ms. In a pause, a phone sends one of comfort noise and then seven with no data."""
    pause = (noise + b"\x7c" * 7) * 5
    assert len(decoded("audio", magic + speech * 20 + pause + speech * 20 + pause)) == 120 * 320


@pytest.mark.parametrize(("container", "codec"), [("flac", "flac"), ("ipod", "aac"), ("matroska", "flac")])
def test_tags_need_not_be_utf8(container, codec):
    data = media.audio_file(tone(16_000), 16_000, container, codec)
    assert b"Lavf" in data  # the muxer's name, in a tag
    np.testing.assert_array_equal(decoded("audio", data.replace(b"Lavf", b"\xe9t\xe9\xff")), decoded("audio", data))
