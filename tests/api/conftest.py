"""pytest may read this before Triton's mode is chosen, so the fixtures import what they need."""

import pytest


@pytest.fixture(scope="session")
def tiny():
    """Lively weights, for which transformers is the oracle."""
    from bench.support import models

    with models.load("tiny") as omni:
        yield omni


@pytest.fixture(scope="session")
def builtin():
    from bench.support import models

    with models.load("random:tiny") as omni:
        yield omni


@pytest.fixture
def script(builtin, monkeypatch):
    from tests.api.script import Script

    return Script(builtin, monkeypatch)
