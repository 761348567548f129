"""A request to `/v1/responses`, and the question that it stands for."""

from __future__ import annotations

from typing import Annotated, Any

from pydantic import BeforeValidator, Field

from runtime.server.context import paced
from runtime.server.errors import invalid
from runtime.server.json_sse import Fields, Json
from runtime.server.routes.replies import Question
from runtime.server.routes.reply_request import Effort, ReplyRequest, StreamOptions, Turn, Verbosity, refused
from runtime.server.routes.responses_input import NO_STATE, as_turns

_FUNCTION_FIELDS = ("name", "description", "parameters", "strict")
_SCHEMA_FIELDS = ("name", "description", "schema", "strict")
_Stored = Annotated[Any, refused(NO_STATE)]
_Summary = Annotated[str, refused("none is made; leave it out, and read the reasoning item's content", "auto")]


def _as_items(given: object) -> object:
    return [{"role": "user", "content": given}] if isinstance(given, str) else given


class _Reasoning(Fields):
    """Whether the model reasons. How long it does so cannot be set."""

    effort: Effort | None = None
    summary: _Summary | None = None
    generate_summary: _Summary | None = None
    mode: Annotated[str, refused("use standard", "standard")] | None = None
    context: Annotated[str, refused("use current_turn, as the template does", "auto", "current_turn")] | None = None


class _Text(Fields):
    """The form and length of the answer."""

    format: Json = Field(default={"type": "text"})
    verbosity: Verbosity = "medium"


class ResponsesRequest(ReplyRequest):
    """The body of a request for a response."""

    input: Annotated[list[Json], BeforeValidator(_as_items)] = Field(min_length=1)
    instructions: str | None = None
    max_output_tokens: int | None = Field(None, ge=1, le=1 << 30)
    reasoning: _Reasoning = _Reasoning()
    text: _Text = _Text()
    include: list[str] = Field([])  # all but the log-probabilities are parts of items that never occur here
    stream_options: StreamOptions = StreamOptions()
    max_tool_calls: int | None = None  # it counts OpenAI's own tools alone

    previous_response_id: _Stored = None
    conversation: _Stored = None
    prompt: Annotated[Any, refused("no prompts are stored here; send the text as instructions")] = None
    background: Annotated[bool, refused("nothing is stored here to fetch later; use stream", False)] = False
    truncation: Annotated[str, refused("use disabled, and drop old items yourself", "disabled")] = "disabled"
    context_management: Annotated[Any, refused("leave it out, and drop or summarise old items yourself", [])] = None

    def question(self) -> Question:
        system = [Turn("instructions", {"role": "system", "content": self.instructions})] if self.instructions else []
        tools = [_chat_tool(tool, f"tools[{index}]") for index, tool in enumerate(paced(self.tools))]
        options = self.shared_options() | self.tool_options(tools, self._chat_choice()) | {"voice": None}
        if self.max_output_tokens is not None:
            options["max_tokens"] = self.max_output_tokens
        if self.top_logprobs or "message.output_text.logprobs" in self.include:
            options["logprobs"] = self.top_logprobs or 0
        if self.text.format != {"type": "text"}:
            options["response_format"] = self._chat_format()
        turns = self.prompt_turns(system + as_turns(self.input), self.text.verbosity)
        return Question(turns, options, self.reasoning_wish("reasoning.effort", self.reasoning.effort))

    def echoed(self) -> Json:
        """The settings that a response repeats."""
        names = {"instructions", "max_output_tokens", "metadata", "parallel_tool_calls", "reasoning", "store", "text"}
        names |= {"temperature", "tool_choice", "tools", "top_logprobs", "top_p", "truncation", "previous_response_id"}
        return self.model_dump(include=names)

    def _chat_choice(self) -> object:
        match self.tool_choice:
            case {"type": "function", "name": name}:
                return {"type": "function", "function": {"name": name}}
            case {"type": "allowed_tools", **allowed}:
                return {"type": "allowed_tools", "allowed_tools": allowed}
            case "auto" | "none" | "required":
                return self.tool_choice
        raise invalid("tool_choice", 'use auto, none, required, allowed_tools, or {"type": "function", "name": ...}')

    def _chat_format(self) -> Json:
        match self.text.format:
            case {"type": "json_schema", "name": str(), "schema": dict()}:
                return {"type": "json_schema", "json_schema": _only(self.text.format, _SCHEMA_FIELDS)}
            case {"type": "json_object"}:
                return self.text.format
        raise invalid("text.format", "use the type text, json_object, or json_schema with a name and a schema")


def _chat_tool(tool: Json, param: str) -> Json:
    if tool.get("type") != "function" or not isinstance(tool.get("name"), str):
        raise invalid(param, 'this server runs no tools of its own; give {"type": "function", "name": ...} and run it')
    return {"type": "function", "function": _only(tool, _FUNCTION_FIELDS)}


def _only(fields: Json, names: tuple[str, ...]) -> Json:
    return {name: value for name, value in fields.items() if name in names and value is not None}
