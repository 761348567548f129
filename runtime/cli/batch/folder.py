"""One prompt, asked of every file in a folder."""

from __future__ import annotations

import argparse
import os
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from runtime.cli import arguments as shared
from runtime.cli.batch import rows
from runtime.errors import EngineError, InputError
from runtime.keywords import SpeakOptions, TextOptions

if TYPE_CHECKING:
    from runtime.features.batch import Batch
    from runtime.omni import Omni

_OPTIONS = (*TextOptions.__annotations__, *SpeakOptions.__annotations__, *shared.PROMPT_OPTIONS, "response_format")
FLAGS = ("prompt", "system", "audio_format", *_OPTIONS)

_SAMPLE_BYTES = 1 << 16


class FolderJob:
    """The files in a folder and below it, in the order of their names, but for hidden ones and the job's own output."""

    def __init__(self, arguments: argparse.Namespace, model: rows.Row) -> None:
        from runtime.options import split_options

        self._arguments, self._folder, self._out = arguments, arguments.input.resolve(), arguments.out
        self._options: rows.Row = {"voice": None} | shared.given(arguments, _OPTIONS)
        self._settings = model | shared.given(arguments, set(FLAGS) - {"timeout"})  # a retry may allow more time
        if arguments.audio_format and not arguments.voice:
            raise InputError("--audio-format needs --voice")
        split_options(self._options)  # a bad flag is no file's fault
        self._names = sorted(self._walk())
        if not self._names:
            raise InputError(f"{arguments.input} has no files")
        self.loading = {"enable_audio_output": bool(arguments.voice)}

    def items(self) -> Iterator[str]:
        return iter(self._names)

    def check(self, omni: Omni) -> None:
        """Raises if the flags do not suit the model, which would give every file the same error."""
        omni.stream("Ready?", **self._options).close()

    def id_of(self, name: str) -> str:
        """A file is known by its name, size and middle, so a copy of the folder will do, and none is read whole."""
        try:
            with (self._folder / name).open("rb") as file:
                size = file.seek(0, os.SEEK_END)
                file.seek(max(0, size - _SAMPLE_BYTES) // 2)
                return rows.row_id([self._settings, name, size], file.read(_SAMPLE_BYTES))
        except OSError:
            return rows.row_id([self._settings, name], b"")

    def row(self, omni: Omni, batch: Batch, name: str) -> rows.Row:
        from runtime.encoding import encode_audio
        from runtime.inputs.kinds import kind_of

        arguments, path = self._arguments, self._folder / name
        row: rows.Row = {"id": self.id_of(name), "file": name, "kind": None, "text": None}
        try:
            row["kind"] = kind = batch.decoded(partial(kind_of, path))
            question = shared.user_message([{"type": kind, kind: path}], arguments.prompt)
            seed = int(row["id"][-15:], 16)  # so that a run which carries on says what an unbroken one would
            reply = batch.reply([*shared.opening_messages(arguments), question], {"seed": seed} | self._options)
        except Exception as error:  # noqa: BLE001 (whatever one file does to a decoder, the others go on)
            batch.check()
            return row | {"error": _described(error)}
        row |= {"text": reply.text, "finish_reason": reply.finish_reason}
        row |= {"prompt_tokens": reply.usage.prompt_tokens, "completion_tokens": reply.usage.completion_tokens}
        if reply.reasoning:
            row["reasoning"] = reply.reasoning
        if reply.audio is not None:
            form = arguments.audio_format or "wav"
            row["audio"] = rows.save_speech(self._out, row["id"], name, form, encode_audio(reply.audio, form))
        return row | {"error": None}

    def _walk(self) -> Iterator[str]:
        def refuse(error: OSError) -> None:
            raise error

        own = self._out.resolve(), rows.speech_folder(self._out).resolve()
        for parent, folders, files in os.walk(self._folder, onerror=refuse):
            folders[:] = [name for name in folders if not name.startswith(".") and Path(parent, name) not in own]
            for path in (Path(parent, name) for name in files if not name.startswith(".")):
                # A pipe would block for ever. A broken link gets an error row.
                if path not in own and (path.is_file() or not path.exists()):
                    yield str(path.relative_to(self._folder))


def _described(error: Exception) -> str:
    return str(error) if isinstance(error, InputError | TimeoutError | EngineError) else repr(error)
