"""Arguments that several commands share. One that is not given is left out, so that the Python default holds."""

from __future__ import annotations

import argparse
import json
import os
import re
import sys
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, get_args, get_type_hints

from runtime.cli import stdin
from runtime.errors import InputError
from runtime.inputs.messages import check_tools
from runtime.keywords import SpeakOptions
from runtime.types import audio_format_of

if TYPE_CHECKING:
    from runtime.omni import Omni

DEFAULT_MODEL = "Qwen/Qwen3-Omni-30B-A3B-Instruct"

_CAPACITY = ("max_context", "max_streams", "max_waiting", "cache_tokens", "host_cache_bytes")
_LOADING = ("revision", "device", "dtype", "kernels", "enable_vision", *_CAPACITY)
WEIGHT_OPTIONS = ("quantize", "quantize_talker", "quantize_head", "adapter", "tokenizer")
MEDIA_OPTIONS = ("use_audio_in_video", "fps", "frame_sampling", "image_max_tokens", "video_max_tokens")
PROMPT_OPTIONS = (*MEDIA_OPTIONS, "enable_thinking", "trust_tags")


class Once(argparse.Action):
    """A flag that one might expect to add up. argparse would keep its last value and drop the others."""

    def __call__(
        self, parser: argparse.ArgumentParser, namespace: argparse.Namespace, value: object, flag: str | None = None
    ) -> None:
        if getattr(namespace, self.dest) is not self.default:
            raise argparse.ArgumentError(self, "may be given only once")
        setattr(namespace, self.dest, value)


def given(arguments: argparse.Namespace, names: Iterable[str]) -> dict[str, Any]:
    return {name: value for name in names if (value := getattr(arguments, name)) is not None}


def add_options(group: argparse._ActionsContainer, options: type, *, besides: Iterable[str] = ()) -> None:
    """A flag for each option in a class of `runtime.keywords`, with its type and help."""
    for name, hint in get_type_hints(options, include_extras=True).items():
        if name in besides:
            continue
        annotation, _, meaning = get_args(hint)
        kinds, flag = get_args(annotation), f"--{name.replace('_', '-')}"
        if bool in kinds:
            group.add_argument(flag, action=argparse.BooleanOptionalAction, help=meaning)
        elif Sequence[int] in kinds:
            group.add_argument(flag, action="append", type=int, metavar="N", help=meaning)
        elif str in kinds:
            group.add_argument(
                flag, action="append" if Sequence[str] in kinds else "store", metavar="TEXT", help=meaning
            )
        else:
            group.add_argument(flag, type=kinds[0], metavar="N", help=meaning)


def add_model(parser: argparse.ArgumentParser, *, weights: bool = True) -> None:
    group = parser.add_argument_group("model")
    group.add_argument("--model", default=DEFAULT_MODEL, help="hub id, folder, random:tiny or random:30b (%(default)s)")
    group.add_argument("--revision", help="branch or commit on the hub")
    group.add_argument("--tokenizer", metavar="NAME", help="take the tokenizer and chat template from this model")
    group.add_argument("--max-context", type=int, metavar="TOKENS", help="of one request, prompt and reply together")
    if weights:
        group.add_argument("--device", help="cuda, cuda:N or cpu (a GPU if there is one)")
        group.add_argument("--dtype", choices=("auto", "bfloat16", "float32"))
        group.add_argument("--kernels", choices=("auto", "triton", "torch"))
        group.add_argument(
            "--enable-vision", action=argparse.BooleanOptionalAction, help="load the vision encoder (yes)"
        )
        kinds = ("fp8", "int8", "int4")
        group.add_argument("--quantize", choices=kinds, help="round the Thinker's layers while loading")
        group.add_argument("--quantize-talker", choices=kinds, help="likewise the Talker's experts")
        group.add_argument("--quantize-head", choices=("fp8", "int8"), help="likewise the Thinker's output head")
        group.add_argument("--adapter", action=Once, metavar="NAME", help="hub id or folder of a LoRA adapter to merge")
        group.add_argument("--max-streams", type=int, metavar="N", help="requests that run at once")
        group.add_argument("--max-waiting", type=int, metavar="N", help="requests that may queue")
        group.add_argument("--cache-tokens", type=int, metavar="TOKENS", help="size of the cache (what memory allows)")
        group.add_argument("--host-cache-bytes", type=int, metavar="N", help="of the cache's second tier; 0 for none")


def load_model(arguments: argparse.Namespace, **defaults: Any) -> Omni:
    """`defaults` are the command's own arguments for `Omni.from_pretrained`."""
    from runtime.omni import Omni

    omni = Omni.from_pretrained(arguments.model, **defaults | given(arguments, _LOADING + WEIGHT_OPTIONS))
    if sys.stderr.isatty():  # as with the progress bar
        print(omni.startup, file=sys.stderr)
    return omni


def add_prompt(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("text", nargs="?", help="follows the media; - reads standard input")
    group = parser.add_argument_group("prompt", "Media may repeat, and keep their order.")
    for kind in ("audio", "image", "video"):
        group.add_argument(
            f"--{kind}",
            action="append",
            dest="media",
            default=[],
            type=partial(medium, kind),
            metavar="FILE",
            help="path or URL",
        )
    group.add_argument("--system", action=Once, metavar="TEXT", help="system prompt")
    group.add_argument("--tools", action=Once, type=_tools, metavar="FILE", help="a JSON list in OpenAI's form")
    add_prompt_options(group)


def add_prompt_options(group: argparse._ActionsContainer) -> None:
    group.add_argument("--enable-thinking", action=argparse.BooleanOptionalAction, help="goes to the chat template")
    group.add_argument("--trust-tags", action="store_true", default=None, help="the text may spell tool and think tags")
    group.add_argument("--use-audio-in-video", action=argparse.BooleanOptionalAction, help="hear soundtracks (yes)")
    group.add_argument("--fps", type=float, help="video frames taken a second")
    group.add_argument("--frame-sampling", choices=("qwen", "vllm"))
    group.add_argument("--image-max-tokens", type=int, metavar="N", help="of each image")
    group.add_argument("--video-max-tokens", type=int, metavar="N", help="of each pair of frames")


def add_response_format(group: argparse._ActionsContainer) -> None:
    group.add_argument(
        "--response-format",
        action=Once,
        type=_response_format,
        metavar="FILE",
        help="a JSON schema for the answer, or json_object for any object",
    )


def _response_format(location: str) -> dict[str, Any]:
    if location in ("text", "json_object"):
        return {"type": location}
    return {"type": "json_schema", "json_schema": {"schema": json_file(location)}}


def _tools(location: str) -> object:
    return json_file(location, check_tools)


def json_file(location: str, check: Callable[[Any], object] = lambda value: value) -> object:
    try:
        return check(json.loads(Path(location).read_bytes()))
    except UnicodeDecodeError:
        raise argparse.ArgumentTypeError(f"{location} is not UTF-8 or UTF-16: save it as one of those") from None
    except (OSError, ValueError, RecursionError) as error:
        raise argparse.ArgumentTypeError(f"cannot read {location}: {error}") from None


def medium(kind: str, location: str) -> dict[str, Any]:
    return {"type": kind, kind: existing(location)}


def opening_messages(arguments: argparse.Namespace) -> list[dict[str, Any]]:
    return [{"role": "system", "content": arguments.system}] if arguments.system else []


def user_message(media: list[dict[str, Any]], text: str | None) -> dict[str, Any]:
    if not media:
        return {"role": "user", "content": text or ""}
    return {"role": "user", "content": media + ([{"type": "text", "text": text}] if text else [])}


def text_of(arguments: argparse.Namespace) -> str | None:
    return stdin.whole() if arguments.text == "-" else arguments.text


def add_speech(parser: argparse.ArgumentParser, *, out: str | None) -> None:
    group = parser.add_argument_group("speech")
    shown = out or "no speech without it"
    group.add_argument(
        "--out", action=Once, type=_audio_file, default=out, metavar="FILE", help=f"in its suffix's format ({shown})"
    )
    group.add_argument("--voice", action=Once, help="ethan, chelsie or aiden (ethan)")
    add_options(group, SpeakOptions, besides=["voice"])


# The model takes a while to load, so a mistyped path is caught first.
def existing(location: str) -> str:
    if not (re.match(r"\w+://|data:", location) or os.path.exists(os.path.expanduser(location))):  # noqa: PTH110, PTH111 (they never raise)
        raise argparse.ArgumentTypeError(f"no such file: {location}")
    return location


def _audio_file(location: str) -> Path:
    try:
        audio_format_of(location)
    except InputError as error:
        raise argparse.ArgumentTypeError(str(error)) from None
    return writable(location)


def writable(location: str) -> Path:
    path = Path(location)
    if path.is_dir() or not os.access(path if path.exists() else path.parent, os.W_OK):
        raise argparse.ArgumentTypeError(f"cannot write {location}")
    return path
