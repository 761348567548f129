import pytest

from bench import report


@pytest.fixture(autouse=True)
def out(tmp_path, monkeypatch):
    monkeypatch.setattr(report, "_folder", tmp_path)
    return tmp_path
