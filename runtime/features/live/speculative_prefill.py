"""Work on a turn while it is spoken. It only fills caches, so whatever is refused or evicted is done again later."""

from __future__ import annotations

from collections import deque
from dataclasses import replace

from runtime._core import Priority
from runtime.engine.engine import Engine
from runtime.engine.handle import RequestHandle
from runtime.engine.request import Task
from runtime.features.live.conversation import Conversation
from runtime.features.live.settings import CallSettings
from runtime.features.live.turn import Turn
from runtime.inputs.layout import Item, Layout, MediaShape, item_ids
from runtime.prompt import EncoderOutput, Prompt, VisualInput

_ENCODES_AT_ONCE = 2


class SpeculativePrefill:
    def __init__(self, engine: Engine, conversation: Conversation) -> None:
        self._engine, self._conversation = engine, conversation
        self._filling: RequestHandle | None = None
        self._filled: object = None  # what the last prefill was made from
        self._encoding: deque[RequestHandle] = deque()
        self._turn: Turn | None = None
        self._kept: deque[tuple[int, EncoderOutput]] = deque()  # by the number of each pair
        self._pairs_seen = 0

    def prefill(self, turn: Turn, settings: CallSettings) -> None:
        """The history at first, and then each block that closes or that a louder moment has changed."""
        closed = turn.closed()
        state = turn, self._conversation.version, settings, closed and closed.sounds, bool(turn.pairs)
        if state == self._filled:
            return
        self._filled = state
        self.stop_prefill()
        # Room for one more block, so that the history is trimmed now and not when the reply is due.
        prompt, _ = self._conversation.prompt(settings, closed or turn.opening(), turn.block_tokens)
        self._filling = self._engine.submit(self._filling_task(prompt, settings))

    def encode(self, turn: Turn, settings: CallSettings) -> None:
        """A pair's rows lie among those of its block, so until that closes they wait on the device."""
        if turn is not self._turn:
            self.forget()
            self._turn = turn
        new = list(enumerate(turn.pairs[self._pairs_seen :], self._pairs_seen))
        self._pairs_seen = len(turn.pairs)
        self._kept += ((number, pair.kept) for number, pair in new if pair.kept)
        while self._kept and self._kept[0][0] < turn.prefilled_pairs:
            self._kept.popleft()[1].drop()
        for _, pair in new[-_ENCODES_AT_ONCE:]:
            if len(self._encoding) == _ENCODES_AT_ONCE:
                self._encoding.popleft().cancel()
            task = replace(self._filling_task(self._alone(pair), settings), speech=None, encode_only=True)
            self._encoding.append(self._engine.submit(task))

    def stop_prefill(self) -> None:
        """The pages that it has filled stay cached."""
        if self._filling:
            self._filling.cancel()
        self._filling = None

    def forget(self) -> None:
        """Let go of a turn's encoded pairs."""
        self._turn, self._pairs_seen = None, 0
        while self._encoding:
            self._encoding.pop().cancel()
        while self._kept:
            self._kept.pop()[1].drop()

    def _alone(self, pair: VisualInput) -> Prompt:
        config = self._engine.config
        shape = MediaShape((1, pair.grid[1] // config.vision.merge, pair.grid[2] // config.vision.merge))
        return Layout(config).build(item_ids(config, shape), [(0, Item(shape, (pair,)))])

    def _filling_task(self, prompt: Prompt, settings: CallSettings) -> Task:
        task = settings.options.task(self._engine.config, prompt)
        return replace(
            task,
            text=task.text and replace(task.text, max_tokens=0, min_tokens=0),
            speech=task.speech and replace(task.speech, max_frames=0, min_frames=0),
            priority=Priority.BACKGROUND,
        )
