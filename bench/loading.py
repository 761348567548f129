"""Loading a checkpoint of several GB with thousands of expert tensors, against transformers.

Each load has a process of its own, and the files are in the page cache. The clock starts after the imports and stops
when every byte of the weights has been summed, because a mapped file is not read until it is touched.
"""

from __future__ import annotations

import argparse
import copy
import multiprocessing
import statistics
import tempfile
import time
from collections.abc import Iterable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch
import transformers
from torch import Tensor
from transformers.initialization import no_init_weights

from bench.subject import positive, small_json
from bench.support import checkpoint
from runtime.engine.memory import Capacity
from runtime.loading import source as loading
from runtime.models.config import Json

_MODEL = transformers.Qwen3OmniMoeForConditionalGeneration


def config_json(layers: int) -> Json:
    """A Thinker with the published number of experts, each the size of the Talker's: 0.3 GB a layer."""
    config = small_json()
    thinker = config["thinker_config"]
    thinker["text_config"] |= {"num_hidden_layers": layers, "hidden_size": 1024}
    thinker["text_config"] |= {"num_experts": 128, "moe_intermediate_size": 384}
    thinker["audio_config"]["output_dim"] = thinker["vision_config"]["out_hidden_size"] = 1024
    config["talker_config"] |= {"thinker_hidden_size": 1024, "accept_hidden_layer": 1}
    return config


def save(config: Json, folder: Path) -> None:
    with no_init_weights():
        model = _MODEL._from_config(transformers.Qwen3OmniMoeConfig(**copy.deepcopy(config)), dtype=torch.bfloat16)
    for parameter in model.requires_grad_(False).parameters():
        parameter.view(torch.int16).random_(0x3C00, 0x3D00)  # quicker to draw than normal values
    checkpoint.save_in_hub_layout(model, config, folder)


def _sum(tensors: Iterable[Tensor]) -> float:
    return float(sum(tensor.sum().float() for tensor in tensors))


def ours(folder: Path, device: torch.device) -> tuple[float, int]:
    """Seconds, and the bytes that were summed."""
    began = time.perf_counter()
    source, ops = loading.ModelSource.find(str(folder)), loading.choose_ops("torch", device)
    source.plan(device, torch.bfloat16, Capacity(max_context=2048, max_streams=1))
    tensors = _weights_of(source.load(device, torch.bfloat16, ops, loading.Startup()))
    _sum(tensors)
    return time.perf_counter() - began, sum(tensor.nbytes for tensor in tensors)


def _weights_of(model: object) -> list[Tensor]:
    """Each allocation that the model holds, whole."""
    found, seen, pending = {}, set(), [model]
    while pending:
        if isinstance(item := pending.pop(), Tensor):
            found[item.untyped_storage().data_ptr()] = item.new_empty(0).set_(item.untyped_storage())
        elif id(item) not in seen:
            seen.add(id(item))
            holder = item.values() if isinstance(item, dict) else item if isinstance(item, list | tuple) else None
            pending += getattr(item, "__dict__", {}).values() if holder is None else holder
    return list(found.values())


def theirs(folder: Path, device: torch.device) -> tuple[float, int]:
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    began = time.perf_counter()
    model = _MODEL.from_pretrained(folder, dtype=torch.bfloat16, device_map=device)
    tensors = list(model.state_dict().values())
    _sum(tensors)
    return time.perf_counter() - began, sum(tensor.nbytes for tensor in tensors)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--layers", type=positive, default=12, help="of 0.3 GB and 384 expert tensors each")
    parser.add_argument("--repeats", type=positive, default=3)
    parser.add_argument("--device")
    arguments = parser.parse_args()
    device, sides = loading.choose_device(arguments.device), {"ours": ours, "transformers": theirs}
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["bench.subject", _MODEL.__module__])
    with tempfile.TemporaryDirectory() as name, ProcessPoolExecutor(1, context, max_tasks_per_child=1) as pool:
        pool.submit(save, config_json(arguments.layers), Path(name)).result()
        turns = [
            (side, pool.submit(load, Path(name), device).result())
            for _ in range(arguments.repeats)
            for side, load in sides.items()
        ]
    medians = {}
    for side in sides:
        seconds, sizes = zip(*(result for whose, result in turns if whose == side), strict=True)
        medians[side] = statistics.median(seconds)
        print(f"{side:13}{medians[side]:6.2f} s ({min(seconds):.2f} to {max(seconds):.2f}) for {sizes[0] / 1e9:.2f} GB")
    print(f"{medians['transformers'] / medians['ours']:.1f} times as fast, on {device}")


if __name__ == "__main__":
    main()
