"""The output of `omni batch`: a JSON line for each input, which is also the record of what is done."""

from __future__ import annotations

import fcntl
import hashlib
import json
import re
from pathlib import Path
from typing import Any

from runtime.errors import InputError

Row = dict[str, Any]

_PREFIX = "batch_req_"  # as OpenAI's
_ROW_START = f'{{"id": "{_PREFIX}'.encode()
_NAME_CHARACTERS = 64


def row_id(settings: object, content: bytes) -> str:
    """The same for the same input in the same job, so a row tells whose it is."""
    return _PREFIX + hashlib.sha256(json.dumps(settings, sort_keys=True).encode() + content).hexdigest()[:32]


def speech_folder(out: Path) -> Path:
    return out.with_name(f"{out.name}.audio")


def save_speech(out: Path, row: str, name: str, suffix: str, data: bytes) -> str:
    """Returns the path from the folder of `out`. `name` is anyone's, so it only makes the file easier to find."""
    hint = re.sub(r"[^A-Za-z0-9]+", "_", name)[:_NAME_CHARACTERS]
    path = speech_folder(out) / f"{hint}-{row.removeprefix(_PREFIX)}.{suffix}"
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(data)
    return f"{path.parent.name}/{path.name}"


def encoded(row: Row) -> bytes:
    """A file's name may not be UTF-8. Its stray bytes become JSON's escapes, as `os.fsencode` takes them."""
    return (json.dumps(row, ensure_ascii=False) + "\n").encode(errors="backslashreplace")


class RowFile:
    """The output, locked until it is closed. `done` has the line of each whole row in it, by the row's id.

    Nothing in the file changes before `drop_torn_row` or `append`.
    """

    def __init__(self, path: Path) -> None:
        if path.exists() and not path.is_file():
            raise InputError(f"--out must be a plain file, from which a later run can carry on, and {path} is not")
        self.done: dict[str, int] = {}
        self.errors = 0
        self._path, self._whole_bytes = path, 0
        self._file = path.open("a+b")
        try:
            self._lock()
            self._read()
        except BaseException:
            self.close()
            raise

    def foreign(self, line: int) -> InputError:
        return InputError(
            f"line {line:,} of {self._path} belongs to another job: its input, prompt, options or model differ. "
            "Name another --out; or, if you changed or removed that one input, delete the line"
        )

    def drop_torn_row(self) -> None:
        self._file.truncate(self._whole_bytes)

    def append(self, row: bytes) -> None:
        self._file.write(row)
        self._file.flush()

    def close(self) -> None:
        self._file.close()

    def _lock(self) -> None:
        try:
            fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise OSError(f"another process is writing {self._path}") from None

    def _read(self) -> None:
        self._file.seek(0)
        for number, line in enumerate(self._file, start=1):
            if not line.endswith(b"\n"):
                if not _ROW_START.startswith(line[: len(_ROW_START)]):
                    raise self.foreign(number)
                return
            self._whole_bytes += len(line)
            if line.strip():
                try:
                    row = json.loads(line)
                    self.done[row["id"]] = number
                    self.errors += row["error"] is not None
                except (ValueError, LookupError, TypeError, RecursionError):
                    raise self.foreign(number) from None
