"""The C++ core. Each type is explained where csrc/ defines it."""

import enum
from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import NDArray

RUNS: int
LANES: int
TOP_SCORES: int
THINK_WORDS: int

class Field(enum.IntEnum):
    SLOT = ...
    INDEX = ...
    POSITION = ...
    TABLE_ENTRY = ...
    PAGE = ...
    KEY = ...
    MAY_END = ...
    TEXT = ...
    COUNT = ...
    PARITY = ...
    END = ...

class Kind(enum.Enum):
    THINK = ...
    TALK = ...
    VOCODE = ...
    ENCODE = ...
    STAGE = ...
    SCORE = ...

class Feed(enum.Enum):
    THROUGH = ...
    THROUGH_SHORT = ...
    HOST = ...

class Ending(enum.Enum):
    STOP = ...
    LENGTH = ...
    AUDIO_LENGTH = ...
    SPEECH_CAP = ...
    CANCELLED = ...
    TIMED_OUT = ...
    FAILED = ...

class _Record:
    """Built from its fields as keyword arguments."""

    def __init__(self, **fields: object) -> None: ...

class Limits(_Record):
    slots: int
    table_width: int
    thinker_pages: int
    talker_pages: int
    lone_chunk: int
    packet_frames: int
    vocode_frames: int
    codebooks: int
    columns: int
    plan_words: int
    result_words: int

class Job(_Record): ...
class Order(_Record): ...
class Program(_Record): ...
class Lane(_Record): ...

class Shape(_Record):
    kind: Kind
    rows: int
    thinker_rows: int
    talker_rows: int
    frames: int

class Run:
    id: int
    slot: int
    start: int
    rows: int
    pages: NDArray[np.int32]
    thinker_pages: NDArray[np.int32]
    tokens: NDArray[np.int32]
    codes: NDArray[np.int32]

class Step:
    shape: Shape
    thinker_runs: list[Run]
    talker_runs: list[Run]

class HostWork:
    step: Step | None
    departed: list[int]

class Moments:
    admitted: float | None
    encoded: float | None
    first_token: float | None
    last_token: float | None
    first_frame: float | None
    first_audio: float | None

class Summary:
    ending: Ending
    moments: Moments
    cached_tokens: int
    codes: NDArray[np.int32]
    finished: float
    dry_seconds: float

class News:
    tokens: list[int]
    scores: list[NDArray[np.int32]]
    text_ended: bool
    packets: list[NDArray[np.float32]]
    summary: Summary | None

class Census:
    running: int
    waiting: int
    paused: int
    free_slots: int
    pauses: int
    thinker_pages_held: int
    thinker_pages_cached: int
    talker_pages_held: int
    talker_pages_cached: int

class Output:
    def fileno(self) -> int: ...
    def take(self) -> News: ...

class Driver:
    def __init__(self, library: str, stream: int, /) -> None: ...
    def ignore_other_threads_captures(self) -> None: ...

class Device:
    def __init__(
        self,
        limits: Limits,
        programs: Sequence[Program],
        callback: Callable[[Shape], None],
        plan: int,
        results: int,
        lanes: Sequence[Lane],
        driver: Driver | None,
        /,
    ) -> None: ...

class Loop:
    def __init__(self, limits: Limits, /) -> None: ...
    def submit(self, order: Order, /) -> Output | None: ...
    def cancel(self, request: int, /) -> None: ...
    def release(self, request: int, /) -> None: ...
    def stop_text(self, request: int, /) -> None: ...
    def say(self, request: int, tokens: Sequence[int], close: bool, /) -> None: ...
    def census(self) -> Census: ...
    def await_host_work(self) -> HostWork | None: ...
    def host_done(self, encoded_end: int | None, /) -> None: ...
    def run(self, device: Device, /) -> None: ...
    def stop(self) -> None: ...
    def abandon(self) -> None: ...
