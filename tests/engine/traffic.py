"""Requests for the engine's tests, and ways to watch it work."""

from contextlib import contextmanager
from unittest import mock

import torch

from bench.support.checkpoint import picture, sound, turn, video
from bench.support.waiting import eventually
from runtime import Reply
from runtime.engine.runner import ModelRunner
from runtime.kernels.ops import Ops

SHORT = {"max_tokens": 8, "min_tokens": 8, "min_audio_seconds": 0.8, "max_audio_seconds": 0.8, "seed": 0}
ENDLESS = {"max_tokens": 1500, "min_tokens": 1500, "min_audio_seconds": 100}


def mixed_requests(count):
    """Messages and options: every kind of medium, greedy and seeded, spoken and not."""
    for i in range(count):
        medium = ["Tell me. " * i, sound(0.5 + 0.4 * i, i), picture(64, 32 * (2 + i % 3), i), video(4, 64, 64, seed=i)][
            i % 4
        ]
        options = {
            "seed": i,
            "max_tokens": 5 + i,
            "max_audio_seconds": 0.4 + 0.08 * i,
            "voice": ["ethan", "aiden", None][i % 3],
        }
        sampled = (
            {"temperature": 0.9, "top_p": 0.9, "repetition_penalty": 1.2} if i % 5 < 3 else {"talker_temperature": 0}
        )
        yield [turn("user", medium, f"Question {i}")], options | sampled


def reply_of(events):
    return next(event for event in events if isinstance(event, Reply))


@contextmanager
def nudged_logits():
    """Moves every router and head logit by ten times float32's rounding. A reply that survives has no near tie."""
    generator = torch.Generator().manual_seed(0)

    def linear(*arguments, wide=False, real=Ops.linear, **keywords):
        out = real(*arguments, wide=wide, **keywords)
        return out + 2e-5 * torch.randn(out.shape, generator=generator).sign() if wide else out

    with mock.patch.object(Ops, "linear", staticmethod(linear)):
        yield


@contextmanager
def watched_steps(look=lambda runner, shape: shape):
    seen, real = [], ModelRunner.run

    def run(runner, shape):
        seen.append(look(runner, shape))
        real(runner, shape)

    with mock.patch.object(ModelRunner, "run", run):
        yield seen


def wait_until_idle(omni):
    eventually(lambda: not omni._engine._requests)
    stats = omni.health()
    assert (stats.free_slots, stats.thinker_pages_held, stats.talker_pages_held) == (omni._engine.slots, 0, 0)
