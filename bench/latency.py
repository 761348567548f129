"""One request at a time: first audio, codec frame, Thinker token, first text of a long video, and start-up.

    python -m bench.latency --model Qwen/Qwen3-Omni-30B-A3B-Instruct --vs transformers
    python -m bench.latency --model small --vs transformers --cases question    # a minute on a CPU

Writes latency.json after every case, and latency.png at the end, to --out (results/).
"""

from __future__ import annotations

import multiprocessing
import statistics
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from functools import partial
from unittest import mock

import torch
import triton

from bench import latency_report, report, routing
from bench.latency_report import OURS, THEIRS
from bench.report import Json
from bench.subject import Subject, chosen, parser_for, positive
from bench.timing import STAGES, Runtime, Timed, Transformers
from bench.workload import FRAME_SECONDS, Lengths, asking, sound, text, video
from runtime.inputs.tokenizer import Tokenizer

Side = Callable[[list[Json] | str, Lengths], Timed]
REPLY = Lengths(tokens=32, frames=50)

MEASURES: dict[str, Callable[[Timed], float]] = {
    "First audio": lambda timed: timed.player.first_audio or 0.0,
    "Whole reply": lambda timed: timed.finished,
    "Codec frame": lambda timed: timed.frame,
    "First codec frame": lambda timed: sum(timed.stages[stage] for stage in STAGES[2:5]),
    "Thinker token": lambda timed: (timed.last_token - timed.first_token) / (timed.tokens - 1),
    "First text": lambda timed: timed.first_token,
}


@dataclass(frozen=True)
class Case:
    title: str
    request: Callable[[Tokenizer, int], list[Json] | str]  # from a seed
    lengths: Lengths = REPLY
    measures: tuple[str, ...] = ("First audio",)
    repeated: bool = False  # the same input every time, for the caches to answer
    compared: bool = True  # transformers can do it
    most_repeats: int = sys.maxsize


def _film(frames: int, height: int, width: int, seconds: float, _: Tokenizer, seed: int) -> list[Json]:
    return asking(video(frames, height, width, seed), sound(seconds, seed))


CASES = {
    "question": Case("5 s question", lambda _, seed: asking(sound(5, seed)), measures=("First audio", "Whole reply")),
    "frame": Case(
        "speech alone",
        lambda tokenizer, seed: asking(text(tokenizer, 24, seed)),
        Lengths(2, 50),
        ("Codec frame", "First codec frame"),
    ),
    "token": Case(
        "1k context", lambda tokenizer, seed: asking(text(tokenizer, 1000, seed)), Lengths(33, 0), ("Thinker token",)
    ),
    "audio": Case("30 s of audio", lambda _, seed: asking(sound(30, seed))),
    "cached": Case("30 s of audio, cache hit", lambda _, seed: asking(sound(30, seed)), repeated=True, compared=False),
    "text": Case("24 tokens of text", lambda tokenizer, seed: asking(text(tokenizer, 24, seed))),
    "video": Case("4 s video with sound", partial(_film, 8, 512, 512, 4)),
    "speak": Case("speak, 24 tokens", lambda tokenizer, seed: text(tokenizer, 24, seed)["text"], compared=False),
    "long-text": Case(
        "8,000 tokens of text",
        lambda tokenizer, seed: asking(text(tokenizer, 8000, seed)),
        Lengths(1, 0),
        ("First text",),
        most_repeats=3,
    ),
    "long-video": Case(
        "82 s video with sound", partial(_film, 162, 384, 736, 81.593), Lengths(1, 0), ("First text",), most_repeats=3
    ),
}


def requests(name: str, tokenizer: Tokenizer) -> Iterator[list[Json] | str]:
    first = 1_000_000 * (1 + list(CASES).index(name))
    for seed in range(first, first + 1_000_000):
        yield CASES[name].request(tokenizer, first if CASES[name].repeated else seed)


def measure(side: Side, name: str, tokenizer: Tokenizer, repeats: int) -> Json:
    """After one untimed request. Times are in milliseconds."""
    case, inputs = CASES[name], requests(name, tokenizer)
    runs = [side(next(inputs), case.lengths) for _ in range(1 + min(repeats, case.most_repeats))][1:]
    for timed in runs:
        if bool(timed.cached_tokens) != case.repeated:
            raise RuntimeError(f"{case.title}: a cache answered for {timed.cached_tokens} tokens")
        if case.compared and timed.tokens != case.lengths.tokens:
            raise RuntimeError(f"{case.title}: {timed.tokens} tokens, not {case.lengths.tokens}")
        if round(timed.player.speech / FRAME_SECONDS) != case.lengths.frames:
            raise RuntimeError(f"{case.title}: {timed.player.speech:.2f} s of speech, not {case.lengths.frames} frames")
    # A side that does not stream never decodes one frame by itself.
    measures = [what for what in case.measures if what != "First codec frame" or isinstance(side, Runtime)]
    result: Json = {
        "title": case.title,
        "requests": len(runs),
        "prompt_tokens": runs[0].prompt_tokens,
        "cached_tokens": runs[0].cached_tokens,
        "ms": {what: report.spread([1000 * MEASURES[what](timed) for timed in runs]) for what in measures},
    }
    if case.lengths.frames:
        result |= {
            "first_packet_ms": 1000 * runs[0].player.first_packet,
            "gaps": statistics.fmean(timed.player.gaps for timed in runs),
            "gap_ms": 1000 * statistics.fmean(timed.player.silence for timed in runs),
            "real_time_factor": statistics.median(timed.finished / timed.player.speech for timed in runs),
            "stages_ms": {s: 1000 * statistics.fmean(timed.stages[s] for timed in runs) for s in runs[0].stages},
        }
    return result


def _progress(side: str, result: Json) -> None:
    for what, ms in result["ms"].items():
        print(f"{side}: {what}, {result['title']}: {ms['p50']:,.2f} ms", flush=True)


def _run_ours(subject: Subject, names: Sequence[str], repeats: int, results: Json, keep: Callable[[], None]) -> None:
    compiled: list[bool] = []
    start = time.monotonic()
    with (
        mock.patch.object(triton.knobs.compilation, "listener", lambda cache_hit, **_: compiled.append(not cache_hit)),
        subject.load() as omni,
    ):
        results |= {"start_up_s": time.monotonic() - start, "kernels_compiled": sum(compiled), "cases": {}}
        side = Runtime(omni)
        for name in names:
            keep()
            results["cases"][name] = measure(side, name, omni.tokenizer, repeats)
            _progress(OURS, results["cases"][name])
        keep()


def _count_experts(subject: Subject, cases: Json) -> None:
    with subject.load_eager() as omni:
        for name, result in cases.items():
            lengths, request = Lengths(1, min(1, CASES[name].lengths.frames)), next(requests(name, omni.tokenizer))
            result["experts"] = routing.experts_touched(omni, partial(Runtime(omni).listen, request, lengths))


_worker: Json = {}  # what transformers' process keeps between cases


def _start_theirs(subject: Subject) -> Json:
    side = Transformers(subject)
    _worker.update(side=side, tokenizer=subject.source.tokenizer())
    return {"start_up_s": side.start_up, "experts_implementation": side.experts, "cases": {}}


def _measure_theirs(name: str, repeats: int) -> Json:
    return measure(_worker["side"], name, _worker["tokenizer"], repeats)


def _run_theirs(subject: Subject, names: Sequence[str], repeats: int, results: Json, keep: Callable[[], None]) -> None:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as worker:
        results |= worker.submit(_start_theirs, subject).result()
        for name in (name for name in names if CASES[name].compared):
            try:
                results["cases"][name] = worker.submit(_measure_theirs, name, repeats).result()
                _progress(THEIRS, results["cases"][name])
            except torch.OutOfMemoryError:
                results.setdefault("out_of_memory", []).append(name)
                print(f"{THEIRS}, {name}: out of memory", flush=True)
            keep()


def main(argv: Sequence[str] | None = None) -> None:
    parser = parser_for(__doc__)
    parser.add_argument("--vs", choices=[THEIRS], help="run it too, in a process of its own")
    parser.add_argument("--cases", nargs="+", choices=CASES, help="default: all that the model can do")
    parser.add_argument("--repeats", type=positive, default=20, help="timed requests a case")
    parser.add_argument("--vs-repeats", type=positive, default=5, help="the same for the other side")
    parser.add_argument("--name", default="latency", help="of the files written")
    arguments = parser.parse_args(argv)
    with chosen(arguments) as subject:
        speaks = subject.source.config.speech is not None
        names = arguments.cases or [name for name, case in CASES.items() if speaks or not case.lengths.frames]
        sides: Json = {OURS: {}} | ({THEIRS: {}} if arguments.vs else {})
        document = {"about": subject.about(), "sides": sides}
        keep = partial(report.save, arguments.name, document)
        _run_ours(subject, names, arguments.repeats, sides[OURS], keep)
        if arguments.vs:
            _run_theirs(subject, names, arguments.vs_repeats, sides[THEIRS], keep)
        _count_experts(subject, sides[OURS]["cases"])
        keep()
    latency_report.show(arguments.name, document)


if __name__ == "__main__":
    main()
