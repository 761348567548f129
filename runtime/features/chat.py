"""Starts a reply, and settles who hands the Thinker's text to the Talker.

As a rule the core does, and the caller's own thread reads the outputs. With stop strings, tools or a filter the host
must see the text first, and it takes over where a reply grows long or begins a call. The request then gets a thread to
read it, so that speech never waits for the caller. So does one that the host steers.
"""

from __future__ import annotations

import queue
import threading
import time
from collections import deque
from dataclasses import replace

import numpy as np

from runtime._core import Ending, PlaybackClock, Priority, TextFeed
from runtime.engine.handle import RequestHandle, join_packets, until_readable
from runtime.engine.request import Task
from runtime.errors import BusyError, EngineError
from runtime.features.events import EventBatch, Events
from runtime.features.output_processor import OutputProcessor, PreparedRequest, finish_reason
from runtime.features.parser import CALL, Piece, PieceKind, may_reason
from runtime.features.relay import Relay
from runtime.features.talker_runs import INSTRUCTION, Passages, Submit, TalkerRuns, passages
from runtime.inputs.tokenizer import Tokenizer
from runtime.keywords import SpeechFilter
from runtime.prompt import REPLY_START_ROWS, Positions
from runtime.types import Reply

# The first Talker run may end after this many tokens: some 45 s of English. With the 96 that finding an end may take,
# even dense Chinese stays inside the checkpoint's 4,096 frames.
FIRST_RUN_TOKENS = 160
ABSENT_SECONDS = 1.0  # how often a reply checks that its reader is there


def answer(submit: Submit, request: PreparedRequest) -> Events:
    options, spoken = request.options, request.task.speech is not None
    if request.guide or options.stops or (spoken and (options.given.get("speech_filter") or _may_call(request))):
        return Events(_Attempt(submit, request, direct=False).on_thread([]))
    return Events(_DirectFeed(submit, request) if spoken else OutputProcessor(submit(request.task), request))


def _may_call(request: PreparedRequest) -> bool:
    """Tools may also be described by hand, as in Qwen's cookbook."""
    ids = request.task.prompt.token_ids
    tag = np.array(request.tokenizer.tag(CALL), ids.dtype)
    return bool(request.options.tools) or tag.tobytes() in ids.tobytes()


class _Attempt:
    """A reply in the engine, with the feed of its Talker. `on_thread` sees it to its end, later runs included."""

    def __init__(self, submit: Submit, request: PreparedRequest, *, direct: bool) -> None:
        self._submit, self._request = submit, request
        speech, tokenizer = request.task.speech, request.tokenizer
        [call, *more] = tokenizer.tag(CALL)
        until = None if more else call
        if speech and direct:
            speech = replace(speech, through_tokens=FIRST_RUN_TOKENS, through_until=until)
        elif speech:
            speech = replace(speech, feed=TextFeed.HOST)
        self._handle = submit(replace(request.task, speech=speech))
        self.feed: _VerbatimFeed | _FilteredFeed | None = None
        if speech_filter := request.options.given.get("speech_filter"):
            self.feed = _FilteredFeed(tokenizer, speech_filter)
        elif speech:
            self.feed = _VerbatimFeed(self._handle, tokenizer, direct=direct, until=until)
        self.processor = OutputProcessor(self._handle, request, self.feed)

    def on_thread(self, taken: EventBatch) -> Relay:
        """`taken` has come from the processor, and the reader has not had it yet."""
        relay = Relay()
        relay.own(self._handle.cancel)
        relay.start("reply", lambda: self._pump(relay, taken))
        return relay

    def _pump(self, relay: Relay, batch: EventBatch) -> None:
        processor, later = self.processor, None
        try:
            while True:
                if later is None and self.feed and self.feed.rest:
                    later = _LaterRuns(self._submit, self._request, self._handle, self.feed.rest, relay)
                reply = batch.pop() if later and batch and isinstance(batch[-1], Reply) else None
                relay.post(*batch)
                if later and processor.speech_ending:
                    later.begin(processor.speech_ending, processor.samples)
                if later and isinstance(reply, Reply):
                    later.finish(reply)
                if processor.over:
                    return
                until_readable(processor.fileno())
                batch = processor.take()
        finally:
            relay.cancel()
            if self.feed:
                self.feed.text.put(None)  # a thread may still be waiting for it


class _LaterRuns:
    """Finds where a reply's first Talker run should end, and speaks the rest as `speak` would."""

    def __init__(
        self, submit: Submit, request: PreparedRequest, first: RequestHandle, text: Passages, relay: Relay
    ) -> None:
        self._request, self._relay = request, relay
        self._runs = TalkerRuns(submit, first.check_engine, request, _reading_aloud(request), relay)
        self._player: threading.Thread | None = None
        relay.start("text", lambda: self._runs.feed(text, first))

    def begin(self, ending: Ending, samples: int) -> None:
        """The first run's audio has all been posted, though the Thinker may still be writing."""

        def play() -> None:
            if self._runs.follow(ending, samples):
                self._runs.play()

        self._player = self._player or self._relay.start("speech", play)

    def finish(self, reply: Reply) -> None:
        """Post the first run's Reply once the later runs are over, with their speech."""
        assert self._player is not None
        assert reply.audio is not None
        self._player.join()
        runs, began, timings = self._runs, self._request.began, reply.timings
        if timings.first_audio is not None and self._request.task.priority == Priority.REALTIME:
            clock = PlaybackClock()
            clock.add(len(reply.audio) / reply.sample_rate, began + timings.first_audio + timings.gaps)
            timings = replace(timings, gaps=timings.gaps + runs.gaps(clock))
        whole = replace(
            reply,
            audio=join_packets([reply.audio, *runs.packets]),
            finish_reason=finish_reason(reply.text_finish_reason, runs.reason),
            audio_finish_reason=runs.reason,
            timings=replace(timings, finished=time.monotonic() - began),
        )
        if not self._relay.cancelled:
            self._relay.post(whole)


def _reading_aloud(request: PreparedRequest) -> Task:
    """The reply's task with the prompt of `speak`. Its own would need the Thinker again, for the rows of its media."""

    def plain(rows: int) -> Positions:
        return Positions(np.tile(np.arange(rows, dtype=np.float32), (3, 1)), float(rows))

    task = request.task
    assert task.speech is not None
    assert task.prompt.reply_header is not None
    ids = np.array(request.tokenizer.encode_chat([{"role": "user", "content": INSTRUCTION}], None), np.int64)
    asked = len(ids) - len(task.prompt.reply_header)
    prompt = replace(
        task.prompt,
        token_ids=ids,
        positions=plain(len(ids)),
        spans=(),
        user_rows=np.arange(asked),
        talker_positions=plain(asked + REPLY_START_ROWS),
        chains={},
    )
    return replace(task, prompt=prompt, speech=replace(task.speech, min_frames=0))


class _DirectFeed:
    """The core feeds the Thinker's tokens straight to the Talker, and the reader takes the outputs itself.

    It moves to a thread once the core leaves the feeding to the host, or if the reader is away and would miss that.
    Reasoning must not be spoken, so a reply that opens with it is cancelled and submitted again, fed by the host.
    """

    def __init__(self, submit: Submit, request: PreparedRequest) -> None:
        self._submit, self._request = submit, request
        self._first = _Attempt(submit, request, direct=True)
        self._relay: Relay | None = None
        self._reasons: bool | None = None  # not known until there are tokens
        self._awaited = False  # the reader has the first attempt's descriptor, and must be the one to empty it
        self._cancelled = False
        self._lock = threading.Lock()
        self._settled = threading.Event()  # nothing depends on the reader any more
        threading.Thread(target=self._stand_by, name="omni-reply", daemon=True).start()

    def fileno(self) -> int:
        with self._lock:
            self._awaited = True
            return (self._relay or self._first.processor).fileno()

    def take(self) -> EventBatch:
        with self._lock:
            self._awaited = False
            return self._relay.take() if self._relay else self._advance()

    def cancel(self) -> None:
        self._cancelled = True
        self._settled.set()
        self._first.processor.cancel()
        if self._relay:
            self._relay.cancel()

    def _stand_by(self) -> None:
        while not self._settled.wait(ABSENT_SECONDS):
            with self._lock:
                if not (self._awaited or self._settled.is_set()):
                    self._advance(away=True)

    def _advance(self, *, away: bool = False) -> EventBatch:
        first = self._first
        batch = first.processor.take()
        if self._reasons is None and first.processor.tokens:
            text = self._request.tokenizer.decode(first.processor.tokens)
            self._reasons = bool(text) and may_reason(text)
        if self._reasons:
            self._try_again(wait=away)
            return []
        assert isinstance(first.feed, _VerbatimFeed)
        if not first.feed.direct or away:
            self._move_to(first.on_thread(batch))
            return []
        if first.processor.over:
            self._settled.set()
        return batch

    def _try_again(self, *, wait: bool) -> None:
        processor = self._first.processor
        processor.cancel()
        while wait and not processor.over:
            until_readable(processor.fileno())
            processor.take()
        if processor.over:  # and so has left its place to the second attempt
            try:
                relay = _Attempt(self._submit, self._request, direct=False).on_thread([])
            except (BusyError, EngineError) as error:
                (relay := Relay()).fail(error)
            self._move_to(relay)

    def _move_to(self, relay: Relay) -> None:
        self._relay = relay
        self._settled.set()
        if self._cancelled:
            relay.cancel()


class _VerbatimFeed:
    """Feeds the Talker the answer in the Thinker's own tokens. A token that is only partly answer is encoded again.

    While `direct`, the core does the feeding. After FIRST_RUN_TOKENS the answer goes to `rest`, in passages.
    """

    def __init__(
        self, handle: RequestHandle, tokenizer: Tokenizer, *, direct: bool = False, until: int | None = None
    ) -> None:
        self.direct = direct
        self.text: queue.SimpleQueue[str | None] = queue.SimpleQueue()
        self.rest: Passages | None = None
        self._handle, self._tokenizer, self._until = handle, tokenizer, until
        self._drawn = self._fed = 0
        self._said = ""
        self._unfinished: list[int] = []  # tokens that have not yet made a character
        self._begun = False  # the core has fed some of that character's tokens
        self._waiting: deque[tuple[list[int], str, bool]] = deque()
        self._is_answer: deque[bool] = deque()  # for each character of theirs that the parser has settled

    def __call__(self, tokens: list[int], text: str, pieces: list[Piece], last: bool) -> None:
        self._drawn += len(tokens)
        self.direct = self.direct and self._drawn <= FIRST_RUN_TOKENS and self._until not in tokens
        if self.direct:
            self._fed, self._begun = self._drawn, True
        else:
            self._unfinished += tokens
        if text:
            self._waiting.append((self._unfinished, text, self._begun))
            self._unfinished, self._begun = [], False
        self._is_answer += (piece.kind == PieceKind.ANSWER for piece in pieces for _ in piece.text)
        said: list[int] = []
        while self._waiting and len(self._waiting[0][1]) <= len(self._is_answer):
            ids, whole, begun = self._waiting.popleft()
            part = "".join(character for character in whole if self._is_answer.popleft())
            if not self.rest and not begun and part and self._fed + len(said) >= FIRST_RUN_TOKENS:
                self.rest = passages(iter(self.text.get, None), self._tokenizer, self._said, first=0)
            if self.rest:
                self.text.put(part)
            else:
                said += ids if begun or part == whole else self._tokenizer.encode(part)
                self._said += part
        self._fed += len(said)
        close = last and not self.direct and not self.rest
        if said or close:
            self._handle.say(said, close=close)
        if last:
            self.text.put(None)


class _FilteredFeed:
    """Cuts what the caller's `speech_filter` makes of the answer into passages. It runs where `rest` is read."""

    def __init__(self, tokenizer: Tokenizer, speech_filter: SpeechFilter) -> None:
        self.text = text = queue.SimpleQueue[str | None]()

        def filtered() -> Passages:
            yield from passages(speech_filter(iter(text.get, None)), tokenizer, "", first=FIRST_RUN_TOKENS)

        self.rest = filtered()

    def __call__(self, tokens: list[int], text: str, pieces: list[Piece], last: bool) -> None:
        if answer := "".join(piece.text for piece in pieces if piece.kind == PieceKind.ANSWER):
            self.text.put(answer)
        if last:
            self.text.put(None)
