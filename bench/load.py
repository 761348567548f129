"""Many conversations at once: first audio, speech made a second, and the gaps that a player would have had.

    python -m bench.load --model random:30b                         # 64 callers in a closed loop
    python -m bench.load --model random:30b --callers 32 --listen   # 32 streams playing
    python -m bench.load --model random:30b --callers 100 --listen --turns 24    # two minutes of questions each
    python -m bench.load --model small --callers 1 8 --frames 50 --requests 8    # on a CPU
    python -m bench.load --url runtime=http://127.0.0.1:8000 vllm-omni=http://127.0.0.1:8091 --rate 2 8

Writes load.json after every level, and load.png at the end, to --out (results/).
"""

from __future__ import annotations

import argparse
import asyncio
import json
import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from bench import callers, report, routing, servers
from bench.callers import InProcess, Level, Target, Workload
from bench.report import Json
from bench.subject import chosen, parser_for, positive
from bench.workload import Lengths

_SEEDS = 1_000_000  # set aside for each level


def _address(text: str) -> tuple[str, str]:
    dialect, url = ("runtime", text) if text.startswith("http") else text.partition("=")[::2]
    if dialect not in servers.DIALECTS or not url.startswith(("http://", "https://")):
        raise argparse.ArgumentTypeError(f"expected URL or NAME=URL, with NAME one of {', '.join(servers.DIALECTS)}")
    return dialect, url


def _parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = parser_for(__doc__)
    parser.add_argument("--url", nargs="+", type=_address, metavar="[NAME=]URL", help="servers, in place of --model")
    arrivals = parser.add_mutually_exclusive_group()
    arrivals.add_argument("--callers", nargs="+", type=positive, default=[64], help="each asks again when answered")
    arrivals.add_argument("--rate", nargs="+", type=float, help="Poisson arrivals of conversations, a second")
    parser.add_argument("--listen", action="store_true", help="callers hear a reply out before they ask again")
    parser.add_argument("--requests", type=positive, help="a level; default: 4 a caller, or 20 s of arrivals")
    parser.add_argument("--question", type=float, default=5, help="seconds")
    parser.add_argument("--tokens", type=positive, default=35)
    parser.add_argument("--frames", type=positive, default=125, help="of 80 ms")
    parser.add_argument("--vary", type=float, default=0.5, help="the share by which lengths differ (%(default)s)")
    parser.add_argument("--turns", type=positive, default=1, help="of a conversation, which one caller holds")
    parser.add_argument("--seed", type=positive, default=1, help="change it for a server that has had these requests")
    parser.add_argument("--name", default="load", help="of the files written")
    parser.add_argument("--beside", nargs="+", type=Path, default=[], metavar="JSON", help="earlier runs to show too")
    arguments = parser.parse_args(argv)
    if not all(value > 0 for value in (arguments.question, *(arguments.rate or ()))):
        parser.error("--rate and --question must be above 0")
    if not 0 <= arguments.vary < 1:
        parser.error("--vary must be at least 0 and under 1")
    return arguments


class Session:
    def __init__(self, arguments: argparse.Namespace) -> None:
        self.arguments = arguments
        lengths = Lengths(arguments.tokens, arguments.frames)
        self.work = Workload(arguments.question, lengths, arguments.vary, arguments.turns)
        self.levels = [Level(rate=rate) for rate in arguments.rate or ()]
        self.levels = self.levels or [Level(count, listen=arguments.listen) for count in arguments.callers]
        asked = {name: getattr(arguments, name) for name in ("question", "tokens", "frames", "vary", "turns", "seed")}
        self.document: Json = {"workload": asked, "runs": []}
        for path in arguments.beside:
            earlier = json.loads(path.read_text())
            if earlier["workload"] != asked:
                raise SystemExit(f"{path} ran other requests: {earlier['workload']}, and not {asked}")
            self.document["runs"] += earlier["runs"]

    async def measure(self, name: str, target: Target, about: Json) -> list[Json]:
        runs = []
        for index, level in enumerate(self.levels):
            first = (self.arguments.seed * 100 + index) * _SEEDS
            turns = self.work.turns
            conversations = level.callers * math.ceil(4 / turns) or max(1, round(20 * level.rate))
            count = self.arguments.requests or conversations * turns
            # Untimed, at the same width: a server may capture graphs on first use.
            width = level.callers or 1
            warming = replace(self.work, turns=1)
            await callers.run(target, warming, Level(width), range(first + count, first + count + width))
            result = await callers.run(target, self.work, level, range(first, first + count))
            runs.append({"target": name, "level": str(level), "about": about} | result)
            self.document["runs"].append(runs[-1])
            report.save(self.arguments.name, self.document)
        return runs

    async def on_servers(self) -> None:
        async with servers.open_session() as session:
            for dialect, url in self.arguments.url:
                server = await servers.Server.find(session, dialect, url)
                await self.measure(dialect, server, report.provenance(None) | {"model": server.model})

    def in_process(self) -> None:
        with chosen(self.arguments) as subject:
            with subject.load() as omni:
                runs = asyncio.run(self.measure("runtime, in process", InProcess(omni), subject.about()))
            with subject.load_eager() as omni:
                brief = Workload(self.work.question_seconds, Lengths(8, 8))
                for index, (level, run) in enumerate(zip(self.levels, runs, strict=True)):
                    width = level.callers or 1
                    wave = callers.run(
                        InProcess(omni), brief, Level(width), range(index * _SEEDS, index * _SEEDS + width)
                    )
                    run["experts"] = routing.experts_touched(omni, partial(asyncio.run, wave))
        report.save(self.arguments.name, self.document)


def rows(runs: Sequence[Json]) -> list[Json]:
    return [
        {
            "Target": run["target"],
            "Load": run["level"],
            "Requests": run["requests"],
            "Failed": sum(run["errors"].values()),
        }
        | {f"First audio {share}, ms": ms for share, ms in run.get("first_audio_ms", {}).items()}
        | {
            "First packet, ms": run.get("first_packet_ms"),
            "Speech, s a second": run.get("speech_per_second"),
            "Reply, s": run.get("reply_seconds"),
            "Replies with gaps": run.get("replies_with_gaps"),
            "Gaps, s": run.get("gap_seconds"),
        }
        | ({"Experts a layer (if uniform)": report.describe_experts(run["experts"])} if "experts" in run else {})
        for run in runs
    ]


def main(argv: Sequence[str] | None = None) -> int:
    session = Session(arguments := _parse(argv))
    if arguments.url:
        asyncio.run(session.on_servers())
    else:
        session.in_process()
    runs = session.document["runs"]
    cells = rows(runs)
    print(report.table(cells), report.caption(runs[-1]["about"]), sep="\n")
    for run in runs:
        for error, count in run["errors"].items():
            print(f"{run['target']}, {run['level']}: {count} x {error}")
    panels: dict[str, dict[str, dict[str, float]]] = {}
    for row in (row for row in cells if row["Requests"] > row["Failed"]):
        for column in ("Speech, s a second", "First audio p50, ms", "First audio p95, ms", "Gaps, s"):
            panels.setdefault(column, {}).setdefault(row["Target"], {})[row["Load"]] = row[column]
    if panels:
        report.chart(arguments.name, runs[-1]["about"], panels)
    return int(any(run["errors"] for run in runs))


if __name__ == "__main__":
    raise SystemExit(main())
