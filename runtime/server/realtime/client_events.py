"""What a client may send."""

from __future__ import annotations

from typing import Annotated, Any, Literal

from pydantic import Field, GetPydanticSchema
from pydantic_core.core_schema import bytes_schema, str_schema, union_schema

from runtime.server.errors import invalid
from runtime.server.json_sse import Fields, Json
from runtime.server.realtime import audio_codec
from runtime.server.routes.reply_request import Sampling, SpeechSampling

Id = Annotated[str, Field(min_length=1, max_length=128)]
# A client sends a string, which in a large event is decoded as it is read.
_File = Annotated[
    str | bytes,
    GetPydanticSchema(lambda *_: union_schema([str_schema(), bytes_schema()], custom_error_type="string_type")),
]

_NEEDS = {"message": ("role", "content"), "function_call": ("name", "arguments"), "function_call_output": ("output",)}
_HOLDS = {"input_audio": "audio", "input_image": "image_url", "output_audio": "transcript", "audio": "transcript"}


class _Part(Fields):
    """One part of a message's content."""

    type: Literal["input_text", "input_audio", "input_image", "output_text", "output_audio", "text", "audio"]
    text: str | None = None
    audio: _File | None = None
    transcript: str | None = None
    image_url: _File | None = None
    detail: Literal["auto", "low", "high"] | None = None

    @property
    def field(self) -> str:
        """The one that the model gets. A client that restores a history has only the words of its audio."""
        return "transcript" if self.type == "input_audio" and self.audio is None else _HOLDS.get(self.type, "text")

    def content(self, form: audio_codec.Format, param: str) -> Json:
        if (value := getattr(self, field := self.field)) is None:
            raise invalid(param, f"{self.type} needs {_HOLDS.get(self.type, 'text')}")
        if field == "audio":
            return {
                "type": "audio",
                "audio": (audio_codec.decode(value, form, f"{param}.audio"), form.sample_rate),
            }
        return {"type": "image", "image": value} if field == "image_url" else {"type": "text", "text": value}


class Item(Fields):
    """A message, a function call or its output, as a client adds it to the conversation."""

    type: Literal["message", "function_call", "function_call_output"]
    id: Id | None = None
    object: Literal["realtime.item"] = "realtime.item"
    status: Literal["completed", "incomplete", "in_progress"] = "completed"
    role: Literal["system", "user", "assistant"] | None = None
    content: list[_Part] | None = Field(default=None, max_length=256)
    call_id: Id | None = None
    name: str | None = None
    arguments: str | None = None
    output: str | None = None

    def message(self, form: audio_codec.Format) -> Json:
        for name in _NEEDS[self.type]:
            if getattr(self, name) is None:
                raise invalid(f"item.{name}", f"a {self.type} needs it")
        if self.type == "function_call":
            return {"role": "assistant", "tool_calls": [self.given("name", "arguments")]}
        if self.type == "function_call_output":
            return {"role": "tool", "content": self.output}
        parts = [part.content(form, f"item.content[{place}]") for place, part in enumerate(self.content or ())]
        is_text = all(part["type"] == "text" for part in parts)
        return {"role": self.role, "content": "".join(part["text"] for part in parts) if is_text else parts}

    def as_json(self) -> Json:
        """Only what takes room in the context, which therefore bounds it, and without its media."""
        shown = self.given("id", "object", "type", "status", "call_id", *_NEEDS[self.type])
        if "content" in shown:
            parts = shown["content"]
            shown["content"] = [part.given("type", *{part.field} & {"text", "transcript"}) for part in parts]
        return shown


class Bare(Fields):
    """What every client event has."""

    type: str
    event_id: str | None = None


class SessionUpdate(Bare):
    """`session.update`: changes the settings that it names."""

    session: Json


class AudioAppend(Bare):
    """`input_audio_buffer.append`: more microphone audio, in base64."""

    audio: _File


class ImageAppend(Bare):
    """`input_image_buffer.append`: a camera frame, or none to turn the camera off."""

    image: _File | None = None


class ItemCreate(Bare):
    """`conversation.item.create`: adds to the history."""

    item: Item
    previous_item_id: Id | None = None


class AboutItem(Bare):
    """`conversation.item.retrieve` or `conversation.item.delete`."""

    item_id: Id


class ItemTruncate(AboutItem):
    """`conversation.item.truncate`: how much of a reply was played."""

    content_index: Literal[0]
    audio_end_ms: int = Field(ge=0)


class _ResponseAudio(Fields):
    """One response's voice and format."""

    output: Json = Field({})


class Reference(Fields):
    """An item of the conversation, among a response's own input."""

    type: Literal["item_reference"]
    id: Id


class _Response(Sampling, SpeechSampling):
    """Settings that hold for one response alone."""

    metadata: dict[str, str] | None = None
    conversation: Literal["auto", "none"] = "auto"
    input: list[Annotated[Item | Reference, Field(discriminator="type")]] | None = Field(default=None, max_length=1024)

    # These replace the session's, and are checked as its own are.
    audio: _ResponseAudio | None = None
    instructions: Any = None
    output_modalities: Any = None
    max_output_tokens: Any = None
    tools: Any = None
    tool_choice: Any = None
    parallel_tool_calls: Any = None
    reasoning: Any = None

    def changes(self) -> Json:
        return self.model_dump(exclude_none=True, exclude={"metadata", "conversation", "input"})


def as_history(items: list[Item | Reference], form: audio_codec.Format) -> list[Json | str]:
    return [item.id if isinstance(item, Reference) else item.message(form) for item in items]


class ResponseCreate(Bare):
    """`response.create`: asks for a reply to the history."""

    response: _Response = _Response()


class ResponseCancel(Bare):
    """`response.cancel`: stops the reply in progress."""

    response_id: str | None = None
