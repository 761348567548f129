"""Why a request was refused, for the log. An error's message may quote the user, so only our own words are kept."""

from __future__ import annotations

import re
import traceback
from collections.abc import Iterator

from pydantic import ValidationError

from runtime.server.errors import ApiError
from runtime.server.json_sse import Fields

_PLACE = re.compile(r"(\w+(\[\d{1,6}\])?\.?)*")  # such as messages[0].content[1]
_SHORTEST_PHRASE = 6


def reason_for(error: BaseException, told: ApiError) -> str:
    """Such as "messages[0].content[1]: is larger than the ... bytes left of the request's limit"."""
    message = str(told)
    if not isinstance(error, ValidationError):
        problem = _own_phrases(error, message)
    else:
        problem = error.errors(include_url=False)[0]["type"] if told.param else ""
    return ": ".join(filter(None, (_own_place(message), problem)))


def _own_place(message: str) -> str:
    """The field that a message begins with, as far as its steps are fields of ours."""
    found = _PLACE.match(message)
    names = {name for kind in _kinds_of(Fields) for name in kind.model_fields}
    steps = []
    for step in found[0].split(".") if found else ():
        if step.partition("[")[0] not in names:
            break
        steps.append(step)
    return ".".join(steps)


def _kinds_of(base: type[Fields]) -> Iterator[type[Fields]]:
    for kind in base.__subclasses__():
        yield kind
        yield from _kinds_of(kind)


def _own_phrases(error: BaseException, message: str) -> str:
    """The parts of the message that are spelled out in the function that first raised it."""
    while isinstance(error.__context__, type(error)):  # it was raised again with its item's name
        error = error.__context__
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    constants = (constant for frame in frames[-1:] for constant in frame.f_code.co_consts)
    phrases = {text for text in constants if isinstance(text, str) and len(text) >= _SHORTEST_PHRASE and " " in text}
    longest_first = "|".join(map(re.escape, sorted(phrases, key=len, reverse=True)))
    return " ... ".join(found.strip() for found in re.findall(longest_first, message) if found)
