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
    """Encodes and prefills a turn while it is spoken, so that the reply finds most of it in the prefix cache."""

    def __init__(self, engine: Engine, conversation: Conversation) -> None:
        self._engine, self._conversation = engine, conversation
        self._prefill: RequestHandle | None = None
        self._prefilled: object = None  # what the last prefill was made from
        self._encoding: deque[RequestHandle] = deque()
        self._turn: Turn | None = None
        self._encoded: deque[tuple[int, EncoderOutput]] = deque()  # by the number of each pair
        self._pairs_seen = 0

    def prefill(self, turn: Turn, settings: CallSettings) -> None:
        """Prefill the history and the turn's whole blocks, unless they are as they were last time."""
        closed = turn.closed()
        state = turn, self._conversation.version, settings, closed and closed.audios, bool(turn.pairs)
        if state == self._prefilled:
            return
        self._prefilled = state
        self.stop_prefill()
        # Room for one more block, so that the history is trimmed now and not when the reply is due.
        prompt, _ = self._conversation.prompt(settings, closed or turn.opening(), turn.block_tokens)
        self._prefill = self._engine.submit(self._prefill_task(prompt, settings))

    def encode(self, turn: Turn, settings: CallSettings) -> None:
        """Encode new frame pairs now. Their rows interleave with audio, so they wait for their block's prefill."""
        if turn is not self._turn:
            self.forget()
            self._turn = turn
        new = list(enumerate(turn.pairs[self._pairs_seen :], self._pairs_seen))
        self._pairs_seen = len(turn.pairs)
        self._encoded += ((number, pair.encoded) for number, pair in new if pair.encoded)
        while self._encoded and self._encoded[0][0] < turn.prefilled_pairs:
            self._encoded.popleft()[1].drop()
        for _, pair in new[-_ENCODES_AT_ONCE:]:
            if len(self._encoding) == _ENCODES_AT_ONCE:
                self._encoding.popleft().cancel()
            task = replace(self._prefill_task(self._alone(pair), settings), speech=None, encode_only=True)
            self._encoding.append(self._engine.submit(task))

    def stop_prefill(self) -> None:
        """The pages that it has filled stay cached."""
        if self._prefill:
            self._prefill.cancel()
        self._prefill = None

    def forget(self) -> None:
        """Let go of a turn's encoded pairs."""
        self._turn, self._pairs_seen = None, 0
        self._prefilled = None
        while self._encoding:
            self._encoding.pop().cancel()
        while self._encoded:
            self._encoded.pop()[1].drop()

    def _alone(self, pair: VisualInput) -> Prompt:
        config = self._engine.config
        shape = MediaShape((1, pair.grid[1] // config.vision.merge, pair.grid[2] // config.vision.merge))
        return Layout(config).build(item_ids(config, shape), [(0, Item(shape, (pair,)))])

    def _prefill_task(self, prompt: Prompt, settings: CallSettings) -> Task:
        task = settings.options.task(self._engine.config, prompt)
        return replace(
            task,
            text=task.text and replace(task.text, max_tokens=0, min_tokens=0),
            speech=task.speech and replace(task.speech, max_frames=0, min_frames=0),
            priority=Priority.OFFLINE,
        )
