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
DRAIN_SECONDS = 60

_ABOVE_ZERO = Rule("above 0", lambda value: isinstance(value, int | float) and value > 0)
_LIST = Rule("a list of strings, none of them empty", lambda v: not isinstance(v, str) and all(v), shows_value=False)
_Count = Annotated[int, _ABOVE_ZERO]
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
    media_urls: bool = True
    vllm_audio_chunks: bool = False
    max_requests: _Count = 512  # in progress, WebSockets included
    max_calls: _Count = 64  # on /v1/realtime; each holds its history's media
    max_body_bytes: _Count = 128 << 20
    max_held_bytes: _Count = 2 << 30  # of the bodies of all requests in progress
    max_media_bytes: _Count = 1 << 30  # of one request's files, fetched ones included
    max_audio_seconds: _Seconds = 1800.0  # of one reply
    decode_threads: _Count = 4  # for each of the two kinds of request in `Service.stream`
    transcription_threads: _Count = 16
    client_timeout: _Seconds = 300.0  # to send a body, or to take the next piece of a reply
    fetch_timeout: _Seconds = 60.0  # for all of a request's URLs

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
