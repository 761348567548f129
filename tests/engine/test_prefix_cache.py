"""Cached pages are reused when, and only when, they would come out the same."""

from unittest import mock

import pytest

from bench.support import media, models
from bench.support.checkpoint import picture, sound, turn
from runtime.inputs import prepare
from runtime.models.audio_encoder import AudioEncoder
from runtime.models.vision_encoder import VisionEncoder
from tests.engine.traffic import SHORT, watched_steps

QUESTION = [turn("system", "You are terse."), turn("user", sound(6), picture(160, 160), "What is this?")]


def cold(messages, **options):
    with models.load() as fresh:
        return fresh.chat(messages, **SHORT | options)


def test_warm_equals_cold(omni):
    first = omni.chat(QUESTION, **SHORT)
    with watched_steps() as shapes:
        second = omni.chat(QUESTION, **SHORT)
    models.assert_same_reply(second, first)
    assert first.usage.cached_tokens == 0
    assert second.usage.cached_tokens == (second.usage.prompt_tokens - 1) // 16 * 16
    assert sum(shape.thinker_rows for shape in shapes) <= 16
    assert sum(shape.talker_rows for shape in shapes) <= 16


def test_speech_after_a_text_only_request_has_its_media_rows(omni):
    omni.chat(QUESTION, voice=None, **SHORT)
    warm = omni.chat(QUESTION, **SHORT)
    assert warm.usage.cached_tokens > 100
    models.assert_same_reply(warm, cold(QUESTION))


def edited_in_the_middle():
    samples = sound(6)["audio"].copy()
    samples[48_000:48_400] *= -1
    return [QUESTION[0], turn("user", {"type": "audio", "audio": samples}, *QUESTION[1]["content"][1:])]


@pytest.mark.parametrize(
    ("messages", "options"),
    [
        (edited_in_the_middle(), {}),
        ([QUESTION[0], turn("user", sound(6), picture(160, 160, seed=1), "What is this?")], {}),
        ([turn("system", "You are merry."), QUESTION[1]], {}),  # the Talker's own tokens are the same
        (QUESTION, {"voice": "chelsie"}),
        ([*QUESTION, turn("assistant", "A cat."), turn("user", "Sure?")], {}),
    ],
    ids=["sound", "picture", "system turn", "voice", "later turn"],
)
def test_a_similar_request_gets_its_own_reply(omni, messages, options):
    omni.chat(QUESTION, **SHORT)
    models.assert_same_reply(omni.chat(messages, **SHORT | options), cold(messages, **options))


def clip(seed):
    frames = [media.picture(96, 96, seed + number) for number in range(20)]
    return {"type": "video", "video": media.video_file(frames, fps=4, soundtrack=media.sound(5)), "min_pixels": 96 * 96}


def test_two_videos_with_one_soundtrack_and_a_follow_up(omni):
    first, second = clip(0), clip(100)
    omni.chat([turn("user", first, "What happens?")], **SHORT)
    other = [turn("user", second, "What happens?")]
    models.assert_same_reply(omni.chat(other, **SHORT), cold(other))

    follow_up = [turn("user", first, "And why?")]
    never = mock.Mock(side_effect=AssertionError)
    with (
        mock.patch.object(prepare, "_decode", never),
        mock.patch.object(VisionEncoder, "__call__", never),
        mock.patch.object(AudioEncoder, "__call__", never),
    ):
        warm = omni.chat(follow_up, **SHORT)
    assert warm.usage.cached_tokens > warm.usage.video_tokens + warm.usage.audio_tokens - 16 > 90
    models.assert_same_reply(warm, cold(follow_up))


def test_evicted_pages_are_computed_again():
    with models.load(max_context=256, cache_tokens=256) as omni:
        first = omni.chat(QUESTION, **SHORT)
        omni.chat("x" * 200, **SHORT)
        again = omni.chat(QUESTION, **SHORT)
    assert again.usage.cached_tokens < 64
    models.assert_same_reply(again, first)
