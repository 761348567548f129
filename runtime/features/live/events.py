"""A call's events, which tie its life to its model's."""

from __future__ import annotations

from runtime.engine.engine import Engine
from runtime.errors import EngineError
from runtime.features.events import EventQueue
from runtime.types import CallEvent


class CallEvents(EventQueue[CallEvent]):
    """A call's events. They keep `owner`, the model, alive, and end with an EngineError if its engine stops."""

    def __init__(self, engine: Engine, owner: object) -> None:
        super().__init__()
        self._owner = owner
        engine.watch(self._engine_stopped)

    def post(self, *events: CallEvent | BaseException) -> None:
        super().post(*events)
        if self.closed:  # nobody will read them, and an error's traceback leads back to this queue
            self.withdraw(lambda _: True)

    def _engine_stopped(self, cause: BaseException) -> None:
        self.post(EngineError(f"the engine has stopped: {cause}"))

    def _pop(self) -> CallEvent | None:
        try:
            return super()._pop()
        except EngineError:
            self.close()
            raise
