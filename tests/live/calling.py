"""Sound to say, ways to follow a call, and a server in this process, where its model can be scripted."""

import select
import threading
from contextlib import contextmanager

import numpy as np
import uvicorn
from websockets.sync.client import connect

from bench.support.models import assert_same_reply
from bench.support.waiting import eventually
from runtime import Failed, Reply
from runtime.features.voice_activity import WINDOW
from runtime.server.app import create_app
from runtime.server.settings import Settings
from runtime.server.startup import bind
from runtime.server.websocket import MAX_MESSAGE_BYTES, WebSocketProtocol
from tests.api.script import frames

RATE = 16_000
KEY, MAX_CALLS = "sk-test-live", 3
SHORT = {"seed": 1, "max_tokens": 5, "min_tokens": 5, "logprobs": 0, **frames(6)}


class Loudness:
    def __init__(self):
        self._held = np.zeros(0, np.float32)

    def push(self, samples):
        sound = np.concatenate((self._held, samples))
        windows, self._held = np.split(sound, [len(sound) // WINDOW * WINDOW])
        return (windows.reshape(-1, WINDOW).std(1) > 0.003).astype(np.float32)


def voice(seconds, seed=0, rate=RATE):
    """Noise under a tone. Its loudest moment is its start."""
    time = np.arange(round(seconds * rate)) / rate
    noise = np.random.default_rng(seed).normal(0, 0.004, len(time))
    return (noise + 0.02 * (1 + (time < 0.3)) * np.sin(2 * np.pi * (200 + 7 * seed) * time)).astype(np.float32)


def quiet(seconds, rate=RATE):
    return np.zeros(round(seconds * rate), np.float32)


def idle(omni):
    eventually(lambda: omni.health().running + omni.health().waiting == 0)


def say(call, samples, omni=None, step=4801):
    """With `omni`, slowly enough that the work ahead keeps up, as it does at the pace of speech."""
    for start in range(0, len(samples), step):
        call.push_audio(samples[start : start + step])
        if omni:
            idle(omni)


def until(call, kind=Reply):
    """The events up to the first of this kind."""
    events = []
    while not (events and isinstance(events[-1], kind)):
        if (event := call.events.poll()) is None:
            assert select.select([call.events], [], [], 60)[0], f"no {kind} came after {events}"
            continue
        assert kind is Failed or not isinstance(event, Failed), event
        events.append(event)
    return events


def only(events, kind):
    [found] = (event for event in events if isinstance(event, kind))
    return found


def spoken(samples):
    return {"role": "user", "content": [{"type": "audio", "audio": samples}]}


def assert_as_chat(reply, expected):
    """The scores show a difference in the prompt that is too small to change a token."""
    assert_same_reply(reply, expected)
    assert reply.usage.prompt_tokens == expected.usage.prompt_tokens
    scores = ([entry.logprob for entry in each.logprobs] for each in (reply, expected))
    np.testing.assert_allclose(*scores, atol=2e-5, rtol=0)


@contextmanager
def serving(omni):
    settings = Settings(api_keys=[KEY], max_calls=MAX_CALLS, max_audio_seconds=1.0)
    calls = {"ws": WebSocketProtocol, "ws_max_size": MAX_MESSAGE_BYTES, "ws_per_message_deflate": False}
    config = uvicorn.Config(create_app(omni, settings), lifespan="off", log_config=None, loop="asyncio", **calls)
    server = uvicorn.Server(config)
    with bind("127.0.0.1", 0, settings, unprotected=False) as listener:
        thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
        thread.start()
        eventually(lambda: server.started)
        yield f"http://127.0.0.1:{listener.getsockname()[1]}"
        server.should_exit = True
        thread.join(30)


def socket_to(url, key=KEY):
    address = f"{url.replace('http', 'ws')}/v1/realtime"
    return connect(address, proxy=None, additional_headers={"authorization": f"Bearer {key}"})
