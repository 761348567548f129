"""Transcribe or translate a recording of any length."""

from __future__ import annotations

import argparse
import sys
import time
import warnings

from runtime.cli import arguments as shared
from runtime.types import TRANSCRIPT_FORMATS, transcript_format_of

_OPTIONS = ("language", "translate_to", "prompt", "max_segment_seconds")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", type=shared.existing, help="audio or video: a path or URL")
    parser.add_argument("--language", action=shared.Once, help="of the speech, as a code or an English name")
    parser.add_argument("--translate-to", action=shared.Once, metavar="LANGUAGE")
    parser.add_argument(
        "--prompt", action=shared.Once, metavar="TEXT", help="replaces the instruction that each segment gets"
    )
    parser.add_argument("--max-segment-seconds", type=float, metavar="SECONDS")
    parser.add_argument(
        "--format", action=shared.Once, choices=TRANSCRIPT_FORMATS, help="(that of --out's suffix, or text)"
    )
    parser.add_argument("--out", action=shared.Once, type=shared.writable, metavar="FILE", help="(standard output)")
    shared.add_model(parser)


def run(arguments: argparse.Namespace) -> None:
    form = arguments.format or transcript_format_of(arguments.out or "")
    with shared.load_model(arguments, enable_audio_output=False) as omni:
        began = time.monotonic()
        transcript = omni.transcribe(arguments.file, **shared.given(arguments, _OPTIONS))
        took = time.monotonic() - began
    if arguments.out:
        transcript.save(arguments.out, form)
    else:
        print(transcript.render(form), end="", flush=True)
    if looped := [segment for segment in transcript.segments if segment.looped]:
        warnings.warn(
            f"the text ran on and was cut in {len(looped)} segments, from {looped[0].start:.1f} s", stacklevel=1
        )
    print(
        f"{transcript.seconds:,.1f} s of sound, {len(transcript.segments):,} segments, in {took:,.2f} s",
        file=sys.stderr,
    )
