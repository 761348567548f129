"""pytest may read this before Triton's mode is chosen, so the fixtures import what they need."""

import pytest


@pytest.fixture(scope="session")
def omni():
    from bench.support import models

    with models.load("random:tiny", max_context=4096, max_streams=6, cache_tokens=32_768) as loaded:
        yield loaded


@pytest.fixture
def script(omni, monkeypatch):
    from tests.api.script import Script

    return Script(omni, monkeypatch)


@pytest.fixture(autouse=True)
def detector(request, monkeypatch):
    """Silero takes only real speech for speech, so loudness stands in for it."""
    from tests.live.calling import Loudness

    if "silero" not in request.node.name:
        monkeypatch.setattr("runtime.features.live.turn_detector.VoiceDetector", Loudness)
    if "turn_model" not in request.node.nodeid:  # nor can it judge a tone, so the timer ends turns
        monkeypatch.setattr("runtime.features.live.turn_model.load", lambda _: None)


@pytest.fixture(scope="session")
def url(omni):
    from tests.live.calling import serving

    with serving(omni) as address:
        yield address
