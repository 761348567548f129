"""What an operator may choose. The defaults suit a server on loopback."""

from __future__ import annotations

import ipaddress
import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any, Self

from runtime import Rule, check_fields

KEY_VARIABLE = "OMNI_API_KEY"
LOG_LEVELS = ("debug", "info", "warning", "error")
LOG_FORMATS = ("text", "json")


def _are_strings(value: object) -> bool:
    return isinstance(value, list | tuple) and all(isinstance(item, str) and item for item in value)


def _one_of(choices: Sequence[str]) -> Rule:
    return Rule(f"one of {', '.join(choices)}", lambda value: value in choices)


_ABOVE_ZERO = Rule("above 0", lambda value: isinstance(value, int | float) and value > 0)
_LIST = Rule("a list of strings, none of them empty", _are_strings, shows_value=False)
_Switch = Annotated[bool, Rule("true or false", lambda value: isinstance(value, bool))]
_Count = Annotated[int, Rule("a whole number above 0", lambda value: isinstance(value, int) and value > 0)]
_Seconds = Annotated[float, _ABOVE_ZERO]
_Strings = Annotated[Sequence[str], _LIST]


@dataclass(frozen=True)
class Settings:
    """The server's access rules and limits. A bad value raises ValueError."""

    model_name: str = "qwen3-omni"
    api_keys: _Strings = field(default=(), repr=False)
    allowed_hosts: _Strings = ()  # names that a server with no key answers to, besides localhost
    allowed_origins: _Strings = ()  # of web pages, besides the server's own
    media_folders: _Strings = ()
    media_networks: _Strings = ()  # private ones that media may be fetched from
    media_urls: _Switch = True
    vllm_audio_chunks: _Switch = False
    max_requests: _Count = 512  # in progress, WebSockets included
    max_calls: _Count = 64  # on /v1/realtime; each holds its history's media
    max_body_bytes: _Count = 128 << 20
    max_held_bytes: _Count = 2 << 30  # of the bodies of all requests in progress
    max_media_bytes: _Count = 1 << 30  # of one request's files, fetched ones included
    max_audio_seconds: _Seconds = 1800.0  # of one reply
    decode_threads: _Count = 4  # for each kind of request: sound, pictures, and videos or URLs
    transcription_threads: _Count = 16
    client_timeout: _Seconds = 300.0  # to send a body, or to take the next piece of a reply
    fetch_timeout: _Seconds = 60.0  # for all of a request's URLs
    drain_seconds: Annotated[int, Rule("a whole number from 0", lambda n: isinstance(n, int) and n >= 0)] = 60
    log_level: Annotated[str, _one_of(LOG_LEVELS)] = "info"
    log_format: Annotated[str, _one_of(LOG_FORMATS)] = "text"

    def __post_init__(self) -> None:
        check_fields(self, ValueError)
        for network in self.media_networks:
            ipaddress.ip_network(network)
        for folder in self.media_folders:
            if not Path(folder).is_dir():
                raise ValueError(f"the media folder {folder} does not exist")

    @classmethod
    def serving(cls, model: str, **chosen: Any) -> Self:
        """Keys come from the environment, since other users can read a process's arguments."""
        keys = os.environ.get(KEY_VARIABLE, "").replace(",", " ").split()
        chosen.setdefault("model_name", model)
        return cls(api_keys=keys, **chosen)
