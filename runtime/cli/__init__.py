"""The `omni` command."""

from __future__ import annotations

import argparse
import importlib
import os
import sys
import warnings
from collections.abc import Sequence
from importlib import metadata

from runtime.errors import BusyError, EngineError

# Each is a module here with a docstring, `add_arguments(parser)` and `run(arguments)`, which may return an exit status.
# All are imported for `--help`, so they leave torch until `run`.
COMMANDS = ("chat", "call", "speak", "transcribe", "batch", "tokens", "serve", "doctor")

FAILED, MISUSED, INTERRUPTED, PIPE_CLOSED = 1, 2, 130, 141


class _Version(argparse.Action):
    """Looks the version up only when asked: a checkout that is not installed has none."""

    def __call__(self, parser: argparse.ArgumentParser, *_: object, **__: object) -> None:
        print(f"omni {metadata.version('qwen3-omni-runtime')}")
        parser.exit()


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="omni", description="Qwen3-Omni: hear, see and speak.")
    parser.add_argument("--version", action=_Version, nargs=0, default=argparse.SUPPRESS, help="show it and exit")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for name in COMMANDS:
        module = importlib.import_module(f"runtime.cli.{name}")
        command = commands.add_parser(name, help=module.__doc__, description=module.__doc__)
        module.add_arguments(command)
        command.set_defaults(run=module.run)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    arguments = build_parser().parse_args(argv)
    with warnings.catch_warnings():
        warnings.showwarning = lambda message, *_: print(f"omni: warning: {message}", file=sys.stderr)
        try:
            return arguments.run(arguments) or 0
        except KeyboardInterrupt:
            return INTERRUPTED
        except BrokenPipeError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or the flush at exit fails too
            return PIPE_CLOSED
        except (ValueError, OSError, MemoryError, BusyError, EngineError) as error:
            # Only the memory plan is worth more than a line.
            message = str(error) if isinstance(error, MemoryError) else " ".join(str(error).split())
            print(f"omni: error: {message}", file=sys.stderr)
            return MISUSED if isinstance(error, ValueError) else FAILED
