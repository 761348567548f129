"""transformers' `generate`: its arguments as tasks, and their results in its shapes."""

from __future__ import annotations

import inspect
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from runtime._core import Priority, TextFeed
from runtime.engine.engine import Engine
from runtime.engine.handle import RequestHandle, RequestOutput
from runtime.engine.request import SpeechTask, Task, TextTask
from runtime.errors import InputError
from runtime.inputs.processed import prompts_from_tensors
from runtime.kernels.sampling import SamplingParams
from runtime.keywords import ReplyOptions, TransformersSampling
from runtime.models.config import Config
from runtime.options import DEFAULT_VOICE, TALKER_SAMPLING, checkpoint_sampling, find_voice, sampling_with
from runtime.validation import rules_of

_TENSORS = set(inspect.signature(prompts_from_tensors).parameters) - {"config"}
# Settings that change nothing here, with the values for which that is true.
_HARMLESS = {"num_beams": (1,), "num_return_sequences": (1,), "use_cache": (True, False)}


@dataclass(frozen=True)
class GenerateOutput:
    """For `return_dict_in_generate`. It also unpacks as (itself, None), as Qwen's examples need without speech."""

    sequences: Tensor

    def __iter__(self) -> Iterator[GenerateOutput | None]:
        return iter((self, None))


class _Arguments:
    """One model's arguments. Each is taken once, and what is left over is refused by name."""

    def __init__(self, given: dict[str, Any], *prefixes: str) -> None:
        self._given, self._prefixes = given, prefixes

    def take(self, name: str, default: Any = None, rule: str | None = None) -> Any:
        for prefix in reversed(self._prefixes):
            if (value := self._given.pop(prefix + name, None)) is not None:
                default = value
                if rule:
                    rules_of(ReplyOptions)[rule].check(prefix + name, value)
                if name in _HARMLESS and value not in _HARMLESS[name]:
                    raise InputError(f"{prefix}{name}={value!r} is not supported")
        return default

    def sampling(self, defaults: SamplingParams) -> SamplingParams:
        for name in _HARMLESS:
            self.take(name)
        # A greedy checkpoint that is told to sample gets transformers' own defaults.
        base = defaults if defaults.temperature else defaults._replace(temperature=1.0, top_k=50)
        settings = sampling_with(
            base, **{name: self.take(name, rule=name) for name in TransformersSampling.__annotations__}
        )
        return settings if self.take("do_sample", defaults.temperature > 0) else settings._replace(temperature=0.0)


def _text_task(config: Config, thinker: _Arguments) -> TextTask:
    ends = tuple(torch.as_tensor(thinker.take("eos_token_id", config.tokens.im_end)).flatten().tolist())
    if not all(isinstance(end, int) and 0 <= end < config.vocab for end in ends):
        raise InputError(f"eos_token_id must be ids below {config.vocab}, not {ends}")
    most, least = thinker.take("max_new_tokens", 1024, "max_tokens"), thinker.take("min_new_tokens", 0, "min_tokens")
    # As in transformers, only `do_sample` turns sampling on.
    defaults = checkpoint_sampling(config) if config.generation.get("do_sample") else SamplingParams()
    return TextTask(thinker.sampling(defaults), ends, most, least)


def _speech_task(config: Config, talker: _Arguments, speaker: object, *, wanted: bool) -> SpeechTask | None:
    sampling = talker.sampling(TALKER_SAMPLING)
    # transformers completes a frame only when it draws the next, so N draws give N - 1 frames.
    frames = talker.take("max_new_tokens", 4096, "max_tokens") - 1
    least = talker.take("min_new_tokens", 0, "min_tokens")
    if not wanted:
        return None
    if frames == 0:
        raise InputError("talker_max_new_tokens must be at least 2 to give a frame")
    return SpeechTask(find_voice(config, speaker)[1], sampling, frames, least, TextFeed.THROUGH_SHORT, capped=False)


def run(engine: Engine, given: dict[str, Any]) -> tuple[list[RequestOutput], TextTask, bool]:
    """Takes from `given` what it honours, and refuses the rest. Returns each row's outcome, and if it was spoken."""
    config = engine.config
    prompts = prompts_from_tensors(config, **{name: given.pop(name) for name in _TENSORS & given.keys()})
    given.pop("use_audio_in_video", None)  # the tokens tell
    return_audio, speaker = given.pop("return_audio", None), given.pop("speaker", DEFAULT_VOICE)
    spoken = config.speech is not None if return_audio is None else bool(return_audio)
    text = _text_task(config, _Arguments(given, "thinker_", ""))
    speech = _speech_task(config, _Arguments(given, "talker_"), speaker, wanted=spoken)
    if refused := sorted(name for name, value in given.items() if value is not None):
        raise InputError(f"generate cannot honour {', '.join(refused)}")
    seeds = torch.randint(1 << 62, (len(prompts),)).tolist()  # so torch.manual_seed makes a run repeat
    tasks = [
        Task(prompt, text, speech, seed, priority=Priority.OFFLINE) for prompt, seed in zip(prompts, seeds, strict=True)
    ]
    return _outcomes(engine, tasks), text, spoken


def _outcomes(engine: Engine, tasks: Sequence[Task]) -> list[RequestOutput]:
    """A batch of any size: only as many rows as there are slots are in the engine at once."""
    live: deque[RequestHandle] = deque()
    outcomes = []
    try:
        for index, task in enumerate(tasks, start=1):
            live.append(engine.submit(task))
            while live and (len(live) == engine.slots or index == len(tasks)):
                outcomes.append(live[0].outcome())
                live.popleft()
    finally:
        for handle in live:
            handle.cancel()
    return outcomes


def generate(engine: Engine, input_ids: Tensor, arguments: dict[str, Any]) -> Any:
    thinker = _Arguments(arguments, "thinker_", "")
    pad, as_record = thinker.take("pad_token_id"), thinker.take("return_dict_in_generate", False)
    outcomes, text, spoken = run(engine, arguments | {"input_ids": input_ids})
    filler = next(iter(text.end_tokens), 0) if pad is None else pad
    replies = np.full((len(outcomes), max(len(outcome.tokens) for outcome in outcomes)), filler)
    for row, outcome in zip(replies, outcomes, strict=True):
        row[: len(outcome.tokens)] = outcome.tokens
    ids = torch.cat((input_ids, torch.from_numpy(replies).to(input_ids)), 1)
    result = GenerateOutput(ids) if as_record else ids
    if not spoken:
        return result
    waves = [torch.from_numpy(outcome.samples).to(input_ids.device) for outcome in outcomes]
    return result, waves[0][None, None] if len(waves) == 1 else waves
