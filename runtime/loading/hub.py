"""The arguments of transformers' `from_pretrained` that are about fetching and reading a checkpoint."""

from __future__ import annotations

import os
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from typing import Any, TypedDict


class HubOptions(TypedDict, total=False):
    """The first four are `HubAccess`. The others are taken so that a script for transformers runs as it is."""

    token: str | bool | None
    cache_dir: str | os.PathLike[str] | None
    local_files_only: bool
    force_download: bool
    # No code or pickle is ever run, weights always go to the device piece by piece, and downloads always resume.
    trust_remote_code: bool | None
    low_cpu_mem_usage: bool | None
    resume_download: bool | None
    weights_only: bool
    # These are refused if they ask for anything.
    use_safetensors: bool | None
    subfolder: str
    proxies: None
    max_memory: None
    quantization_config: None
    load_in_4bit: bool
    load_in_8bit: bool


# What to use in place of each of these, if it asks for anything.
_INSTEAD = {
    "subfolder": "download the checkpoint, and name that folder",
    "proxies": "set HTTPS_PROXY",
    "max_memory": "use max_context and cache_tokens",
    "quantization_config": "use quantize",
    "load_in_4bit": "use quantize='int4'",
    "load_in_8bit": "use quantize='int8'",
}


@dataclass(frozen=True)
class HubAccess:
    """How files are fetched from the hub. Each field is an argument of its `snapshot_download`."""

    token: str | bool | None = field(default=None, repr=False)
    cache_dir: str | os.PathLike[str] | None = None
    local_files_only: bool = False
    force_download: bool = False


DEFAULT_ACCESS = HubAccess()


def hub_access(given: Mapping[str, Any]) -> HubAccess:
    """From HubOptions. Raises ValueError for one that cannot be honoured, and TypeError for any other name."""
    for name, value in given.items():
        if name not in HubOptions.__annotations__:
            raise TypeError(f"from_pretrained() got an unexpected keyword argument {name!r}")
        if value and name in _INSTEAD:
            raise ValueError(f"{name} is not supported: {_INSTEAD[name]}")
    if given.get("use_safetensors") is False:
        raise ValueError("use_safetensors=False is not supported: save the checkpoint again as safetensors")
    return HubAccess(**{each.name: given[each.name] for each in fields(HubAccess) if each.name in given})
