"""Loaded weights against the checkpoint's files. Kernels and references would both believe a misplaced one."""

from __future__ import annotations

import re

import torch
from safetensors import safe_open
from torch import Tensor

from runtime.first_start.choices import WrongResultError
from runtime.kernels import packed
from runtime.kernels.packed import Packed
from runtime.loading.adapter import Adapter
from runtime.loading.checkpoint import Checkpoint
from runtime.loading.formats import Stored
from runtime.models.weights import Destination, Weights, dense

_MOST_ROWS = 4096
# Of the relative error. Rounding to BF16 gives under 0.004, to 4 bits about 0.1, and the wrong order about 1.4.
_PLAIN_BOUND, _PACKED_BOUND = 0.01, 0.5


def check_layout(adapter: Adapter | None, weights: Weights, checkpoint: Checkpoint, stored: dict[str, Stored]) -> int:
    """The first and last of each family, such as every layer's and expert's `up_proj`. Returns how many that is."""
    families: dict[str, list[str]] = {}
    for name in stored:
        if not (adapter and adapter.changes(name)):
            families.setdefault(re.sub(r"\d+", "", name), []).append(name)
    names = sorted({name for family in families.values() for name in (family[0], family[-1])})
    for name in names:
        parts = []
        for entry in (checkpoint.entries[part] for part in stored[name].parts):
            with safe_open(checkpoint.folder / entry.shard, "pt") as shard:
                parts.append(shard.get_tensor(entry.key))
        destination = weights.destinations[name]
        loaded = _read_back(destination)
        expected = dense(stored[name].decode(lambda part: part, *parts)).reshape(destination.shape)
        expected = expected[: len(loaded)].float()
        bound = _PACKED_BOUND if isinstance(destination.views[0], Packed) else _PLAIN_BOUND
        if not (loaded - expected).norm() <= bound * expected.norm():
            raise WrongResultError(f"the weight {name}, as it was loaded, differs from the checkpoint's")
    return len(names)


def _read_back(destination: Destination) -> Tensor:
    """In the stored shape, or its first rows, and unpacked as the references unpack it."""
    views, shape = destination.views, destination.shape
    if destination.axis is not None:
        return torch.cat([packed.reference(view, torch.float32).cpu().float() for view in views], destination.axis)
    if tuple(views[-1].shape) == shape:
        return packed.reference(views[-1][:_MOST_ROWS], torch.float32).cpu().float()
    return packed.reference(views[-1], torch.float32).cpu().float().reshape(shape)
