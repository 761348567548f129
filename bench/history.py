"""First audio for a returning conversation, when there are more of them than the device's KV cache holds.

    python -m bench.history --model random:30b --conversations 250 --option cache_tokens=65536
    python -m bench.history --model small --conversations 8 --seconds 60 --option cache_tokens=2048    # on a CPU

The conversations take turns, one request at a time. Each opens with a long recording, which is not timed, and then
asks short questions. After each of those it asks one more at once, which finds its history on the device.
"""

from __future__ import annotations

import argparse
import itertools
import statistics
from collections.abc import Sequence
from dataclasses import replace

from bench import report, workload
from bench.report import Json
from bench.subject import Subject, chosen, parser_for, positive
from bench.workload import Lengths
from runtime import Omni, Reply

LENGTHS = Lengths(4, 2)
QUESTION_SECONDS = 2
HOST_BYTES = {"cuda": None, "cpu": 1 << 30}  # a CPU has no host tier unless it is asked for


def _ask(omni: Omni, messages: list[Json], seconds: float, seed: int) -> Reply:
    """Adds a turn to `messages`. The reply that it keeps is made up, so that every run has the same prompts."""
    messages += workload.asking(workload.sound(seconds, seed))
    with omni.stream(messages, seed=seed, **LENGTHS.options()) as events:
        reply = events.reply()
    messages.append(workload.made_up_reply(35))
    return reply


def _measure(subject: Subject, arguments: argparse.Namespace) -> dict[str, list[Reply]]:
    conversations: list[list[Json]] = [[] for _ in range(arguments.conversations)]
    replies: dict[str, list[Reply]] = {"returning": [], "at once": []}
    seeds = itertools.count()
    with subject.load() as omni:
        for messages in conversations:
            _ask(omni, messages, arguments.seconds, next(seeds))
        for messages in conversations * arguments.rounds:
            for timed in replies.values():
                timed.append(_ask(omni, messages, QUESTION_SECONDS, next(seeds)))
    return replies


def _row(name: str, replies: Sequence[Reply]) -> Json:
    waits = report.spread([1000 * (reply.timings.first_audio or 0.0) for reply in replies])
    return {
        "History": name,
        "Prompt, tokens": round(statistics.fmean(reply.usage.prompt_tokens for reply in replies)),
        "Cached": round(statistics.fmean(reply.usage.cached_tokens for reply in replies)),
        **{f"First audio {share}, ms": ms for share, ms in waits.items()},
    }


def main(argv: Sequence[str] | None = None) -> int:
    parser = parser_for(__doc__)
    parser.add_argument("--conversations", type=positive, default=64)
    parser.add_argument("--seconds", type=positive, default=120, help="of each one's opening recording")
    parser.add_argument("--rounds", type=positive, default=2)
    arguments = parser.parse_args(argv)
    with chosen(arguments) as subject:
        tiered = _measure(subject.with_defaults(host_cache_bytes=HOST_BYTES[subject.device.type]), arguments)
        plain = _measure(replace(subject, options=subject.options | {"host_cache_bytes": 0}), arguments)
        about = subject.about()
    rows = [
        _row("on the device", tiered["at once"]),
        _row("returning, with the host tier", tiered["returning"]),
        _row("returning, without it", plain["returning"]),
    ]
    pairs = zip(tiered["returning"], plain["returning"], strict=True)
    same = sum(resumed.token_ids == cold.token_ids for resumed, cold in pairs)
    report.save("history", {"about": about, "rows": rows, "same_text": same})
    print(report.table(rows), report.caption(about), sep="\n")
    print(f"{same} of {len(plain['returning'])} returning replies had the same text with the tier as without")
    return 0


if __name__ == "__main__":
    raise SystemExit(main())
