"""Work on many items at once, with the results in the items' order."""

from __future__ import annotations

import queue
import sys
import threading
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future
from typing import TypeVar

T = TypeVar("T")
R = TypeVar("R")

HELD_BYTES = 256 << 20  # of results that wait for an earlier one


def in_order(
    work: Callable[[T], R], items: Iterable[T], width: int, size: Callable[[R], int] = sys.getsizeof
) -> Generator[R, None, None]:
    """`work` runs on `width` threads, and passes a slow item until HELD_BYTES of results are waiting behind it.

    `items` is read on the caller's thread. An error, of theirs or of `work`, is raised in its turn. To stop the work
    that is under way when this is closed is the caller's part.
    """
    outcomes: dict[int, Future[R]] = {}
    sizes: dict[int, int] = {}  # of those that have ended
    ended = queue.SimpleQueue[tuple[int, int]]()

    def run(number: int, item: T, outcome: Future[R]) -> None:
        try:
            outcome.set_result(result := work(item))
        except BaseException as error:  # noqa: BLE001 (the reader gets it)
            outcome.set_exception(error)
            ended.put((number, HELD_BYTES))  # nothing after it will be wanted
        else:
            ended.put((number, size(result)))

    source, more, failure = enumerate(items), True, None
    turn = held = 0
    while more or outcomes:
        if has_room := more and len(outcomes) - len(sizes) < width and held < HELD_BYTES:
            try:
                number, item = next(source)
            except StopIteration:
                more = False
            except Exception as error:  # noqa: BLE001 (raised below)
                more, failure = False, error
            else:
                outcomes[number] = Future()
                threading.Thread(None, run, "omni-item", (number, item, outcomes[number]), daemon=True).start()
        while not ended.empty() or not (has_room or turn in sizes):
            number, sizes[number] = ended.get()
            held += sizes[number]
            has_room = True
        if turn in sizes:
            held -= sizes.pop(turn)
            yield outcomes.pop(turn).result()
            turn += 1
    if failure:
        raise failure
