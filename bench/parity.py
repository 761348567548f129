"""The runtime against transformers on the same weights, one model in memory at a time.

    python -m bench.parity --model Qwen/Qwen3-Omni-30B-A3B-Instruct

transformers answers each prompt greedily. Its tokens, codes and experts are then forced on three runs: transformers in
float32, which stands for the truth, and transformers and the runtime in the working type. The exit status is 1 if one
of the runtime's errors is more than --allow times transformers' own. Writes parity.json to --out (results/).
"""

from __future__ import annotations

import multiprocessing
from collections.abc import Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import ArrayLike

from bench import baseline, forcing, report
from bench.forcing import Script, Trace
from bench.report import Json
from bench.subject import Subject, chosen, parser_for, positive
from bench.workload import Lengths, asking, picture, sound, video

FLOAT32_ERROR = 1e-3  # always allowed: in float32, transformers' error against itself is nothing to go by

Conversations = Mapping[str, list[Json]]


class Expected(NamedTuple):
    script: Script
    theirs: Trace
    truth: Trace


def conversations() -> Conversations:
    return {
        "text": asking({"type": "text", "text": "Why is the sky blue?"}),
        "audio": asking(sound(9, 1), {"type": "text", "text": "What do you hear?"}),
        "picture": asking(picture(256, 384, 2), {"type": "text", "text": "What do you see?"}),
        "video and sound": asking(video(4, 384, 384, 3), sound(2, 3), {"type": "text", "text": "What happens?"}),
    }


def run_transformers(subject: Subject, cases: Conversations, lengths: Lengths) -> dict[str, Expected]:
    model, process = baseline.load_model(subject), baseline.Processor(subject)
    inputs = {name: process(messages) for name, messages in cases.items()}
    scripts = {name: forcing.write_script(model, inputs[name], lengths) for name in cases}

    def forced() -> list[Trace]:
        return [forcing.force_transformers(model, inputs[name], lengths, scripts[name]) for name in cases]

    theirs = forced()
    forcing.widen(model)
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        return dict(zip(cases, map(Expected, scripts.values(), theirs, forced()), strict=True))


def compare(subject: Subject, cases: Conversations, lengths: Lengths, expected: Mapping[str, Expected]) -> list[Json]:
    process, rows = baseline.Processor(subject), []
    with subject.with_defaults(max_context=2048, max_streams=1).load_eager() as omni:
        for name, (script, theirs, truth) in expected.items():
            sides = {
                "runtime": forcing.force_runtime(omni, process(cases[name]), lengths, script),
                "transformers": theirs,
            }
            for head, logits in truth.logits.items():
                best = np.argmax(logits, 1)
                errors = {side: _error(trace.logits[head], logits) for side, trace in sides.items()}
                agreed = {
                    side: float(np.mean(np.argmax(trace.logits[head], 1) == best)) for side, trace in sides.items()
                }
                rows.append({"case": name, "output": f"{head} logits", "error": errors, "agreement": agreed})
            if truth.waveform is not None:
                errors = {side: _error(trace.waveform, truth.waveform) for side, trace in sides.items()}
                rows.append({"case": name, "output": "waveform", "error": errors})
            agreed = {
                side: 1 - trace.rerouted / trace.routed for side, trace in (sides | {"transformers": truth}).items()
            }
            rows.append({"case": name, "output": "experts", "agreement": agreed})
    return rows


def _error(found: ArrayLike | None, truth: ArrayLike) -> float:
    exact = np.asarray(truth, np.float64)
    return float(np.linalg.norm(np.reshape(np.asarray(found), exact.shape) - exact) / np.linalg.norm(exact))


def too_far(row: Json, allow: float) -> bool:
    return "error" in row and not row["error"]["runtime"] <= max(allow * row["error"]["transformers"], FLOAT32_ERROR)


def main(argv: Sequence[str] | None = None) -> int:
    parser = parser_for(__doc__, "Qwen/Qwen3-Omni-30B-A3B-Instruct")
    parser.add_argument("--tokens", type=positive, default=16)
    parser.add_argument("--frames", type=positive, default=16)
    parser.add_argument("--allow", type=float, default=1.5, help="raise it for quantised weights")
    arguments = parser.parse_args(argv)
    if arguments.tokens < 2:
        parser.error("transformers cannot speak a reply of one token")
    with chosen(arguments) as subject:
        cases, speaks = conversations(), subject.source.config.speech is not None
        lengths = Lengths(arguments.tokens, arguments.frames * speaks)
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as worker:
            expected = worker.submit(run_transformers, subject, cases, lengths).result()
        rows, about = compare(subject, cases, lengths, expected), subject.about()
    report.save("parity", {"about": about, "rows": rows})

    def both(pair: Json | None, form: str) -> str:
        return f"{pair['runtime']:{form}} ({pair['transformers']:{form}})" if pair else ""

    cells = (
        {
            "Case": row["case"],
            "Output": row["output"],
            "Relative error (transformers')": both(row.get("error"), ".2e"),
            "Same choice (transformers)": both(row.get("agreement"), ".1%"),
            "": "TOO FAR" * too_far(row, arguments.allow),
        }
        for row in rows
    )
    print(report.table(cells), report.caption(about), sep="\n")
    return int(any(too_far(row, arguments.allow) for row in rows))


if __name__ == "__main__":
    raise SystemExit(main())
