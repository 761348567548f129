import asyncio

import numpy as np
import pytest

from bench.support import media, speech
from bench.support.waiting import eventually
from runtime import (
    AudioChunk,
    EngineError,
    Failed,
    InputError,
    Interrupted,
    Reply,
    ReplyStarted,
    SpeechStarted,
    ToolCall,
    Trimmed,
    TurnCommitted,
    TurnTranscribed,
)
from runtime.features.live.answer import text_heard
from runtime.features.live.camera import read_frame
from runtime.features.live.conversation import Said
from tests.api.script import frames
from tests.live.calling import SHORT, Loudness, assert_as_chat, idle, only, quiet, say, spoken, until, voice

TOOLS = [{"type": "function", "function": {"name": "weather"}}]


def turn(seed=0):
    return np.concatenate((voice(0.8, seed), quiet(0.6)))


def test_silero_finds_speech_and_passes_over_noise(omni):
    with omni.live(**SHORT) as call:
        say(call, np.concatenate((voice(1) * 0.3, quiet(1))))
        assert call.events.poll() is None
        say(call, np.concatenate((speech.babble(0.8), quiet(1))))
        assert only(until(call), SpeechStarted).seconds == pytest.approx(1.8, abs=0.2)


def test_speech_interrupts_and_the_history_keeps_what_was_heard(omni, script):
    script.write("One", " two", " three", " four", " five", " six", " seven", " eight")
    with omni.live(**SHORT | frames(2000) | {"max_tokens": 20}) as call:
        call.push_audio(turn())
        events = until(call, AudioChunk)
        eventually(lambda: call._replies.active.said.text.endswith("eight") and len(call._replies.active.chunks) > 3)
        call.push_audio(voice(0.13, 1))
        after = list(iter(call.events.poll, None))
        assert not any(isinstance(event, AudioChunk) for event in after)  # those that were waiting are withdrawn
        cut = only(after, Interrupted)
        assert (cut.id, cut.by_speech, call.replying) == (only(events, ReplyStarted).id, True, False)
        assert call.truncate(cut.id, 1.0) == "One two three"
        idle(omni)
        assert call.events.poll() is None

        script.tokens = []
        call.update(**SHORT)
        call.push_audio(turn(1))
        later = until(call)
    first, second = (spoken(only(each, TurnCommitted).samples) for each in (events, later))
    assert_as_chat(later[-1], omni.chat([first, {"role": "assistant", "content": "One two three"}, second], **SHORT))


@pytest.mark.parametrize("follow", [True, False])
def test_a_finished_reply_can_be_interrupted_while_it_plays(omni, monkeypatch, follow):
    monkeypatch.setattr(
        "runtime.features.live.answer.time", type("Stopped", (), {"monotonic": staticmethod(lambda: 1.0)})
    )
    with omni.live(follow_playback=follow, **SHORT) as call:
        call.push_audio(turn())
        until(call)
        assert call.interrupt() is follow
        if follow:
            cut = call.events.poll()
            assert (cut.seconds, cut.text, cut.by_speech) == (pytest.approx(0), "", False)


@pytest.mark.parametrize(
    ("said", "seconds", "kept"),
    [
        (Said("The cat sat on the mat.", 2.3), 1.0, "The cat"),
        (Said("The cat sat on the mat.", 2.3), 1.1, "The cat sat"),
        (Said("The cat sat on the mat.", 2.3), 9, "The cat sat on the mat."),
        (Said("The cat sat on the mat.", None), 1.0, "The cat sat on"),
        (Said("今天天气很好", 1.2), 0.5, "今天"),
        (Said("", 1.0), 0.5, ""),
    ],
)
def test_text_heard(said, seconds, kept):
    assert text_heard(said, seconds) == kept


def test_a_turn_during_a_reply_that_may_not_be_interrupted_is_answered_after_it(omni):
    with omni.live(interruptible=False, **SHORT) as call:
        with call._lock:  # so that the first reply cannot end
            call.push_audio(np.concatenate((turn(1), turn(2))))
        events = until(call) + until(call)
    assert not any(isinstance(event, Interrupted) for event in events)
    assert events[-1].usage.audio_tokens > 1.8 * next(e for e in events if type(e) is Reply).usage.audio_tokens


def test_a_tool_call_and_its_result(omni, script):
    script.write("Wait.", "<tool_call>", '{"name": "weather", "arguments": {"city": "Oslo"}}', "</tool_call>")
    options = SHORT | {"tools": TOOLS, "max_tokens": 8, "min_tokens": 0}
    with omni.live(**options) as call:
        call.push_audio(turn())
        events = until(call)
        script.tokens = []
        call.add(result := only(events, ToolCall).result("rain"))
        call.respond()
        history = [spoken(only(events, TurnCommitted).samples), events[-1].message, result]
        assert_as_chat(until(call)[-1], omni.chat(history, **options))


@pytest.mark.parametrize("change", ["nothing", "history", "options"])
def test_the_reply_prepared_at_a_commit_is_used_only_if_it_still_holds(omni, change):
    history, changes = [spoken(voice(1, 7))], {"seed": 2} if change == "options" else {}
    with omni.live(detect_turns=False, **SHORT) as call:
        call.push_audio(voice(1, 7))
        call.commit(reply=False)
        if change == "history":
            history.append({"role": "user", "content": "In French."})
            call.add(history[-1])
        draft = call._replies.draft
        call.respond(**changes)
        events = until(call)
    assert (draft is not None and only(events, ReplyStarted).id == draft.id) == (change == "nothing")
    assert_as_chat(events[-1], omni.chat(history, **SHORT | changes))


def test_a_reply_that_is_never_asked_for_gives_up_its_slot(omni, monkeypatch):
    monkeypatch.setattr("runtime.features.live.answer.HOLD_SECONDS", 0.05)
    with omni.live(detect_turns=False, **SHORT) as call:
        call.push_audio(voice(1))
        call.commit(reply=False)
        idle(omni)
        call.respond()
        assert_as_chat(until(call)[-1], omni.chat([spoken(voice(1))], **SHORT))


def test_a_full_history_loses_its_oldest_exchanges_while_the_user_speaks(omni):
    rule = {"role": "system", "content": "Rule."}
    with omni.live(context=400, detect_turns=False, **SHORT) as call:
        messages = {call.add(rule): rule}
        for number in range(3):
            for role in ("user", "assistant"):
                message = {"role": role, "content": f"{number}" * 35}
                messages[call.add(message)] = message
        say(call, voice(2), omni)
        dropped = until(call, Trimmed)[-1].ids
        assert dropped == tuple(messages)[1:3]
        call.commit()
        events = until(call)
    assert not any(isinstance(event, Trimmed) for event in events)
    kept = [message for name, message in messages.items() if name not in dropped]
    assert_as_chat(events[-1], omni.chat([*kept, spoken(voice(2))], **SHORT))


def test_a_turn_that_takes_half_the_context_is_ended(omni):
    with omni.live(context=200, detect_turns=False, **SHORT) as call:
        call.push_audio(voice(10))
        assert len(until(call, TurnCommitted)[-1].samples) == 8 * 16_000
        call.commit()
        assert until(call)[-1].usage.prompt_tokens < 200


def test_transcripts_and_the_async_reader(omni, script, monkeypatch):
    monkeypatch.setattr("runtime.features.transcribe.splitter.VoiceDetector", Loudness)
    script.write("Hello", " there")

    async def listen():
        with omni.live(transcribe=True, **SHORT | {"min_tokens": 0}) as call:
            call.push_audio(turn())
            events = []
            async for event in call:
                events.append(event)
                if {Reply, TurnTranscribed} <= set(map(type, events)):
                    call.close()
        return events

    events = asyncio.run(asyncio.wait_for(listen(), 60))
    written = only(events, TurnTranscribed)
    assert (written.id, written.transcript.text) == (only(events, TurnCommitted).id, "Hello there")


def test_a_failed_reply_leaves_the_call_open(omni):
    with omni.live(**SHORT) as call:
        call.respond(timeout=0)
        assert isinstance(until(call, Failed)[-1].error, TimeoutError)
        call.push_audio(turn())
        assert len(until(call)[-1].token_ids) == 5


def test_closing_gives_everything_back(omni):
    with omni.live(video_max_tokens=6, **SHORT) as call:
        for seed in (91, 92):
            call.push_frame(media.picture(64, 96, seed))
            say(call, voice(1), omni)
        pairs = call._turn.pairs
        assert all(pair.encoded.rows is not None for pair in pairs)
        call.push_audio(quiet(0.2))
        assert call._replies.draft
    idle(omni)
    assert (omni.health().thinker_pages_held, omni.health().talker_pages_held) == (0, 0)
    assert [pair.encoded.rows for pair in pairs] == [None, None]
    assert list(call) == []
    with pytest.raises(EngineError, match="closed"):
        call.push_audio(quiet(0.1))


@pytest.mark.parametrize(
    ("misuse", "problem"),
    [
        (lambda call: call.update(silence_second=1), "did you mean 'silence_seconds'"),
        (lambda call: call.update(silence_seconds="1"), "silence_seconds must be a number"),
        (lambda call: call.update(eagerness="keen"), "low, medium or high"),
        (lambda call: call.update(sample_rate=10), "sample rate of 10 Hz"),
        (lambda call: call.update(detect_turns="no"), "must be true or false"),
        (lambda call: call.update(voice="nobody"), "unknown voice"),
        (lambda call: call.update(fps=1000), "at most 30"),
        (lambda call: call.update(tools=[{}]), r"tools\[0\]"),
        (lambda call: call.update(instructions="long " * 1000), "context holds 4,096"),
        (lambda call: call.push_audio(b"bytes"), "must be an array"),
        (lambda call: call.push_audio(np.full(9, np.nan)), "NaN"),
        (lambda call: call.push_frame(b"not a picture"), "frame: is not a picture"),
        (lambda call: call.commit(), "no speech to commit"),
        (lambda call: call.add({"role": "user", "content": "long " * 1000}), "context holds 4,096"),
        (lambda call: call.add({"role": "user", "content": "Hi"}, after="nothing"), "has no 'nothing'"),
        (lambda call: call.remove("nothing"), "has no 'nothing'"),
        (lambda call: call.truncate("nothing", 1), "no spoken reply"),
    ],
)
def test_misuse_is_refused_and_changes_nothing(omni, misuse, problem):
    with omni.live() as call:
        before = call.settings, call._conversation.version
        with pytest.raises(InputError, match=problem):
            misuse(call)
        assert (call.settings, call._conversation.version, call.events.poll()) == (*before, None)


def test_a_typed_question_sees_the_newest_frame(omni):
    old, new = media.picture(64, 96, 1), media.picture(64, 96, 2)
    with omni.live(**SHORT) as call:
        call.push_frame(old)
        call.push_audio(quiet(0.1))
        for _ in range(2):  # the first comes too soon after the old one to be decoded
            call.push_frame(new)
        seen = call._camera.at(1600).pixels.numpy()
        call.add({"role": "user", "content": "What is this?"})
        call.push_frame(None)
        call.add(unseen := {"role": "user", "content": "Well?"})
        call.respond()
        reply = until(call)[-1]
    assert np.array_equal(seen, read_frame(omni.config, new, call.settings.inputs).pixels)
    question = {
        "role": "user",
        "content": [{"type": "image", "image": seen}, {"type": "text", "text": "What is this?"}],
    }
    assert_as_chat(reply, omni.chat([question, unseen], **SHORT))


@pytest.mark.parametrize("rate", [8000, 44_100])
def test_resampling_holds_back_no_turn_and_keeps_the_sound(omni, rate):
    tone = np.sin(2 * np.pi * 440 * np.arange(rate) / rate, dtype=np.float32)
    with omni.live(sample_rate=rate, **SHORT) as call:
        for piece in np.split(tone, 50):
            call.push_audio(piece)
        assert call._turn_detector.heard >= 16_000 - 40
        call.commit()
        heard = until(call, TurnCommitted)[-1].samples
    np.testing.assert_allclose(heard[99:-99], np.sin(2 * np.pi * 440 * np.arange(16_000) / 16_000)[99:-99], atol=2e-3)
