"""The forms that messages take, where media come from, and what is kept between requests."""

import base64
import contextlib
import functools
import http.server
import io
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from urllib.parse import quote

import av
import numpy as np
import pytest

from bench.support import media
from runtime import InputError, fetch_within
from runtime.features.live.settings import CallSettings
from runtime.inputs import video
from runtime.inputs.cache import MediaCache
from runtime.inputs.options import Limits, audio_output_enabled
from runtime.inputs.prepare import InputOptions, Preparer
from runtime.options import split_options
from tests.inputs.asking import CONFIG, TOKENIZER, ask, count, part, user
from tests.inputs.conftest import VARIABLES

WAV = media.wav(media.sound(0.5))
PNG = media.picture_file(media.picture(64, 64))


def keys(*parts, **options):
    return [span.medium.key for span in ask(*parts, **options)[0].spans]


def encoded(data):
    return base64.b64encode(data).decode()


@pytest.fixture
def served(tmp_path, monkeypatch):
    """The address of a local server for `tmp_path`."""
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def test_every_way_to_name_a_clip_gives_the_same_one(tmp_path, served):
    path = tmp_path / "a clip.wav"
    path.write_bytes(WAV)
    uri, url = f"data:audio/wav;base64,{encoded(WAV)}", f"{served}/a%20clip.wav"
    sources = [path, str(path), path.as_uri(), f"file://{path}", url, uri, bytearray(WAV), io.BytesIO(WAV)]
    parts = [
        *(part("audio", source) for source in sources),
        {"audio": WAV},
        {"type": "audio", "path": path, "image": None},
        {"type": "audio_url", "audio_url": {"url": url}},
        {"type": "input_audio", "input_audio": {"data": encoded(WAV), "format": "mp3"}},
        {"type": "input_audio", "input_audio": {"data": f"data:;base64,{encoded(WAV)}"}},
        {"type": "input_audio", "input_audio": {"data": url}},
    ]
    assert keys(*parts) == keys(part("audio", WAV)) * len(parts)


def test_openais_pictures_and_videos_are_not_dropped():
    clip = media.video_file(media.numbered_frames(30))
    picture = {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{encoded(PNG)}", "detail": "auto"}}
    movie = {"type": "video_url", "video_url": {"url": f"data:video/mp4;base64,{encoded(clip)}"}, "fps": 6}
    assert keys(picture, movie) == keys(part("image", PNG), part("video", clip, fps=6))


def test_what_cannot_be_fetched_is_named_without_its_query(tmp_path, served):
    (tmp_path / "big.wav").write_bytes(WAV)
    for source, problem in [
        (tmp_path / "gone.wav", r"\(gone\.wav\): cannot be read: No such file"),
        (tmp_path, "cannot be read: Is a directory"),
        (f"{served}/gone.wav?key=secret", r"\(gone\.wav\): cannot be read: HTTP Error 404"),
        ("nosuchscheme://clip.wav", "only http, https, file and data"),
        ("data:audio/wav;base64,@@@@", "not valid base64"),
        *(
            (big, "larger than the 9,000 bytes")
            for big in (tmp_path / "big.wav", f"{served}/big.wav", WAV, io.BytesIO(WAV))
        ),
    ]:
        with pytest.raises(InputError, match=problem):
            count(part("audio", source), limits=Limits(bytes=9000))


def test_every_path_and_url_goes_through_the_options_fetch():
    asked = []

    def fetch(location, limit):
        asked.append((location, limit))
        return PNG

    count(part("image", Path("a")), part("video", ["b", "scheme://c"]), fetch=fetch, limits=Limits(bytes=10**6))
    assert asked == [("a", 10**6), ("b", 10**6 - len(PNG)), ("scheme://c", 10**6 - 2 * len(PNG))]


def test_a_playlist_opens_nothing(tmp_path):
    (tmp_path / "other.wav").write_bytes(WAV)
    playlist = b"ffconcat version 1.0\nfile other.wav\n"
    with contextlib.chdir(tmp_path):
        with av.open(io.BytesIO(playlist)) as unguarded:
            assert unguarded.streams.audio
        with pytest.raises(InputError, match="is not audio or video"):
            count(part("audio", playlist))


@pytest.mark.parametrize(
    ("messages", "problem"),
    [
        ([], "one or more messages"),
        ({"role": "user", "content": "hi"}, "one or more messages"),
        (["hi"], r"messages\[0\]: must be a dict"),
        ([{"role": "robot", "content": "hi"}], "not 'robot'"),
        ([{"role": "user"}], "content must be"),
        ([{"role": "assistant", "tool_calls": [{}]}], r"messages\[0\]: tool_calls\[0\] must look like"),
        ("half \ud83d", "lone surrogate"),
        ("x" * 600, "holds 500"),
        ("x" * 1000, "characters; the limit is 1,000"),
        (user(3), r"content\[0\]: must be a dict"),
        (user({"type": "text", "text": 3}), "needs a string"),
        (user({"type": "file", "file": "a.pdf"}), "not 'file'"),
        (user({"type": "image"}), "has nothing under 'image'"),
        (user(*[part("image", PNG)] * 4), "4 media; the limit is 3"),
        (user(part("image", PNG, max_pixel=5)), "'max_pixel' is not an option for image; choose from min_pixels"),
        (user(part("image", PNG, max_pixels="5")), "max_pixels must be a number from 1.*not '5'"),
        (user(part("image", PNG, min_pixels=9, max_pixels=5)), "is above max_pixels"),
        (user(part("image", PNG, min_pixels=1e12)), "holds 500"),
        (user(part("image", PNG, resized_height=64)), "together"),
        (user(part("image", PNG, resized_height=1e-300, resized_width=1e-300)), "resized_height must be"),
        (user(part("image", PNG, max_pixels=1e-300)), "max_pixels must be"),
        (user(part("video", [PNG], fps=1e-40)), "fps must be"),
        (user(part("video", [PNG], sample_fps=2e-5)), "lasts longer than the limit"),
        (user(part("audio", WAV, audio_track=1)), "it has 1 audio track"),
        (user(part("audio", WAV, audio_start=2, audio_end=1)), "must come after"),
        (user(part("video", [PNG], fps=float("nan"))), "fps must be a number"),
        (user(part("video", [PNG], fps=1, nframes=2)), "not both"),
        (user(part("video", [PNG], use_audio_in_video="false")), "true or false"),
    ],
    ids=lambda value: value[:30].encode("ascii", "replace").decode() if isinstance(value, str) else "",
)
def test_a_bad_request_is_refused_with_its_cause(messages, problem):
    options = InputOptions(limits=Limits(items=3, text_characters=1000))
    with pytest.raises(InputError, match=problem):
        Preparer(CONFIG, TOKENIZER, 500).prepare(messages, options)


def test_bad_options_and_tools_are_refused():
    with pytest.raises(InputError, match="'qwen' or 'vllm'"):
        InputOptions(frame_sampling="even")
    with pytest.raises(InputError, match=r"tools\[0\] must look like"):
        Preparer(CONFIG, TOKENIZER, 500).count("hi", InputOptions(), tools=[{"type": "function"}])


@pytest.mark.parametrize("name", VARIABLES)
def test_a_stray_variable_leaves_text_and_sound_alone(monkeypatch, name):
    monkeypatch.setenv(name, "two")
    assert count("hi", part("audio", WAV)).audio_tokens == 7


def test_the_variable_fps_touches_only_a_video_file(monkeypatch):
    clip = part("video", media.video_file(media.numbered_frames(30)))
    for value, frames in ("60", 30), ("30/1", 30), ("30000/3003", 8):
        monkeypatch.setenv("FPS", value)
        assert count(clip).items[0].frames == frames
        assert count(part("video", [PNG] * 2)).items[0].fps == CallSettings().inputs.fps == 2
    for value in "two", "1/0", "0", "nan":
        monkeypatch.setenv("FPS", value)
        with pytest.raises(InputError, match=f"FPS cannot be '{value}'"):
            count(clip)


@pytest.mark.parametrize(
    "given",
    [{"limits": {}}, {"limits": None}, {"fetch": "no"}, {"cancellation": True}, {"fps": 1e-40}, {"timeout": 10**400}],
    ids=lambda given: next(iter(given)),
)
def test_an_option_that_cannot_be_meant_is_refused(given):
    with pytest.raises(InputError, match=f"{next(iter(given))} must be"):
        split_options(given)


def test_a_limit_must_be_a_number():
    with pytest.raises(InputError, match="pixels must be"):
        Limits(pixels="many")


def test_base64_is_read_as_clients_write_it():
    plain = encoded(data := WAV + b"\xfb\xff")
    assert {"+", "/", "="} <= set(plain)
    safe = base64.urlsafe_b64encode(data).decode()
    forms = plain.rstrip("="), safe, safe.rstrip("="), quote(plain), base64.encodebytes(data).decode()
    headers = "video/webm;codecs=vp8,opus;base64", 'audio/mp4; codecs="a, b"; base64', "audio/wav;BASE64"
    sources = [*(f"data:audio/wav;base64,{form}" for form in forms), *(f"data:{head},{plain}" for head in headers)]
    assert keys(*(part("audio", source) for source in sources)) == keys(part("audio", data)) * len(sources)


def test_vllms_joined_jpegs_are_a_list_of_frames():
    frames = [media.picture_file(frame, "JPEG") for frame in media.numbered_frames(3)]
    joined = {"type": "video_url", "video_url": {"url": "data:video/jpeg;base64," + ",".join(map(encoded, frames))}}
    assert keys(joined) == keys(part("video", frames))
    with pytest.raises(InputError, match="may give 1 to 2"):
        count(joined, limits=Limits(frames=2))


def test_a_url_is_escaped_as_a_browser_escapes_it(tmp_path, served):
    (tmp_path / "我的 clip.wav").write_bytes(WAV)
    for name in "我的 clip.wav", "我的%20clip.wav?a=b c#top":
        assert keys(part("audio", f"{served}/{name}")) == keys(part("audio", WAV))


def test_the_strict_fetcher_reads_its_folders_and_nothing_else(tmp_path, served):
    (folder := tmp_path / "public").mkdir()
    for path in (inside := folder / "a clip.wav"), (outside := tmp_path / "private.wav"):
        path.write_bytes(WAV)
    (folder / "link.wav").symlink_to(outside)
    for source in inside, inside.as_uri(), f"data:;base64,{encoded(WAV)}":
        assert count(part("audio", source), fetch=fetch_within(folder)).audio_tokens == 7
    for source in outside, folder / "link.wav", f"{folder}/../private.wav", folder / "gone", f"{served}/private.wav":
        with pytest.raises(InputError, match="a folder that is allowed"):
            count(part("audio", source), fetch=fetch_within(folder))
    with pytest.raises(InputError, match="a folder that is allowed"):
        count(part("audio", inside), fetch=fetch_within())


def test_a_variable_can_switch_speech_off(monkeypatch):
    assert audio_output_enabled()
    monkeypatch.setenv("ENABLE_AUDIO_OUTPUT", "0")
    assert not audio_output_enabled()


def test_keys_cover_all_of_the_content_and_the_options():
    samples = media.sound(2)
    edited = samples.copy()
    edited[16_000] += 0.01
    frames = media.numbered_frames(30)
    clip, reverse = (media.video_file(order, soundtrack=samples) for order in (frames, frames[::-1]))
    found = keys(
        *(part("audio", form(content)) for form in (media.wav, np.copy) for content in (samples, edited)),
        part("audio", samples, sample_rate=8000),
        part("audio", samples, audio_start=1),
        part("audio", samples, audio_end=1),
        *(part("image", frame) for frame in (frames[0], frames[0].reshape(96, 64, 3), frames[1])),
        part("image", frames[0], min_pixels=20_000),
        part("video", frames[:4]),
        part("video", frames[3::-1]),
        part("video", clip),
        part("video", reverse),
        part("video", clip, nframes=6, use_audio_in_video=False),
        part("video", clip, max_pixels=20_000, use_audio_in_video=False),
    )
    assert len(set(found)) == len(found) == 19
    assert {len(key) for key in found} == {16}


def test_a_follow_up_question_decodes_nothing_but_a_changed_file_does(tmp_path, monkeypatch):
    path, preparer = tmp_path / "clip.mp4", Preparer(CONFIG, TOKENIZER, 4096)
    path.write_bytes(media.video_file(media.numbered_frames(30), soundtrack=media.sound(1)))
    messages = user(part("video", path), "What is this?")
    first, _ = preparer.prepare(messages, InputOptions())
    with monkeypatch.context() as patch:
        patch.delattr(video.av, "open")
        again, _ = preparer.prepare(
            [*messages, {"role": "assistant", "content": "Bars."}, *user("Why?")], InputOptions()
        )
    assert [span.medium.data.data_ptr() for span in again.spans] == [
        span.medium.data.data_ptr() for span in first.spans
    ]
    path.write_bytes(media.video_file(media.numbered_frames(30)[::-1]))
    assert media.frame_numbers(preparer.prepare(messages, InputOptions())[0].spans[0].medium.data) == [29, 19, 10, 0]


def test_the_cache_drops_the_least_recently_used():
    cache, made = MediaCache(max_entries=3, max_bytes=100), []
    sizes = {"a": 10, "b": 10, "c": 10, "d": 10, "L": 90, "X": 101}
    for name in "abcadabXXLba":
        cache.get(name.encode(), lambda name=name: made.append(name) or np.zeros(sizes[name], np.uint8))
    assert "".join(made) == "abcdbXXLa"


def test_threads_can_share_a_preparer():
    requests = [user(part("video", media.video_file(media.numbered_frames(n)), min_pixels=4096)) for n in (10, 20, 30)]
    prepare = functools.partial(Preparer(CONFIG, TOKENIZER, 4096).prepare, options=InputOptions())
    with ThreadPoolExecutor(6) as pool:
        results = list(pool.map(prepare, requests * 8))
    assert [media.frame_numbers(prompt.spans[0].medium.data)[-1] for prompt, _ in results] == [9, 19, 29] * 8


def test_text_arrays_wavs_and_pictures_need_no_decoder_library():
    script = """
import sys
sys.modules.update(dict.fromkeys(["av", "soxr", "pi_heif", "transformers", "torchvision"]))
import runtime.inputs.processed
from tests.inputs.asking import ask, part
from bench.support import media
image = media.picture(64, 64)
ask("hi", part("audio", media.sound(1)), part("audio", media.wav(media.sound(1))))
ask(part("image", media.picture_file(image)), part("video", [image] * 2))
"""
    subprocess.run([sys.executable, "-c", script], check=True, cwd=Path(__file__).parents[2])
