"""Say a text word for word. Only the speech models are loaded."""

from __future__ import annotations

import argparse

from runtime.cli import arguments as shared
from runtime.cli import stdin
from runtime.cli.summary import conclude
from runtime.keywords import SpeakOptions


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("text", nargs="?", default="-", help="- or none speaks standard input as it arrives")
    shared.add_speech(parser, out="speech.wav")
    shared.add_model(parser)


def run(arguments: argparse.Namespace) -> None:
    with shared.load_model(arguments, speech_only=True, max_streams=2) as omni:
        text = stdin.arriving() if arguments.text == "-" else arguments.text
        conclude(omni.speak(text, **shared.given(arguments, SpeakOptions.__annotations__)).reply(), arguments.out)
