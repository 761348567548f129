"""Who goes on and who waits. Times come from scripted clocks, so that no verdict depends on the machine's speed."""

import itertools
import threading
import time
from concurrent.futures import wait
from unittest import mock

import pytest

from bench.support.waiting import eventually
from runtime import RequestCancelledError
from runtime.server import pacing
from runtime.server.pacing import Clocks, PacedCancellation, PacedExecutor, Turn

STEPS = 30


@pytest.fixture
def turn(monkeypatch):
    """Held by the test's own thread, for as long as it likes."""
    monkeypatch.setattr(pacing, "_TURN_SECONDS", 60)
    monkeypatch.setattr(pacing, "_TURN", turn := Turn())
    turn.take(0)
    yield turn
    turn.give_up()


@pytest.fixture
def pool():
    pool = PacedExecutor(4, "test")
    yield pool
    pool.shutdown(wait=False)


def script(monkeypatch, *, slowdown, switches, loop_share=0.05):
    """Each check ends a slice that went like this."""
    readings = (Clocks(slowdown * n, n, switches * n, loop_share * slowdown * n) for n in itertools.count())
    lock = threading.Lock()

    def now(_):
        with lock:
            return next(readings)

    monkeypatch.setattr(Clocks, "now", now)
    monkeypatch.setattr(Clocks, "is_a_slice_ago", lambda _: True)


def work(steps=STEPS, cancellation=None):
    cancellation = cancellation or PacedCancellation()
    for _ in range(steps):
        cancellation.check()


@pytest.mark.parametrize(("slowdown", "switches"), [(1, 50), (20, 1)], ids=["at full speed", "after one long wait"])
def test_work_that_competes_with_nobody_needs_no_turn(turn, pool, monkeypatch, slowdown, switches):
    script(monkeypatch, slowdown=slowdown, switches=switches)
    pool.submit(work).result(30)


@pytest.mark.parametrize(("loop_share", "steps", "rests"), [(0.05, 5, 0), (0.6, 3, 0), (0.6, 4, 7), (0.6, 100, 55)])
def test_long_work_rests_through_a_burst_but_not_for_ever(pool, monkeypatch, loop_share, steps, rests):
    script(monkeypatch, slowdown=2, switches=50, loop_share=loop_share)
    monkeypatch.setattr(pacing, "time", spy := mock.Mock(wraps=time))
    pool.submit(work, steps).result(30)
    assert spy.sleep.call_count == rests


def test_work_that_competes_waits_unless_it_is_on_the_event_loop(turn, pool, monkeypatch):
    script(monkeypatch, slowdown=2, switches=50)
    cancellation = PacedCancellation()
    long = pool.submit(work, cancellation=cancellation)
    eventually(lambda: turn._waiting)
    work()
    assert not long.done()
    cancellation.cancel()
    turn.give_up()
    with pytest.raises(RequestCancelledError):
        long.result(30)
    pool.submit(work).result(30)  # the turn was given up with the error


def test_short_work_takes_the_turn_from_long_work_but_not_from_its_like(turn, pool):
    taken, done = threading.Event(), threading.Event()
    turn.take(STEPS)
    pool.submit(lambda: (turn.take(3), taken.set(), done.wait(60)))
    assert taken.wait(30)
    second = pool.submit(turn.take, 1)
    eventually(lambda: turn._waiting)
    assert not second.done()
    done.set()
    second.result(30)


def test_background_work_waits_to_begin(turn):
    with PacedExecutor(1, "test", background=True) as pool:
        job = pool.submit(int)
        eventually(lambda: turn._waiting)
        assert not job.done()
        turn.give_up()


def test_the_turn_goes_to_the_least_served_and_a_holder_keeps_it_from_the_rest(turn, pool):
    order = []

    def served(slices):
        turn.take(slices)
        order.append(slices)
        turn.give_up()

    jobs = [pool.submit(served, slices) for slices in (50, 5, 900, 20)]
    eventually(lambda: len(turn._waiting) == len(jobs))
    turn.take(4)
    assert order == []
    turn.take(30)
    assert order == [5, 20]
    turn.give_up()
    wait(jobs, 30)
    assert order == [5, 20, 50, 900]


def test_a_holder_that_waits_for_the_engine_lets_others_go(turn, pool):
    job = pool.submit(turn.take, 9)
    with PacedCancellation().calling(print):
        job.result(30)


def test_a_holder_that_stays_away_loses_the_turn(pool):
    turn = Turn()
    turn.take(9)
    pool.submit(turn.take, 9).result(30)


def test_the_real_clocks_see_a_thread_compete_with_the_event_loop():
    loop_clock = time.pthread_getcpuclockid(threading.get_ident())

    def spin():
        began = Clocks.now(loop_clock)
        while time.thread_time() - began.cpu < 0.1:
            pass
        now = Clocks.now(loop_clock)
        return began.is_a_slice_ago() and now.competed_since(began) and now.loop_share_since(began) > 0

    with PacedExecutor(1, "test") as pool:
        job = pool.submit(spin)
        while not job.done():
            pass
        assert job.result()
