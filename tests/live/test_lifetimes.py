import gc
import json
import subprocess
import sys
import threading
import weakref
from contextlib import contextmanager

import numpy as np
import psutil
import pytest
from websockets.exceptions import ConnectionClosed

from bench.support import media, models
from bench.support.waiting import eventually
from runtime import EngineError
from runtime.features.live.answer import Answer
from runtime.features.live.call import Call
from runtime.server.realtime.connection import Connection
from tests.live.calling import SHORT, quiet, serving, socket_to, until, voice

SMALL = {"max_context": 256, "max_streams": 1, "cache_tokens": 512}
EXITING = """
import threading, numpy as np
from runtime import Omni
call = Omni.from_pretrained("random:tiny", max_context=256, max_streams=1).live(silence_seconds=1)
pushing = threading.Barrier(3)
def push(method, data):
    method(data)
    pushing.wait()
    while True:
        method(data)
threading.Thread(target=push, args=(call.push_audio, np.zeros(160_000, "f")), daemon=True).start()
threading.Thread(target=push, args=(call.push_frame, np.zeros((900, 900, 3), "B")), daemon=True).start()
pushing.wait()
"""


@contextmanager
def nothing_left(monkeypatch, *kinds):
    """With the cyclic collector off, all that is made of these kinds is freed, and so is every descriptor."""
    alive = weakref.WeakSet()
    for kind in kinds:

        def noting(self, *given, init=kind.__init__, **named):
            alive.add(self)
            init(self, *given, **named)

        monkeypatch.setattr(kind, "__init__", noting)
    gc.disable()
    try:
        descriptors = psutil.Process().num_fds()
        yield
        eventually(lambda: not alive and psutil.Process().num_fds() <= descriptors, 10)
    finally:
        gc.enable()


def test_a_call_keeps_its_model_alive_and_no_longer():
    omni = models.load("random:tiny", **SMALL)
    call, model = omni.live(**SHORT), weakref.ref(omni)
    del omni
    call.respond()
    assert len(until(call)[-1].token_ids) == 5
    del call
    eventually(lambda: model() is None, 10)


def test_closing_the_model_ends_every_wait():
    omni, raised = models.load("random:tiny", **SMALL), []
    call = omni.live()

    def read():
        with pytest.raises(EngineError, match="it was closed") as error:
            list(call)
        raised.append(error)

    (reader := threading.Thread(target=read, daemon=True)).start()
    with serving(omni) as url, socket_to(url) as socket:
        socket.recv(60)
        omni.close()
        assert json.loads(socket.recv(60))["error"]["code"] == "engine_error"
        with pytest.raises(ConnectionClosed, match="1011"):
            socket.recv(60)
    reader.join(60)
    assert raised
    assert list(call) == []
    call.close()


def test_exit_while_daemon_threads_push():
    done = subprocess.run(
        [sys.executable, "-Wignore", "-c", EXITING], capture_output=True, text=True, timeout=120, check=False
    )
    assert (done.returncode, done.stderr) == (0, "")


def test_closed_calls_are_freed_without_the_collector(omni, monkeypatch):
    def hold(ending):
        with omni.live(transcribe=ending == "replied", **SHORT) as call:
            call.push_frame(media.picture(64, 64))
            call.add({"role": "user", "content": "Look."})
            call.push_audio(np.concatenate((voice(0.3), quiet(0.2 if ending == "paused" else 0.6))))
            if ending == "replied":
                until(call)

    hold("replied")
    with nothing_left(monkeypatch, Call, Answer):
        for ending in ("paused", "replying", "replied"):
            hold(ending)
        for _ in range(500):
            omni.live().close()


def test_closed_connections_are_freed_without_the_collector(url, monkeypatch):
    with nothing_left(monkeypatch, Connection, Call, Answer):
        for last in ("session.created", "error", "response.created", "response.done"):
            with socket_to(url) as socket:
                for kind in ("nonsense", "input_audio_buffer.commit", "response.create"):
                    socket.send(
                        json.dumps({"type": kind} | ({"response": {"max_tokens": 2}} if "create" in kind else {}))
                    )
                while json.loads(socket.recv(60))["type"] != last:
                    pass
