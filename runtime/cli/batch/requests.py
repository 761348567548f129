"""A JSONL file of requests in OpenAI's batch format. Importing this needs the server extra."""

from __future__ import annotations

import argparse
import json
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

import pybase64
from pydantic_core import from_json

from runtime.cli import arguments as shared
from runtime.cli.batch import rows
from runtime.errors import InputError
from runtime.server.batch import complete
from runtime.server.errors import ApiError, as_api_error
from runtime.server.settings import Settings

if TYPE_CHECKING:
    from runtime.features.batch import Batch
    from runtime.omni import Omni


class Line(NamedTuple):
    """A line of the file that is not blank."""

    id: str  # of its row
    custom_id: str | None
    request: Any
    problem: ApiError | None  # if the file alone shows one


class RequestsJob:
    """The file's requests, read a line at a time. Each gets the row that OpenAI's and vLLM's batches would give it."""

    def __init__(self, arguments: argparse.Namespace, model: rows.Row) -> None:
        self._path, self._out, self._model = arguments.input, arguments.out, model
        access = shared.given(arguments, ("media_folders", "media_networks", "media_urls"))
        self._settings = Settings(model_name=arguments.model, **access)
        if all(line.custom_id is None for line in self.items()):
            raise InputError(
                f"{self._path} is neither a folder nor a batch file, in which each line is a JSON object "
                "with a custom_id, a method, a url and a body"
            )
        self.loading = shared.given(arguments, ["enable_audio_output"])

    def items(self) -> Iterator[Line]:
        with self._path.open("rb") as start:
            encoding = json.detect_encoding(start.read(4))
        first_uses: dict[str | None, int] = {}
        with self._path.open(encoding=encoding, errors="surrogateescape") as file:
            for number, text in enumerate(file, start=1):
                # Files that were joined have a byte order mark each.
                if not (data := text.lstrip("\ufeff").strip().encode(errors="surrogateescape")):
                    continue
                request, problem = _parsed(data, number)
                custom_id = _custom_id(request)
                if custom_id is not None and (first := first_uses.setdefault(custom_id, number)) != number:
                    problem = ApiError(400, f"line {number} has the custom_id of line {first}", "duplicate_custom_id")
                yield Line(rows.row_id([self._model, number], data), custom_id, request, problem)

    def check(self, omni: Omni) -> None:
        """Each request has options of its own."""

    def id_of(self, line: Line) -> str:
        return line.id

    def row(self, omni: Omni, batch: Batch, line: Line) -> rows.Row:
        if line.problem:
            return _failed(line, line.problem)
        try:
            body, form = complete(line.request, omni, self._settings, batch.events, batch.cancellation, seed=line.id)
        except Exception as error:  # noqa: BLE001 (as on the server)
            batch.check()
            return _failed(line, as_api_error(error))
        if audio := body["choices"][0]["message"].get("audio"):  # a spoken reply has one choice
            path = rows.save_speech(self._out, line.id, line.custom_id or "", form, pybase64.b64decode(audio["data"]))
            audio |= {"data": "", "path": path}
        return _row(line, 200, body, None)


def _parsed(data: bytes, number: int) -> tuple[object, ApiError | None]:
    try:
        request = from_json(data, allow_inf_nan=False, cache_strings="keys")
    except ValueError as error:
        problem = f"is not JSON in UTF-8: {str(error).replace('line 1 ', '')}"
    else:
        if _custom_id(request) is not None:
            return request, None
        problem = "is not an object with a custom_id, which is a string"
    return None, ApiError(400, f"line {number} {problem}", "invalid_json_line")


def _custom_id(request: object) -> str | None:
    match request:
        case {"custom_id": str(custom_id)}:
            return custom_id
    return None


def _failed(line: Line, error: ApiError) -> rows.Row:
    """OpenAI's readers look in the body for the cause, and vLLM's in `error`."""
    return _row(line, error.status, error.body(), {"code": error.code, "message": str(error)})


def _row(line: Line, status: int, body: rows.Row, error: rows.Row | None) -> rows.Row:
    response = {"status_code": status, "request_id": line.id, "body": body}
    return {"id": line.id, "custom_id": line.custom_id, "response": response, "error": error}
