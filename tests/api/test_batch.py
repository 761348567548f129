"""`omni batch`, and `omni transcribe` on several files, run as a user would."""

import fcntl
import json
import os
import runpy
import sys
import wave
from pathlib import Path

import pytest
from openai.types.chat import ChatCompletion
from PIL import Image

from bench.support import media, speech
from runtime import EngineError, Omni
from runtime.cli import main

LOADED = ("--model", "random:tiny", "--max-context", "2048", "--max-streams", "4")
OUT = Path("rows.jsonl")
FOLDER = ("batch", "in", "--out", str(OUT), "--prompt", "What?", "--max-tokens", "3", "--temperature", "1", *LOADED)
REQUESTS = ("batch", "requests.jsonl", "--out", str(OUT), *LOADED)

pytestmark = pytest.mark.filterwarnings("ignore:.*random weights")


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    """No name tells what its file is."""
    monkeypatch.chdir(tmp_path)
    Path("in/deep").mkdir(parents=True)
    first, *rest = map(Image.fromarray, media.numbered_frames(4))
    files = {
        "a.png": media.wav(speech.babble(1)),
        "b.wav": media.picture_file(media.picture(64, 96), "JPEG"),
        "c.txt": b"Only some notes.\n" * 50,
        "d": media.picture_file(first, "GIF", save_all=True, append_images=rest, duration=500),
        "deep/e.mp3": media.video_file(media.numbered_frames(30)),
        "f.mp4": media.audio_file(media.sound(1), 16_000, "mp4", "aac"),
        os.fsdecode(b"g\xff\n"): media.heic_file(media.picture(64, 64)),
        "h.wav": b"",
        ".hidden": b"",
    }
    for name, data in files.items():
        Path("in", name).write_bytes(data)


def rows(path=OUT):
    return [json.loads(line) for line in Path(path).read_bytes().splitlines()]


def line(custom_id, content="Hi", **body):
    body = {"model": "any", "messages": [{"role": "user", "content": content}], "max_tokens": 3} | body
    request = {"custom_id": custom_id, "method": "POST", "url": "/v1/chat/completions", "body": body}
    return json.dumps(request, ensure_ascii=False) + "\n"


def test_a_folder_gets_a_row_for_each_file_and_a_torn_run_is_finished(capsys):
    os.mkfifo("in/pipe")
    assert main(FOLDER) == 0
    assert [row["kind"] for row in rows()] == ["audio", "image", None, "video", "video", "audio", "image", None]
    assert [row["file"] for row in rows() if row["error"]] == ["c.txt", "h.wav"]
    assert Path("in", rows()[6]["file"]).exists()
    whole = OUT.read_bytes()
    for kept in (5, whole.index(b"deep/"), len(whole) - 1, len(whole)):
        OUT.write_bytes(whole[:kept])
        assert main(FOLDER) == 0
        assert OUT.read_bytes() == whole
    assert "8 rows in rows.jsonl, 2 with errors; 0 in" in capsys.readouterr().err

    Path("in/a0").write_bytes(Path("in/a.png").read_bytes())
    assert main(FOLDER) == 0
    assert OUT.read_bytes().startswith(whole)
    assert [row["file"] for row in rows()[8:]] == ["a0"]

    OUT.write_bytes(torn := whole[:-9])
    assert main([*FOLDER, "--system", "Be brief."]) == 2
    Path("in/b.wav").write_bytes(Path("in/b.wav").read_bytes()[::-1])
    assert main(FOLDER) == 2
    assert "line 2 of rows.jsonl belongs to another job" in capsys.readouterr().err
    assert OUT.read_bytes() == torn


@pytest.mark.parametrize("content", [b"My notes", b"My notes\n", b'{"id": [], "error": null}\n', line("a").encode()])
def test_another_file_is_left_as_it_is(content):
    OUT.write_bytes(content)
    assert main(FOLDER) == 2
    assert OUT.read_bytes() == content


def test_an_output_that_is_being_written_is_refused(capsys):
    with OUT.open("ab") as held:
        fcntl.flock(held, fcntl.LOCK_EX)
        assert main(FOLDER) == 1
    assert "another process is writing" in capsys.readouterr().err


def test_a_stopped_engine_writes_no_error_rows(monkeypatch):
    def failing(omni, *_):
        omni._engine._stop(EngineError("the card fell out"))
        omni.health()

    Path("requests.jsonl").write_text(line("a"))
    monkeypatch.setattr(Omni, "_prepare", failing)
    assert main(REQUESTS) == 1
    assert not rows()


def test_a_folders_speech_goes_beside_the_rows_and_is_not_taken_for_input():
    command = ["batch", "in/deep", "--out", "in/deep/rows", "--max-tokens", "2", *LOADED]
    for _ in range(2):
        assert main([*command, "--voice", "ethan", "--max-audio-seconds", "0.16"]) == 0
    [row] = rows("in/deep/rows")
    with wave.open(f"in/deep/{row['audio']}") as file:
        assert file.getnframes() > 0


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["in", "--top-p", "7"], "top_p"),
        (["in", "--voice", "nobody"], "unknown voice"),
        (["in", "--text-only"], "not a folder"),
        (["in/c.txt", "--prompt", "What?"], "--prompt is for a folder"),
        (["in/a.png"], "neither a folder nor a batch file"),
        (["absent"], "not a folder"),
    ],
)
def test_misuse_is_one_error_and_no_rows(arguments, cause, capsys):
    assert main(["batch", *arguments, "--out", str(OUT), *LOADED]) == 2
    assert cause in capsys.readouterr().err
    assert not (OUT.exists() and rows())


def test_requests_mean_what_they_mean_on_the_server(builtin):
    def hearing(path):
        return [{"type": "audio_url", "audio_url": {"url": Path(path).resolve().as_uri()}}]

    spoken = {"modalities": ["text", "audio"], "audio": {"voice": "alloy", "format": "flac"}, "max_audio_seconds": 0.16}
    good = [
        line("choices", n=2, seed=5, temperature=1, logprobs=True),
        line("../../" + "x" * 300, **spoken),
        line("file", hearing("in/a.png")),
    ]
    bad = {
        line("choices"): "custom_id of line 1",
        line("outside", hearing("requests.jsonl")): "--allow-media-folder",
        line("unknown", best_of=2): "best_of",
        line("streamed", stream=True): "stream",
        line("reasons", reasoning_effort="high"): "does not reason",
        line("url").replace("chat/completions", "embeddings"): "/v1/chat/completions",
        line("torn")[:40] + "\n": "line 10 is not JSON",
        line(7): "custom_id",
    }
    bad[line("code page", "\udce9")] = "UTF-8"
    Path("requests.jsonl").write_text("".join([*good, *bad]), errors="surrogateescape")
    assert main([*REQUESTS, "--allow-media-folder", "in"]) == 0
    choices, said, heard = (ChatCompletion.model_validate(row["response"]["body"]) for row in rows()[:3])
    expected = [builtin.chat("Hi", voice=None, max_tokens=3, temperature=1, seed=seed).text for seed in (5, 6)]
    assert [choice.message.content for choice in choices.choices] == expected
    [file] = Path("rows.jsonl.audio").iterdir()
    assert (said.choices[0].message.audio.path, file.read_bytes()[:4]) == (str(file), b"fLaC")
    assert heard.usage.prompt_tokens_details.audio_tokens == 13
    for row, cause in zip(rows()[3:], bad.values(), strict=True):
        assert row["response"]["status_code"] == 400
        assert cause in row["error"]["message"]
        assert cause in row["response"]["body"]["error"]["message"]


def test_requests_are_the_same_however_they_are_saved():
    text = line("é\u2028", temperature=1) + "\n" + line("b").rstrip()
    Path("requests.jsonl").write_text(text)
    assert main([*REQUESTS, "--text-only"]) == 0
    first = rows()
    assert [(row["custom_id"], row["error"]) for row in first] == [("é\u2028", None), ("b", None)]
    OUT.write_bytes(OUT.read_bytes()[:50])
    for encoding in ("utf-16", "utf-8-sig", "utf-16-be"):
        Path("requests.jsonl").write_text(text, encoding, newline="\r\n")
        assert main([*REQUESTS, "--text-only"]) == 0
        assert [row["response"]["body"]["choices"] for row in rows()] == [
            row["response"]["body"]["choices"] for row in first
        ]


def test_transcribe_takes_several_files_and_goes_on_past_a_bad_one(capsys):
    command = ["transcribe", *LOADED, "in/a.png", "in/c.txt", "in/f.mp4"]
    assert main([*command, "--out-dir", "subtitles", "--format", "srt"]) == 2
    assert sorted(path.name for path in Path("subtitles").iterdir()) == ["a.srt", "f.srt"]
    assert "omni: error: in/c.txt: " in capsys.readouterr().err
    assert main(["transcribe", *LOADED, "in/a.png", "--audio-track", "1"]) == 2
    assert "track" in capsys.readouterr().err
    assert main([*command, "--out", "all.txt"]) == 2
    assert main([*command, "in/a.png", "--out-dir", "twice"]) == 2
    assert "would both be written" in capsys.readouterr().err


def test_the_example_for_vllm_users_runs(monkeypatch, capsys):
    arguments = ["in/a.png", "in/h.wav", "--model", "random:tiny", "--max-tokens", "3"]
    monkeypatch.setattr(sys, "argv", ["from_vllm.py", *arguments])
    runpy.run_path(str(Path(__file__).parents[2] / "examples/from_vllm.py"), run_name="__main__")
    out = capsys.readouterr().out
    assert out.startswith("in/a.png: ")
    assert "in/h.wav failed: conversations[1]" in out
