"""The core's own graph launches, against a mock driver."""

import ctypes

import pytest

from bench.support import native
from runtime import EngineError
from tests.engine.traffic import ENDLESS, SHORT


def test_steps_are_launched_ahead_and_go_on_while_python_holds_the_gil():
    with native.load() as omni:
        stream = omni._engine.stream
        stream.library.mock_reset(None, 0)  # graphs now do nothing, and need no Python
        stream.library.mock_stall_after(10)
        with omni.stream("Hi", **ENDLESS) as events:
            next(events)
            holding_the_gil = ctypes.PyDLL(native.mock_driver())
            assert holding_the_gil.mock_launches() <= 12
            assert holding_the_gil.mock_resume_until(1000) >= 1000
        assert stream.library.mock_most_pending() == 2


def test_a_driver_error_reaches_the_caller():
    with native.load() as omni:
        omni._engine.stream.library.mock_reset(None, 700)
        with pytest.raises(EngineError, match="cuGraphLaunch: CUDA error 700"):
            omni.chat("Hi", **SHORT)


def test_another_threads_capture_does_not_stop_the_engine():
    with native.load() as omni:
        library = omni._engine.stream.library
        library.mock_capture_globally(True)
        try:
            assert library.mock_capture_status(), "this thread is still bound by the rule"
            assert omni.chat("Hi", **SHORT).token_ids
        finally:
            library.mock_capture_globally(False)
