"""`Omni.chat_many`: order, a full engine in bounded memory, bad conversations and cancelling."""

import itertools
import threading

import pytest

from bench.support import media, models
from bench.support.waiting import eventually
from runtime import Cancellation, EngineError, InputError, RequestCancelledError
from runtime.features import ordered
from tests.api.script import frames, settles

SHORT = {"voice": None, "max_tokens": 2}
ENDLESS = {"min_tokens": 2000, "max_tokens": 2000}


def hearing(source):
    return [{"role": "user", "content": [{"type": "audio", "audio": source}]}]


def threads_end():
    eventually(lambda: not any(thread.name.startswith("omni-item") for thread in threading.enumerate()))


def test_replies_are_those_of_chat_in_order_though_the_queue_holds_one():
    own = [{"max_tokens": 9}, {"voice": "ethan", **frames(2)}, {"stop": "zz"}, {"temperature": 1.0}]
    asked = [{"messages": hearing(media.sound(0.3, seed=n)), **own[n % 4]} for n in range(8)]
    with models.load(max_streams=2, max_waiting=0) as omni:
        replies = list(omni.chat_many(iter(asked), seed=1, **SHORT))
        for reply, conversation in zip(replies, asked, strict=True):
            models.assert_same_reply(reply, omni.chat(**SHORT | {"seed": 1} | conversation))


def test_a_bad_conversation_raises_in_its_turn_or_stands_in_for_its_reply(builtin):
    asked = ["a", hearing(b"junk"), {"messages": "b", "top_k": "x"}, {"role": "user"}, {"messages": "c", "timeout": 0}]
    replies = builtin.chat_many(asked, **SHORT)
    assert next(replies).usage.completion_tokens == 2
    with pytest.raises(InputError, match=r"conversations\[1\]: messages\[0\]"):
        next(replies)
    kinds = [type(reply).__name__ for reply in builtin.chat_many([*asked, "d"], return_exceptions=True, **SHORT)]
    assert kinds == ["Reply", "InputError", "InputError", "InputError", "TimeoutError", "Reply"]


def test_misuse_is_refused_at_the_call(builtin):
    for conversations, options in ("Hi", {}), (3, {}), (["Hi"], {"voice": "nobody"}), (["Hi"], {"max_token": 1}):
        with pytest.raises(InputError):
            builtin.chat_many(conversations, **options)


def test_the_iterables_own_error_comes_after_the_replies_before_it(builtin):
    replies = builtin.chat_many((str(1 / n) for n in (2, 1, 0)), return_exceptions=True, **SHORT)
    assert len(list(itertools.islice(replies, 2))) == 2
    with pytest.raises(ZeroDivisionError):
        next(replies)


def test_others_pass_a_stuck_conversation_until_their_replies_fill_the_room(builtin, monkeypatch):
    monkeypatch.setattr(ordered, "HELD_BYTES", 60 * 4096)
    taken, when_freed = [], []

    def conversations():
        yield hearing("stuck.wav")
        for number in itertools.count():
            taken.append(number)
            yield "Hi"

    def fetch(*_):
        eventually(lambda: len(taken) >= 59)
        eventually(lambda: sum(thread.name == "omni-item" for thread in threading.enumerate()) == 1)
        when_freed.append(len(taken))
        return media.wav(media.sound(0.2))

    assert next(builtin.chat_many(conversations(), fetch=fetch, **SHORT)).usage.audio_tokens
    assert when_freed[0] < 60 + 2 * 4 + 16
    settles(builtin)


def test_decoding_waits_while_prompts_fill_the_cache_twice(monkeypatch):
    monkeypatch.setattr("os.sched_getaffinity", lambda _: {0})  # four decoders
    with models.load("random:tiny", max_streams=16, max_context=256, cache_tokens=256) as omni:
        queued, submit = [], omni._engine.submit

        def noting(task):
            queued.append(omni.health().running + omni.health().waiting)
            return submit(task)

        monkeypatch.setattr(omni._engine, "submit", noting)
        assert len(list(omni.chat_many((f"{n:0180}" for n in range(24)), **SHORT))) == 24
    assert max(queued) < 3 + 4


@pytest.mark.parametrize("how", ["close", "drop", "cancel"])
def test_live_traffic_passes_and_the_rest_can_be_cancelled(builtin, how):
    cancellation = Cancellation()

    def conversations():
        yield {"messages": "Hi", "min_tokens": 30, "max_tokens": 30}
        eventually(lambda: builtin.health().running)  # so that it does not queue behind endless ones
        yield from ({"messages": str(n), **ENDLESS} for n in itertools.count())

    replies = builtin.chat_many(conversations(), cancellation=cancellation, **SHORT)
    next(replies)
    eventually(lambda: builtin.health().running == 4 and builtin.health().waiting)
    before = builtin.health().preemptions
    builtin.chat("Live", **SHORT)
    assert builtin.health().preemptions > before
    if how == "close":
        replies.close()
    elif how == "drop":
        del replies
    else:
        cancellation.cancel()
        with pytest.raises(RequestCancelledError):
            next(replies)
    threads_end()
    settles(builtin)


def test_a_stopped_engine_is_no_conversations_fault():
    with models.load("random:tiny") as omni:
        replies = omni.chat_many(["Hi", {"messages": "Go on", **ENDLESS}], return_exceptions=True, **SHORT)
        next(replies)
    with pytest.raises(EngineError):
        next(replies)
