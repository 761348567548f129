"""Serve OpenAI's API over HTTP. Keys come from OMNI_API_KEY."""

from __future__ import annotations

import argparse
import inspect
import warnings
from dataclasses import fields
from pathlib import Path
from typing import TYPE_CHECKING, Any

from runtime.cli import arguments as shared
from runtime.cli.vllm_flags import refuse_vllm_flags
from runtime.server.logs import start_logging
from runtime.server.settings import LOG_FORMATS, LOG_LEVELS, Settings

if TYPE_CHECKING:
    from runtime.server.config_file import Arguments

_LISTS = {
    "allowed_hosts": ("--allow-host", "NAME", "a name to answer to with no key, besides localhost"),
    "allowed_origins": ("--allow-origin", "ORIGIN", "web pages that may call, such as https://example.com"),
}
_MEDIA_LISTS = {
    "media_folders": ("--allow-media-folder", "FOLDER", "requests may read the files in it"),
    "media_networks": ("--allow-media-network", "CIDR", "private addresses that media may be fetched from"),
}
_LIMITS = {
    "max_requests": "in progress at once",
    "max_calls": "on /v1/realtime at once",
    "max_body_bytes": "of one request",
    "max_held_bytes": "of the bodies of all requests in progress",
    "max_media_bytes": "of one request's files, fetched ones included",
    "max_audio_seconds": "of one reply",
    "decode_threads": "for each kind of request: sound, pictures, and videos or URLs",
    "transcription_threads": "recordings that are transcribed at once",
    "client_timeout": "seconds to send a body, or to take the next piece of a reply",
    "fetch_timeout": "seconds for all of a request's URLs",
    "drain_seconds": "for requests and replies to end after SIGTERM",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("named_model", nargs="?", metavar="MODEL", help="the same as --model")
    parser.add_argument(
        "--config", action=shared.Once, type=Path, metavar="FILE", help="YAML, as for Ray Serve; flags outrank it"
    )
    parser.add_argument("--host", help="any but loopback needs a key (127.0.0.1)")
    parser.add_argument("--port", type=int, help="0 takes a free one (8000)")
    parser.add_argument("--model-name", metavar="NAME", help="as clients see it (that of the model)")
    parser.add_argument("--log-level", type=str.lower, choices=LOG_LEVELS, help=f"({Settings.log_level})")
    parser.add_argument("--log-format", choices=LOG_FORMATS, help=f"({Settings.log_format})")
    parser.add_argument(
        "--vllm-audio-chunks", action="store_true", default=None, help="stream chat audio as vLLM-Omni does"
    )
    parts = parser.add_mutually_exclusive_group()
    parts.add_argument("--text-only", dest="enable_audio_output", action="store_const", const=False, help="no speech")
    parts.add_argument("--speech-only", action="store_true", default=None, help="load only what /v1/audio/speech needs")
    access = parser.add_argument_group("access", "Each --allow option may repeat.")
    access.add_argument("--no-api-key", action="store_true", help="let anyone who can reach --host use it")
    _add_lists(access, _LISTS)
    add_media_access(access)
    limits = parser.add_argument_group("limits")
    for name, meaning in _LIMITS.items():
        default = getattr(Settings, name)
        limits.add_argument(
            f"--{name.replace('_', '-')}", type=type(default), metavar="N", help=f"{meaning} ({default:,})"
        )
    shared.add_model(parser)
    refuse_vllm_flags(parser)


def add_media_access(group: argparse._ActionsContainer) -> None:
    group.add_argument("--no-media-urls", dest="media_urls", action="store_false", default=None, help="fetch nothing")
    _add_lists(group, _MEDIA_LISTS)


def _add_lists(group: argparse._ActionsContainer, lists: dict[str, tuple[str, str, str]]) -> None:
    for name, (flag, metavar, meaning) in lists.items():
        group.add_argument(flag, dest=name, action="append", metavar=metavar, help=meaning)


def run(arguments: argparse.Namespace) -> None:
    try:
        from runtime.server.config_file import ConfigFile
        from runtime.server.startup import bind, serve
    except ModuleNotFoundError as error:
        raise OSError(f"{error}: install the server extra, with pip install '.[server]' in a checkout") from None

    config = ConfigFile.read(arguments.config) if arguments.config else ConfigFile.serving(arguments.model)
    filed, address = config.arguments, config.http_options.model_copy(update=shared.given(arguments, ("host", "port")))
    if not 0 <= address.port < 1 << 16:
        raise ValueError(f"--port must be from 0 to 65535, not {address.port}")
    arguments.model = _model(arguments, filed)
    chosen = shared.given(arguments, (field.name for field in fields(Settings) if field.name in arguments))
    settings = Settings.serving(arguments.model, **filed.settings | chosen)
    loading = _loading(filed) | shared.given(arguments, ("enable_audio_output", "speech_only"))
    with bind(address.host, address.port, settings, unprotected=arguments.no_api_key or filed.no_api_key) as listener:
        start_logging(settings)
        if filed.replicas > 1:
            warnings.warn(f"this is one replica, not {filed.replicas}: `serve run` starts them all", stacklevel=1)
        with shared.load_model(arguments, **loading) as omni:
            serve(omni, settings, listener)


def _model(arguments: argparse.Namespace, filed: Arguments) -> str:
    flagged = None if arguments.model is shared.DEFAULT_MODEL else arguments.model
    if flagged and arguments.named_model not in (None, flagged):
        raise ValueError(f"two models are named: {arguments.named_model} and {flagged}")
    return arguments.named_model or flagged or filed.model


def _loading(filed: Arguments) -> dict[str, Any]:
    from runtime.omni import Omni

    parameters = inspect.signature(Omni.from_pretrained).parameters
    names = [name for name, parameter in parameters.items() if parameter.kind == parameter.KEYWORD_ONLY]
    if unknown := sorted(filed.loading.keys() - names):
        raise ValueError(f"loading: {unknown[0]} is not one of {', '.join(names)}")
    return ({} if filed.gpus else {"device": "cpu"}) | filed.loading
