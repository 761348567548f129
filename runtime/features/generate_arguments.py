"""The keyword arguments of transformers' `generate`: which model each is for, and what to say of those refused."""

from __future__ import annotations

from typing import Any

from runtime.errors import InputError
from runtime.kernels.sampling import SamplingParams
from runtime.keywords import ReplyOptions, TransformersSampling
from runtime.options import sampling_with
from runtime.validation import Rule, rules_of

# Settings that change nothing here, whatever their value.
_IDLE = (
    "bos_token_id", "cache_implementation", "compile_config", "disable_compile", "early_stopping", "length_penalty",
    "low_memory", "prefill_chunk_size", "tokenizer", "use_cache",
)  # fmt: skip
_SAMPLES = "use do_sample=True with num_return_sequences"
_PROCESSOR = "pass transformers' class for it in logits_processor"
_THINKERS = "only the Thinker has it, so leave out `talker_`"
_INSIDES = "use transformers itself to look inside the model"
# For each setting that is not built in: the value that asks for nothing, and what to use instead of any other.
_LACKING: dict[str, tuple[object, str]] = {
    "num_beams": (1, _SAMPLES),
    "num_beam_groups": (1, _SAMPLES),
    "diversity_penalty": (0, _SAMPLES),
    "penalty_alpha": (0, "use repetition_penalty"),
    "max_length": (None, "use max_new_tokens"),
    "min_length": (0, "use min_new_tokens"),
    "max_time": (None, "pass a MaxTimeCriteria in stopping_criteria"),
    "stop_strings": ([], "pass a StopStringCriteria in stopping_criteria, or use `chat` with `stop`"),
    "no_repeat_ngram_size": (0, _PROCESSOR),
    "encoder_no_repeat_ngram_size": (0, _PROCESSOR),
    "encoder_repetition_penalty": (1, _PROCESSOR),
    "typical_p": (1, _PROCESSOR),
    "top_h": (None, _PROCESSOR),
    "epsilon_cutoff": (0, _PROCESSOR),
    "eta_cutoff": (0, _PROCESSOR),
    "bad_words_ids": ([], _PROCESSOR),
    "suppress_tokens": ([], _PROCESSOR),
    "begin_suppress_tokens": ([], _PROCESSOR),
    "sequence_bias": ([], _PROCESSOR),
    "forced_bos_token_id": (None, _PROCESSOR),
    "forced_eos_token_id": (None, _PROCESSOR),
    "exponential_decay_length_penalty": (None, _PROCESSOR),
    "prefix_allowed_tokens_fn": (None, _PROCESSOR),
    "remove_invalid_values": (False, _PROCESSOR),
    "renormalize_logits": (False, "take the log_softmax of the scores"),
    "output_attentions": (False, _INSIDES),
    "output_hidden_states": (False, _INSIDES),
    "past_key_values": (None, "pass the whole conversation, whose start the prefix cache remembers"),
    "inputs_embeds": (None, "pass input_ids and the processor's tensors"),
    "assistant_model": (None, "leave it out, as it changes only the speed"),
    "synced_gpus": (False, "leave it out, as the model is on one device"),
    "spk": (None, "use speaker"),
    "streamer": (None, "use `stream` to get speech as it is made"),
    "logits_processor": ([], _THINKERS),
    "stopping_criteria": ([], _THINKERS),
    "output_scores": (False, _THINKERS),
    "output_logits": (False, _THINKERS),
    "num_return_sequences": (1, _THINKERS),
    "generation_config": (None, "give each of the Talker's settings with `talker_`"),
}
# Qwen's generation_config.json holds the Talker's settings too, which transformers does not read from it.
_NOT_SETTINGS = ("_", "talker_", "transformers_version")
_CONFIG = Rule("a GenerationConfig", lambda value: hasattr(value, "to_dict"))


class Arguments:
    """One model's arguments, under any of its prefixes, of which the first wins. Each is taken out of `given`."""

    def __init__(self, given: dict[str, Any], *prefixes: str) -> None:
        self._given, self._prefixes = given, prefixes

    def take(self, name: str, default: Any = None, rule: Rule | str | None = None) -> Any:
        """A `rule` that is a string names the option of `chat` whose rule holds."""
        if isinstance(rule, str):
            rule = rules_of(ReplyOptions)[rule]
        for prefix in reversed(self._prefixes):
            if (value := self._given.pop(prefix + name, None)) is not None:
                default = value
                if rule:
                    rule.check(prefix + name, value)
        return default

    def unpack_generation_config(self) -> None:
        """Its settings become plain arguments, where there are none of the same name."""
        if config := self.take("generation_config", rule=_CONFIG):
            for name, value in config.to_dict().items():
                if not name.startswith(_NOT_SETTINGS) and self._given.get(name) is None:
                    self._given[name] = value

    def sampling(self, defaults: SamplingParams) -> SamplingParams:
        # A greedy checkpoint that is told to sample gets transformers' own defaults.
        base = defaults if defaults.temperature else defaults._replace(temperature=1.0, top_k=50)
        settings = sampling_with(
            base, **{name: self.take(name, rule=name) for name in TransformersSampling.__annotations__}
        )
        return settings if self.take("do_sample", defaults.temperature > 0) else settings._replace(temperature=0.0)


def refuse_the_rest(left: dict[str, Any]) -> None:
    """Raises InputError for the arguments that nobody took, unless they ask for nothing."""
    problems = []
    for spelling, value in sorted(left.items()):
        name = spelling.removeprefix("thinker_").removeprefix("talker_")
        nothing, advice = _LACKING.get(name, (None, "see docs/transformers.md for the arguments that it takes"))
        plain = isinstance(value, int | float | list)
        if value is None or name in _IDLE or (plain and value == nothing):
            continue
        shown = f"{spelling}={value!r}" if isinstance(value, int | float) else spelling
        problems.append(f"{shown}: {advice}")
    if problems:
        raise InputError(f"generate cannot honour {'; '.join(problems)}")
