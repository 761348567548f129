"""Pages that come back from host memory give the reply that computing them would."""

import contextlib
import ctypes
from types import SimpleNamespace
from unittest import mock

import pytest

from bench.support import models, native
from bench.support.checkpoint import picture, sound, turn
from bench.support.waiting import eventually
from runtime import InputError
from runtime.engine import host_cache
from runtime.engine.memory import GIB
from runtime.models.audio_encoder import AudioEncoder
from runtime.models.vision_encoder import VisionEncoder
from tests.engine.traffic import SHORT, reply_of, wait_until_idle

QUESTION = [turn("user", sound(6), picture(160, 160), "What is this?")]
FOLLOW_UP = [*QUESTION, turn("assistant", "A cat."), turn("user", "Sure?")]
SMALL = {"max_context": 256, "cache_tokens": 256, "host_cache_bytes": 1 << 24}


@pytest.fixture(scope="module")
def cold():
    with models.load() as omni:
        return omni.chat(FOLLOW_UP, **SHORT)


@contextlib.contextmanager
def tiered(load=native.load, **settings):
    with load(**SMALL | settings) as omni:
        eventually(lambda: omni.health().host_pages)
        yield omni


def evict(omni):
    omni.chat("x" * 225, **SHORT)


@contextlib.contextmanager
def stalled_copies(omni):
    omni._engine.stream.library.mock_stall_copies(True)
    try:
        yield
    finally:
        omni._engine.stream.library.mock_stall_copies(False)


@pytest.mark.parametrize("load", [models.load, native.load], ids=["in memory", "through the driver"])
@pytest.mark.parametrize("voice", ["ethan", None], ids=["spoken", "only the second spoken"])
def test_a_history_from_the_host_gives_the_cold_reply_and_is_not_encoded(cold, load, voice):
    never = mock.Mock(side_effect=AssertionError)
    with tiered(load) as omni:
        first = omni.chat(QUESTION, voice=voice, **SHORT)
        evict(omni)
        before = omni.health().device_hit_tokens
        with mock.patch.object(VisionEncoder, "__call__", never), mock.patch.object(AudioEncoder, "__call__", never):
            resumed = omni.chat(FOLLOW_UP, **SHORT)
        stats = omni.health()
    models.assert_same_reply(resumed, cold)
    assert resumed.usage.cached_tokens == first.usage.prompt_tokens // 16 * 16
    assert stats.device_hit_tokens - before + stats.host_hit_tokens == resumed.usage.cached_tokens
    assert stats.host_hit_tokens > 100


def test_a_request_waits_for_its_pages_while_others_play_and_may_be_cancelled(cold):
    with tiered(cache_tokens=320) as omni:
        omni.chat(QUESTION, **SHORT)
        for letter in "xy":
            omni.chat(letter * 225, **SHORT)
        omni.chat("y" * 225, **SHORT)  # it has nothing to save, and gives the others' saves time to land
        with stalled_copies(omni):
            with omni.stream(FOLLOW_UP, **SHORT):
                eventually(lambda: omni.health().host_hit_tokens)
            second = omni.stream(FOLLOW_UP, **SHORT)  # it shares the pages that are still on their way
            assert len(omni.chat("Hi", **SHORT).audio)
            assert omni.health().running == 1
        models.assert_same_reply(reply_of(second), cold)
        wait_until_idle(omni)


def test_preempted_requests_resume_through_the_host():
    options = {"min_tokens": 50, "max_tokens": 50, "min_audio_seconds": 4, "max_audio_seconds": 4, "seed": 1}
    prompts = [[turn("user", sound(1.5 + 0.1 * seed, seed))] for seed in range(3)]
    with models.load() as roomy:
        expected = list(map(reply_of, [roomy.stream(messages, **options) for messages in prompts]))
    with tiered(max_context=128, cache_tokens=160) as omni:
        streams = [omni.stream(messages, **options) for messages in prompts]
        for reply, alone in zip(map(reply_of, streams), expected, strict=True):
            models.assert_same_reply(reply, alone)
        assert omni.health().preemptions > 0


def test_salts_share_nothing_in_either_tier():
    def encodes(**options):
        with mock.patch.object(AudioEncoder, "__call__", autospec=True, side_effect=AudioEncoder.__call__) as encoder:
            reply = omni.chat([turn("user", sound(0.6), "What is this, and why?")], **SHORT | options)
        return encoder.call_count, reply.usage.cached_tokens

    with tiered(models.load) as omni:
        assert encodes(cache_salt="a") == (1, 0)  # the clip is short enough to be kept whole as an ending
        talker_pages = omni.health().talker_pages_cached
        assert encodes(cache_salt="b") == encodes() == (1, 0)
        assert omni.health().talker_pages_cached == 3 * talker_pages > 0
        evict(omni)
        assert encodes(cache_salt="c") == (1, 0)
        assert omni.health().host_hit_tokens == 0
        assert encodes(cache_salt="a") == (0, 32)
        assert omni.health().host_hit_tokens > 0
        with pytest.raises(InputError, match="cache_salt"):
            omni.chat("Hi", cache_salt="")


def test_a_live_call_fetches_its_history_when_the_user_starts_to_speak():
    settings = {"instructions": "Be brief. " * 12, "detect_turns": False}
    with tiered(models.load, max_context=512, cache_tokens=512) as omni, omni.live(**settings, **SHORT) as call:
        call.push_audio(sound(1)["audio"])
        call.commit()
        reply_of(call)
        omni.chat("x" * 480, **SHORT)
        assert omni.health().host_hit_tokens == 0
        call.push_audio(sound(0.2, 1)["audio"])
        eventually(lambda: omni.health().host_hit_tokens > 100)


@pytest.mark.parametrize("blocks", [0, 1])
def test_a_failure_to_pin_leaves_a_smaller_tier_and_one_line(cold, caplog, blocks):
    library = ctypes.CDLL(native.mock_driver())
    library.mock_limit_pinning(blocks)
    try:
        with native.load(**SMALL) as omni:
            models.assert_same_reply(omni.chat(FOLLOW_UP, **SHORT), cold)
            eventually(lambda: caplog.messages)
            assert omni.health().host_pages == 256 * blocks
    finally:
        library.mock_limit_pinning(-1)
    [line] = caplog.messages
    assert "CUDA error 2" in line
    assert library.mock_pinned_blocks() == 0


def test_the_tier_keeps_to_its_size():
    with models.load(max_context=256) as plain:
        page_bytes = 16 * plain.memory.token_bytes
        assert plain.health().host_pages == 0, "a CPU has none unless it is asked for"
    with tiered(models.load, host_cache_bytes=6 * page_bytes - 1) as omni:
        omni.chat(QUESTION, **SHORT)
        evict(omni)
        assert omni.health().host_pages == omni.health().host_pages_cached == 5


@pytest.mark.parametrize(
    ("groups", "files", "gpus", "gibibytes"),
    [
        ("0::/", {"memory.max": "max"}, 1, 64),
        ("0::/", {}, 8, 32),
        ("0::/", {"memory.max": 24 * GIB, "memory.stat": "anon 5\nfile 9"}, 1, 12),
        ("0::/job/step", {"job/memory.max": 40 * GIB, "job/step/memory.max": "max"}, 2, 10),
        ("3:cpu:/\n2:memory:/docker/1", {"memory/memory.limit_in_bytes": 16 * GIB}, 1, 8),
    ],
    ids=["no limit", "eight replicas", "container", "limit on a parent", "version 1"],
)
def test_the_default_size_respects_limits_and_other_replicas(tmp_path, monkeypatch, groups, files, gpus, gibibytes):
    monkeypatch.setattr("psutil.virtual_memory", lambda: SimpleNamespace(total=512 * GIB, available=500 * GIB))
    tree = {f"sys/fs/cgroup/{name}": text for name, text in files.items()} | {"proc/self/cgroup": groups}
    for name, text in (tree | {f"dev/nvidia{name}": "" for name in (*range(gpus), "ctl", "-uvm")}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    assert host_cache.default_size(tmp_path) == gibibytes * GIB
