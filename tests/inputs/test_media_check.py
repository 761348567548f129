"""The media check of `omni doctor`."""

import subprocess
import sys

import av
import pytest

from runtime.doctor.media import check_media
from runtime.inputs import containers


def failed(output):
    return [line.partition("FAILED")[0].strip() for line in output.splitlines() if "FAILED" in line]


@pytest.mark.filterwarnings("error")
def test_every_format_is_written_and_read_with_no_warning(capsys):
    assert check_media()
    assert capsys.readouterr().out.count(" ok\n") == 7


def test_a_changed_library_fails_each_check_that_needs_it(monkeypatch, capsys):
    def refuse(*_, **__):
        raise TypeError("unexpected keyword argument")

    monkeypatch.setattr(av, "open", refuse)
    assert not check_media()
    output = capsys.readouterr().out
    assert output.count("FAILED  TypeError: unexpected keyword argument") == 6
    assert "JPEG picture" not in failed(output)


def test_sound_that_decodes_to_silence_fails(monkeypatch, capsys):
    monkeypatch.setattr(containers, "to_mono", lambda channels: 0 * channels[0].astype("float32"))
    assert not check_media()
    assert len(failed(capsys.readouterr().out)) == 6


def test_a_missing_library_is_reported():
    program = "import sys; sys.modules['av'] = None; from runtime.doctor.media import check_media; print(check_media())"
    output = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True).stdout
    assert output.count("FAILED  ModuleNotFoundError") == 6
    assert output.endswith("False\n")
