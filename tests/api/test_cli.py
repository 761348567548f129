"""The `omni` command and the examples, run as a user would."""

import io
import json
import os
import re
import runpy
import shutil
import subprocess
import sys
import wave
from pathlib import Path

import av
import pytest

from bench.support import media, models, speech
from runtime import InputError, Omni
from runtime.cli import main, stdin
from runtime.engine.request import SpeechTask
from tests.api.script import Script

ROOT = Path(__file__).parents[2]
MODEL = ("--model", "random:tiny")
LOADED = (*MODEL, "--max-context", "2048")

pytestmark = pytest.mark.filterwarnings("always:.*random weights")


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("voice.wav").write_bytes(media.wav(speech.babble(2)))
    Path("photo.png").write_bytes(media.picture_file(media.picture(64, 96)))
    Path("film.mp4").write_bytes(media.video_file(media.numbered_frames(30)))


@pytest.fixture
def asked(monkeypatch):
    """The messages and options of each request."""
    calls, stream = [], Omni.stream
    monkeypatch.setattr(
        Omni, "stream", lambda omni, m, **options: calls.append((m, options)) or stream(omni, m, **options)
    )
    return calls


def rate_and_length(path):
    with wave.open(path) as file:
        return file.getframerate(), file.getnframes()


def python(*arguments, **settings):
    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    return subprocess.run([sys.executable, *arguments], capture_output=True, env=environment, check=True, **settings)


def test_help_imports_nothing_heavy():
    done = python("-X", "importtime", "-m", "runtime.cli", "--help", text=True)
    assert all(name in done.stdout for name in ("chat", "speak", "transcribe", "tokens"))
    assert not {"torch", "numpy"} & {line.split()[-1] for line in done.stderr.splitlines()}


def test_chat_streams_text_and_writes_speech(capsys, asked):
    files = ["--image", "photo.png", "--audio", "voice.wav", "--video", "film.mp4", "--image", "photo.png"]
    limits = ["--max-tokens", "6", "--max-audio-seconds", "0.16", "--video-max-tokens", "128", "--seed", "0"]
    assert main(["chat", *LOADED, *files, *limits, "--out", "reply.wav", "Well?"]) == 0
    out, err = capsys.readouterr()
    [(messages, options)] = asked
    assert [part["type"] for part in messages[0]["content"]] == ["image", "audio", "video", "image", "text"]
    with models.load("random:tiny") as omni:
        assert out == omni.chat(messages, **options).text + "\n"
    assert rate_and_length("reply.wav") == (24_000, 2 * 1920 - 555)
    assert all(words in err for words in ("are noise", "encoded", "first token", "first audio"))


def test_a_conversation_keeps_its_history_and_survives_mistakes(capsys, asked, monkeypatch):
    Path("bad.png").write_text("not a picture")
    lines = ["One", "/image gone.png", "/image bad.png", "Lost", "/image photo.png", "Two", "", "/reset", "Three"]
    monkeypatch.setattr(sys, "stdin", io.StringIO("\n".join(lines)))
    assert main(["chat", *LOADED, "--system", "Be brief.", "--max-tokens", "3"]) == 0
    out, err = capsys.readouterr()
    _, _, (second, _), (third, _) = asked
    assert [turn["role"] for turn in second] == ["system", "user", "assistant", "user"]
    assert out.startswith(second[2]["content"] + "\n")
    assert second[3]["content"][0] == {"type": "image", "image": "photo.png"}
    assert [turn["content"] for turn in third] == ["Be brief.", "Three"]
    assert err.count("omni: error:") == 2


def test_reasoning_stays_out_of_the_output_and_calls_are_json_lines(capsys, monkeypatch):
    omni = models.load("random:tiny")
    Script(omni, monkeypatch).write("<think>Hm.</think>", "So.", '<tool_call>{"name": "f"}</tool_call>')
    monkeypatch.setattr(Omni, "from_pretrained", lambda name, **settings: omni)
    Path("tools.json").write_text('[{"type": "function", "function": {"name": "f"}}]')
    assert main(["chat", "Hi", *MODEL, "--tools", "tools.json", "--max-audio-seconds", "0.1"]) == 0
    out, err = capsys.readouterr()
    answer, call = out.splitlines()
    assert (answer, json.loads(call)["function"], err[:4]) == ("So.", {"name": "f", "arguments": "{}"}, "Hm.\n")


def test_chat_keeps_to_a_schema_or_calls_the_tool_named(capsys):
    Path("schema.json").write_text('{"const": [1]}')
    Path("tools.json").write_text('[{"type": "function", "function": {"name": "f"}}]')
    options = ["chat", "Hi", *LOADED, "--response-format", "schema.json", "--max-tokens", "80"]
    assert main(options) == 0
    assert capsys.readouterr().out == "[1]\n"
    assert main([*options, "--tools", "tools.json", "--tool-choice", "f"]) == 0
    assert json.loads(capsys.readouterr().out)["function"] == {"name": "f", "arguments": "{}"}


def test_speak_reads_a_pipe():
    done = python(
        "-m", "runtime.cli", "speak", *MODEL, "--max-audio-seconds", "0.16", "--seed", "0", input="Olá".encode()
    )
    assert rate_and_length("speech.wav") == (24_000, 2 * 1920 - 555)
    assert b"4 out" in done.stderr


def test_transcribe_writes_the_format_asked_for(capsys):
    assert main(["transcribe", "voice.wav", *LOADED, "--language", "en", "--out", "voice.srt"]) == 0
    assert Path("voice.srt").read_text(encoding="utf-8").startswith("1\n00:00:00,000 --> ")
    assert main(["transcribe", "voice.wav", *LOADED, "--format", "json"]) == 0
    assert json.loads(capsys.readouterr().out)["seconds"] == 2


def test_tokens_needs_no_weights(capsys):
    assert main(["tokens", "--model", "random:30b", "--audio", "voice.wav", "--image", "photo.png"]) == 0
    assert "32 of media" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("arguments", "status", "problem"),
    [
        (["chat", *LOADED, "--image", "voice.wav"], 2, "(voice.wav)"),
        (["chat", *LOADED, "Hi", "--voice", "bob", "--out", "a.wav"], 2, "choose from aiden, chelsie, ethan"),
        (["chat", *LOADED, "Hi", "--voice", "ethan"], 2, "--voice needs --out"),
        (["chat", *LOADED, "Hi", "--timeout", "0"], 1, "timeout"),
        (["chat", "Hi", "--model", "random:huge"], 2, "choose from random:tiny, random:30b"),
        (["tokens", *MODEL], 2, "give a text"),
    ],
)
def test_an_error_is_one_line_and_a_status(capsys, arguments, status, problem):
    assert main(arguments) == status
    [line] = [line for line in capsys.readouterr().err.splitlines() if "warning" not in line]
    assert line.startswith("omni: error: ")
    assert problem in line


@pytest.mark.parametrize("path", [["--audio", "gone.wav"], ["--out", "gone/reply.wav"]])
def test_a_wrong_path_is_caught_before_loading(capsys, path):
    with pytest.raises(SystemExit, match="2"):
        main(["chat", *MODEL, *path])
    assert path[1] in capsys.readouterr().err


@pytest.mark.parametrize(
    ("arguments", "problem"),
    [
        (["chat", "--adapter", "a", "--adapter", "b"], "--adapter: may be given only once"),
        (["serve", "--adapter", "a", "--adapter", "b"], "--adapter: may be given only once"),
        (["chat", "--system", "a", "--system", "b"], "--system: may be given only once"),
        (["speak", "--out", "a.wav", "--out", "b.wav"], "--out: may be given only once"),
        (["speak", "--out", "a.m4a"], ".mp3, .ogg"),
        (["transcribe", "voice.wav", "--out", "a.jsonl"], ".json, .srt"),
    ],
)
def test_what_cannot_be_done_as_named_is_refused_before_loading(capsys, monkeypatch, arguments, problem):
    monkeypatch.delattr(Omni, "from_pretrained")
    with pytest.raises(SystemExit, match="2"):
        sys.exit(main([*arguments, *MODEL]))
    assert problem in capsys.readouterr().err


def test_an_empty_pipe_is_not_answered(capsys, monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.StringIO(""))
    assert main(["chat", "-", *MODEL]) == 2
    assert "standard input is empty" in capsys.readouterr().err


def test_speak_writes_the_format_of_the_suffix_and_chat_names_both_cuts(capsys):
    assert main(["speak", "Hi", *MODEL, "--max-audio-seconds", "0.16", "--out", "a.mp3"]) == 0
    with av.open("a.mp3") as file:
        assert file.format.name == "mp3"
    limits = ["--max-tokens", "2", "--min-tokens", "2", "--min-audio-seconds", "0.08", "--max-audio-seconds", "0.08"]
    assert main(["chat", "Hi", *LOADED, *limits, "--out", "a.wav"]) == 0
    assert "its token limit; the speech reached its length limit" in capsys.readouterr().err


def test_tokens_takes_a_tokenizer_and_tools(capsys, hub_files):
    tools = '[{"type": "function", "function": {"name": "météo"}}]\r\n'
    counts = []
    for encoding in ("utf-8", "utf-8-sig", "utf-16"):
        Path("tools.json").write_bytes(tools.encode(encoding))
        assert main(["tokens", "Hi", *MODEL, "--tools", "tools.json"]) == 0
        counts.append(capsys.readouterr().out)
    assert main(["tokens", "Hi", *MODEL]) == 0
    assert counts[0] == counts[1] == counts[2] != capsys.readouterr().out
    shutil.copytree(hub_files, "bare", ignore=shutil.ignore_patterns("chat_template.json"))
    assert main(["tokens", "Hi", "--model", "bare"]) == 2
    assert main(["tokens", "Hi", "--model", "bare", "--tokenizer", str(hub_files)]) == 0


@pytest.mark.parametrize("read", [stdin.whole, stdin.arriving, lambda: (f"{line}\n" for line in stdin.lines(""))])
def test_standard_input_is_read_as_editors_save_it(monkeypatch, read):
    def text(data):
        Path("piped").write_bytes(data)
        with Path("piped").open(encoding="ascii", errors="surrogateescape", newline="\n") as file:
            monkeypatch.setattr(sys, "stdin", file)
            return "".join(read())

    assert text("Olá\r\n好\r\n".encode("utf-8-sig")) == text("Olá\r好\r".encode()) == "Olá\n好\n"
    for data in ("Hi".encode("utf-16"), "Hi".encode("utf-16-le"), "Olá\n".encode("cp1252")):
        with pytest.raises(InputError, match=r"not UTF-8.*UTF-16"):
            text(data)


@pytest.fixture
def example(monkeypatch, capsys):
    def run(name, *arguments):
        monkeypatch.setattr(sys, "argv", [name, *arguments])
        runpy.run_path(str(ROOT / "examples" / name), run_name="__main__")
        return capsys.readouterr().out

    # A random Talker would run on to the examples' own limits.
    monkeypatch.setattr("runtime.options.SpeechTask", lambda voice, sampling, *_: SpeechTask(voice, sampling, 4, 4))
    return run


def test_the_demo_runs_with_no_gpu_and_no_files(example, monkeypatch):
    monkeypatch.setattr("torch.cuda.is_available", lambda: False)
    out = example("ask.py")
    assert all(words in out for words in ("noise", "--model Qwen/Qwen3-Omni-30B-A3B-Instruct"))
    assert rate_and_length("reply.wav") == (24_000, 4 * 1920 - 555)


def test_the_voice_assistant_uses_its_tool(example, monkeypatch):
    omni = models.load("random:tiny")
    script, chat = Script(omni, monkeypatch), omni.chat

    def scripted(messages, **options):
        call = '<tool_call>{"name": "local_time", "arguments": {"zone": "UTC"}}</tool_call>'
        script.write(call if len(messages) == 2 else f"It is {messages[-1]['content']}")
        return chat(messages, **options)

    monkeypatch.setattr(omni, "chat", scripted)
    monkeypatch.setattr(Omni, "from_pretrained", lambda name: omni)
    assert re.search(r"It is \w+day \d\d:\d\d", example("voice_assistant.py", "voice.wav"))
    assert rate_and_length("reply.wav")[1] > 0


def test_video_questions_share_the_video(example):
    first, second = map(int, re.findall(r"\((\d+) of", example("video_questions.py", "film.mp4", *MODEL)))
    assert first == 0 < second


def test_the_meeting_gets_subtitles(example):
    assert "Wrote 1 segments" in example("meeting.py", "voice.wav", *MODEL)
    assert " --> " in Path("meeting.srt").read_text(encoding="utf-8")


def test_the_transformers_program_runs(example):
    assert "s of speech" in example(
        "from_transformers.py", "photo.png", "--model", str(models.saved("tiny").folder), "--max-new-tokens", "2"
    )
