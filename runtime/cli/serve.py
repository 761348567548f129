"""Serve OpenAI's API over HTTP. Keys come from OMNI_API_KEY."""

from __future__ import annotations

import argparse
from dataclasses import fields

from runtime.cli import arguments as shared
from runtime.server.settings import DRAIN_SECONDS, Settings

_LISTS = {
    "allowed_hosts": ("--allow-host", "NAME", "a name to answer to with no key, besides localhost"),
    "allowed_origins": ("--allow-origin", "ORIGIN", "web pages that may call, such as https://example.com"),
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
    "decode_threads": "for videos and URLs, and as many for other requests",
    "transcription_threads": "recordings that are transcribed at once",
    "client_timeout": "seconds to send a body, or to take the next piece of a reply",
    "fetch_timeout": "seconds for all of a request's URLs",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--host", default="127.0.0.1", help="any but loopback needs a key (%(default)s)")
    parser.add_argument("--port", type=int, default=8000, help="0 takes a free one (%(default)s)")
    parser.add_argument("--model-name", metavar="NAME", help="as clients see it (that of --model)")
    parser.add_argument(
        "--drain-seconds", type=int, default=DRAIN_SECONDS, metavar="N", help="after SIGTERM (%(default)s)"
    )
    parser.add_argument("--vllm-audio-chunks", action="store_true", help="stream chat audio as vLLM-Omni does")
    parts = parser.add_mutually_exclusive_group()
    parts.add_argument("--text-only", dest="enable_audio_output", action="store_const", const=False, help="no speech")
    parts.add_argument("--speech-only", action="store_true", help="load only what /v1/audio/speech needs")
    access = parser.add_argument_group("access", "Each --allow option may repeat.")
    access.add_argument("--no-api-key", action="store_true", help="let anyone who can reach --host use it")
    access.add_argument("--no-media-urls", dest="media_urls", action="store_false", help="fetch nothing")
    for name, (flag, metavar, meaning) in _LISTS.items():
        access.add_argument(flag, dest=name, action="append", metavar=metavar, help=meaning)
    limits = parser.add_argument_group("limits")
    for name, meaning in _LIMITS.items():
        default = getattr(Settings, name)
        limits.add_argument(
            f"--{name.replace('_', '-')}", type=type(default), metavar="N", help=f"{meaning} ({default:,})"
        )
    shared.add_model(parser)


def run(arguments: argparse.Namespace) -> None:
    if not 0 <= arguments.port < 1 << 16:
        raise ValueError(f"--port must be from 0 to 65535, not {arguments.port}")
    chosen = shared.given(arguments, (field.name for field in fields(Settings) if field.name in arguments))
    settings = Settings.serving(arguments.model, **chosen)
    try:
        from runtime.server.startup import bind, serve
    except ModuleNotFoundError as error:
        raise OSError(f"{error}: install the server extra, with pip install '.[server]' in a checkout") from None

    with (
        bind(arguments.host, arguments.port, settings, unprotected=arguments.no_api_key) as listener,
        shared.load_model(arguments, **shared.given(arguments, ("enable_audio_output", "speech_only"))) as omni,
    ):
        serve(omni, settings, listener, arguments.drain_seconds)
