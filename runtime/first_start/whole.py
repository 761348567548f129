"""The whole model, on the loaded weights: captured graphs against eager steps, and those against the references.

The graphs answer one short prompt freely. In BF16 a near tie flips with the order of a sum, and all that follows then
differs, so the other two runs are made to follow: the eager run takes the graphs' tokens and codes, and the references
take the eager run's logits wherever a token, a code or an expert is chosen.
"""

from __future__ import annotations

import inspect
from collections import defaultdict, deque
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from runtime._core import MAX_CHUNKS, Priority, TextFeed
from runtime.engine import device as streams
from runtime.engine.engine import Engine
from runtime.engine.handle import RequestOutput
from runtime.engine.memory import Capacity
from runtime.engine.request import SpeechTask, Task, TextTask
from runtime.errors import EngineError
from runtime.first_start.choices import NoVerdictError, WrongResultError
from runtime.first_start.rehearsal import OPERATIONS
from runtime.inputs.prepare import InputOptions, Preparer
from runtime.inputs.tokenizer import Tokenizer
from runtime.kernels.ops import Ops, TritonOps
from runtime.kernels.sampling import SamplingParams
from runtime.models.config import CONTROL_CODES
from runtime.models.model import Model

# Long enough that attention is split, as it is in service.
CAPACITY = Capacity(max_context=512, max_streams=1, host_cache_bytes=0)
TOKENS = 6
FRAMES = 10  # two packets
# For logits and for the waveform. They are wide: the kernels' own checks find small errors, and these find nonsense.
BOUNDS = {torch.bfloat16: (0.25, 0.5), torch.float32: (0.02, 0.05)}
_QUIET = 0.01  # errors in a waveform of a lower RMS are taken relative to this


@dataclass
class Run:
    """What one run computed."""

    output: RequestOutput
    last_logits: Tensor | None  # the Thinker's, as its last step left them
    logits: dict[int, list[Tensor]] = field(default_factory=dict)  # of each draw, by the size of its vocabulary


def check_whole(model: Model, errors: dict[str, float]) -> None:
    """Enters each error in `errors`, and raises if one is out of bounds."""
    task = _task(model)
    replayed = _run(model, task, None)
    follower = _Follower(_draws(model, replayed.output))
    eager = follower.run(model, task, TritonOps)
    logits_bound, waveform_bound = BOUNDS[model.dtype]

    def judge(name: str, error: float, bound: float) -> None:
        errors[name] = error
        if not error <= bound:
            raise WrongResultError(f"{name} is off by {error:.2g}, where {bound} is allowed")

    def judge_waveform(name: str, ours: Run, expected: Run) -> None:
        if task.speech:
            judge(name, _waveform_error(ours.output, expected.output), waveform_bound)

    heads = _heads(model)
    for vocab, (head, allowed) in heads.items():
        regret = _regret(torch.stack(eager.logits[vocab])[:, :allowed], follower.draws[vocab])
        judge(f"graph replay against eager: the choice of {head}", regret, logits_bound)
    if replayed.last_logits is not None and eager.last_logits is not None:
        error = _error(replayed.last_logits[None], eager.last_logits[None])
        judge("graph replay against eager: the last row of logits", error, logits_bound)
    judge_waveform("graph replay against eager: the waveform", replayed, eager)

    try:
        reference = follower.run(model, task, Ops)
    except EngineError as failure:
        raise NoVerdictError(f"the references failed: {failure}") from failure
    for vocab, (head, _) in heads.items():
        error = _error(torch.stack(eager.logits[vocab]), torch.stack(reference.logits[vocab]))
        judge(f"kernels against references: the mean row of logits for {head}", error, logits_bound)
    judge_waveform("kernels against references: the waveform", eager, reference)


def _task(model: Model) -> Task:
    config, random = model.config, np.random.default_rng(0)
    parts: list[dict[str, object]] = [{"type": "text", "text": "What is it?"}]
    if not model.speech_only:
        parts.append({"type": "audio", "audio": random.uniform(-0.5, 0.5, 20_000).astype(np.float32)})
    if config.sees and not model.speech_only:
        parts.append({"type": "image", "image": random.integers(256, size=(64, 96, 3), dtype=np.uint8)})
    preparer = Preparer(config, Tokenizer.generated(config), CAPACITY.max_context)
    prompt, _ = preparer.prepare([{"role": "user", "content": parts}], InputOptions(image_max_tokens=64))
    text = None if model.speech_only else TextTask(SamplingParams(), (), TOKENS, TOKENS)
    speech = None
    if config.speech:
        voice, feed = min(config.speech.voices.values()), TextFeed.THROUGH if text else TextFeed.HOST
        speech = SpeechTask(voice, SamplingParams(), FRAMES, FRAMES, feed)
    return Task(prompt, text, speech, seed=0, priority=Priority.OFFLINE)


def _heads(model: Model) -> dict[int, tuple[str, int]]:
    """By the size of a vocabulary: what is drawn from it, and how many of its ids may be."""
    config = model.config
    heads = {} if model.speech_only else {config.vocab: ("the Thinker's tokens", config.vocab)}
    if speech := config.speech:
        heads[speech.talker_vocab] = "the Talker's codes", speech.talker_vocab - CONTROL_CODES
        heads[speech.mtp_vocab] = "MTP's codes", speech.mtp_vocab
    return heads


def _draws(model: Model, output: RequestOutput) -> dict[int, list[int]]:
    draws = {model.config.vocab: output.tokens}
    if speech := model.config.speech:
        codes = output.summary.codes.reshape(-1, speech.codebooks)
        draws |= {speech.talker_vocab: codes[:, 0].tolist(), speech.mtp_vocab: codes[:, 1:].flatten().tolist()}
    return draws


def _run(model: Model, task: Task, operations: dict[str, Callable[..., Any]] | None) -> Run:
    """In graphs, or else eagerly with these `operations` in place of the model's. Both pad their steps alike."""
    stream = streams.open_stream(model.device, fixed_shapes=True, graphs=operations is None)
    engine = Engine(model, CAPACITY, CAPACITY.max_context, stream)
    try:
        if operations:
            vars(model.ops).update(operations)
            if engine.runner.talk:
                engine.runner.talk.mtp_choice.kernels.clear()
        handle = engine.submit(task)
        if task.text is None:
            handle.say(task.prompt.token_ids[-TOKENS:].tolist(), close=True)
        output, think = handle.outcome(), engine.runner.think
    finally:
        engine.close()
        vars(model.ops).clear()
    return Run(output, think.logits[MAX_CHUNKS].cpu() if think else None)


class _Follower:
    """Stands before every operation that has an argument called `logits`, which is how choices are made.

    Its run of the kernels keeps those logits, and its run of the references is given them. The Thinker's and the
    Talker's steps interleave as time allows, so they are kept in a queue for each set of shapes.
    """

    def __init__(self, draws: dict[int, list[int]]) -> None:
        self.draws = draws
        self._kept: dict[object, deque[Tensor]] = defaultdict(deque)

    def run(self, model: Model, task: Task, ops: type[Ops]) -> Run:
        drawn: dict[int, list[Tensor]] = defaultdict(list)

        def choose(name: str, signature: inspect.Signature, /, *arguments: Any, **keywords: Any) -> Any:
            bound = signature.bind(*arguments, **keywords)
            logits = bound.arguments["logits"]
            if name == "sample":  # the rows after the first are padding
                vocab = logits.shape[1]
                draw = self.draws[vocab][len(drawn[vocab])]
                drawn[vocab].append(logits[0].to("cpu", copy=True))
                bound.arguments["logits"] = certain = torch.zeros_like(logits)
                certain[0, draw] = 1e4
            else:
                shapes = [getattr(leaf, "shape", None) for leaf in tree_leaves((arguments, keywords))]
                kept = self._kept[name, *shapes]
                if ops is TritonOps:
                    kept.append(logits.clone())
                else:
                    bound.arguments["logits"] = kept.popleft()
            return getattr(ops, name)(*bound.args, **bound.kwargs)

        operations = {name: getattr(ops, name) for name in OPERATIONS}
        for name in OPERATIONS:
            if "logits" in (signature := inspect.signature(getattr(Ops, name))).parameters:
                operations[name] = partial(choose, name, signature)
        run = _run(model, task, operations)
        run.logits = drawn
        return run


def _error(rows: Tensor, expected: Tensor) -> float:
    """The mean relative error of rows of logits, whose own mean has no effect and is taken out."""
    rows, expected = (logits - logits.mean(1, keepdim=True) for logits in (rows, expected))
    return float(((rows - expected).norm(dim=1) / expected.norm(dim=1)).mean())


def _regret(rows: Tensor, draws: list[int]) -> float:
    """How far greedy draws lie below the best of these logits, on average and in their standard deviations."""
    drawn = rows[range(len(draws)), draws]
    return float(((rows.amax(1) - drawn) / rows.std(1)).mean())


def _waveform_error(ours: RequestOutput, expected: RequestOutput) -> float:
    error, level = (np.sqrt(np.mean(np.square(wave))) for wave in (ours.samples - expected.samples, expected.samples))
    return float(error / max(level, _QUIET))
