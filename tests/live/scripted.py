"""`omni`, with a model that counts to eight, hears any sound as speech, and stalls as its instructions say."""

import sys
import threading

import pytest

from runtime.cli import arguments, main
from runtime.features.live.answer import Answer
from runtime.features.live.replies import Replies
from runtime.features.live.turn_model import TurnModel
from runtime.server.realtime.session import Session
from tests.api.script import Script, frames
from tests.live.calling import Loudness

COUNT = "One two three four five six seven eight"
THINK, STALL, PAUSE = "Think for ever.", "Stall after the first packets.", "Pause after the first packets."

load_model, release, publish, settings = arguments.load_model, Answer.release, Replies._publish, Session.settings


def release_as_told(answer):
    if answer.settings.instructions == PAUSE:
        threading.Timer(1, release, [answer]).start()
    elif answer.settings.instructions != STALL:
        release(answer)


def publish_as_told(replies, answer, event):
    if answer.settings.instructions != THINK:
        publish(replies, answer, event)


def load_scripted(*given, **defaults):
    omni, patch = load_model(*given, **defaults), pytest.MonkeyPatch()
    lengths = {"min_tokens": 40, "max_tokens": 40}
    if omni.has_talker:
        Script(omni, patch).write("One", *(f" {word}" for word in COUNT.split()[1:]))
        lengths = frames(6)
    patch.setattr(Session, "settings", lambda *session: settings(*session) | lengths)
    patch.setattr(Answer, "release", release_as_told)
    patch.setattr(Replies, "_publish", publish_as_told)
    patch.setattr(TurnModel, "finished", lambda *_: 1.0)
    patch.setattr("runtime.features.live.turn_detector.VoiceDetector", Loudness)
    patch.setattr("runtime.features.transcribe.splitter.VoiceDetector", Loudness)
    return omni


if __name__ == "__main__":
    arguments.load_model = load_scripted
    sys.exit(main())
