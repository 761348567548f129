"""Ask about text, audio, images and video. With no prompt, hold a conversation."""

from __future__ import annotations

import argparse
import json
import sys
from typing import TYPE_CHECKING, Any

from runtime.cli import arguments as shared
from runtime.cli import stdin
from runtime.cli.summary import conclude
from runtime.errors import InputError
from runtime.inputs.constraint import constraint_of
from runtime.keywords import SpeakOptions, TextOptions
from runtime.types import ReasoningDelta, Reply, TextDelta, ToolCall

if TYPE_CHECKING:
    from runtime.omni import Omni

_STRUCTURE = ("tools", "tool_choice", "parallel_tool_calls", "response_format")
_HELP = "/audio FILE, /image FILE and /video FILE add to your next message; /reset forgets all; /exit or Ctrl-D leaves."


def add_arguments(parser: argparse.ArgumentParser) -> None:
    shared.add_prompt(parser)
    group = parser.add_argument_group("structured output")
    shared.add_response_format(group)
    group.add_argument(
        "--tool-choice", action=shared.Once, type=_tool_choice, metavar="NAME", help="auto, none, required or a tool"
    )
    group.add_argument("--parallel-tool-calls", action=argparse.BooleanOptionalAction, help="allow several calls (yes)")
    shared.add_speech(parser, out=None)
    group = parser.add_argument_group("sampling", "The defaults are the checkpoint's.")
    shared.add_options(group, TextOptions, besides=SpeakOptions.__annotations__)
    shared.add_model(parser)


def _tool_choice(name: str) -> str | dict[str, Any]:
    return name if name in ("auto", "none", "required") else {"type": "function", "function": {"name": name}}


def run(arguments: argparse.Namespace) -> None:
    if arguments.voice and not arguments.out:
        raise InputError("--voice needs --out, the audio file to write")
    # The model takes a while to load, so a bad schema is caught first.
    constraint = constraint_of(arguments.response_format, arguments.tools, arguments.tool_choice, several_calls=True)
    if constraint and constraint.answer and arguments.out and not arguments.voice:
        raise InputError("JSON is spoken only in a voice that is named: add --voice, or leave out --out")
    text = shared.text_of(arguments)
    if arguments.text == "-" and not (text or arguments.media):
        raise InputError("standard input is empty")
    streams = 2 if arguments.out else 1  # a long reply's next Talker run is made beside the one before
    with shared.load_model(arguments, enable_audio_output=bool(arguments.out), max_streams=streams) as omni:
        if arguments.out and not omni.has_talker:
            raise InputError(f"--out needs speech, and {arguments.model} has no Talker")
        if text is None and not arguments.media:
            _converse(omni, arguments)
        else:
            _answer(omni, [*shared.opening_messages(arguments), shared.user_message(arguments.media, text)], arguments)


def _answer(omni: Omni, messages: list[dict[str, Any]], arguments: argparse.Namespace) -> Reply:
    names = *TextOptions.__annotations__, *SpeakOptions.__annotations__, *shared.PROMPT_OPTIONS, *_STRUCTURE
    options = shared.given(arguments, names)
    reasoning = False
    with omni.stream(messages, **options) as events:
        while not isinstance(event := next(events), Reply):
            if isinstance(event, ReasoningDelta):
                reasoning = True
                print(event.text, end="", file=sys.stderr, flush=True)
            elif isinstance(event, TextDelta):
                if reasoning:
                    print("\n", file=sys.stderr)
                reasoning = False
                print(event.text, end="", flush=True)
            elif isinstance(event, ToolCall):
                print("\n" + json.dumps(event.as_openai(), ensure_ascii=False), end="", flush=True)
    print(flush=True)
    conclude(event, arguments.out)
    return event


def _converse(omni: Omni, arguments: argparse.Namespace) -> None:
    if at_terminal := sys.stdin.isatty():
        import readline  # noqa: F401 (gives `input` line editing and history)

        print(_HELP, file=sys.stderr)
    history = shared.opening_messages(arguments)
    media: list[dict[str, Any]] = []
    for line in map(str.strip, stdin.lines("> " if at_terminal else "")):
        command, _, rest = line.partition(" ")
        try:
            if line == "/exit":
                return
            if line == "/reset":
                history, media = shared.opening_messages(arguments), []
            elif line == "/help":
                print(_HELP, file=sys.stderr)
            elif command in ("/audio", "/image", "/video"):
                media.append(shared.medium(command[1:], rest.strip().strip("'\"")))
            elif line or media:
                question, media = shared.user_message(media, line), []
                history += [question, _answer(omni, [*history, question], arguments).message]
        except (InputError, TimeoutError, argparse.ArgumentTypeError) as error:
            print(f"omni: error: {error}", file=sys.stderr)
        except KeyboardInterrupt:  # ends the reply, not the conversation
            print(flush=True)
