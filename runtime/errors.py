"""The errors that a request can end in."""


class InputError(ValueError):
    """Something is wrong with a request. The message names the item and the cause."""


class BusyError(RuntimeError):
    """The queue of waiting requests is full. Try again later."""


class RequestCancelledError(Exception):
    """The request's `Cancellation` was cancelled while its media were being read or transcribed."""


class EngineError(RuntimeError):
    """The engine failed, or was closed, before the request could finish."""
