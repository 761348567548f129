"""Running commands one after another within a time limit, each as a process with a log."""

from __future__ import annotations

import contextlib
import json
import os
import re
import signal
import subprocess
import time
from collections.abc import Callable, Iterator, Sequence
from enum import StrEnum
from pathlib import Path
from typing import NamedTuple

from bench import report
from bench.report import Json

GRACE = 3  # seconds for a stage that is interrupted to write what it has, and as long again for it to die
FOLDER = "=FOLDER"  # in a stage's command, this gets the folder that its logs go to
OUT = f"--out{FOLDER}"

# As pytest, the tuner and compute-sanitizer say it. A stage that is cut short has no exit status to say it with.
_FAULT = re.compile(r"\b(FAILED|WRONG)\b|::.* ERROR\b|^=+ Invalid", re.MULTILINE)


class Result(StrEnum):
    OK = "ok"
    CUT_SHORT = "cut short"  # by its limit, with sound results saved
    FAILED = "FAILED"
    TIMED_OUT = "TIMED OUT"
    INTERRUPTED = "INTERRUPTED"


class Stage(NamedTuple):
    name: str
    seconds: float
    command: Sequence[str]
    # Given NAME.json, whether there are sound results in it. Without this, the stage counts only if it ends.
    has_results: Callable[[Json], bool] | None = None
    persistent_mtp: bool = True


class Outcome(NamedTuple):
    stage: str
    result: Result
    seconds: float
    log: str
    saved: Json

    @property
    def failed(self) -> bool:
        return self.result not in (Result.OK, Result.CUT_SHORT)


def longest(stages: Sequence[Stage]) -> float:
    return sum(stage.seconds + 2 * GRACE for stage in stages)


def fitted(stages: Sequence[Stage], seconds: float) -> list[Stage]:
    """With their limits scaled to take `seconds` at the longest."""
    scale = (seconds - 2 * GRACE * len(stages)) / sum(stage.seconds for stage in stages)
    if not scale > 0:
        raise ValueError(f"{seconds:g} s is too little for {len(stages)} stage(s)")
    return [stage._replace(seconds=stage.seconds * scale) for stage in stages]


def run(stages: Sequence[Stage], folder: Path) -> Iterator[Outcome]:
    """Only an interruption stops it early. Time that a stage leaves unused goes to the next."""
    began = time.monotonic()
    for count, stage in enumerate(stages, start=1):
        start, log_file = time.monotonic(), folder / f"{stage.name}.log"
        deadline = began + longest(stages[:count]) - 2 * GRACE
        result = _execute(stage, deadline - start, log_file)
        log, saved = log_file.read_text(errors="replace"), _saved(log_file.with_suffix(".json"))
        if result is Result.TIMED_OUT:
            if _FAULT.search(log):
                result = Result.FAILED
            elif stage.has_results and stage.has_results(saved):
                result = Result.CUT_SHORT
        yield Outcome(stage.name, result, time.monotonic() - start, log, saved)
        if result is Result.INTERRUPTED:
            return


def _execute(stage: Stage, seconds: float, log_file: Path) -> Result:
    command = [word.replace(FOLDER, f"={log_file.parent}") for word in stage.command]
    environment = os.environ | {"OMNI_CHECK": "0"}  # the stage that is for it asks for it itself
    if not stage.persistent_mtp:
        environment["OMNI_PERSISTENT_MTP"] = "0"
    with log_file.open("wb") as log:
        try:
            process = subprocess.Popen(
                command, stdout=log, stderr=log, cwd=report.ROOT, env=environment, start_new_session=True
            )
        except OSError as error:
            log.write(str(error).encode())
            return Result.FAILED
    try:
        return Result.FAILED if process.wait(seconds) else Result.OK
    except subprocess.TimeoutExpired:
        return Result.TIMED_OUT
    except KeyboardInterrupt:
        return Result.INTERRUPTED
    finally:
        _stop(process)


def _stop(process: subprocess.Popen[bytes]) -> None:
    """The whole group: a worker that is left behind would keep the GPU's memory from the next stage."""
    try:
        _signal_and_wait(process, signal.SIGINT)
    finally:
        _signal_and_wait(process, signal.SIGKILL)


def _signal_and_wait(process: subprocess.Popen[bytes], how: signal.Signals) -> None:
    with contextlib.suppress(ProcessLookupError, subprocess.TimeoutExpired):
        os.killpg(process.pid, how)
        process.wait(GRACE)


def _saved(path: Path) -> Json:
    return dict(json.loads(path.read_bytes())) if path.exists() else {}
