"""A request lives no longer than its model, and no shorter; and what is closed is freed at once."""

import gc
import subprocess
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest

from bench.support import media, models, speech
from bench.support.waiting import eventually
from runtime import EngineError, Events, InputError
from runtime.features.relay import Relay
from tests.live.test_lifetimes import nothing_left

SMALL = {"max_context": 2048, "max_streams": 2, "cache_tokens": 4096}
BRIEF = {"max_tokens": 3, "max_audio_seconds": 0.1}
ENDLESS = {"min_tokens": 1900, "min_audio_seconds": 99}
FORKING = """
import os, sys, threading, numpy as np
from runtime import EngineError, Omni
omni = Omni.from_pretrained("random:tiny", max_context=256, max_streams=2)
stream, call = omni.stream("Hi", max_tokens=3, min_tokens=3, voice=None), omni.live(silence_seconds=1)
if os.fork() == 0:
    sound = np.zeros(1600, "f")
    for use in (
        lambda: omni.chat("Hi", timeout=2), lambda: omni.speak("Hi"), lambda: omni.transcribe(sound), omni.live,
        omni.health, stream.reply, lambda: call.push_audio(sound), lambda: list(call),
    ):
        try:
            use()
        except EngineError as error:
            print("spawn" in str(error), end=" ")
    sys.exit()
print(os.wait()[1], len(stream.reply().token_ids))

asking = threading.Event()
def ask():
    while True:
        asking.set()
        image = np.random.randint(0, 255, (1500, 1500, 3), "B")
        try:
            omni.stream([{"role": "user", "content": [{"type": "image", "image": image, "max_pixels": 4096}]}]).close()
        except EngineError:
            return
threading.Thread(target=ask, daemon=True).start()
asking.wait()
"""


@pytest.mark.parametrize(
    "start", [lambda omni: omni.stream("Hi", **BRIEF), lambda omni: omni.speak("Hi", max_audio_seconds=0.1)]
)
def test_a_stream_keeps_its_model_alive_and_no_longer(start):
    omni = models.load("random:tiny", **SMALL)
    events, model = start(omni), weakref.ref(omni)
    del omni
    assert model() is not None
    assert len(events.reply().audio)
    assert model() is None


def test_a_forked_child_is_told_to_spawn_and_a_daemon_thread_may_be_decoding_at_exit():
    command = [sys.executable, "-Wignore", "-c", FORKING]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120, check=False)
    assert (done.returncode, done.stderr, done.stdout) == (0, "", "True " * 8 + "0 3\n")


def test_closing_the_model_ends_every_kind_of_wait():
    omni, released = models.load("random:tiny", **SMALL), threading.Event()

    def stalled(*_):
        released.wait()
        yield "Late."

    in_engine = [
        lambda: omni.chat("Hi", **ENDLESS),
        lambda: omni.chat("Hi", stop="never said", **ENDLESS),
        lambda: omni.chat("Hi", speech_filter=stalled, **ENDLESS),
        lambda: omni.speak("Hi", min_audio_seconds=99).reply(),
        lambda: omni.transcribe(speech.babble(1), progress=False),
    ]
    with ThreadPoolExecutor(6) as pool:
        try:
            waits = [pool.submit(omni.speak(stalled()).reply)]
            for count, wait in enumerate(in_engine, 1):
                waits.append(pool.submit(wait))
                eventually(lambda count=count: (now := omni.health()).running + now.waiting + now.preempted == count)
            omni.close()
            assert [type(wait.exception(20)) for wait in waits] == [EngineError] * 6
        finally:
            released.set()


def test_requests_and_their_model_are_freed_without_the_collector(monkeypatch):
    omni = models.load("random:tiny", **SMALL)
    picture = [{"role": "user", "content": [{"type": "image", "image": media.picture(64, 64)}]}]

    def use():
        for options in ({}, {"voice": None}, {"stop": "never said"}, {"speech_filter": lambda text: text}):
            omni.chat(picture, **BRIEF | options)
            with omni.stream("Hi", **ENDLESS | options) as events:
                next(events)
            with pytest.raises(TimeoutError):
                omni.chat("Hi", timeout=0.01, **ENDLESS | options)
        omni.speak("Hi", max_audio_seconds=0.1).reply()
        omni.speak(iter(["Hi. "] * 99)).close()
        with pytest.raises(InputError):
            omni.speak(iter([1])).reply()
        omni.transcribe(speech.babble(1), progress=False, max_tokens=2)

    with nothing_left(monkeypatch, Events, Relay):
        use()
    gc.disable()
    try:
        weights = weakref.ref(omni._engine.model)
        omni.close()
        assert weights() is None
    finally:
        gc.enable()


TRANSCRIBING = """
import atexit, threading, numpy as np
from runtime import Omni

atexit.register(lambda: print(thread.is_alive()))  # the last to run
omni, begun = Omni.from_pretrained("random:tiny", max_streams=2), threading.Event()
hour = np.tile(np.random.default_rng(0).normal(0, 0.1, 160_000).astype("f"), 360)
options = {"max_tokens": 1, "on_segment": lambda _: begun.set()}
(thread := threading.Thread(target=omni.transcribe, args=[hour], kwargs=options, daemon=True)).start()
begun.wait()
"""


def test_a_daemon_thread_may_be_transcribing_at_exit():
    command = [sys.executable, "-Wignore", "-c", TRANSCRIBING]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120, check=False)
    assert (done.returncode, done.stderr, done.stdout) == (0, "", "False\n")
