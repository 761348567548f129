"""The items of a response's `input`, as chat messages."""

from __future__ import annotations

from itertools import groupby
from operator import itemgetter
from typing import Any

from runtime.server.context import paced
from runtime.server.errors import invalid
from runtime.server.json_sse import Json
from runtime.server.routes.reply_request import Turn

NO_STATE = "nothing is stored here; send the earlier input and output items in input"
# Clients send items back as they got them, with what their own libraries added.
_ITEM_LABELS = ("type", "id", "status", "phase", "caller", "call_id", "name")
_PART_LABELS = ("annotations", "logprobs", "parsed", "prompt_cache_breakpoint")
_SUFFIXES = {
    "audio": ("aac", "flac", "m4a", "mp3", "ogg", "opus", "wav"),
    "image": ("avif", "bmp", "gif", "heic", "jpeg", "jpg", "png", "tiff", "webp"),
    "video": ("avi", "mkv", "mov", "mp4", "webm"),
}


def as_turns(items: list[Json]) -> list[Turn]:
    """One reply's reasoning, text and calls are several items, and one message."""
    turns: list[Turn] = []
    calls: dict[str, int] = {}  # the place of each so far, by its id
    numbered = enumerate(paced(items))
    for are_results, run in groupby(numbered, lambda entry: entry[1].get("type") == "function_call_output"):
        if are_results:  # the template has no ids, so they must stand in the order of their calls
            results = [_result(item, calls, f"input[{index}]") for index, item in run]
            turns += [turn for _, turn in sorted(results, key=itemgetter(0))]
        else:
            for index, item in run:
                _add(turns, item, f"input[{index}]")
                if item.get("type") == "function_call":
                    calls[item["call_id"]] = index
    return turns


def _add(turns: list[Turn], item: Json, param: str) -> None:
    match item:
        case {"type": "reasoning"}:
            turns.append(Turn(param, {"role": "assistant", "reasoning_content": _reasoning(item)}))
        case {"type": "function_call", "call_id": str(), "name": str(name), "arguments": str(arguments)}:
            if not (turns and turns[-1].message.get("role") == "assistant"):
                turns.append(Turn(param, {"role": "assistant"}))
            turns[-1].message.setdefault("tool_calls", []).append({"name": name, "arguments": arguments})
        case {"type": "function_call"}:
            raise invalid(param, "a function_call needs strings under call_id, name and arguments")
        case {"type": "item_reference"}:
            raise invalid(param, NO_STATE)
        case _ if item.get("type") in ("message", None):
            _add_message(turns, item, param)
        case _:
            raise invalid(f"{param}.type", "use message, reasoning, function_call or function_call_output")


def _add_message(turns: list[Turn], item: Json, param: str) -> None:
    message = _without(item, _ITEM_LABELS) | {"content": _content(item.get("content"), f"{param}.content")}
    if message.pop("tool_calls", None):
        raise invalid(f"{param}.tool_calls", "send each call as a function_call item")
    if item.get("role") == "assistant" and turns and "content" not in turns[-1].message:
        message = turns.pop().message | message
    turns.append(Turn(param, message))


def _result(item: Json, calls: dict[str, int], param: str) -> tuple[int, Turn]:
    """A call's result, after the place of its call."""
    if not isinstance(call_id := item.get("call_id"), str) or call_id not in calls:
        raise invalid(f"{param}.call_id", f"no function_call before it has this id: {NO_STATE}")
    content = _content(item.get("output"), f"{param}.output")
    return calls[call_id], Turn(param, _without(item, (*_ITEM_LABELS, "output")) | {"role": "tool", "content": content})


def _reasoning(item: Json) -> str:
    """A summary, or another server's encrypted reasoning, is not what this model wrote."""
    parts = item["content"] if isinstance(item.get("content"), list) else []
    return "".join(part["text"] for part in parts if isinstance(part, dict) and isinstance(part.get("text"), str))


def _content(content: Any, param: str) -> Any:
    if isinstance(content, list):
        return [_part(part, f"{param}[{place}]") for place, part in enumerate(paced(content))]
    return content


def _part(part: Any, param: str) -> Any:
    """Chat's own parts pass, `input_audio` among them, and the Python API checks them all."""
    if not isinstance(part, dict):
        return part
    if part.get("file_id") is not None:
        raise invalid(f"{param}.file_id", "no files are stored here; send a URL or a data URI")
    part = _without(part, _PART_LABELS)
    match part.get("type"):
        case "input_text" | "output_text":
            return part | {"type": "text"}
        case "refusal":
            return {"type": "text", "text": part.get("refusal")}
        case "input_image":
            return part | {"type": "image_url"}
        case "input_file":
            return _file(part, param)
    return part


def _file(part: Json, param: str) -> Json:
    data, url = part.get("file_data"), part.get("file_url")
    if isinstance(data, str) and not data.startswith("data:"):
        data = f"data:;base64,{data}"
    if not isinstance(source := data or url, str | bytes):  # bare base64 in a large body is already decoded
        raise invalid(param, "an input_file needs file_data or file_url")
    if (kind := _kind(source) or _kind(str(part.get("filename")))) is None:
        raise invalid(param, "its type or filename must show sound, a picture or video; send a document as text")
    return _without(part, ("file_data", "file_url", "filename")) | {"type": kind, kind: source}


def _kind(name: str | bytes) -> str | None:
    if isinstance(name, bytes):
        return None
    if name.startswith("data:"):
        return next((kind for kind in _SUFFIXES if name.startswith(f"data:{kind}/")), None)
    suffix = name.partition("?")[0].rpartition(".")[2].lower()
    return next((kind for kind, suffixes in _SUFFIXES.items() if suffix in suffixes), None)


def _without(fields: Json, names: tuple[str, ...]) -> Json:
    return {name: value for name, value in fields.items() if name not in names}
