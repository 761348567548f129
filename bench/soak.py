"""Whether memory stays flat: many short requests, a third of them cancelled at a random moment.

    python -m bench.soak --model random:tiny

A first round, not counted, fills the bounded caches. The exit status is 1 if a slot or a page is still held at the end.
"""

from __future__ import annotations

import asyncio
import contextlib
import gc
import random
import statistics
import sys
import time
from collections import deque
from collections.abc import Sequence

import psutil
import torch

from bench import report
from bench.callers import InProcess, Workload
from bench.report import Json
from bench.subject import chosen, parser_for, positive
from bench.support.heap import heap_bytes
from bench.workload import Lengths
from runtime import Omni

WORK = Workload(question_seconds=1, lengths=Lengths(4, 4))
CALLERS, ROUNDS = 8, 4


async def _round(omni: Omni, seeds: range) -> int:
    """Returns how many were cancelled."""
    target, moments, cancelled = InProcess(omni), random.Random(seeds.start), 0
    requests, lately = zip(seeds, WORK.requests(target, seeds), strict=True), deque([0.0], CALLERS)

    async def caller() -> None:
        nonlocal cancelled
        for seed, request in requests:
            start, doomed = time.monotonic(), seed % 3 == 0
            cancelled += doomed
            with contextlib.suppress(TimeoutError):
                async with (
                    asyncio.timeout(moments.random() * statistics.fmean(lately) if doomed else None),
                    contextlib.aclosing(target.packets(request)) as packets,
                ):
                    heard = 0.0
                    async for seconds in packets:
                        heard += seconds
                        if doomed and heard > 0.2:  # its moment would come too late
                            break
            if not doomed:
                lately.append(time.monotonic() - start)

    await asyncio.gather(*(caller() for _ in range(CALLERS)))
    return cancelled


def _reading(omni: Omni) -> Json:
    deadline = time.monotonic() + 5
    while (stats := omni.health()).running + stats.waiting and time.monotonic() < deadline:
        time.sleep(0.01)  # a cancelled request leaves at a step's end
    gc.collect()
    on_device = {"Device, MiB": torch.cuda.memory_allocated(omni.device) / 2**20} if omni.device.type == "cuda" else {}
    return {
        "Resident, MiB": psutil.Process().memory_info().rss / 2**20,
        "Heap in use, MiB": heap_bytes() / 2**20,
        "Python blocks": sys.getallocatedblocks(),
        **on_device,
        "Requests live": stats.running + stats.waiting + stats.preempted,
        "Pages held": stats.thinker_pages_held + stats.talker_pages_held,
    }


def main(argv: Sequence[str] | None = None) -> int:
    parser = parser_for(__doc__)
    parser.add_argument("--requests", type=positive, default=1000)
    parser.add_argument("--warm-up", type=positive, default=2000, help="requests")
    arguments = parser.parse_args(argv)
    # A small pool, which the first round fills: the host only counts the pages that have been written.
    with chosen(arguments) as subject, subject.with_defaults(max_context=2048, max_streams=CALLERS).load() as omni:
        asyncio.run(_round(omni, range(arguments.requests, arguments.requests + arguments.warm_up)))
        rows, cancelled = [{"Requests": 0, "Cancelled": 0} | _reading(omni)], 0
        for index in range(ROUNDS):
            seeds = range(index * arguments.requests // ROUNDS, (index + 1) * arguments.requests // ROUNDS)
            cancelled += asyncio.run(_round(omni, seeds))
            rows.append({"Requests": seeds.stop, "Cancelled": cancelled} | _reading(omni))
        about = subject.about()
    report.save("soak", {"about": about, "rows": rows})
    print(report.table(rows), report.caption(about), sep="\n")
    return int(rows[-1]["Requests live"] + rows[-1]["Pages held"] > 0)


if __name__ == "__main__":
    raise SystemExit(main())
