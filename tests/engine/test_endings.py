"""Refusing, cancelling, timing out and failing: each leaves nothing behind and no one waiting."""

import gc
import random
import threading
import time
import weakref
from unittest import mock

import pytest
import torch

from bench.support import models
from bench.support.checkpoint import picture, sound, turn
from runtime import AudioChunk, BusyError, EngineError, InputError
from runtime.engine.runner import ModelRunner
from runtime.engine.stages.encode import EncoderStage
from runtime.engine.stages.talk import TalkerStage
from runtime.engine.stages.think import ThinkerStage
from runtime.engine.stages.vocode import VocoderStage
from runtime.models.vision_encoder import VisionEncoder
from tests.engine.traffic import ENDLESS, SHORT, mixed_requests, reply_of, wait_until_idle


def test_a_prompt_that_fits_only_the_thinker_is_refused_and_others_go_on():
    with models.load(max_context=64) as omni:
        running = omni.stream("Hello", **SHORT)
        text = "x" * (62 - omni.count_tokens("").prompt_tokens)
        with pytest.raises(InputError, match="Talker's prompt has 67 tokens"):
            omni.stream(text)
        assert reply_of(running).finish_reason == "audio_length"
        assert len(omni.chat(text, voice=None, min_tokens=9).token_ids) == 3


def test_a_full_queue_is_a_busy_error():
    with models.load(max_streams=1, max_waiting=1) as omni:
        running, waiting = omni.stream("a", **ENDLESS), omni.stream("b", **SHORT)
        with pytest.raises(BusyError, match="max_waiting"):
            omni.stream("c")
        running.close()
        assert len(reply_of(waiting).token_ids) == 8
        wait_until_idle(omni)


def test_cancellations_at_every_stage_give_everything_back(omni):
    requests, chance = list(mixed_requests(8)), random.Random(0)
    before = omni.chat("Unharmed?", **SHORT)
    for _ in range(40):
        streams = [omni.stream(chance.choice(requests)[0], **ENDLESS) for _ in range(5)]  # one has to wait for a slot
        for events in streams:
            time.sleep(chance.uniform(0, 0.004))
            if chance.random() < 0.15:
                next(event for event in events if isinstance(event, AudioChunk))
            events.close()
    wait_until_idle(omni)
    models.assert_same_reply(omni.chat("Unharmed?", **SHORT), before)


def test_readers_that_stop_or_vanish_hold_nothing(omni):
    stalled = omni.stream("a", **SHORT)
    next(omni.stream("b", **ENDLESS))
    wait_until_idle(omni)
    assert len(reply_of(stalled).audio) == 10 * 1920 - 555


def test_a_timeout_ends_running_and_waiting_requests():
    with models.load(max_streams=1) as omni:
        running, waiting = omni.stream("a", timeout=0.3, **ENDLESS), omni.stream("b", timeout=0.05)
        for events in (waiting, running):
            with pytest.raises(TimeoutError):
                list(events)
        wait_until_idle(omni)


@pytest.mark.parametrize(
    ("owner", "step"),
    [
        (EncoderStage, "encode_audio"),
        (ModelRunner, "stage"),
        (ThinkerStage, "prefill"),
        (ThinkerStage, "decode"),
        (TalkerStage, "prefill"),
        (TalkerStage, "decode"),
        (VocoderStage, "__call__"),
    ],
)
def test_an_exception_in_a_stage_reaches_every_waiter(omni, owner, step):
    both_submitted = threading.Event()

    def fail(*arguments, **keywords):
        both_submitted.wait()
        raise RuntimeError("planted")

    with mock.patch.object(owner, step, fail):
        streams = [omni.stream([turn("user", sound(1, seed))], **ENDLESS) for seed in range(2)]
        both_submitted.set()
        for events in streams:
            with pytest.raises(EngineError, match="planted"):
                list(events)
    for call in (omni.health, lambda: omni.chat("Anyone there?")):
        with pytest.raises(EngineError, match="planted"):
            call()


def test_an_encoder_out_of_memory_fails_only_its_request(omni):
    with (
        omni.stream("a", **SHORT) as other,
        mock.patch.object(VisionEncoder, "__call__", side_effect=torch.OutOfMemoryError),
    ):
        with pytest.raises(EngineError, match="out of memory"):
            omni.chat([turn("user", picture(64, 64))])
        assert len(reply_of(other).token_ids) == 8
    wait_until_idle(omni)


def test_closing_ends_live_requests_and_frees_the_model():
    omni = models.load()
    weights, events = weakref.ref(omni._engine.model.thinker.embedding), omni.stream("a", **ENDLESS)
    omni.close()
    with pytest.raises(EngineError, match="closed"):
        list(events)
    gc.collect()
    assert weights() is None
