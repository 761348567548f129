"""Everything worth knowing from a GPU, in parts of under nine minutes, the most valuable first.

    make gpu-check                             # every part
    make gpu-check PART=right                  # one of right, times, tuning and comparisons
    python -m bench.gpu_check latency load     # only these stages, which share one part's time

Each stage is a process with a time limit, and a failure stops no other. Each part leaves its logs and results in one
archive, in --out (results/). The exit status is 1 unless every stage passed or was cut short with results saved.
"""

from __future__ import annotations

import argparse
import signal
import sys
import tarfile
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

from bench import latency_report, report, stages
from bench.latency_report import OURS, THEIRS
from bench.report import Json
from bench.stages import FOLDER, OUT, Outcome, Result, Stage

SECONDS = 530  # for a part, which leaves ten of nine minutes to start and to write the archive
SUMMARY_CHARACTERS = 11_800  # so that it fits, with make's last line, where only 12,000 characters of output are kept


def _python(line: str) -> list[str]:
    return [sys.executable, "-u", "-m", *line.split()]


def _compile(name: str, seconds: float, targets: str) -> Stage:
    """What it finishes stays in Triton's cache, and a later stage compiles the rest when it needs it."""
    return Stage(name, seconds, _python(f"bench.precompile {targets}"), lambda saved: True)


def _tests(name: str, seconds: float, arguments: str, *, persistent_mtp: bool = True) -> Stage:
    return Stage(name, seconds, _python(f"pytest -v --tb=short {arguments}"), persistent_mtp=persistent_mtp)


def _latency(name: str, seconds: float, arguments: str = "", side: str = OURS) -> Stage:
    command = _python(f"bench.latency --model random:30b --repeats 10 --name {name} {OUT} {arguments}")
    return Stage(name, seconds, command, lambda saved: bool(saved and saved["sides"][side].get("cases")))


def _all_agree(saved: Json) -> bool:
    return bool(saved) and not any(trial["fault"] for trial in saved["trials"])


def _all_answered(saved: Json) -> bool:
    return bool(saved) and not any(run["errors"] for run in saved["runs"])


_BUILD = Stage("build", 45, [sys.executable, "setup.py", "build_ext", "--inplace"])
_COMPILE = _compile("compile", 55, "30b")
_MTP = f"bench.persistent_mtp {OUT}"
_SANITIZER = ["compute-sanitizer", "--error-exitcode=1", *_python(f"{_MTP} --check --name sanitizer")]
_KERNELS = _python(f"pytest bench/kernels -v --ignore-glob=*persistent_mtp* {OUT}")

PARTS = {
    "right": [
        _BUILD,
        Stage("first-start", 170, _python(f"runtime.cli doctor --model random:30b --report{FOLDER}/first-start.json")),
        _compile("compile-tests", 30, "tiny"),
        # A kernel that waits on itself can hang the GPU, so the Triton kernels and graphs are first judged without it.
        _tests("tests", 80, "tests/gpu -n 8 --ignore-glob=*persistent_mtp*", persistent_mtp=False),
        _tests("persistent-tests", 45, "tests/gpu/test_persistent_mtp.py -n 4"),
        _tests("end-to-end", 40, "tests/gpu/test_engine.py -n 3"),
        Stage("parity", 50, _python(f"bench.parity --model small {OUT}")),
        Stage("sanitizer", 20, _SANITIZER, _all_agree),
    ],
    "times": [
        _BUILD,
        _COMPILE,
        _latency("latency", 180),
        _compile("compile-int4", 40, "int4"),
        _latency("int4", 100, "--option quantize=int4 --cases text token"),
        Stage("persistent-mtp", 70, _python(f"{_MTP} --name persistent-mtp"), _all_agree),
    ],
    "tuning": [
        _BUILD,
        _compile("compile-candidates", 170, "candidates"),
        Stage("tune", 295, _python(f"bench.tune {OUT}"), lambda saved: bool(saved.get("winners"))),
    ],
    "comparisons": [
        _BUILD,
        _COMPILE,
        _latency("transformers", 160, "--vs transformers --cases question token --vs-repeats 2", THEIRS),
        Stage("load", 110, _python(f"bench.load --model random:30b --callers 64 --requests 192 {OUT}"), _all_answered),
        _compile("compile-kernels", 30, "defaults"),
        Stage("kernels", 90, _KERNELS, lambda saved: bool(saved.get("cases"))),
    ],
}


def run_part(part: Sequence[Stage], archive: Path) -> Iterator[Outcome]:
    """The archive is written after every stage, since a hung GPU can take this process with it."""
    outcomes = []
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        try:
            _pack(folder, archive)  # an earlier run's archive must not pass for this one's
            for outcome in stages.run(part, folder):
                outcomes.append(outcome)
                (folder / "summary.txt").write_text(summary(outcomes))
                _pack(folder, archive)
                print(f"{outcome.stage}: {outcome.result} after {outcome.seconds:.0f} s", flush=True)
                yield outcome
        except KeyboardInterrupt:  # between two stages
            _pack(folder, archive)
            yield Outcome(archive.name, Result.INTERRUPTED, 0, "", {})


def _pack(folder: Path, archive: Path) -> None:
    draft = archive.with_suffix(".part")
    with tarfile.open(draft, "w:gz") as packed:
        packed.add(folder, archive.name.removesuffix(".tar.gz"))
    draft.replace(archive)


def _figures(outcome: Outcome) -> Iterator[Json]:
    """The medians that a stage saved, even if it was cut short."""

    def figure(measure: str, ours: object, theirs: object = None) -> Json:
        return {"Stage": outcome.stage, "Measure": measure, OURS: ours, THEIRS: theirs}

    if "sides" in outcome.saved:
        for row in latency_report.measure_rows(outcome.saved["sides"]):
            yield figure(f"{row['Measure']}, ms", row["p50, ms"], row.get(f"{THEIRS} p50"))
    for load in outcome.saved.get("runs", ()):
        if "speech_per_second" in load:
            yield figure(f"Speech, s a second, {load['level']}", load["speech_per_second"])
            yield figure(f"Replies with gaps, of {load['requests']}", load["replies_with_gaps"])
    for name, row in outcome.saved.get("times", {}).items():
        yield figure(f"{name.capitalize()}, ms, with a floor of {row['floor ms']:.2f}", row["ms"])
    if "winners" in outcome.saved:
        yield figure("Launch settings tuned", len(outcome.saved["winners"]))


def summary(outcomes: Sequence[Outcome], footer: str = "") -> str:
    """The tail of each failed log, then the figures and the results. The tails share the room that the rest leaves."""
    results = [
        {
            "Stage": outcome.stage,
            "Result": outcome.result,
            "Seconds": round(outcome.seconds),
            "Last line of its log": outcome.log.strip().rpartition("\n")[2].strip("= ")[:70],
        }
        for outcome in outcomes
    ]
    figures = [figure for outcome in outcomes for figure in _figures(outcome)]
    tables = "".join(f"\n{report.table(rows)}\n" for rows in (figures, results) if rows) + footer
    failures = [outcome for outcome in outcomes if outcome.failed]
    tails = []
    for outcome in failures:
        heading = f"\n--- {outcome.stage}: {outcome.result}; its log ends ---\n"
        room = (SUMMARY_CHARACTERS - len(tables)) // len(failures) - len(heading)
        log = outcome.log.rstrip() + "\n"
        tails.append(heading + log[max(0, len(log) - room) :])
    return "".join(tails) + tables


def _chosen_parts(argv: Sequence[str] | None) -> dict[str, list[Stage]]:
    """Stages that are named singly make up a part of their own."""
    by_name = {stage.name: stage for part in PARTS.values() for stage in part}
    choices = f"the parts {', '.join(PARTS)}, or the stages {', '.join(by_name)}"
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    report.add_out_flag(parser)
    parser.add_argument("names", nargs="*", help=f"from {choices}; default: every part")
    parser.add_argument("--seconds", type=float, default=SECONDS, help="for each part")
    arguments = parser.parse_args(argv)
    parts: dict[str, list[Stage]] = {}
    for name in dict.fromkeys(arguments.names or PARTS):
        if name in PARTS:
            parts[name] = PARTS[name]
        elif name in by_name:
            parts.setdefault("stages", []).append(by_name[name])
        else:
            parser.error(f"nothing is called {name!r}; choose from {choices}")
    try:
        return {name: stages.fitted(part, arguments.seconds) for name, part in parts.items()}
    except ValueError as error:
        parser.error(str(error))


def main(argv: Sequence[str] | None = None) -> int:
    outcomes: list[Outcome] = []
    footer = ""
    for name, part in _chosen_parts(argv).items():
        archive = report.results_folder().resolve() / f"gpu-check-{name}.tar.gz"
        outcomes += run_part(part, archive)
        footer += f"\nLogs and results: {archive}"
        if outcomes[-1].result is Result.INTERRUPTED:
            break
    print(summary(outcomes, footer))
    return int(any(outcome.failed for outcome in outcomes))


if __name__ == "__main__":
    for stop in (signal.SIGTERM, signal.SIGINT):
        signal.signal(stop, signal.default_int_handler)
    raise SystemExit(main())
