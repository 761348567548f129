"""What chat completions and responses ask for in the same words, and the options that it stands for."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Annotated, Any, Literal, NamedTuple, TypeVar, get_type_hints

from pydantic import AfterValidator, BeforeValidator, Field, create_model

from runtime import SpeechOptions, TextOptions
from runtime.server.context import paced
from runtime.server.errors import invalid
from runtime.server.json_sse import Fields, Json, Salted

T = TypeVar("T")

Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
Verbosity = Literal["low", "medium", "high"]
_LENGTH_ADVICE = {"low": "Keep your answers brief.", "high": "Answer in full detail."}


def fields_of(options: type, *, within: type | None = None) -> type[Fields]:
    """A request field for each of these options of the Python API, which checks their ranges."""
    allowed = (within or options).__annotations__
    fields: Json = {name: (kind, None) for name, kind in get_type_hints(options).items() if name in allowed}
    return create_model(options.__name__, __base__=Salted, **fields)


def refused(advice: str, *harmless: object) -> AfterValidator:
    """For a field that cannot be honoured. The `harmless` values ask for nothing."""

    def check(value: T) -> T:
        if value not in harmless:
            raise ValueError(advice)
        return value

    return AfterValidator(check)


def agreed(spellings: Mapping[str, T | None]) -> T | None:
    """The value of a setting that clients know by several names."""
    given = {param: value for param, value in spellings.items() if value is not None}
    if len(set(given.values())) > 1:
        first, *others = given
        raise invalid(first, f"it disagrees with {' or '.join(others)}")
    return next(iter(given.values()), None)


class Sampling(fields_of(TextOptions), Fields):  # type: ignore[misc]
    """The fields that shape a reply's text."""

    stop: Annotated[list[str], BeforeValidator(lambda stop: [stop] if isinstance(stop, str) else stop)] | None = None


class SpeechSampling(fields_of(SpeechOptions), Fields):  # type: ignore[misc]
    """The fields that shape a reply's speech."""


class StreamOptions(Fields):
    """What a stream carries besides the reply."""

    include_obfuscation: Annotated[bool, refused("chunks are not padded; leave it out", False)] = False


class Turn(NamedTuple):
    """A message for the Python API, and where the client wrote it."""

    param: str
    message: Json


class _Template(Fields):
    """vLLM's `chat_template_kwargs`."""

    enable_thinking: bool | None = None


class _Processor(Fields):
    """vLLM's `mm_processor_kwargs`."""

    use_audio_in_video: bool | None = None
    fps: float | None = None
    min_pixels: int | None = None
    max_pixels: int | None = None


class _VideoReading(Fields):
    """How vLLM takes frames from a file. Either may be -1, for no limit."""

    num_frames: int = Field(default=-1, ge=-1)
    fps: float = Field(default=-1, ge=-1)


class _ImageReading(Fields):
    """How vLLM reads a picture."""

    rgba_background_color: Annotated[
        Any, refused("transparency is laid over white; flatten the picture first", [255, 255, 255])
    ] = None


class _MediaReading(Fields):
    """vLLM's `media_io_kwargs`."""

    video: _VideoReading = _VideoReading()
    image: _ImageReading = _ImageReading()
    audio: Fields = Fields()


class _CacheOptions(Fields):
    """OpenAI's `prompt_cache_options`. Every prompt is cached, for as long as there is room."""

    mode: str = ""
    ttl: str = ""
    comparison_response_id: str = ""
    prewarm: Annotated[bool, refused("ask for one token, which caches the prompt", False)] = False


class ReplyRequest(Sampling):
    """The fields that both endpoints have. Each writes the rest in its own way, and gives it in chat's."""

    stream: bool = False
    top_logprobs: int | None = Field(None, ge=0, le=20)
    tools: list[Json] = Field([])
    tool_choice: Any = "auto"
    parallel_tool_calls: bool = True
    trust_tags: bool | None = None

    # DashScope's, vLLM's and SGLang-Omni's.
    enable_thinking: bool | None = None
    chat_template_kwargs: _Template = _Template()
    use_audio_in_video: bool | None = None
    mm_processor_kwargs: _Processor = _Processor()
    media_io_kwargs: _MediaReading = _MediaReading()

    store: Annotated[bool, refused("nothing is stored here; leave it out, and keep the reply yourself", False)] = False
    moderation: Annotated[Any, refused("this server has no moderation model; check the text yourself")] = None

    # These never change a reply.
    model: str = ""
    user: str = ""
    safety_identifier: str = ""
    metadata: dict[str, str] = Field({})
    service_tier: str = ""
    prompt_cache_key: str = ""
    prompt_cache_retention: str = ""
    prompt_cache_options: _CacheOptions = _CacheOptions()

    def reasoning_wish(self, effort_param: str, effort: Effort | None) -> tuple[str, bool] | None:
        """The field that says whether the model must reason, and what it says."""
        spellings = {
            "chat_template_kwargs.enable_thinking": self.chat_template_kwargs.enable_thinking,
            "enable_thinking": self.enable_thinking,
            effort_param: None if effort is None else effort not in ("none", "minimal"),
        }
        agreed(spellings)
        return next(((param, wanted) for param, wanted in spellings.items() if wanted is not None), None)

    def prompt_turns(self, turns: list[Turn], verbosity: Verbosity) -> list[Turn]:
        """The turns with what the other fields add to them."""
        if sizes := self.mm_processor_kwargs.given("min_pixels", "max_pixels"):
            turns = [Turn(param, _sized(message, sizes)) for param, message in paced(turns)]
        if not (advice := _LENGTH_ADVICE.get(verbosity)):
            return turns
        match turns:
            case [Turn(param, {"role": "system" | "developer", "content": str(text)} as first), *rest]:
                return [Turn(param, first | {"content": f"{text}\n\n{advice}"}), *rest]
        return [Turn("verbosity", {"role": "system", "content": advice}), *turns]

    def shared_options(self) -> Json:
        options = self.given(*Sampling.model_fields, "trust_tags", "enable_thinking")
        return options | self.chat_template_kwargs.given("enable_thinking") | self._video_options()

    def tool_options(self, tools: list[Json], choice: object) -> Json:
        """`tools` and `choice` are in chat's form."""
        if isinstance(choice, dict) and choice.get("type") == "allowed_tools":
            tools, choice = _allowed(tools, choice.get("allowed_tools"))
        return {"tools": tools or None, "tool_choice": choice, "parallel_tool_calls": self.parallel_tool_calls}

    def _video_options(self) -> Json:
        processor, reading = self.mm_processor_kwargs, self.media_io_kwargs.video
        sound = {
            "use_audio_in_video": self.use_audio_in_video,
            "mm_processor_kwargs.use_audio_in_video": processor.use_audio_in_video,
        }
        rates = {
            "media_io_kwargs.video.fps": reading.fps if reading.fps > 0 else None,
            "mm_processor_kwargs.fps": processor.fps,
        }
        most = None if reading.num_frames == -1 else reading.num_frames
        options = {"use_audio_in_video": agreed(sound), "fps": agreed(rates), "max_frames": most}
        return {name: value for name, value in options.items() if value is not None}


def _sized(message: Json, sizes: Json) -> Json:
    """vLLM's clients give one range of sizes for all images and videos."""

    def sized(part: Any) -> Any:
        is_seen = isinstance(part, dict) and any(key.startswith(("image", "video")) for key in part)
        return sizes | part if is_seen else part

    content = message.get("content")
    return message | {"content": list(map(sized, paced(content)))} if isinstance(content, list) else message


def _allowed(tools: list[Json], allowed: object) -> tuple[list[Json], str]:
    """The tools that an `allowed_tools` choice leaves, and the choice among them."""
    match allowed:
        case {"mode": "auto" | "required" as mode, "tools": list(named)}:
            known = {_name(tool): tool for tool in tools}
            if any(_name(tool) is None or _name(tool) not in known for tool in named):
                raise invalid("tool_choice", "it may allow only functions that are in tools")
            return list({_name(tool): known[_name(tool)] for tool in named}.values()), mode
    raise invalid("tool_choice", 'allowed_tools needs a mode, "auto" or "required", and a list of tools')


def _name(tool: object) -> str | None:
    match tool:
        case {"function": {"name": str(name)}} | {"name": str(name)}:
            return name
    return None
