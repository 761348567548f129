"""The examples for Pipecat, LiveKit and openai-agents. `make test-clients` gives each an environment of its own."""

import os
import subprocess
import wave
from pathlib import Path

import pytest

from bench.support import media
from runtime._core import Ending
from runtime.features.output_processor import REASONS
from tests.live.calling import KEY, Loudness, voice

ROOT = Path(__file__).parents[2]


@pytest.mark.parametrize("name", ["pipecat", "livekit", "agents"])
def test_a_turn_with_the_turn_model(url, script, monkeypatch, tmp_path, name):
    if not (folder := os.environ.get("OMNI_CLIENTS")):
        pytest.skip("run `make test-clients`")
    monkeypatch.setitem(REASONS, Ending.AUDIO_LENGTH, "stop")  # a random Talker does not end by itself
    monkeypatch.setattr("runtime.features.transcribe.splitter.VoiceDetector", Loudness)
    script.write("Hello", " there")
    question, reply = tmp_path / "question.wav", tmp_path / "reply.wav"
    question.write_bytes(media.wav(voice(2, rate=24_000), 24_000))
    command = [Path(folder, name, "bin/python"), ROOT / f"examples/{name}_call.py", question, reply, f"--url={url}"]
    done = subprocess.run(command, env={"OMNI_API_KEY": KEY}, capture_output=True, text=True, timeout=180, check=False)
    assert (done.returncode, done.stdout) == (0, "Hello there\n"), done.stderr
    assert "error" not in done.stderr.lower()
    with wave.open(str(reply)) as file:
        assert file.getnframes() > 0
