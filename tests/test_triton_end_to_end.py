"""The tuned path end to end: Triton kernels in the interpreter, recorded graphs, and the core's own launches."""

from bench.support import models, native
from bench.support.checkpoint import processor_inputs, turn, video


def test_graph_replay_of_triton_kernels_matches_transformers():
    saved = models.saved("tiny")
    inputs = processor_inputs(saved.config, [turn("user", video(4, 64, 64, sound_seconds=1.3), "Hm?")], fps=1.83)
    with native.load("tiny", kernels="triton", max_context=320, max_streams=1) as omni:
        stream = omni._engine.stream
        try:
            models.assert_matches_transformers(omni, saved.reference, inputs, tokens=3, frames=3)
        finally:
            assert not stream.errors
        assert stream.library.mock_launches() >= 7  # a prefill, two tokens, three frames and a packet
