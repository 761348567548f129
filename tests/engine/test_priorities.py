"""Offline work fills an idle engine, and gives way to requests that someone is waiting for."""

from dataclasses import replace

import numpy as np
import pytest

from bench.support import models, native
from bench.support.waiting import eventually
from runtime import BusyError
from runtime._core import Priority
from runtime.engine.handle import join_packets
from tests.engine.traffic import ENDLESS, SHORT, wait_until_idle


def submit(omni, priority, text, **options):
    return omni._engine.submit(replace(omni._prepare(text, options).task, priority=priority))


def test_a_full_queue_of_other_work_does_not_keep_chat_out():
    with models.load(max_streams=2, max_waiting=2) as omni:
        others = [submit(omni, Priority.OFFLINE, str(number), **ENDLESS) for number in range(4)]
        with pytest.raises(BusyError):
            submit(omni, Priority.OFFLINE, "One too many", **ENDLESS)
        eventually(lambda: omni.health().running == 2)
        assert omni.chat("Hi", **SHORT).usage.completion_tokens == 8
        eventually(lambda: (omni.health().running, omni.health().waiting) == (2, 2))
        for handle in others:
            handle.cancel()


@pytest.mark.parametrize("tokens", [60, 6], ids=["while thinking", "while only speaking"])
def test_work_that_gave_up_its_slot_ends_as_it_would_have(tokens):
    options = {"min_tokens": tokens, "max_tokens": tokens, "min_audio_seconds": 4.8, "max_audio_seconds": 4.8}
    options |= {"seed": 1, "temperature": 1.0, "frequency_penalty": 2.0, "talker_repetition_penalty": 3.0}
    with native.load(max_streams=1) as omni:
        expected = submit(omni, Priority.OFFLINE, "Go on.", **options).outcome()
        handle, tokens, packets = submit(omni, Priority.OFFLINE, "Go on.", **options), [], []
        while not packets:
            outputs = handle.wait()
            tokens += outputs.tokens
            packets += outputs.packets
        omni.chat("Hi", **SHORT)
        rest = handle.outcome()
        assert omni.health().preemptions == 1
        wait_until_idle(omni)
    assert tokens + rest.tokens == expected.tokens
    assert rest.summary.codes.tolist() == expected.summary.codes.tolist()
    np.testing.assert_allclose(join_packets([*packets, rest.samples]), expected.samples, atol=1e-4, rtol=0)


def test_a_short_pool_preempts_the_offline_request_though_it_came_first():
    options = {"min_tokens": 90, "max_tokens": 90, "voice": None}
    with models.load(max_context=128, cache_tokens=160) as omni:
        offline = submit(omni, Priority.OFFLINE, "a", **options)
        live = submit(omni, Priority.REALTIME, "b", **options)
        assert live.outcome().summary.finished < offline.outcome().summary.finished
        assert omni.health().preemptions > 0
