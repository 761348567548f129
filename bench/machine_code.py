"""What the compiler makes of the real steps at the 30B shapes, for an H100. It needs no GPU.

    python -m bench.machine_code                 # every step
    python -m bench.machine_code token frame-64  # only these

Each row is one kind of launch. "First weights" counts instructions from the dependent-launch wait to the first request
for weights, and is negative where that comes first. Bytes and operations are of one launch, with uniform routing and
1,024 cached positions for decoding. Binaries go into Triton's cache, where a GPU machine of that kind would find them.
"""

from __future__ import annotations

import argparse
import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch

from bench import report
from bench.support import full_size
from bench.support.compile import Binary, Launch, Pointer, TorchOp, Trace
from runtime._core import StepKind, StepShape
from runtime.engine.runner import ModelRunner
from runtime.kernels.packed import QuantKind
from runtime.loading.source import ModelSource

CACHED_POSITIONS = 1024
# Tables and caches, of which a launch touches a small part, and hints.
_SPARSE = {"keys_ptr", "values_ptr", "table_ptr", "marks_ptr", "tails_ptr", "pairs_ptr", "partial_ptr", "ahead_ptr"}


class Step(NamedTuple):
    """Some of the runner's work, and the format of the Thinker's weights for it."""

    run: Callable[[ModelRunner], object]
    quantize: QuantKind | None = None


def _shapes(*shapes: StepShape) -> Callable[[ModelRunner], object]:
    def run(runner: ModelRunner) -> None:
        for shape in shapes:
            runner.run(shape)

    return run


def _think(**rows: int) -> Callable[[ModelRunner], object]:
    return _shapes(StepShape(kind=StepKind.THINK, **rows))


def _frame(streams: int) -> Callable[[ModelRunner], object]:
    return _shapes(StepShape(kind=StepKind.TALK, rows=streams), StepShape(kind=StepKind.VOCODE, rows=streams, frames=1))


def _audio(seconds: int, runner: ModelRunner) -> None:
    assert runner.encode is not None
    runner.encode.encode_audio(seconds)


def _video(runner: ModelRunner) -> None:
    """One slice of a 736x384 video."""
    assert runner.encode is not None
    frames = torch.empty((14, 384, 736, 3), dtype=torch.uint8, device=runner.stream.device)
    list(runner.encode.model.vision(frames, (7, 24, 46)))


STEPS = {
    "token": Step(_think(rows=1)),
    "token-64": Step(_think(rows=64)),
    "frame": Step(_frame(1)),
    "frame-64": Step(_frame(64)),
    "code2wav-128": Step(_shapes(StepShape(kind=StepKind.VOCODE, rows=16, frames=8))),
    "prefill-96": Step(_think(thinker_rows=96, talker_rows=96)),
    "prefill-4096": Step(_think(thinker_rows=4096)),
    "audio": Step(partial(_audio, 6)),
    "video": Step(_video),
    "int4-token": Step(_think(rows=1), "int4"),
    "int4-prefill-32": Step(_think(thinker_rows=32), "int4"),
    "fp8-token": Step(_think(rows=1), "fp8"),
    "fp8-prefill-1024": Step(_think(thinker_rows=1024), "fp8"),
}


def traces(names: Sequence[str]) -> Iterator[tuple[str, Trace]]:
    source = ModelSource.find("random:30b")
    for kind in dict.fromkeys(STEPS[name].quantize for name in names):
        with full_size.runner_on(90, source.config, schemes=source.schemes(kind, None)) as (gpu, runner):
            found = {
                name: gpu.trace(partial(STEPS[name].run, runner)) for name in names if STEPS[name].quantize == kind
            }
        yield from found.items()


def work_of(launch: Launch) -> tuple[float, float]:
    """The bytes that a launch must move, and its matrix operations."""
    given, programs = launch.arguments, math.prod(launch.grid)
    sizes = {name: value.nbytes for name, value in given.items() if isinstance(value, Pointer) and name not in _SPARSE}
    moved, pairs = sum(sizes.values()), 0.0
    stack = sizes.get("weight_ptr", 0) + sizes.get("scales_ptr", 0)
    match launch.name:
        case "linear_kernel":
            pairs = given["rows"] * given["N"] * given["depth"] * (2 if given["ACTIVATION"] == "swiglu" else 1)
        case "expert_up_kernel" | "expert_down_kernel":
            each = given["HIDDEN_SIZE"] * given["INNER"] * (2 if launch.name == "expert_up_kernel" else 1)
            picks = sizes["experts_ptr"] / 4
            experts = given["weight_ptr"].nbytes * 8 / _bits(given) / each
            moved, pairs = moved - stack + stack * picks / experts, picks * each
        case "grouped_gemm_kernel":
            untouched = (1 - given["PICKS"] / given["GROUPS"]) ** given["tokens"]
            moved -= stack * untouched
            pairs = given["tokens"] * given["PICKS"] * given["N"] * given["K"] * (2 if given["GATED"] else 1)
        case "causal_conv_kernel":
            pairs = given["streams"] * given["length"] * given["N"] * given["C"] * given["taps"]
        case "patch_embed_kernel":
            pairs = given["rows"] * sizes["weight_ptr"] / 2
        case "window_attention_kernel":
            pairs = 2 * given["rows"] * min(given["rows"], given["window"]) * given["HEADS"] * given["HEAD_DIM"]
        case "prefill_attention_kernel":
            rows = sizes["qkv_ptr"] / 2 / (given["Q_HEADS"] + 2 * given["KV_HEADS"]) / given["HEAD_DIM"]
            pairs = rows * rows * given["Q_HEADS"] * given["HEAD_DIM"]
        case "decode_attention_kernel":
            read = programs / given["SPLITS"] * min(CACHED_POSITIONS, 16 * given["TABLE_WIDTH"]) * 2 * given["HEAD_DIM"]
            moved, pairs = moved + 2 * read, read * given["rows"] * given["Q_HEADS"] / given["KV_HEADS"]
    return moved, 2 * pairs


def _bits(arguments: dict[str, Any]) -> int:
    return {"": 16, "int8": 8, "fp8": 8}.get(arguments["KIND"], 4)


def instructions_per_weight(binary: Binary) -> float:
    """Of a product's matrix loop, or of the whole kernel where one row meets one tile."""
    given = binary.launch.arguments
    weights = given["BLOCK_N"] * given["BLOCK_K"] / (32 * given["num_warps"])  # of each thread
    return float(len(max(binary.matrix_loops, key=len, default=binary.opcodes)) / weights)


def _kernel_row(binary: Binary) -> dict[str, object]:
    launch, (moved, operations) = binary.launch, work_of(binary.launch)
    notes = [line.partition(":")[2].strip() for line in binary.warnings]
    if binary.spilled_bytes:
        notes.append(f"spills {binary.spilled_bytes} bytes")
    if binary.waits_for_all_copies:
        notes.append("its matrix loop waits for all of its copies")
    if launch.arguments.get("KIND") and launch.name != "unpack_kernel":
        notes.append(f"{instructions_per_weight(binary):.2f} instructions a weight")
    return {
        "Launch": launch.name.removesuffix("_kernel"),
        "Grid": "x".join(map(str, launch.grid)),
        "Tile": "x".join(
            str(launch.arguments[f"BLOCK_{axis}"]) for axis in "MNK" if f"BLOCK_{axis}" in launch.arguments
        ),
        "Warps": binary.compiled.metadata.num_warps,
        "Registers": binary.registers,
        "Shared KiB": binary.shared_memory >> 10,
        "Blocks an SM": binary.blocks_per_multiprocessor,
        "Instructions": len(binary.opcodes),
        "First weights": binary.first_weight_load,
        "MB": moved / 1e6,
        "GFLOP": operations / 1e9,
        "Notes": "; ".join(notes),
    }


def rows_of(trace: Trace) -> list[dict[str, object]]:
    alike: dict[object, list[Launch | TorchOp]] = defaultdict(list)
    for launch in trace.order:
        if isinstance(launch, TorchOp):
            alike[
                launch.name, str(launch.shapes) if launch.name.split(".")[1].endswith(("mm", "activation")) else ""
            ].append(launch)
        else:
            alike[launch.compile().compiled.hash, launch.grid, work_of(launch)].append(launch)
    rows = []
    for first, *others in alike.values():
        if isinstance(first, Launch):
            row = _kernel_row(first.compile())
        else:
            row = {
                "Launch": first.name.removesuffix(".default"),
                "Notes": " ".join("x".join(map(str, shape)) for shape in first.shapes),
            }
        rows.append({"Count": 1 + len(others)} | row)
    return sorted(rows, key=lambda row: "Grid" not in row)


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("steps", nargs="*", help=f"from {', '.join(STEPS)}; default: all")
    names = parser.parse_args(argv).steps or list(STEPS)
    if unknown := [name for name in names if name not in STEPS]:
        parser.error(f"no step is called {unknown[0]!r}; choose from {', '.join(STEPS)}")
    for name, trace in traces(names):
        print(f"\n{name}: {trace.launches} launches\n\n{report.table(rows_of(trace))}", flush=True)


if __name__ == "__main__":
    main()
