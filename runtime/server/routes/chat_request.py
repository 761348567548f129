"""A chat request as OpenAI's, DashScope's and vLLM-Omni's clients write it, and the options that it stands for."""

from __future__ import annotations

from typing import Annotated, Any, Literal

from pydantic import Field

from runtime import AudioFormat, Omni
from runtime.server.context import paced
from runtime.server.errors import invalid
from runtime.server.json_sse import Fields, Json
from runtime.server.routes.replies import Question
from runtime.server.routes.reply_request import (
    Effort,
    ReplyRequest,
    Sampling,
    SpeechSampling,
    StreamOptions,
    Turn,
    Verbosity,
    agreed,
    refused,
)
from runtime.server.voices import VoiceName, choose_voice

MAX_CHOICES = 16

_TALKER_SAMPLING = [name for name in Sampling.model_fields if f"talker_{name}" in SpeechSampling.model_fields]
_OF_ANY_STAGE = (*_TALKER_SAMPLING, "min_tokens", "max_tokens", "seed", "stop_token_ids", "skip_special_tokens")
_THINKER_ONLY = [name for name in Sampling.model_fields if name not in _OF_ANY_STAGE]


class _Stage(Sampling):
    """An entry of vLLM-Omni's list: the Thinker's, the Talker's, then that of Code2Wav, which draws nothing."""

    max_tokens: int | None = Field(None, ge=1, le=1 << 30)
    min_tokens: int | None = Field(None, ge=0, le=1 << 30)
    detokenize: bool = True


class _Audio(Fields):
    """The reply's voice and audio format."""

    voice: VoiceName | None = None
    format: AudioFormat = "wav"


class _StreamOptions(StreamOptions):
    """What a stream of chunks carries besides the reply."""

    include_usage: bool = False
    continuous_usage_stats: bool = False  # vLLM's


class ChatRequest(ReplyRequest, SpeechSampling):
    """The body of a chat request. `question` puts it in the terms of `Omni.stream`."""

    messages: list[Json] = Field(min_length=1)
    modalities: list[Literal["text", "audio"]] | None = Field(None, min_length=1)
    audio: _Audio = _Audio()
    stream_options: _StreamOptions = _StreamOptions()
    max_completion_tokens: int | None = None
    logprobs: bool = False
    n: int = Field(1, ge=1, le=MAX_CHOICES)
    response_format: Json | None = None
    reasoning_effort: Effort | None = None
    verbosity: Verbosity = "medium"
    prediction: Any = None  # a hint for speed, which never changes a reply

    # vLLM's, vLLM-Omni's and SGLang-Omni's.
    voice: VoiceName | None = None
    speaker: VoiceName | None = None
    sampling_params_list: list[_Stage] = Field([], max_length=3)
    talker_max_new_tokens: int | None = Field(None, ge=1, le=1 << 20)
    continue_final_message: bool = False
    add_generation_prompt: bool | None = None
    return_stage_metrics: bool = False

    logit_bias: Annotated[Any, refused("to limit what is said, use response_format or stop_token_ids", {})] = None
    functions: Annotated[Any, refused("use tools", [])] = None
    function_call: Annotated[Any, refused("use tool_choice", "auto", "none")] = None
    web_search_options: Annotated[Any, refused("this server does not search; give a function in tools")] = None

    @property
    def speaks(self) -> bool:
        """vLLM's clients name a voice and no modalities. An answer in JSON is spoken only by a voice that is named."""
        is_json = self.response_format not in (None, {"type": "text"}) and self.tool_choice in ("auto", "none")
        if is_json and not (self.audio.voice or self.voice or self.speaker):
            return False
        if self.modalities:
            return "audio" in self.modalities
        return bool(self.model_fields_set & {"audio", "voice", "speaker"})

    def question(self, omni: Omni, messages: list[Json]) -> Question:
        """`messages` are the request's own, with the text of their spoken turns."""
        if self.n > 1 and self.speaks:
            raise invalid("n", "only text can have several choices; send a request for each spoken reply")
        if self.add_generation_prompt == self.continue_final_message:
            raise invalid("add_generation_prompt", "leave it out, or make it the opposite of continue_final_message")
        turns = [Turn(f"messages[{index}]", message) for index, message in enumerate(paced(messages))]
        wish = self.reasoning_wish("reasoning_effort", self.reasoning_effort)
        return Question(self.prompt_turns(turns, self.verbosity), self._options(omni), wish)

    def _options(self, omni: Omni) -> Json:
        options = self.shared_options() | self.tool_options(self.tools, self.tool_choice)
        options |= self.given(*SpeechSampling.model_fields, "response_format", "continue_final_message")
        options["voice"] = self._voice(omni) if self.speaks else None
        if self.max_completion_tokens is not None:
            options["max_tokens"] = self.max_completion_tokens
        if self.talker_max_new_tokens is not None and self.speaks:
            seconds = self.talker_max_new_tokens * _frame_seconds(omni)
            options["max_audio_seconds"] = min(seconds, options.get("max_audio_seconds", seconds))
        if self.logprobs:
            options["logprobs"] = self.top_logprobs or 0
        elif self.top_logprobs:
            raise invalid("top_logprobs", "it needs logprobs to be true")
        for thinker in self.sampling_params_list[:1]:
            options |= thinker.given(*Sampling.model_fields)
        return options | self._talker_stage(omni)

    def _voice(self, omni: Omni) -> str:
        named = {"audio.voice": self.audio.voice, "voice": self.voice, "speaker": self.speaker}
        chosen = {param: choose_voice(name, omni.voices, param) for param, name in named.items() if name is not None}
        return agreed(chosen) or choose_voice(None, omni.voices, "modalities")

    def _talker_stage(self, omni: Omni) -> Json:
        if len(self.sampling_params_list) < 2 or not (self.speaks and (speech := omni.config.speech)):
            return {}
        thinker, talker = self.sampling_params_list[:2]
        if set(talker.stop_token_ids or ()) - {speech.codec_eos}:
            raise invalid("sampling_params_list[1].stop_token_ids", f"only its own, {speech.codec_eos}, can end speech")
        if talker.ignore_eos:
            raise invalid("sampling_params_list[1].ignore_eos", "for speech of a set length, give min_tokens")
        for name, value in talker.given(*_THINKER_ONLY).items():
            if value:
                raise invalid(f"sampling_params_list[1].{name}", "the Talker has no such setting")
        if len({self.seed if thinker.seed is None else thinker.seed, talker.seed} - {None}) > 1:
            raise invalid("sampling_params_list[1].seed", "text and speech share one seed")
        lengths = talker.given("min_tokens", "max_tokens").items()
        return (
            {f"talker_{name}": value for name, value in talker.given(*_TALKER_SAMPLING).items()}
            | {name.replace("tokens", "audio_seconds"): frames * _frame_seconds(omni) for name, frames in lengths}
            | talker.given("seed")
        )


def _frame_seconds(omni: Omni) -> float:
    assert omni.config.speech is not None  # or the voice was refused
    return omni.config.speech.code2wav.frame_samples / omni.config.speech.code2wav.sample_rate
