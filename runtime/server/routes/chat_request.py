"""A chat request as OpenAI's, DashScope's and vLLM-Omni's clients write it, and the options that it stands for."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Annotated, Any, Literal, TypeVar, get_type_hints

from pydantic import BeforeValidator, Field, create_model

from runtime import AudioFormat, Omni, SpeechOptions, TextOptions
from runtime.server.errors import invalid
from runtime.server.json_sse import Fields, Json
from runtime.server.voices import VoiceName, choose_voice

T = TypeVar("T")


def _fields_of(options: type) -> type[Fields]:
    """A request field for each of these options of the Python API, which checks their ranges."""
    fields: Json = {name: (kind, None) for name, kind in get_type_hints(options).items()}
    return create_model(options.__name__, __base__=Fields, **fields)


class Sampling(_fields_of(TextOptions), Fields):  # type: ignore[misc]
    """The fields that shape a reply's text."""

    stop: Annotated[list[str], BeforeValidator(lambda stop: [stop] if isinstance(stop, str) else stop)] | None = None


class SpeechSampling(_fields_of(SpeechOptions), Fields):  # type: ignore[misc]
    """The fields that shape a reply's speech."""


_TALKER_SAMPLING = [name for name in Sampling.model_fields if f"talker_{name}" in SpeechSampling.model_fields]
_THINKER_ONLY = [n for n in Sampling.model_fields if n not in (*_TALKER_SAMPLING, "min_tokens", "max_tokens", "seed")]


def _agreed(spellings: Mapping[str, T | None]) -> T | None:
    """The value of a setting that clients know by several names."""
    given = {param: value for param, value in spellings.items() if value is not None}
    if len(set(given.values())) > 1:
        first, *others = given
        raise invalid(first, f"it disagrees with {' or '.join(others)}")
    return next(iter(given.values()), None)


class _Stage(Sampling):
    """An entry of vLLM-Omni's list: the Thinker's, the Talker's, then that of Code2Wav, which draws nothing."""

    max_tokens: int | None = Field(None, ge=1, le=1 << 30)
    min_tokens: int | None = Field(None, ge=0, le=1 << 30)
    stop_token_ids: list[int] = Field([])
    detokenize: bool = True


class _Audio(Fields):
    """The reply's voice and audio format."""

    voice: VoiceName | None = None
    format: AudioFormat = "wav"


class _StreamOptions(Fields):
    """What a stream carries besides the reply."""

    include_usage: bool = False
    include_obfuscation: Literal[False] = False


class _PlainText(Fields):
    """The one `response_format` that is supported."""

    type: Literal["text"]


class _Template(Fields):
    """vLLM's `chat_template_kwargs`."""

    enable_thinking: bool | None = None


class _Processor(Fields):
    """vLLM's `mm_processor_kwargs`."""

    use_audio_in_video: bool | None = None
    fps: float | None = None
    min_pixels: int | None = None
    max_pixels: int | None = None


class ChatRequest(Sampling, SpeechSampling):
    """The body of a chat request. `options` gives the keywords for `Omni.stream`."""

    messages: list[Json] = Field(min_length=1)
    modalities: list[Literal["text", "audio"]] | None = Field(None, min_length=1)
    audio: _Audio = _Audio()
    stream: bool = False
    stream_options: _StreamOptions = _StreamOptions()
    max_completion_tokens: int | None = None
    logprobs: bool = False
    top_logprobs: int | None = Field(None, ge=0, le=20)
    tools: list[Json] = Field([])
    tool_choice: Literal["auto", "none"] = "auto"
    parallel_tool_calls: bool = True
    trust_tags: bool | None = None

    # DashScope's and vLLM's.
    enable_thinking: bool | None = None
    chat_template_kwargs: _Template = _Template()
    voice: VoiceName | None = None
    speaker: VoiceName | None = None
    mm_processor_kwargs: _Processor = _Processor()
    sampling_params_list: list[_Stage] = Field([], max_length=3)

    # Only the value that asks for nothing can be honoured.
    n: Literal[1] = 1
    response_format: _PlainText | None = None
    logit_bias: Json = Field({}, max_length=0)
    store: Literal[False] = False

    # These never change a reply.
    model: str = ""
    user: str = ""
    safety_identifier: str = ""
    metadata: dict[str, str] = Field({})
    service_tier: str = ""
    prompt_cache_key: str = ""
    prompt_cache_retention: str = ""

    @property
    def speaks(self) -> bool:
        """vLLM's clients name a voice and no modalities."""
        if self.modalities:
            return "audio" in self.modalities
        return bool(self.model_fields_set & {"audio", "voice", "speaker"})

    @property
    def wants_reasoning(self) -> bool | None:
        return _agreed(
            {
                "chat_template_kwargs.enable_thinking": self.chat_template_kwargs.enable_thinking,
                "enable_thinking": self.enable_thinking,
            }
        )

    def sized_messages(self) -> list[Json]:
        """vLLM's clients give one range of sizes for all images and videos."""
        sizes = self.mm_processor_kwargs.given("min_pixels", "max_pixels")

        def sized(part: Any) -> Any:
            is_seen = isinstance(part, dict) and any(key.startswith(("image", "video")) for key in part)
            return sizes | part if is_seen else part

        return [
            turn | {"content": list(map(sized, turn["content"]))} if isinstance(turn.get("content"), list) else turn
            for turn in self.messages
        ]

    def options(self, omni: Omni) -> Json:
        options = self.given(*Sampling.model_fields, *SpeechSampling.model_fields)
        options |= self.mm_processor_kwargs.given("use_audio_in_video", "fps")
        options["voice"] = self._voice(omni) if self.speaks else None
        options |= self.given("trust_tags") | {"enable_thinking": self.wants_reasoning}
        if self.max_completion_tokens is not None:
            options["max_tokens"] = self.max_completion_tokens
        if self.tools and self.tool_choice == "auto":
            options["tools"] = self.tools
        if self.logprobs:
            options["logprobs"] = self.top_logprobs or 0
        elif self.top_logprobs:
            raise invalid("top_logprobs", "it needs logprobs to be true")
        return options | self._thinker_stage(omni) | self._talker_stage(omni)

    def _voice(self, omni: Omni) -> str:
        named = {"audio.voice": self.audio.voice, "voice": self.voice, "speaker": self.speaker}
        chosen = {param: choose_voice(name, omni.voices, param) for param, name in named.items() if name is not None}
        return _agreed(chosen) or choose_voice(None, omni.voices, "modalities")

    def _thinker_stage(self, omni: Omni) -> Json:
        if not self.sampling_params_list:
            return {}
        self._check_end(0, omni.config.tokens.im_end)
        return self.sampling_params_list[0].given(*Sampling.model_fields)

    def _talker_stage(self, omni: Omni) -> Json:
        if len(self.sampling_params_list) < 2 or not (self.speaks and (speech := omni.config.speech)):
            return {}
        thinker, talker = self.sampling_params_list[:2]
        self._check_end(1, speech.codec_eos)
        for name, value in talker.given(*_THINKER_ONLY).items():
            if value:
                raise invalid(f"sampling_params_list[1].{name}", "the Talker has no such setting")
        if len({self.seed if thinker.seed is None else thinker.seed, talker.seed} - {None}) > 1:
            raise invalid("sampling_params_list[1].seed", "text and speech share one seed")
        frame_seconds = speech.code2wav.frame_samples / speech.code2wav.sample_rate
        lengths = talker.given("min_tokens", "max_tokens").items()
        return (
            {f"talker_{name}": value for name, value in talker.given(*_TALKER_SAMPLING).items()}
            | {name.replace("tokens", "audio_seconds"): frames * frame_seconds for name, frames in lengths}
            | talker.given("seed")
        )

    def _check_end(self, stage: int, end: int) -> None:
        if set(self.sampling_params_list[stage].stop_token_ids) - {end}:
            raise invalid(f"sampling_params_list[{stage}].stop_token_ids", f"only the model's own, {end}, can end it")
