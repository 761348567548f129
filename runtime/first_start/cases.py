"""The cases that a first start checks and times: the model's own calls where it can, else the catalogue's."""

from __future__ import annotations

import inspect
import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map

from runtime.engine import sizes
from runtime.first_start.calls import Call, Inputs
from runtime.first_start.catalogue import Case, catalogue
from runtime.first_start.rehearsal import META, QUESTION_ROWS, Blueprint, Offers, Rehearsed, collecting, rehearse
from runtime.kernels import tuning
from runtime.kernels.hardware import DeviceInfo
from runtime.kernels.ops import TritonOps
from runtime.kernels.packed import Matrix, Packed
from runtime.models.weights import Destination

_PIECE_ELEMENTS = 1 << 25  # of a weight, drawn and packed at a time, so that a stack of experts needs little room
_PICKED_SHARE = 16  # one token reads about one part in this many of a stack of experts


@dataclass(frozen=True)
class Selected:
    """A case, with the choices that it faces."""

    name: str  # starts with the operation's
    case: Case
    offers: Offers
    timed: bool  # its choices are in the short trial


@dataclass(frozen=True)
class Selection:
    """The cases for one model, and every choice that its start-up faces, whether or not a case does."""

    cases: list[Selected]
    offers: Offers

    @property
    def uncovered(self) -> list[str]:
        return sorted(self.offers.keys() - {key for selected in self.cases for key in selected.offers})


def select(blueprint: Blueprint, gpu: DeviceInfo) -> Selection:
    calls = rehearse(blueprint, gpu)
    offers = {key: offered for call in calls for key, offered in call.offers.items()}
    from_catalogue = {call.operation for call in calls if not _takes_any_values(call)}
    cases = [
        Selected(_name(call), partial(_redrawn, call), call.offers, call.awaited)
        for call in calls
        if call.operation not in from_catalogue
    ]
    listed = catalogue(blueprint.config, batches=blueprint.capacity.max_streams > 1)
    listed = {name: case for name, case in listed.items() if name.split()[0] in from_catalogue}
    uncovered = set(offers)
    for name, case in (listed | dict(_at_other_sizes(listed))).items():
        faced = offers_of(case, blueprint.dtype, gpu)
        if faced.keys() <= offers.keys() and (name in listed or faced.keys() & uncovered):
            has_library = any(config.library for offered in faced.values() for config in offered)
            cases.append(Selected(name, case, faced, timed=has_library and name in listed))
            uncovered -= faced.keys()
    return Selection(cases, offers)


def _name(call: Rehearsed) -> str:
    """With its tuning keys, and the optional parts that it has."""
    signature = inspect.signature(getattr(TritonOps, call.operation))
    given = signature.bind(*call.arguments, **call.keywords).arguments
    optional = {
        name: value for name, value in given.items() if signature.parameters[name].default is not signature.empty
    }
    parts = [
        value if isinstance(value, str) else name for name, value in optional.items() if torch.is_tensor(value) or value
    ]
    return f"{call.operation} ({', '.join([*call.offers, *parts])})"


def _at_other_sizes(listed: dict[str, Case]) -> Iterator[tuple[str, Case]]:
    """The catalogue has a few sizes of prefill, context and packet, and start-up captures them all."""
    for name, case in listed.items():
        if not (isinstance(case, partial) and name.endswith((" x1", f" x{QUESTION_ROWS}"))):
            continue
        if "spans" in case.keywords:
            # With nothing cached, torch's float32 attention would hold every score in memory.
            for rows in sizes.PROMPT_SIZES:
                yield f"{name} at {rows}", partial(case, spans=[(16, rows)], eager=rows > sizes.GRAPH_ROWS)
        elif "cached" in case.keywords:  # long enough to be split
            yield f"{name} at 1024", partial(case, cached=[1024])
        elif "done" in case.keywords:
            for total in sizes.batch_sizes(sizes.VOCODE_FRAMES):
                frames = min(total, sizes.PACKET_FRAMES)
                yield f"{name} at {total}", partial(case, done=case.keywords["done"] * (total // frames), frames=frames)


def _takes_any_values(call: Rehearsed) -> bool:
    """Matrix products do. Page tables, positions and the like must agree with each other, so they need a recipe."""
    leaves = tree_leaves((call.arguments, call.keywords))
    tensors = [leaf for leaf in leaves if isinstance(leaf, Tensor) and not _is_counter(leaf)]
    plain = all(isinstance(leaf, Tensor | Packed | str | int | float | None) for leaf in leaves)
    weighted = any(_is_weight(leaf) and len(leaf.shape) > 1 for leaf in leaves)
    matrices = all(tensor.is_floating_point() and tensor.ndim <= 3 for tensor in tensors)
    return bool(call.offers) and plain and weighted and matrices


def _is_counter(leaf: Any) -> bool:
    """The model's own integers, which its kernels find at zero and leave so."""
    return isinstance(leaf, Tensor) and not (leaf.is_inference() or leaf.is_floating_point())


def _is_weight(leaf: Any) -> bool:
    return isinstance(leaf, Packed) or (isinstance(leaf, Tensor) and not leaf.is_inference())


def _redrawn(call: Rehearsed, make: Inputs) -> Call:
    """The same call, with the same shapes, strides and formats, on random values."""

    def draw(leaf: Any) -> Any:
        if _is_counter(leaf):
            return torch.zeros_like(leaf, device=make.device)
        if _is_weight(leaf):
            return _weight_like(leaf, make) if len(leaf.shape) > 1 else make.values(*leaf.shape, spread=0.2, mean=1)
        if not isinstance(leaf, Tensor):
            return leaf
        # Rows are quiet, so that a residual does not drown what is added to it. Logits stay in float32.
        values = make.values(*leaf.shape, spread=0.25) if leaf.dtype == make.rounding else make.wide(*leaf.shape)
        return values.new_empty_strided(leaf.shape, leaf.stride()).copy_(values)

    arguments, keywords = tree_map(draw, (call.arguments, call.keywords))
    weights = filter(_is_weight, tree_leaves((call.arguments, call.keywords)))
    size = sum(weight.nbytes // _PICKED_SHARE if len(weight.shape) > 2 else weight.nbytes for weight in weights)
    return Call(call.operation, arguments, size, keywords=keywords)


def _weight_like(like: Matrix, make: Inputs) -> Matrix:
    weight: Matrix
    if isinstance(like, Packed):
        weight = Packed.empty(like.shape, like.scheme, make.device)
    else:
        weight = torch.empty_strided(like.shape, like.stride(), dtype=make.dtype, device=make.device)
    step = max(1, _PIECE_ELEMENTS // math.prod(like.shape[1:]))
    for start in range(0, like.shape[0], step) if make.device != META else ():
        piece = weight[start : start + step]
        Destination(tuple(piece.shape), (piece,)).fill(make.weight(*piece.shape))
    return weight


class _ReadsOne(TorchFunctionMode):
    """A recipe may read a value to count its bytes, and meta tensors have none."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return 1 if function is Tensor.__int__ else function(*args, **(kwargs or {}))


def on_meta(case: Case, dtype: torch.dtype) -> Call:
    make = Inputs(torch.device("cpu"), dtype, dtype)  # the meta device has no generator of its own
    make.device = META
    with _ReadsOne():
        return case(make)


def offers_of(case: Case, dtype: torch.dtype, gpu: DeviceInfo) -> Offers:
    with collecting(gpu), tuning.trial({}) as trial:
        on_meta(case, dtype)(TritonOps())
    return trial.faced
