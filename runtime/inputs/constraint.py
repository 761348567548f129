"""What `response_format`, `tool_choice` and strict tools ask of a reply: checked, and written as a grammar."""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from runtime.errors import InputError
from runtime.inputs.messages import Tools, check_tools
from runtime.lru import LruCache

MAX_SCHEMA_CHARACTERS = 200_000  # of a request's schemas together, as JSON
MAX_SCHEMA_VALUES = 5000  # likewise: the entries of their objects and lists
MAX_SCHEMA_DEPTH = 64  # of objects and lists within one another
MAX_REFERENCE_DEPTH = 500  # the depths at which a schema's different $refs stand, added up
MAX_PREAMBLE_CHARACTERS = 300  # that may be spoken before a forced call

_ANY_OBJECT = {"type": "object"}
_NO_ARGUMENTS = {"type": "object", "additionalProperties": False}
# One line, spaced as in the chat template. Any freedom here lets a model write whitespace until its tokens run out.
_STYLE = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}

# By cache salt and rule; "" if it has none.
_problems = LruCache[tuple[str | None, str], str](max_entries=1024, max_size=16 << 20)


@dataclass(frozen=True)
class Constraint:
    """The replies that are allowed. With neither `answer` nor `must_call`, text is free until a call begins."""

    answer: str | None  # the rule for an answer in JSON
    calls: tuple[tuple[str, str], ...]  # each tool's name, and the rule for its arguments
    must_call: bool
    several_calls: bool
    cache_salt: str | None  # compiling is slow enough to tell who has sent the same schema

    @property
    def forced(self) -> bool:
        return self.must_call or self.answer is not None

    @property
    def keyword(self) -> str:
        """The option to blame."""
        return " with ".join(name for name, given in (("response_format", self.answer), ("tools", self.calls)) if given)

    def grammar(self, call_tag: str, call_end_tag: str, *, spoken: bool, reasons: bool) -> str:
        """In llguidance's Lark, as the tags are. It starts after any reasoning if `forced`, and else at a call."""
        rules, choices = [], []
        if self.answer:
            choices.append("answer")
            rules.append(f"answer: {self.answer}")
        if self.calls:
            choices.append(r'call ("\n" call)*' if self.several_calls else "call")
            tools = " | ".join(f"tool_{index}" for index in range(len(self.calls)))
            rules.append(rf'call: {call_tag} "\n" ({tools}) "}}\n" {call_end_tag}')
        for index, (name, arguments) in enumerate(self.calls):
            opening = f'{{"name": {json.dumps(name, ensure_ascii=False)}, "arguments": '
            rules.append(f"tool_{index}: {json.dumps(opening, ensure_ascii=False)} arguments_{index}")
            rules.append(f"arguments_{index}: {arguments}")
        lead = r"/\n{1,2}/?" if reasons and self.forced else ""
        if spoken and self.must_call:
            lead = f"/[^<]{{1,{MAX_PREAMBLE_CHARACTERS}}}/?"
        return "\n".join([f"start: {lead} ({' | '.join(choices)})", *rules])


def constraint_of(
    response_format: object,
    tools: Tools | None,
    tool_choice: object,
    *,
    several_calls: bool,
    cache_salt: str | None = None,
) -> Constraint | None:
    """None if the options ask for nothing. Raises InputError, which names the option, for what cannot be honoured."""
    functions = [tool.get("function", tool) for tool in check_tools(tools) or ()]
    chosen = _chosen(functions, tool_choice)
    schema = _answer_schema(response_format)
    must_call = tool_choice not in (None, "auto", "none")
    limits_calls = bool(chosen) and (not several_calls or any(function.get("strict") for function in chosen.values()))
    if schema is None and not must_call and not limits_calls:
        return None
    reader = _SchemaReader(cache_salt)
    answer = None if schema is None else reader.rule("response_format", schema)
    calls = tuple((function["name"], reader.arguments(place, function)) for place, function in chosen.items())
    named = isinstance(tool_choice, Mapping)
    return Constraint(None if must_call else answer, calls, must_call, several_calls and not named, cache_salt)


def _chosen(functions: list[Any], tool_choice: object) -> dict[str, Any]:
    """The functions that may be called, each under the name by which an error knows it."""
    places = {f"tools[{index}]": function for index, function in enumerate(functions)}
    match tool_choice:
        case None | "auto":
            return places
        case "none":
            return {}
        case "required":
            if not places:
                raise InputError("tool_choice is 'required', and there are no tools")
            return places
        case {"type": "function", "function": {"name": str(name)}}:
            named = {place: function for place, function in places.items() if function["name"] == name}
            if not named:
                raise InputError(f"tool_choice names {name[:100]!r}, which is not among the tools")
            return named
    raise InputError(
        """tool_choice must be "auto", "none", "required" or {"type": "function", "function": {"name": ...}}"""
    )


def _answer_schema(response_format: object) -> object:
    match response_format:
        case None | {"type": "text"}:
            return None
        case {"type": "json_object"}:
            return _ANY_OBJECT
        case {"type": "json_schema", "json_schema": {"schema": schema}} if schema is not None:
            return schema
    raise InputError(
        'response_format must be {"type": "text"}, {"type": "json_object"} or '
        '{"type": "json_schema", "json_schema": {"name": ..., "schema": ...}}'
    )


class _SchemaReader:
    """Turns one request's JSON schemas into rules of a grammar. The limits are applied before anything is compiled."""

    def __init__(self, cache_salt: str | None) -> None:
        self._cache_salt = cache_salt
        self._characters = self._values = 0

    def rule(self, name: str, schema: object) -> str:
        rule = self._written(name, schema)
        if problem := _problem(rule, self._cache_salt):
            raise InputError(f"{name} has a schema that cannot be honoured: {problem}")
        return rule

    def arguments(self, name: str, function: Mapping[str, Any]) -> str:
        """A tool that is not strict is held to its schema where that is possible, and else to any object."""
        schema = function.get("parameters")
        schema = _NO_ARGUMENTS if schema is None else schema
        if not isinstance(schema, Mapping) or schema.get("type", "object") != "object":
            raise InputError(f"{name} must have the schema of an object as its parameters")
        schema = _ANY_OBJECT | dict(schema)
        if function.get("strict"):
            return self.rule(name, schema)
        rule = self._written(name, schema)
        return self._written(name, _ANY_OBJECT) if _problem(rule, self._cache_salt) else rule

    def _written(self, name: str, schema: object) -> str:
        if not isinstance(schema, Mapping):
            raise InputError(f"{name} must have a dict as its schema, not a {type(schema).__name__}")
        self._measure(name, schema)
        try:
            self._characters += len(json.dumps(schema, ensure_ascii=False, allow_nan=False).encode().decode())
        except (TypeError, ValueError) as error:
            raise InputError(f"{name} has a schema that is not JSON: {error}") from None
        if self._characters > MAX_SCHEMA_CHARACTERS:
            raise InputError(f"{name} takes the request's schemas past {MAX_SCHEMA_CHARACTERS:,} characters")
        return "%json " + json.dumps({**schema, "x-guidance": _STYLE})

    def _measure(self, name: str, schema: Mapping[str, Any]) -> None:
        """llguidance recurses through `$ref`s with no limit of its own, and a long chain would overflow the stack."""
        level: list[Any] = [schema]
        reference_depths: dict[str, int] = {}
        for depth in range(1, MAX_SCHEMA_DEPTH + 1):
            self._values += sum(map(len, level))
            if self._values > MAX_SCHEMA_VALUES:
                raise InputError(f"{name} takes the request's schemas past {MAX_SCHEMA_VALUES:,} values")
            targets = (outer.get("$ref") for outer in level if isinstance(outer, Mapping))
            reference_depths |= {target: depth for target in targets if isinstance(target, str)}
            inner = (value for outer in level for value in (outer.values() if isinstance(outer, Mapping) else outer))
            level = [value for value in inner if isinstance(value, Mapping | list | tuple)]
        if level:
            raise InputError(f"{name} has a schema that is nested more than {MAX_SCHEMA_DEPTH} deep")
        if sum(reference_depths.values()) > MAX_REFERENCE_DEPTH:
            raise InputError(f"{name} has a schema whose $refs are more than {MAX_REFERENCE_DEPTH} deep together")


def _problem(rule: str, cache_salt: str | None) -> str:
    if (problem := _problems.get((cache_salt, rule))) is None:
        from llguidance import LLMatcher

        problem = summary(LLMatcher.validate_grammar(f"start: {rule}"))
        _problems.put((cache_salt, rule), problem, len(rule))
    return problem


def summary(error: str) -> str:
    """llguidance's message, without what is about our grammar or its own settings."""
    problem = error.partition("\n")[0].rpartition("failed to compile JSON schema: ")[2]
    problem = problem.replace("NoExtensionBias", "no value satisfies it")
    return problem.replace("Enable 'coerce_one_of' option to approximate oneOf with", "Use")[:300]
