"""Batch jobs: `omni batch` beside the bare engine and across kills, and `chat_many` beside transformers.

    python -m bench.batch rate      # rows a second and memory, beside the engine on prompts prepared beforehand
    python -m bench.batch kills     # a run that is killed three times, beside one that is not
    python -m bench.batch padded    # clips of mixed length, beside transformers' padded batches

No time includes loading. CPU time is the whole process's, so it counts decoding that another core could hide.
"""

from __future__ import annotations

import argparse
import json
import subprocess
import sys
import tempfile
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import psutil
import torch

from bench import report, subject, workload
from bench.report import Json
from bench.subject import Subject
from bench.support import media
from runtime._core import Priority
from runtime.engine.handle import RequestHandle
from runtime.inputs.kinds import kind_of

PROMPT = "Describe this."
_CLOCKS = ("wall", "CPU")

# The command, with the part after loading timed.
_COMMAND = """
import json, sys, time; from runtime.cli import batch, main
def timed(*arguments, answer=batch._answer):
    wall, cpu = time.monotonic(), time.process_time()
    answer(*arguments)
    print(json.dumps({"wall, s": time.monotonic() - wall, "CPU, s": time.process_time() - cpu}))
batch._answer = timed; sys.exit(main())
"""


def timed(job: Callable[[], object]) -> Json:
    wall, cpu = time.monotonic(), time.process_time()
    job()
    return {"wall, s": time.monotonic() - wall, "CPU, s": time.process_time() - cpu}


def write_files(folder: Path, count: int) -> None:
    """No two are alike, so no cache helps. Of ten, four are sound, four pictures and two video."""

    def sound(seed: int) -> media.Samples:
        return media.sound(1 + seed % 3, seed=seed)

    makers: list[Callable[[int], bytes]] = [
        lambda seed: media.wav(sound(seed)),
        lambda seed: media.picture_file(media.picture(128, 160, seed), "JPEG"),
        lambda seed: media.audio_file(sound(seed), 16_000, "flac", "flac"),
        lambda seed: media.picture_file(media.picture(96, 96, seed), "PNG"),
        lambda seed: media.video_file([media.picture(64, 96, seed)] * 4, 2),
    ]
    folder.mkdir()
    for number in range(count):
        (folder / f"{number:06}").write_bytes(makers[number % len(makers)](number))


def run_command(model: Subject, folder: Path, out: Path, tokens: int, kill_at: int | None = None) -> Json:
    """Its times, and its resident memory as the rows grew. `kill_at` is a number of rows."""
    flags = f"--prompt={PROMPT}", f"--min-tokens={tokens}", f"--max-tokens={tokens}", f"--model={model.model}"
    line = [sys.executable, "-c", _COMMAND, "batch", str(folder), f"--out={out}", *flags, *model.flags()]
    memory: dict[int, float] = {}
    out.touch()
    with subprocess.Popen(line, stdout=subprocess.PIPE) as process:
        while process.poll() is None:
            rows = out.read_bytes().count(b"\n")
            memory.setdefault(rows, psutil.Process(process.pid).memory_info().rss / (1 << 20))
            if kill_at is not None and rows >= kill_at:
                process.kill()
                return {}
            time.sleep(0.1)
        if process.returncode or kill_at is not None:
            raise RuntimeError(f"omni batch ended with status {process.returncode}, and was not killed")
        times: Json = json.loads(process.communicate()[0])
    if any(json.loads(row)["error"] for row in out.read_bytes().splitlines()):
        raise RuntimeError("a file got an error row")
    quarters: Json = {}
    for rows, size in memory.items():
        name = f"peak MiB, quarter {min(4, 1 + 4 * rows // max(memory))}"
        quarters[name] = max(size, quarters.get(name, 0))
    return times | quarters


def bare_engine(model: Subject, folder: Path, tokens: int) -> Json:
    with model.with_defaults(enable_audio_output=False).load() as omni:
        tasks = []
        for path in sorted(folder.iterdir()):
            kind = kind_of(path)
            messages = [{"role": "user", "content": [{"type": kind, kind: path}, PROMPT]}]
            task = omni._prepare(messages, {"min_tokens": tokens, "max_tokens": tokens}).task
            tasks.append(replace(task, priority=Priority.OFFLINE))

        def run() -> None:
            live: deque[RequestHandle] = deque()
            for task in tasks:
                if len(live) == 2 * omni._engine.slots:  # replies are of one length, so they end in order
                    live.popleft().outcome()
                live.append(omni._engine.submit(task))
            for handle in live:
                handle.outcome()

        return timed(run)


def rate(model: Subject, scratch: Path, arguments: argparse.Namespace) -> Iterator[Json]:
    write_files(folder := scratch / "files", arguments.files)
    ours = run_command(model, folder, scratch / "rows", arguments.tokens)
    engine = bare_engine(model, folder, arguments.tokens)
    shares = {
        f"% of the engine's rate, {clock}": 100 * engine[f"{clock}, s"] / ours[f"{clock}, s"] for clock in _CLOCKS
    }
    yield {"run": "engine"} | engine
    yield {"run": "omni batch"} | ours | shares


def kills(model: Subject, scratch: Path, arguments: argparse.Namespace) -> Iterator[Json]:
    write_files(folder := scratch / "files", arguments.files)
    run_command(model, folder, whole := scratch / "whole", arguments.tokens)
    killed = scratch / "killed"
    for quarter in 1, 2, 3:
        run_command(model, folder, killed, arguments.tokens, kill_at=quarter * arguments.files // 4)
        killed.write_bytes(killed.read_bytes()[: -20 * quarter])  # a kill seldom lands inside a write
    run_command(model, folder, killed, arguments.tokens)
    expected, found = whole.read_bytes().splitlines(), killed.read_bytes().splitlines()
    yield {"rows": len(expected), "rows after kills": len(found), "the same": sum(map(bytes.__eq__, expected, found))}


def padded(model: Subject, _: Path, arguments: argparse.Namespace) -> Iterator[Json]:
    """Clips last 1 to 30 s, and a reply has three tokens for each second, as a transcript would."""
    from bench import baseline

    seconds = np.exp(np.random.default_rng(0).uniform(0, np.log(30), arguments.clips)).tolist()
    clips = [(workload.asking(workload.sound(s, seed)), 4 + round(3 * s)) for seed, s in enumerate(seconds)]
    with model.with_defaults(max_streams=arguments.batch, enable_audio_output=False).load() as omni:
        omni.chat(workload.asking(workload.sound(1, len(clips))), max_tokens=2)
        asked = [{"messages": messages, "min_tokens": tokens, "max_tokens": tokens} for messages, tokens in clips]
        ours = timed(lambda: list(omni.chat_many(asked)))
    yield {"run": "chat_many"} | ours

    theirs, processor = baseline.load_model(model), baseline.Processor(model)

    @torch.inference_mode()
    def generate(chosen: Sequence[tuple[list[Json], int]], experts: str) -> None:
        theirs.set_experts_implementation(experts)
        for start in range(0, len(chosen), arguments.batch):
            conversations, tokens = zip(*chosen[start : start + arguments.batch], strict=True)
            inputs = baseline.placed(processor(*conversations), theirs)
            theirs.generate(**inputs, **workload.Lengths(max(tokens), 0).generate_arguments()).cpu()

    by_length = sorted(clips, key=lambda clip: clip[1])
    trial = partial(generate, by_length[: arguments.batch])
    trial("eager")  # warms it
    experts = min(("eager", "grouped_mm"), key=lambda name: timed(partial(trial, name))["wall, s"])
    for name, order in ("transformers", clips), ("transformers, sorted by length", by_length):
        times = timed(partial(generate, order, experts))
        ratios = {f"times ours, {clock}": times[f"{clock}, s"] / ours[f"{clock}, s"] for clock in _CLOCKS}
        yield {"run": name, "experts": experts} | times | ratios


def main() -> None:
    parts = {"rate": rate, "kills": kills, "padded": padded}
    parser = subject.parser_for(__doc__)
    parser.add_argument("part", choices=parts)
    parser.add_argument("--files", type=subject.positive, default=2000)
    parser.add_argument("--tokens", type=subject.positive, default=16, help="of each file's reply")
    parser.add_argument("--clips", type=subject.positive, default=64)
    parser.add_argument("--batch", type=subject.positive, default=16, help="clips at once, on both sides")
    arguments = parser.parse_args()
    with subject.chosen(arguments) as model, tempfile.TemporaryDirectory() as scratch:
        rows, about = list(parts[arguments.part](model, Path(scratch), arguments)), model.about()
    report.save(f"batch_{arguments.part}", {"about": about, "rows": rows})
    print(report.table(rows), report.caption(about), sep="\n\n")


if __name__ == "__main__":
    main()
