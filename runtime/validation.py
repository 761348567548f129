"""The one validator. A rule stands in the annotation of the field or option that it is for."""

from __future__ import annotations

import difflib
import numbers
import reprlib
import sys
from collections.abc import Callable, Mapping
from functools import cache
from typing import Any, NamedTuple, get_type_hints

from runtime.errors import InputError

_BRIEF = reprlib.Repr()
_BRIEF.maxstring = _BRIEF.maxother = 100


def quoted(value: object) -> str:
    """A caller's value for a message. It may be as large as a whole request."""
    return _BRIEF.repr(value)


class Rule(NamedTuple):
    """What a value must be, as in `seconds: Annotated[float, between(0.0, 5.0)]`."""

    wanted: str  # completes "<name> must be ..."
    accepts: Callable[[Any], bool]
    shows_value: bool = True  # False for a value that may be secret or long

    def check(self, name: str, value: object, error: type[Exception] = InputError) -> None:
        if not self.accepts(value):
            raise error(f"{name} must be {self.wanted}" + (f", not {quoted(value)}" if self.shows_value else ""))


SWITCH = Rule("true or false", lambda value: isinstance(value, bool))


def is_number(value: object, kind: type = numbers.Real) -> bool:
    return isinstance(value, kind) and not isinstance(value, bool)


def between(least: float, most: float) -> Rule:
    """Bounds that are ints ask for a whole number."""
    kind, word = (numbers.Integral, "whole number") if isinstance(least, int) else (numbers.Real, "number")

    def accepts(value: Any) -> bool:
        # An int can be below infinity and still too large for a float.
        overflows = isinstance(value, int) and value > sys.float_info.max
        return is_number(value, kind) and least <= value <= most and not overflows

    return Rule(f"a {word} from {least:,} to {most:,}", accepts)


def at_least(least: int) -> Rule:
    return Rule(f"a whole number of at least {least}", lambda value: isinstance(value, int) and value >= least)


@cache
def rules_of(kind: type) -> dict[str, Rule]:
    """The rules of a dataclass or TypedDict, by name."""
    hints = get_type_hints(kind, include_extras=True)
    return {name: hint.__metadata__[0] for name, hint in hints.items() if hasattr(hint, "__metadata__")}


def check_fields(record: object, error: type[Exception] = InputError) -> None:
    """Check a dataclass against its rules. A field whose default is None may be None."""
    kind: type = type(record)
    for name, rule in rules_of(kind).items():
        if (value := getattr(record, name)) is not None or getattr(kind, name, ...) is not None:
            rule.check(name, value, error)


def check_names(given: Mapping[str, object], kind: type) -> None:
    """Refuse a keyword that the TypedDict `kind` does not list."""
    for name in sorted(given.keys() - kind.__annotations__.keys()):
        near = difflib.get_close_matches(name, kind.__annotations__, 1)
        raise InputError(f"unknown option {name!r}" + (f"; did you mean {near[0]!r}?" if near else ""))
