"""Answer every file in a folder, or a JSONL file in OpenAI's batch format. Run it again to finish after a kill."""

from __future__ import annotations

import argparse
import sys
import time
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

from runtime.cli import arguments as shared
from runtime.cli.batch import folder
from runtime.cli.batch.rows import Row, RowFile, encoded
from runtime.cli.serve import add_media_access
from runtime.errors import InputError
from runtime.keywords import SpeakOptions, TextOptions

if TYPE_CHECKING:
    from runtime.features.batch import Batch
    from runtime.omni import Omni

_MODEL = ("model", "revision", *shared.WEIGHT_OPTIONS)  # another card or capacity may finish the job
_REQUEST_FLAGS = ("media_folders", "media_networks", "media_urls", "enable_audio_output")
_LOG_SECONDS = 30  # between progress lines, where there is no terminal


class Job(Protocol):
    """The inputs of a batch, and how each becomes a row. An input's own fault goes in its row's `error`."""

    loading: dict[str, Any]  # for `Omni.from_pretrained`

    def items(self) -> Iterator[Any]: ...

    def id_of(self, item: Any, /) -> str: ...

    def check(self, omni: Omni) -> None: ...

    def row(self, omni: Omni, batch: Batch, item: Any, /) -> Row: ...


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("input", type=Path, help="a folder of audio, images and video, or a JSONL file of requests")
    parser.add_argument(
        "--out", action=shared.Once, type=shared.writable, required=True, metavar="FILE", help="JSONL, a row an input"
    )
    group = parser.add_argument_group("for a folder", "The sampling defaults are the checkpoint's.")
    group.add_argument("--prompt", action=shared.Once, metavar="TEXT", help="follows each file; Captioner takes none")
    group.add_argument("--system", action=shared.Once, metavar="TEXT", help="system prompt")
    shared.add_response_format(group)
    shared.add_prompt_options(group)
    group.add_argument("--voice", action=shared.Once, help="also speak each reply, into the folder FILE.audio")
    group.add_argument("--audio-format", choices=("wav", "flac", "mp3", "opus", "aac", "pcm"), help="(wav)")
    shared.add_options(group, SpeakOptions, besides=["voice"])
    shared.add_options(group, TextOptions, besides=SpeakOptions.__annotations__)
    group = parser.add_argument_group("for a file of requests", "As for omni serve.")
    group.add_argument("--text-only", dest="enable_audio_output", action="store_const", const=False, help="no speech")
    add_media_access(group)
    shared.add_model(parser)


def run(arguments: argparse.Namespace) -> None:
    job = _job(arguments)
    began = time.monotonic()
    with closing(RowFile(arguments.out)) as out:
        total = _count(job, out)
        out.drop_torn_row()
        if left := total - len(out.done):
            with shared.load_model(arguments, **job.loading) as omni:
                job.check(omni)
                began = time.monotonic()
                _answer(omni, job, out, total)
    took = time.monotonic() - began
    print(f"{total:,} rows in {arguments.out}, {out.errors:,} with errors; {left:,} in {took:,.2f} s", file=sys.stderr)


def _job(arguments: argparse.Namespace) -> Job:
    model = shared.given(arguments, _MODEL)
    if arguments.input.is_dir():
        if shared.given(arguments, _REQUEST_FLAGS):
            raise InputError("--text-only and the flags for media access are for a file of requests, not a folder")
        return folder.FolderJob(arguments, model)
    if not arguments.input.is_file():
        raise InputError(f"{arguments.input} is not a folder or a plain file")
    for name in shared.given(arguments, folder.FLAGS):
        raise InputError(f"--{name.replace('_', '-')} is for a folder; in a file of requests, each body has its own")
    try:
        from runtime.cli.batch.requests import RequestsJob
    except ModuleNotFoundError as error:
        raise OSError(f"{error}: a file of requests needs the server extra, from pip install '.[server]'") from None
    return RequestsJob(arguments, model)


def _count(job: Job, out: RowFile) -> int:
    """How many inputs there are. Raises unless every row so far is that of one of them."""
    unclaimed, total = dict(out.done), 0
    for item in job.items():
        total += 1
        if unclaimed:
            unclaimed.pop(job.id_of(item), None)
    if unclaimed:
        raise out.foreign(min(unclaimed.values()))
    return total


def _answer(omni: Omni, job: Job, out: RowFile, total: int) -> None:
    from tqdm import tqdm

    from runtime.features.ordered import in_order

    def answer(item: object) -> tuple[bytes, bool]:
        row = job.row(omni, batch, item)
        return encoded(row), row["error"] is not None

    left = (item for item in job.items() if not (out.done and job.id_of(item) in out.done))
    seconds = 0.1 if sys.stderr.isatty() else _LOG_SECONDS
    # Rows come in bursts, so the time left goes by the whole run's rate.
    bar = tqdm(total=total, initial=len(out.done), unit="row", smoothing=0, mininterval=seconds, miniters=1)
    with omni._batch() as batch, bar:
        for line, failed in in_order(answer, left, batch.width, lambda answered: len(answered[0])):
            out.append(line)
            if failed:
                out.errors += 1
                bar.set_postfix(errors=out.errors, refresh=False)
            bar.update()
