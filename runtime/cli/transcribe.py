"""Transcribe or translate recordings of any length."""

from __future__ import annotations

import argparse
import os
import sys
import time
import warnings
from collections.abc import Generator
from contextlib import closing
from pathlib import Path
from typing import TYPE_CHECKING
from urllib.parse import urlsplit

from runtime.cli import arguments as shared
from runtime.errors import InputError
from runtime.inputs.cancellation import Cancellation
from runtime.types import TRANSCRIPT_FORMATS, Transcript, transcript_format_of

if TYPE_CHECKING:
    from runtime.omni import Omni

_OPTIONS = ("language", "translate_to", "prompt", "max_segment_seconds", "audio_track")
_MOST_AT_ONCE = 8


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("files", nargs="+", metavar="file", type=shared.existing, help="audio or video: a path or URL")
    parser.add_argument("--language", action=shared.Once, help="of the speech, as a code or an English name")
    parser.add_argument("--translate-to", action=shared.Once, metavar="LANGUAGE")
    parser.add_argument(
        "--prompt", action=shared.Once, metavar="TEXT", help="replaces the instruction that each segment gets"
    )
    parser.add_argument(
        "--audio-track", action=shared.Once, type=int, metavar="N", help="counted from 0 (the file's default)"
    )
    parser.add_argument("--max-segment-seconds", type=float, metavar="SECONDS")
    parser.add_argument(
        "--format", action=shared.Once, choices=TRANSCRIPT_FORMATS, help="(that of --out's suffix, or text)"
    )
    out = parser.add_mutually_exclusive_group()
    out.add_argument("--out", action=shared.Once, type=shared.writable, metavar="FILE", help="(standard output)")
    out.add_argument("--out-dir", action=shared.Once, type=Path, metavar="FOLDER", help="a file for each recording")
    shared.add_model(parser)


def run(arguments: argparse.Namespace) -> None:
    from runtime.features.transcribe.transcriber import transcription_prompt

    transcription_prompt(arguments.language, arguments.translate_to, arguments.prompt)  # a bad one is no file's fault
    files = arguments.files
    form = arguments.format or transcript_format_of(arguments.out or "")
    outs, several, failures = _outputs(arguments, form), len(files) > 1, 0
    with (
        shared.load_model(arguments, enable_audio_output=False) as omni,
        closing(_transcripts(omni, arguments)) as transcripts,
    ):
        for file, out, (transcript, took) in zip(files, outs, transcripts, strict=True):
            label = f"{file}: " if several else ""
            if isinstance(transcript, InputError):
                if not several:
                    raise transcript
                print(f"omni: error: {label}{transcript}", file=sys.stderr)
                failures += 1
                continue
            if out:
                transcript.save(out, form)
            else:
                print(f"==> {file} <==\n" if several else "", transcript.render(form), sep="", end="", flush=True)
            _report(label, transcript, took)
    if failures:
        raise InputError(f"{failures:,} of the {len(files):,} files could not be transcribed")


def _outputs(arguments: argparse.Namespace, form: str) -> list[Path | None]:
    """Where each file's transcript goes. None is standard output."""
    files, folder = arguments.files, arguments.out_dir
    if folder is None:
        if len(files) > 1 and (arguments.out or form != "text"):
            raise InputError("several files need --out-dir, unless they go to standard output as text")
        return [arguments.out] * len(files)
    sources: dict[Path | None, str] = {}
    for file in files:
        stem = Path(urlsplit(file).path if "://" in file else file).stem
        out = folder / f"{stem}.{'txt' if form == 'text' else form}"
        if out in sources:
            raise InputError(f"{sources[out]} and {file} would both be written to {out}")
        sources[out] = file
    folder.mkdir(parents=True, exist_ok=True)
    if not os.access(folder, os.W_OK):
        raise InputError(f"cannot write in {folder}")
    return list(sources)


def _transcripts(
    omni: Omni, arguments: argparse.Namespace
) -> Generator[tuple[Transcript | InputError, float], None, None]:
    """Each file's, with the seconds that it took. A few run at once, since a short one cannot fill the engine."""
    from runtime.features.ordered import in_order

    cancellation = Cancellation()
    options = shared.given(arguments, _OPTIONS)

    def transcribe(file: str) -> tuple[Transcript | InputError, float]:
        began = time.monotonic()
        try:
            return omni.transcribe(file, cancellation=cancellation, **options), time.monotonic() - began
        except InputError as error:
            return InputError(str(error)), 0.0  # a new one holds no frames, and so no media

    capacity = omni._capacity  # a file queues up to `max_streams` segments, and none may find the queue full
    width = min(_MOST_AT_ONCE, 1 + capacity.max_waiting // capacity.max_streams)
    try:
        yield from in_order(transcribe, arguments.files, width)
    finally:
        cancellation.cancel()


def _report(label: str, transcript: Transcript, took: float) -> None:
    if looped := [segment for segment in transcript.segments if segment.looped]:
        warnings.warn(
            f"{label}the text ran on and was cut in {len(looped)} segments, from {looped[0].start:.1f} s", stacklevel=1
        )
    print(
        f"{label}{transcript.seconds:,.1f} s of sound, {len(transcript.segments):,} segments, in {took:,.2f} s",
        file=sys.stderr,
    )
