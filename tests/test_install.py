"""The wheel as a user gets it: in a new environment with the newest versions allowed, and run outside the checkout.

The Dockerfile's own commands build and install it. It is run beside a user's own `models` and `kernels` folders.
Ray is left out: its tests' guards depend on its pin.
"""

import base64
import json
import os
import re
import shutil
import subprocess
import sys
import wave
import zipfile
from pathlib import Path

import pytest
from uv import find_uv_bin

from bench.support import media, speech
from bench.support.serving import serving
from tests.server.asking import decoded

ROOT = Path(__file__).parents[1]
MODEL = ("--model", "random:tiny", "--device", "cpu")
DOCKERFILE = (ROOT / "Dockerfile").read_text().replace("\\\n", "")


def run(*command, **where):
    done = subprocess.run(command, capture_output=True, text=True, check=False, **where)
    assert done.returncode == 0, done.stdout + done.stderr
    return done


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    """By way of the sdist, from a copy with no earlier builds, so that a file missing from either shows."""
    folder = tmp_path_factory.mktemp("install")
    litter = [pattern.removeprefix("**/") for pattern in (ROOT / ".dockerignore").read_text().split()]
    shutil.copytree(ROOT, folder / "source", symlinks=True, ignore=shutil.ignore_patterns(*litter))
    (folder / "uv").symlink_to(find_uv_bin())
    arguments = {
        "PATH": f"{folder}:{os.environ['PATH']}",
        "PYTHON": sys.executable,
        "EXTRAS": "server",  # CuPy is optional, and this shows it
        "WHEELS": f"{folder}/wheels",
        "ENVIRONMENT": f"{folder}/environment",
    }
    [commands] = re.findall(r"^RUN (uv .*)", DOCKERFILE, re.MULTILINE)
    done = run("sh", "-c", commands, cwd=folder / "source", env=os.environ | arguments)
    print(done.stderr[-4000:])  # the versions, for the report of a failure
    yield folder
    shutil.rmtree(folder)  # gigabytes, which pytest would keep


@pytest.fixture(scope="module")
def programs(installed, tmp_path_factory):
    """The new environment's `bin`, with the working directory and the variables of a user who has just made it."""
    environment, home = installed / "environment", tmp_path_factory.mktemp("home")
    for name in ("models", "kernels"):
        (home / name).mkdir()
        (home / name / "__init__.py").write_text("raise SystemExit('the wrong package')")
    (home / "question.wav").write_bytes(media.wav(media.sound(2)))
    (home / "question.mp3").write_bytes(media.audio_file(speech.babble(2), speech.RATE, "mp3", "libmp3lame"))
    (home / "film.mp4").write_bytes(media.video_file(media.numbered_frames(20), 10, soundtrack=media.sound(2)))
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(home)
        run(find_uv_bin(), "pip", "install", "--python", environment, "openai")
        patch.setenv("PYTHONPATH", os.fspath(home))
        patch.delenv("TRITON_INTERPRET")
        yield environment / "bin"


@pytest.fixture(scope="module")
def server(programs):
    with serving(*MODEL, script=programs / "omni") as running:
        yield running


def test_the_wheel_holds_one_package_and_its_data(installed):
    [wheel] = installed.glob("wheels/*.whl")
    names = zipfile.ZipFile(wheel).namelist()
    assert {name.partition("/")[0] for name in names if ".dist-info/" not in name} == {"runtime"}
    for data in ("kernels/tuned.json", "cuda/mtp.cu", "server/realtime/page.html", "py.typed"):
        assert f"runtime/{data}" in names


def test_the_environment_has_the_wheel_and_no_other_extra(programs):
    program = "import runtime._core as core; print(core.__file__)"
    assert Path(run(programs / "python", "-c", program).stdout).is_relative_to(programs.parent)
    listed = json.loads(run(find_uv_bin(), "pip", "list", "--python", programs.parent, "--format", "json").stdout)
    assert {package["name"] for package in listed}.isdisjoint({"ray", "transformers"})


def test_the_containers_health_check_passes_beside_a_server(programs, server):
    [check] = re.findall(r"^HEALTHCHECK .* CMD (.*)", DOCKERFILE, re.MULTILINE)
    program, *arguments = json.loads(check.replace(":8000/", f":{server.port}/"))
    run(programs / program, *arguments)


def test_chat_answers_a_video_and_an_mp3_aloud(programs):
    options = "--video film.mp4 --audio question.mp3 --out reply.wav --max-tokens 8 --max-audio-seconds 1 --seed 0"
    done = run(programs / "omni", "chat", *MODEL, *options.split())
    assert done.stdout.strip()
    assert "noise" in done.stderr
    with wave.open("reply.wav") as reply:
        assert (reply.getframerate(), reply.getnchannels()) == (24_000, 1)
        assert reply.getnframes() > 1000


def test_transcribe_reads_an_mp3(programs):
    transcript = json.loads(run(programs / "omni", "transcribe", "question.mp3", *MODEL, "--format", "json").stdout)
    assert transcript["seconds"] == pytest.approx(2, abs=0.1)
    assert transcript["text"]


@pytest.mark.parametrize("name", ["question.wav", "question.mp3", "film.mp4"])
def test_the_server_answers_aloud_through_the_openai_package(programs, server, name):
    turn = run(programs / "python", "-P", ROOT / "tests/server/spoken_turn.py", f"{server.url}/v1", name)
    completion = json.loads(turn.stdout)
    heard = completion["usage"]["prompt_tokens_details"]
    assert heard["audio_tokens"] == pytest.approx(26, abs=1)  # two seconds, and AAC fills its last frame
    assert bool(heard.get("video_tokens")) == (name == "film.mp4")
    reply = completion["choices"][0]["message"]["audio"]
    codec, pcm = decoded(base64.b64decode(reply["data"]))
    assert reply["transcript"]
    assert codec == "mp3"
    assert len(pcm) / 2 / 24_000 == pytest.approx(0.8, abs=0.1)
    warnings = [line for line in server.log.read_text().splitlines() if "warning" in line.lower()]
    assert all("noise" in line for line in warnings), warnings
