"""transformers' `generate`: its arguments as tasks, and their results in its shapes."""

from __future__ import annotations

import inspect
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from runtime._core import Priority, TextFeed
from runtime.engine.engine import Engine
from runtime.engine.handle import RequestHandle, RequestOutput
from runtime.engine.request import SpeechTask, Task, TextTask
from runtime.errors import InputError
from runtime.features.generate_arguments import Arguments, refuse_the_rest
from runtime.features.generate_hooks import HookedBatch, Hooks, Steps, Streamer
from runtime.inputs.processed import prompts_from_tensors
from runtime.kernels.sampling import SamplingParams
from runtime.models.config import Config
from runtime.options import DEFAULT_VOICE, TALKER_SAMPLING, checkpoint_sampling, find_voice
from runtime.validation import Rule, at_least

_TENSORS = set(inspect.signature(prompts_from_tensors).parameters) - {"config"}
_STREAMER = Rule("an object with `put` and `end`", lambda value: hasattr(value, "put") and hasattr(value, "end"))
_CALLABLES = Rule("a list of callables", lambda value: isinstance(value, list | tuple) and all(map(callable, value)))


@dataclass(frozen=True)
class GenerateOutput:
    """For `return_dict_in_generate`. It also unpacks as (itself, None), as Qwen's examples need without speech."""

    sequences: Tensor
    scores: Steps | None = None
    logits: Steps | None = None

    def __getitem__(self, name: str) -> Any:
        return vars(self)[name]

    def __iter__(self) -> Iterator[GenerateOutput | None]:
        return iter((self, None))


@dataclass(frozen=True)
class Thinker:
    """`Omni.thinker`: the same model, as transformers' scripts use it for text alone."""

    device: torch.device
    dtype: torch.dtype
    _generate: Callable[..., Any]

    def generate(self, input_ids: Tensor, **arguments: Any) -> Any:
        """The ids, with no Talker run."""
        return self._generate(input_ids, **arguments | {"return_audio": False})

    def eval(self) -> Self:
        return self


def _text_task(config: Config, thinker: Arguments) -> TextTask:
    ends = tuple(torch.as_tensor(thinker.take("eos_token_id", config.tokens.im_end)).flatten().tolist())
    if not all(isinstance(end, int) and 0 <= end < config.vocab for end in ends):
        raise InputError(f"eos_token_id must be ids below {config.vocab}, not {ends}")
    most, least = thinker.take("max_new_tokens", None, "max_tokens"), thinker.take("min_new_tokens", 0, "min_tokens")
    if most is not None:
        thinker.take("max_length")  # which it overrules, as in transformers
    # As in transformers, only `do_sample` turns sampling on.
    defaults = checkpoint_sampling(config) if config.generation.get("do_sample") else SamplingParams()
    return TextTask(thinker.sampling(defaults), ends, most or 1024, least)


def _speech_task(config: Config, talker: Arguments, speaker: object, *, wanted: bool) -> SpeechTask | None:
    sampling = talker.sampling(TALKER_SAMPLING)
    # transformers completes a frame only when it draws the next, so N draws give N - 1 frames.
    frames = talker.take("max_new_tokens", 4096, "max_tokens") - 1
    least = talker.take("min_new_tokens", 0, "min_tokens")
    if not wanted:
        return None
    if frames == 0:
        raise InputError("talker_max_new_tokens must be at least 2 to give a frame")
    return SpeechTask(find_voice(config, speaker)[1], sampling, frames, least, TextFeed.THROUGH_SHORT, capped=False)


def _hooks(thinker: Arguments, streamer: Streamer | None, *, as_record: bool) -> Hooks:
    scores, logits = thinker.take("output_scores"), thinker.take("output_logits")
    return Hooks(
        streamer,
        thinker.take("logits_processor", (), _CALLABLES),
        thinker.take("stopping_criteria", (), _CALLABLES),
        keeps_scores=bool(as_record and scores),
        keeps_logits=bool(as_record and logits),
    )


def run(engine: Engine, given: dict[str, Any]) -> tuple[list[RequestOutput], Any]:
    """Takes from `given` what it honours, and refuses the rest. Returns each row's outcome, and `generate`'s result."""
    thinker = Arguments(given, "thinker_", "")
    with ExitStack() as streaming:
        if (streamer := thinker.take("streamer", rule=_STREAMER)) is not None:
            streaming.callback(streamer.end)  # after an error too, or its reader would wait for ever
        thinker.unpack_generation_config()
        config, input_ids = engine.config, given["input_ids"]
        prompts = prompts_from_tensors(config, **{name: given.pop(name) for name in _TENSORS & given.keys()})
        given.pop("use_audio_in_video", None)  # the tokens tell
        return_audio, speaker = given.pop("return_audio", None), given.pop("speaker", DEFAULT_VOICE)
        spoken = config.speech is not None if return_audio is None else bool(return_audio)
        text = _text_task(config, thinker)
        speech = _speech_task(config, Arguments(given, "talker_"), speaker, wanted=spoken)
        pad = int(thinker.take("pad_token_id", next(iter(text.end_tokens), 0)))
        as_record = thinker.take("return_dict_in_generate", False)
        hooks = _hooks(thinker, streamer, as_record=as_record)
        copies = thinker.take("num_return_sequences", 1, at_least(1))
        if copies > 1 and not text.sampling.temperature:
            raise InputError(f"num_return_sequences={copies} needs do_sample=True, or all would be the same")
        refuse_the_rest(given)

        input_ids = input_ids.repeat_interleave(copies, 0)
        seeds = torch.randint(1 << 62, (len(input_ids),)).tolist()  # so torch.manual_seed makes a run repeat
        tasks = [
            Task(prompts[row // copies], text, speech, seed, priority=Priority.OFFLINE)
            for row, seed in enumerate(seeds)
        ]
        if hooks.choose or streamer is not None:
            batch = HookedBatch(hooks, text, input_ids, pad)
            outcomes = batch.run(engine, tasks, on_text_end=streaming.close)
            record = GenerateOutput(batch.ids, batch.scores, batch.logits)
        else:
            outcomes = _outcomes(engine, tasks)
            record = GenerateOutput(_sequences(input_ids, outcomes, pad))
    result = record if as_record else record.sequences
    if not spoken:
        return outcomes, result
    waves = [torch.from_numpy(outcome.samples).to(input_ids.device) for outcome in outcomes]
    return outcomes, (result, waves[0][None, None] if len(waves) == 1 else waves)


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


def _sequences(input_ids: Tensor, outcomes: Sequence[RequestOutput], pad: int) -> Tensor:
    replies = np.full((len(outcomes), max(len(outcome.tokens) for outcome in outcomes)), pad)
    for row, outcome in zip(replies, outcomes, strict=True):
        row[: len(outcome.tokens)] = outcome.tokens
    return torch.cat((input_ids, torch.from_numpy(replies).to(input_ids)), 1)


def generate(engine: Engine, input_ids: Tensor, arguments: dict[str, Any]) -> Any:
    return run(engine, arguments | {"input_ids": input_ids})[1]
