import pytest

from bench.support import models


@pytest.fixture
def omni():
    with models.load() as loaded:
        yield loaded
