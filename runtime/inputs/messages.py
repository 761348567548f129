"""Qwen's and OpenAI's messages, split into what the template sees and the media."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import PurePath
from typing import Any, Literal

from runtime.errors import InputError
from runtime.inputs.cancellation import check_cancelled
from runtime.inputs.options import ITEM_OPTIONS, ItemOptions
from runtime.inputs.sources import Base64, check_location
from runtime.models.config import Json
from runtime.validation import quoted

Modality = Literal["audio", "image", "video"]
Messages = str | Sequence[Mapping[str, Any]]
Tools = Sequence[Mapping[str, Any]]

_ROLES = {
    "system": "system",
    "developer": "system",
    "user": "user",
    "assistant": "assistant",
    "tool": "tool",
    "function": "tool",
}
_LABELS = ("name", "id", "tool_call_id", "cache_control")  # of a message; the template has no place for them
_REPLY_FIELDS = ("tool_calls", "function_call", "reasoning_content", "reasoning", "audio")
_KINDS: dict[str, Modality] = {
    "audio": "audio",
    "audio_url": "audio",
    "input_audio": "audio",
    "image": "image",
    "image_url": "image",
    "video": "video",
    "video_url": "video",
}
_WRAPPED = ("url", "path", "data", "array")  # where OpenAI, transformers and datasets keep the medium itself
_IGNORED = ("type", "detail", "cache_control", "uuid")  # hints to other services


@dataclass(frozen=True, eq=False)
class Part:
    """One audio, image or video part of a message, not yet read. `name` says where it stands, for errors."""

    kind: Modality
    name: str
    source: Any
    options: ItemOptions


@contextmanager
def naming(name: str) -> Iterator[None]:
    """Say which item an error is about."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{name}: {error}") from None


def split_messages(messages: Messages) -> tuple[list[Json], list[Part]]:
    if isinstance(messages, str):
        messages = [{"role": "user", "content": messages}]
    if not isinstance(messages, Sequence) or not messages:
        raise InputError("messages must be a string or a list of one or more messages")
    turns = []
    media: list[Part] = []
    for index, message in enumerate(messages):
        with naming(f"messages[{index}]"):
            turn = _turn(message)
        if not isinstance(turn["content"], str):
            parts = [_part(raw, f"messages[{index}].content[{place}]") for place, raw in enumerate(turn["content"])]
            media += [part for part in parts if isinstance(part, Part)]
            turn["content"] = [{"type": p.kind} if isinstance(p, Part) else {"type": "text", "text": p} for p in parts]
        turns.append(turn)
    return turns, media


def check_tools(tools: Tools | None) -> list[Json] | None:
    if tools is None:
        return None
    if not isinstance(tools, list | tuple):
        raise InputError("tools must be a list")
    for index, tool in enumerate(tools):
        _function(tool, f"tools[{index}]")
    return [dict(tool) for tool in tools]


def _function(entry: object, name: str) -> Mapping[str, Any]:
    check_cancelled()
    function = entry.get("function", entry) if isinstance(entry, Mapping) else None
    if not isinstance(function, Mapping) or not isinstance(function.get("name"), str):
        raise InputError(f'{name} must look like {{"type": "function", "function": {{"name": ...}}}}')
    return function


def _turn(message: object) -> Json:
    check_cancelled()
    if not isinstance(message, Mapping):
        raise InputError(f"must be a dict with a role and content, not a {type(message).__name__}")
    role, content = message.get("role"), message.get("content")
    if not isinstance(role, str) or role not in _ROLES:
        raise InputError(f"the role must be one of {', '.join(_ROLES)}, not {quoted(role)}")
    known = ("role", "content", *_LABELS, *(_REPLY_FIELDS if role == "assistant" else ()))
    _refuse_others(message, known, f"a message with the role {role!r}; text and media go in its content")
    turn: Json = {"role": _ROLES[role], "content": content}
    if role == "assistant":
        turn |= _reply_fields(message)
    if not isinstance(turn["content"], str | list | tuple):
        raise InputError("content must be a string or a list of parts")
    return turn


def _refuse_others(fields: Mapping[str, Any], known: Sequence[str], holder: str) -> None:
    """Clients' libraries write out every field that they know, so an empty one is no fault."""
    for key, value in fields.items():
        is_empty = value is None or (isinstance(value, str | list | tuple | Mapping) and not value)
        if key not in known and not is_empty:
            raise InputError(f"{key!r} cannot be used in {holder}")


def _reply_fields(message: Mapping[str, Any]) -> Json:
    fields: Json = {"content": ""} if message.get("content") is None else {}
    if (audio := message.get("audio")) is not None:
        if not isinstance(audio, Mapping) or (message.get("content") is None and "transcript" not in audio):
            raise InputError("'audio' must be a spoken reply's, with its transcript there or as the content")
        fields["content"] = message.get("content") or audio.get("transcript", "")
    reasoning = message.get("reasoning_content")
    if (reasoning := message.get("reasoning") if reasoning is None else reasoning) is not None:
        if not isinstance(reasoning, str):
            raise InputError("reasoning_content must be a string")
        fields["reasoning_content"] = reasoning
    if not isinstance(calls := message.get("tool_calls") or [], list | tuple):
        raise InputError("tool_calls must be a list")
    functions = [_function(call, f"tool_calls[{index}]") for index, call in enumerate(calls)]
    if older := message.get("function_call"):
        functions.append(_function(older, "function_call"))
    if functions:
        fields["tool_calls"] = [{"function": {"name": f["name"], "arguments": _arguments(f)}} for f in functions]
    return fields


def _arguments(function: Mapping[str, Any]) -> object:
    _refuse_others(function, ("name", "arguments", "parsed_arguments", "id", "type"), "a call, which has 'arguments'")
    arguments = function.get("arguments")
    return {} if arguments is None or (isinstance(arguments, str) and not arguments.strip()) else arguments


def _part(raw: object, name: str) -> Part | str:
    check_cancelled()
    if isinstance(raw, str):
        return raw
    with naming(name):
        if not isinstance(raw, Mapping):
            raise InputError(f'must be a dict such as {{"type": "text", "text": ...}}, not a {type(raw).__name__}')
        fields = _present(raw)
        label = fields.get("type") or next((key for key in fields if key in _KINDS), "text")
        if label == "text":
            if not isinstance(text := fields.get("text"), str):
                raise InputError("a text part needs a string under 'text'")
            _refuse_others(fields, ("text", *_IGNORED), "a text part; give each medium a part of its own")
            return text
        if not isinstance(label, str) or label not in _KINDS:
            raise InputError(f"the type must be one of text, {', '.join(_KINDS)}, not {quoted(label)}")
        return _medium(label, fields, name)


def _present(fields: Mapping[str, Any]) -> Json:
    return {key: value for key, value in fields.items() if value is not None}


def _medium(label: str, fields: Json, name: str) -> Part:
    kind = _KINDS[label]
    key = next((key for key in (label, kind, f"{kind}_url", *_WRAPPED) if key in fields), None)
    source = fields.pop(key) if key else None
    if isinstance(source, Mapping):
        inner = _present(source)
        candidates = [inner.pop(key) for key in _WRAPPED if key in inner]
        if len(candidates) > 1 and "array" not in source:  # datasets keeps the path that an array came from
            raise InputError(f"give only one of {', '.join(repr(key) for key in _WRAPPED if key in source)}")
        source, fields = candidates[-1] if candidates else None, fields | inner
    if source is None:
        raise InputError(f"has nothing under {label!r}")
    if label == "input_audio" and isinstance(source, str) and ":" not in source[:8]:
        source = Base64(source, 0, len(source))
    if kind == "audio" and isinstance(source, tuple) and len(source) == 2:
        source, fields["sample_rate"] = source
    if "sampling_rate" in fields:
        fields["sample_rate"] = fields.pop("sampling_rate")

    options = {key: value for key, value in fields.items() if key not in _IGNORED}
    if unknown := [key for key in options if key not in ITEM_OPTIONS[kind]]:
        raise InputError(f"{unknown[0]!r} is not an option for {kind}; choose from {', '.join(ITEM_OPTIONS[kind])}")
    if isinstance(source, str | os.PathLike) and not (location := str(source)).startswith("data:"):
        check_location(location)
        name += f" ({PurePath(location.partition('?')[0]).name[-60:]})"  # a URL's query may hold a secret
    return Part(kind, name, source, ItemOptions(**options))
