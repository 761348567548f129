"""The whole model against transformers, in float32 and greedy, on random weights saved in the hub's layout."""

import pytest

from bench.support import models
from bench.support.checkpoint import picture, processor_inputs, sound, turn, video

CONVERSATIONS = {
    "text": [turn("user", "Name three rivers.")],
    "audio 0.4 s": [turn("user", sound(0.4))],
    "audio 8 s": [turn("user", sound(8), "What is said?")],
    "audio 12.6 s": [turn("user", sound(12.6, seed=1))],
    "two images": [turn("user", picture(64, 96), "or", picture(128, 64, seed=1), "?")],
    "video": [turn("user", video(6, 64, 96), "What happens?")],
    "video with sound": [turn("user", video(6, 96, 64, sound_seconds=3.3), "And here?")],
    "mixed turns": [
        turn("system", "Be brief."),
        turn("user", video(4, 64, 64, sound_seconds=1.7), "First"),
        turn("assistant", "A dog."),
        turn("user", sound(2.1, seed=2), picture(96, 96), "Second"),
    ],
}


@pytest.fixture(scope="module", params=["tiny", "unlike", "real_widths"])
def pair(request):
    # The real widths take gigabytes, so that checkpoint is not kept for other tests.
    saved = models.save(request.param) if request.param == "real_widths" else models.saved(request.param)
    with models.load(saved.folder) as omni:
        yield omni, saved


@pytest.mark.parametrize("case", CONVERSATIONS)
def test_generate_matches_transformers(pair, case):
    omni, saved = pair
    inputs = processor_inputs(saved.config, CONVERSATIONS[case], fps=1.83)
    models.assert_matches_transformers(omni, saved.reference, inputs)
