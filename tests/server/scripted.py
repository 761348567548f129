"""`omni`, with a model that does as a request's last message says under "script"."""

import sys

import pytest

from runtime import Omni, TextDelta
from runtime.cli import arguments, main
from tests.api.script import Script

load_model = arguments.load_model


class Broken:
    """Events that fail after the first."""

    async def __aiter__(self):
        yield TextDelta("So")
        raise TimeoutError("late")

    def close(self):
        pass


def load_scripted(*given, **defaults):
    omni = load_model(*given, **defaults)
    script = Script(omni, pytest.MonkeyPatch())

    def stream(messages, **options):
        match messages[-1].get("script", []):
            case "raise":
                raise KeyError(messages[-1]["content"])
            case "break":
                return Broken()
            case {"open": thinking, "closed": plain}:
                script.write(*(plain if options.get("enable_thinking") is False else thinking))
            case "close":
                omni.close()
            case chunks:
                script.write(*chunks)
        messages = [{key: value for key, value in message.items() if key != "script"} for message in messages]
        return Omni.stream(omni, messages, **options)

    omni.stream = stream
    return omni


if __name__ == "__main__":
    arguments.load_model = load_scripted
    sys.exit(main())
