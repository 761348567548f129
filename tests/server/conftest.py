import pytest

from bench.support import models
from bench.support.serving import serving

KEY = "sk-test-7f3a9c"
ORIGIN = "https://allowed.example"
ENGINE = {"max_context": 2048, "max_streams": 4, "max_waiting": 2}
SMALL = ["--device=cpu", *(f"--{name.replace('_', '-')}={value}" for name, value in ENGINE.items())]
MAX_REQUESTS, MAX_BODY_BYTES = 12, 8 << 20


@pytest.fixture(scope="session")
def media_folder(tmp_path_factory):
    return tmp_path_factory.mktemp("media")


@pytest.fixture(scope="session")
def server(media_folder):
    """One process for every test that leaves it as it was."""
    limits = f"--max-requests={MAX_REQUESTS}", f"--max-body-bytes={MAX_BODY_BYTES}"
    access = f"--allow-origin={ORIGIN}", f"--allow-media-folder={media_folder}"
    with serving("--model=random:tiny", *SMALL, *limits, *access, key=KEY) as started:
        yield started


@pytest.fixture(scope="session")
def scripted():
    """It has no key, and little patience."""
    options = "--allow-host=omni.test", "--allow-media-network=127.0.0.1", "--vllm-audio-chunks", "--client-timeout=2"
    with serving("--model=random:tiny", *SMALL, *options, module="tests.server.scripted") as started:
        yield started


@pytest.fixture(scope="session")
def omni():
    """The server's model, through the Python API."""
    with models.load("random:tiny") as loaded:
        yield loaded


@pytest.fixture
def client(server):
    with server.client() as opened:
        yield opened
