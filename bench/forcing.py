"""Teacher forcing: making transformers and the runtime follow one run's tokens, codes and experts.

In BF16 a near tie flips with the order of a sum, and all that follows then differs. Forced, two runs can be compared
number by number.
"""

from __future__ import annotations

import contextlib
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any
from unittest import mock

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from bench import baseline, routing
from bench.report import Json
from bench.support import checkpoint
from bench.workload import Lengths
from runtime import Omni
from runtime.kernels.sampling import SamplingBatch
from runtime.models.decoder import Decoder

Layer = tuple[str, int]  # "thinker" or "talker", and its index


@dataclass
class Script:
    """The choices of one run."""

    draws: dict[str, list[int]]  # for "thinker", "talker" and "mtp", in order
    experts: dict[Layer, NDArray[np.int64]]  # [rows, top_k]


@dataclass
class Trace:
    """What a forced run computed."""

    logits: dict[str, list[NDArray[np.float32]]] = field(default_factory=lambda: defaultdict(list))
    waveform: NDArray[np.float32] | None = None
    routed: int = 0  # rows, over all layers
    rerouted: int = 0  # those whose own choice of experts was another

    def draw(self, script: Script, head: str, logits: Tensor) -> Tensor:
        """Keeps a row of logits, and returns one that can only give the script's choice."""
        step, certain = len(self.logits[head]), torch.zeros_like(logits)
        if step < len(script.draws[head]):  # transformers' Talker draws once more than it has frames
            self.logits[head].append(logits.float().cpu().numpy().copy())
            certain[script.draws[head][step]] = 1e4
        return certain

    def route(self, logits: Tensor, picks: Tensor) -> None:
        """Lowers each expert that is not among the picks to just under them, and leaves all else as it is."""
        least = logits.gather(1, picks).amin(1, keepdim=True)
        others = logits.scatter(1, picks, -torch.inf)
        self.routed += len(logits)
        self.rerouted += int((others > least).any(1).sum())
        under = least.nextafter(torch.full_like(least, -torch.inf))
        logits.copy_(torch.where(others >= least, under, logits))


def _routers(model: Any) -> Iterator[tuple[Layer, Any]]:
    for stack in ("thinker", "talker")[: 1 + model.has_talker]:
        for index, layer in enumerate(getattr(model, stack).model.layers):
            yield (stack, index), layer.mlp.gate


def _run(model: Any, inputs: Json, lengths: Lengths) -> Any:
    return checkpoint.reference_run(model, {}, **baseline.placed(inputs, model), **lengths.generate_arguments())


def write_script(model: Any, inputs: Json, lengths: Lengths) -> Script:
    """transformers, greedy and free."""
    picks: dict[Layer, list[Tensor]] = defaultdict(list)

    def keep(layer: Layer, router: Any, arguments: Any, output: Any) -> None:
        picks[layer].append(output[2].cpu())

    with contextlib.ExitStack() as hooks:
        for layer, router in _routers(model):
            hooks.enter_context(router.register_forward_hook(partial(keep, layer)))
        run = _run(model, inputs, lengths)
    draws = {"thinker": run.ids[0, -lengths.tokens :].tolist()}
    if lengths.frames:
        draws |= {"talker": run.codes[0, 0].tolist(), "mtp": run.codes[0, 1:].T.flatten().tolist()}
    return Script(draws, {layer: torch.cat(rows).numpy() for layer, rows in picks.items()})


def force_transformers(model: Any, inputs: Json, lengths: Lengths, script: Script) -> Trace:
    trace, done = Trace(), Counter[Layer]()

    def draw(head: str, module: Any, arguments: Any, logits: Tensor) -> None:
        logits[0, -1] = trace.draw(script, head, logits[0, -1])

    def route(layer: Layer, router: Any, arguments: Any, output: Any) -> tuple[Tensor, Tensor, Tensor]:
        logits = output[0].to(torch.float32, copy=True)
        done[layer] += len(logits)
        picks = torch.from_numpy(script.experts[layer][done[layer] - len(logits) : done[layer]]).to(logits.device)
        trace.route(logits, picks)
        weights = logits.softmax(1).gather(1, picks)
        weights = weights / weights.sum(1, keepdim=True) if router.norm_topk_prob else weights
        return output[0], weights.to(output[1].dtype), picks

    heads = [("thinker", model.thinker.lm_head)]
    if lengths.frames:
        heads += [("talker", model.talker.codec_head), *(("mtp", head) for head in model.talker.code_predictor.lm_head)]
    with contextlib.ExitStack() as hooks:
        for head, module in heads:
            hooks.enter_context(module.register_forward_hook(partial(draw, head)))
        for layer, router in _routers(model):
            hooks.enter_context(router.register_forward_hook(partial(route, layer)))
        run = _run(model, inputs, lengths)
    if lengths.frames:
        trace.waveform = run.waveform.cpu().numpy().ravel()
    return trace


def force_runtime(omni: Omni, inputs: Json, lengths: Lengths, script: Script) -> Trace:
    """`omni` is from `load_eager`, and has not seen this prompt, which must fit one pass."""
    trace, ops, passes = Trace(), omni._engine.model.ops, defaultdict[str, range](lambda: range(0))
    sample = ops.sample

    def draw(
        logits: Tensor, draws: SamplingBatch, out: Tensor, salt: int = 0, table: Tensor | None = None
    ) -> Tensor | None:
        head = "thinker" if table is None else "mtp" if salt else "talker"
        logits[0] = trace.draw(script, head, logits[0])
        return sample(logits, draws, out, salt, table)

    def route(router: routing.Router, logits: Tensor) -> None:
        if router.layer == 0:
            passes[router.stack] = range(passes[router.stack].stop, passes[router.stack].stop + len(logits))
        rows = passes[router.stack]
        if len(logits) != len(rows):  # a prefill's last layer goes on with the last row alone, then padding
            rows, logits = rows[-1:], logits[:1]
        picks = script.experts[router.stack, router.layer][rows.start : rows.stop]
        trace.route(logits, torch.from_numpy(picks).to(logits.device))

    def fill_cache(decoder: Decoder, x: Tensor, *rest: Any, fill: Any = Decoder.fill_cache) -> None:
        fill(decoder, x, *rest)
        passes["talker"] = range(len(x))  # its last layer routes nothing, and may be its only one

    with (
        mock.patch.object(ops, "sample", draw),
        mock.patch.object(Decoder, "fill_cache", fill_cache),
        routing.watching_routers(omni, route),
    ):
        output = omni.generate(**inputs, **lengths.generate_arguments(), talker_do_sample=False)
    if lengths.frames:
        trace.waveform = output[1].cpu().numpy().ravel()
    return trace


class _Widening:
    """A stack of experts that stays in its narrow type, and gives each in float32 when it is asked for."""

    def __init__(self, stack: Tensor) -> None:
        self._stack = stack

    def __getitem__(self, expert: Tensor) -> Tensor:
        return self._stack[expert].float()


def widen(model: Any) -> None:
    """From here on the model computes in float32. The experts, nine tenths of it, take no more memory than before."""
    model.set_experts_implementation("eager")
    for module in model.modules():
        if type(module).__name__.endswith("Experts"):
            for name, stack in list(module.named_parameters()):
                delattr(module, name)
                setattr(module, name, _Widening(stack))
    model.float()
