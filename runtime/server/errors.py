"""Exceptions as OpenAI's error objects."""

from __future__ import annotations

import logging
import traceback
from typing import Any

from pydantic import ValidationError
from starlette.exceptions import HTTPException
from starlette.responses import JSONResponse

from runtime import BusyError, EngineError, InputError, RequestCancelledError

CLIENT_GONE = 499  # nginx's status for it
RESTARTING = 1012  # a WebSocket's closing code

_MOST_FAULTS = 1000  # pydantic describes all of them or none
_MESSAGE_CHARACTERS = 1000  # a message may quote a value, which may be a whole file
_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
_HEADERS = {401: {"www-authenticate": "Bearer"}, 429: {"retry-after": "1"}}

logger = logging.getLogger(__name__)


class ApiError(Exception):
    """An error as the client gets it. Clients retry 408, 409, 429 and 5xx, so a bad request gets none of those."""

    def __init__(self, status: int, message: str, code: str, param: str | None = None) -> None:
        super().__init__(message[:_MESSAGE_CHARACTERS].encode(errors="replace").decode())
        self.status, self.code, self.param = status, code, param and param[:_MESSAGE_CHARACTERS]

    def body(self) -> dict[str, Any]:
        kind = _TYPES.get(self.status, "invalid_request_error" if self.status < 500 else "server_error")
        return {"error": {"message": str(self), "type": kind, "param": self.param, "code": self.code}}

    def response(self) -> JSONResponse:
        return JSONResponse(self.body(), self.status, _HEADERS.get(self.status))


def invalid(param: str, problem: str) -> ApiError:
    return ApiError(400, f"{param}: {problem}", "invalid_value", param)


def server_stopping(problem: str = "the server is stopping") -> ApiError:
    return ApiError(503, problem, "server_stopping")


def as_api_error(error: Exception) -> ApiError:
    """What the client is told. An error that is our own fault is also logged."""
    match error:
        case ApiError():
            return error
        case InputError():
            return ApiError(400, str(error), "invalid_value")
        case ValidationError():
            return _from_validation(error)
        case HTTPException():
            return ApiError(error.status_code, error.detail, "not_found" if error.status_code == 404 else "bad_request")
        case BusyError():
            return ApiError(429, str(error), "overloaded")
        case RequestCancelledError():
            return ApiError(CLIENT_GONE, "the client has left", "client_gone")
        case TimeoutError():
            return ApiError(504, str(error), "timeout")
        case EngineError():
            _log(error)
            return ApiError(503, "the engine could not finish the request", "engine_error")
    _log(error)
    return ApiError(500, "the server failed; its log tells where", "internal_error")


def _from_validation(error: ValidationError) -> ApiError:
    if error.error_count() > _MOST_FAULTS:
        return ApiError(400, f"{error.error_count():,} fields are invalid or not supported", "invalid_value")
    first = error.errors(include_url=False, include_input=False)[0]
    param = "".join(f"[{step}]" if isinstance(step, int) else f".{step}" for step in first["loc"])[1:] or "body"
    if first["type"] == "extra_forbidden":
        return ApiError(400, f"{param}: this parameter is not supported", "unsupported_parameter", param)
    return invalid(param, first["msg"].removeprefix("Value error, "))


def _log(error: BaseException | None) -> None:
    """Types and places only, since an exception's message may quote a request. The engine's own never does."""
    lines = [f"{error}\n"] if isinstance(error, EngineError) else []
    while error is not None:
        lines += [f"{type(error).__name__} at\n", *traceback.format_tb(error.__traceback__)]
        error = error.__cause__
    logger.error("%s", "".join(lines).rstrip())
