"""Tells a reply's answer from its reasoning and tool calls as the text arrives, however it is cut into tokens."""

from __future__ import annotations

import enum
import json
import secrets
from collections.abc import Iterator, Sequence
from typing import NamedTuple, NoReturn

from runtime.types import ToolCall

THINK, THINK_END = "<think>", "</think>"
CALL, CALL_END = "<tool_call>", "</tool_call>"


class PieceKind(enum.Enum):
    """What a stretch of a reply's text is."""

    ANSWER = enum.auto()  # the only kind that is spoken
    REASONING = enum.auto()
    CALL = enum.auto()
    DROPPED = enum.auto()  # tags, the space around them, and all from a stop string on


class Piece(NamedTuple):
    """A stretch of a reply's text, all of one kind."""

    kind: PieceKind
    text: str
    call: ToolCall | None = None  # None for a call that is malformed


def may_reason(opening: str) -> bool:
    """Whether a reply that starts so is reasoning, or may yet turn out to be."""
    return THINK.startswith(opening.lstrip()[: len(THINK)])


class Parser:
    """Splits streamed text into answer, reasoning and tool calls, and finds stop strings.

    Text that could still become a tag is held back. The pieces, joined, are exactly the text that was pushed.
    """

    def __init__(self, stops: Sequence[str], *, tools: bool, reasoning: bool) -> None:
        """`reasoning` says that the prompt has opened the block already."""
        self.stopped = False
        self._markers = [*stops, CALL] if tools else list(stops)
        self._stops = stops
        self._tools = tools
        self._held = ""
        self._searched = 0
        # Not a bound method, which would make a cycle.
        self._state = Parser._before_reasoning if reasoning else Parser._opening
        self._after_call = False

    def push(self, text: str, *, last: bool = False) -> list[Piece]:
        self._held += text
        pieces: list[Piece] = []
        state = None
        while state != self._state:  # each state takes what it can be sure of, and may name the next
            state = self._state
            pieces += state(self, last)
        return [piece for piece in pieces if piece.text]

    def _take(self, kind: PieceKind, length: int, call: ToolCall | None = None) -> Piece:
        text, self._held = self._held[:length], self._held[length:]
        return Piece(kind, text, call)

    def _drop_space(self) -> Piece:
        return self._take(PieceKind.DROPPED, len(self._held) - len(self._held.lstrip()))

    def _opening(self, last: bool) -> Iterator[Piece]:
        if self._held.lstrip().startswith(THINK):
            yield self._take(PieceKind.DROPPED, self._held.index(THINK) + len(THINK))
            self._state = Parser._before_reasoning
        elif last or not may_reason(self._held):
            self._state = Parser._answer

    def _before_reasoning(self, last: bool) -> Iterator[Piece]:
        yield self._drop_space()
        if self._held:
            self._state = Parser._reasoning

    def _reasoning(self, last: bool) -> Iterator[Piece]:
        if (end := self._held.find(THINK_END)) < 0:
            sure = self._held if last else self._held[: _open_end(self._held, [THINK_END])].rstrip()
            yield self._take(PieceKind.REASONING, len(sure))
            return
        yield self._take(PieceKind.REASONING, len(self._held[:end].rstrip()))
        yield self._take(PieceKind.DROPPED, self._held.index(THINK_END) + len(THINK_END))
        self._state = Parser._before_answer

    def _before_answer(self, last: bool) -> Iterator[Piece]:
        yield self._drop_space()
        if self._held:
            self._state = Parser._answer

    def _answer(self, last: bool) -> Iterator[Piece]:
        held = self._held
        # The marker that ends first wins, as it would if the text came a character at a time.
        found = [(at + len(marker), at, marker) for marker in self._markers if (at := held.find(marker)) >= 0]
        if found:
            _, at, marker = min(found)
            self.stopped = marker != CALL or CALL in self._stops
            yield self._take(PieceKind.ANSWER, at if self.stopped else len(held[:at].rstrip()))
            self._state = Parser._past_stop if self.stopped else Parser._call
        elif last:
            yield self._take(PieceKind.DROPPED if self._after_call and held.isspace() else PieceKind.ANSWER, len(held))
        else:
            sure = held[: _open_end(held, self._markers)]
            sure = sure.rstrip() if self._tools else sure  # the space before a call belongs to the call
            self._after_call = self._after_call and not sure
            yield self._take(PieceKind.ANSWER, len(sure))

    def _call(self, last: bool) -> Iterator[Piece]:
        while (end := self._held.find(CALL_END, self._searched)) >= 0:
            self._searched = end + len(CALL_END)
            call = None
            try:
                call = _tool_call(self._held[self._held.index(CALL) + len(CALL) : end])
            except (ValueError, RecursionError) as error:
                if str(error).startswith("Unterminated string"):  # the tag is inside an argument
                    continue
            yield self._take(PieceKind.CALL, self._searched, call)
            self._state = Parser._answer
            self._searched = 0
            self._after_call = call is not None
            return
        if last:
            yield self._take(PieceKind.CALL, len(self._held))

    def _past_stop(self, last: bool) -> Iterator[Piece]:
        yield self._take(PieceKind.DROPPED, len(self._held))


class CallFinder:
    """For a reply with no `tools`, whose calls stay in its text: tells them from the answer, so that none is spoken."""

    def __init__(self) -> None:
        self._parser = Parser((), tools=True, reasoning=False)

    def push(self, pieces: Sequence[Piece], *, last: bool) -> list[Piece]:
        found: list[Piece] = []
        for piece in pieces:
            if piece.kind == PieceKind.ANSWER:
                found += self._parser.push(piece.text)
            else:  # it comes before or after the whole answer
                found += [*self._parser.push("", last=True), piece]
        return found + self._parser.push("", last=True) if last else found


def _open_end(text: str, markers: Sequence[str]) -> int:
    """Where the longest ending begins that could grow into a marker."""
    end = len(text)
    for marker in markers:
        at = text.find(marker[0], max(0, len(text) - len(marker) + 1))
        while at >= 0 and not marker.startswith(text[at:]):
            at = text.find(marker[0], at + 1)
        end = end if at < 0 else min(end, at)
    return end


def _tool_call(body: str) -> ToolCall:
    def refuse(constant: str) -> NoReturn:
        raise ValueError(f"{constant} is not JSON")

    match json.loads(body, parse_constant=refuse):
        case {"name": str(name), **rest} if name and rest.keys() <= {"arguments"}:
            arguments = rest.get("arguments", {})
            # Models sometimes write the arguments as OpenAI sends them, in a string.
            arguments = json.loads(arguments, parse_constant=refuse) if isinstance(arguments, str) else arguments
            if isinstance(arguments, dict):
                return ToolCall(f"call_{secrets.token_hex(12)}", name, arguments)
    raise ValueError("not a name with arguments")
