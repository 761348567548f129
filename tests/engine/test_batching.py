"""A request's reply does not depend on what else the engine is doing, or did before."""

from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np
import pytest

from bench.support import models, native
from bench.support.checkpoint import picture, processor_inputs, sound, turn, video
from runtime._core import StepKind
from runtime.engine import sizes
from tests.engine.traffic import ENDLESS, SHORT, mixed_requests, nudged_logits, reply_of, wait_until_idle, watched_steps

REQUESTS = list(mixed_requests(16))


@pytest.fixture(scope="module")
def alone():
    def replies():
        with models.load() as omni:
            return [omni.chat(messages, **options) for messages, options in REQUESTS]

    plain = replies()
    with nudged_logits():
        for nudged, reply in zip(replies(), plain, strict=True):
            models.assert_same_reply(nudged, reply)
    return plain


def assert_all_same(replies, alone):
    for ours, expected in zip(replies, alone, strict=True):
        models.assert_same_reply(ours, expected)


@pytest.mark.parametrize("load", [models.load, native.load], ids=["exact shapes", "padded and launched ahead"])
def test_sixteen_at_once_give_what_each_gives_alone(alone, load):
    with watched_steps() as shapes, load(max_streams=11) as omni:
        with omni.stream("A stream that is there throughout.", **ENDLESS) as bystander:
            next(bystander)
            streams = [omni.stream(messages, **options) for messages, options in REQUESTS]
            assert_all_same(map(reply_of, streams), alone)
        wait_until_idle(omni)
    assert any(shape.rows and shape.thinker_rows for shape in shapes), "decode rows never rode on a prefill"
    for kind in (StepKind.THINK, StepKind.TALK, StepKind.VOCODE):
        assert max(shape.rows for shape in shapes if shape.kind == kind) > 2


def test_threads_that_join_and_cancel_change_nothing(alone, omni):
    def ask(request):
        with omni.stream("Never mind.", **ENDLESS) as abandoned:
            next(abandoned)
        return omni.chat(request[0], **request[1])

    with ThreadPoolExecutor(5) as threads:
        assert_all_same(threads.map(ask, REQUESTS), alone)


def test_a_slot_keeps_nothing_from_its_last_request(alone):
    with models.load(max_streams=1) as omni:
        assert_all_same([omni.chat(messages, **options) for messages, options in reversed(REQUESTS)], alone[::-1])


@pytest.mark.parametrize("text_tokens", [70, 6], ids=["while thinking", "while only speaking"])
def test_a_paused_request_gives_what_an_unpaused_one_does(text_tokens):
    options = {"min_tokens": text_tokens, "max_tokens": text_tokens, "min_audio_seconds": 6, "max_audio_seconds": 6}
    options |= {"temperature": 1.0, "repetition_penalty": 1.3}
    prompts = [[turn("user", medium)] for medium in (sound(1.5), picture(64, 96), video(4, 64, 64))]
    with models.load(max_context=160) as omni:
        roomy = [omni.chat(messages, seed=1, **options) for messages in prompts]
    with models.load(max_context=160, cache_tokens=176) as cramped:
        streams = [cramped.stream(messages, seed=1, **options) for messages in prompts]
        assert_all_same(map(reply_of, streams), roomy)
        assert cramped.health().preemptions > 0
        wait_until_idle(cramped)


@pytest.mark.parametrize("chunk", [7, 64])
def test_prefill_in_chunks_equals_the_whole(omni, chunk):
    messages = [turn("user", sound(3), picture(256, 224), "and", video(4, 96, 64), "?")]
    whole = omni.chat(messages, logprobs=5, **SHORT)
    with (
        mock.patch.multiple(sizes, PROMPT_SIZES=(chunk,), LONE_CHUNK=chunk),
        models.load() as cut,
        watched_steps() as shapes,
    ):
        pieces = cut.chat(messages, logprobs=5, **SHORT)
    assert max(shape.thinker_rows for shape in shapes) == chunk
    models.assert_same_reply(pieces, whole)
    scores = [[entry.logprob for entry in reply.logprobs] for reply in (pieces, whole)]
    np.testing.assert_allclose(*scores, atol=1e-4)


@pytest.mark.parametrize("load", [models.load, native.load], ids=["exact shapes", "padded"])
@pytest.mark.parametrize(
    "medium", [sound(0.99), sound(4.3), sound(35.1), video(10, 64, 96, sound_seconds=4.4)], ids=range(4)
)
def test_media_encoded_in_slices_and_pieces_match_transformers(load, medium):
    saved = models.saved("tiny")
    small = {"VISION_SLICE_PATCHES": 48, "VISION_PIECE_OPERATIONS": 1, "PROMPT_SIZES": (32, 96), "LONE_CHUNK": 96}
    with mock.patch.multiple(sizes, **small), load() as omni:
        models.assert_matches_transformers(
            omni, saved.reference, processor_inputs(saved.config, [turn("user", medium)])
        )
