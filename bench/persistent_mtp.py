"""Checks the persistent MTP kernel against the graph path at the 30B shapes, and times both.

    python -m bench.persistent_mtp            # every batch size, with each way of copying weights that the GPU has
    python -m bench.persistent_mtp --check    # no timing and few launches, for compute-sanitizer

Writes persistent_mtp.json after every trial, to --out (results/). It exits with 1 if the two disagree.
"""

from __future__ import annotations

import argparse
from dataclasses import replace
from importlib.util import find_spec

import torch

from bench import report
from bench.report import Json
from runtime.engine.mtp_choice import MTP_SAMPLING, MtpChoice
from runtime.engine.sizes import batch_sizes
from runtime.kernels import hardware
from runtime.kernels.ops import Ops, TritonOps
from runtime.kernels.persistent_mtp import MOST_STREAMS, Grid, MtpWeights, Operands, PersistentMtp
from runtime.loading.presets import preset_config
from runtime.models.config import SpeechConfig
from runtime.models.mtp import Mtp
from runtime.models.talker import Talker
from runtime.models.weights import Weights

SIZES = batch_sizes(MOST_STREAMS)


def loud_paths(config: SpeechConfig, device: torch.device, dtype: torch.dtype, ops: Ops) -> MtpChoice:
    """Unlike in `random:*`, each branch is as loud as the residual stream and gains vary, so that any slip shows."""
    config = replace(config, talker=replace(config.talker, hidden_size=config.mtp.hidden_size, layers=0))
    weights, generator = Weights(device, dtype), torch.Generator().manual_seed(0)
    talker = Talker(weights, config, 8, ops)
    mtp = Mtp(weights, config, talker.books, ops)
    for name, destination in weights.destinations.items():
        drawn = torch.randn(destination.shape, generator=generator)
        scale = 1 if "embedding" in name else drawn.shape[-1] ** -0.5
        destination.fill(1 + 0.2 * drawn if drawn.ndim == 1 else scale * drawn)
    return MtpChoice(talker, mtp, mtp.plans(range(1, MOST_STREAMS + 1)))


def full_size_paths(device: torch.device, dtype: torch.dtype) -> MtpChoice:
    config = preset_config("random:30b").speech
    assert config is not None
    return loud_paths(config, device, dtype, TritonOps())


def frame_bytes(weights: MtpWeights) -> int:
    layers = sum(tensor.nbytes for layer in weights.layers for tensor in layer)
    return sum(layers + head.nbytes for head in weights.heads)


@torch.inference_mode()
def run(device: torch.device, name: str, *, timed: bool) -> bool:
    gpu = hardware.device_info(device)
    document: Json = {"about": report.provenance(device), "trials": []}
    print(gpu.name)
    for dtype in (torch.bfloat16, torch.float32):
        paths = full_size_paths(device, dtype)
        weights = paths.mtp.kernel_weights()
        usual = Grid.on(gpu, len(weights.final_gain))
        grids = dict.fromkeys([usual, replace(usual, bulk_copies=False)]) if dtype == torch.bfloat16 else [usual]
        for grid in grids:
            for streams in SIZES if timed and dtype == torch.bfloat16 else (1, MOST_STREAMS):
                kernel = PersistentMtp(Operands(weights, streams, grid))
                if timed and dtype == torch.bfloat16:
                    trial = paths.trial(kernel)
                    fault, rate = trial.fault, frame_bytes(weights) / trial.kernel_ms / 1e6
                    times = f"; graph path {trial.graph_ms:.3f} ms, kernel {trial.kernel_ms:.3f} ms, {rate:,.0f} GB/s"
                    measured = {"graph_ms": trial.graph_ms, "kernel_ms": trial.kernel_ms}
                else:
                    fault, times = paths.fault_of(kernel, paths.random_frame([MTP_SAMPLING] * streams)), ""
                    measured = {}
                copies = "bulk" if grid.bulk_copies else "16-byte"
                title = f"{dtype}, {copies} copies, batch {streams}"
                print(f"{title}: {fault or 'agrees'}{times}", flush=True)
                document["trials"].append({"title": title, "fault": fault} | measured)
                report.save(name, document)
    return not any(trial["fault"] for trial in document["trials"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    report.add_out_flag(parser)
    parser.add_argument("--check", action="store_true", help="leave out the timing")
    parser.add_argument("--name", default="persistent_mtp", help="of the file written")
    arguments = parser.parse_args()
    if not torch.cuda.is_available():
        print("skipped: needs a CUDA device")
    elif find_spec("cupy") is None:
        print("skipped: needs CuPy, from the `cupy` extra")
    elif not run(torch.device("cuda", torch.cuda.current_device()), arguments.name, timed=not arguments.check):
        raise SystemExit(1)


if __name__ == "__main__":
    main()
