"""What is served and how, as a YAML file has it. `omni serve --config` and Ray Serve read the same one."""

from __future__ import annotations

from dataclasses import fields
from pathlib import Path
from typing import Any

import yaml
from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_validator

from runtime.server.settings import KEY_VARIABLE, Settings


class Arguments(BaseModel):
    """An application's `args` in a Serve config, or on the command line of `serve run`."""

    model_config = ConfigDict(extra="forbid", hide_input_in_errors=True)

    model: str
    replicas: int = Field(1, ge=1)
    gpus: int = Field(1, ge=0, le=1)  # of each replica
    cpus: float = 4
    no_api_key: bool = False
    loading: dict[str, Any] = Field({})  # for `Omni.from_pretrained`
    settings: dict[str, Any] = Field({})

    @field_validator("settings")
    @classmethod
    def _known(cls, settings: dict[str, Any]) -> dict[str, Any]:
        if "api_keys" in settings:
            raise ValueError(f"keys come from {KEY_VARIABLE}, not from a file")
        names = [field.name for field in fields(Settings) if field.name != "api_keys"]
        if unknown := sorted(settings.keys() - names):
            raise ValueError(f"{unknown[0]} is not one of {', '.join(names)}")
        return settings


class _Address(BaseModel):
    """The part of Ray's `http_options` that one process can honour."""

    model_config = ConfigDict(extra="forbid")

    host: str = "127.0.0.1"
    port: int = 8000


class _Application(BaseModel):
    """An entry of `applications`. Its other fields are Ray's own."""

    args: Arguments


class ConfigFile(BaseModel):
    """A Serve config with one application. Its other fields are Ray's own."""

    http_options: _Address = _Address()
    applications: list[_Application] = Field(min_length=1, max_length=1)

    @property
    def arguments(self) -> Arguments:
        return self.applications[0].args

    @classmethod
    def serving(cls, model: str) -> ConfigFile:
        """All the defaults."""
        return cls.model_validate({"applications": [{"args": {"model": model}}]})

    @classmethod
    def read(cls, path: Path) -> ConfigFile:
        """Raises ValueError, naming the field."""
        try:
            with path.open("rb") as file:
                return cls.model_validate(yaml.safe_load(file))
        except (OSError, yaml.YAMLError) as error:
            raise ValueError(f"cannot read {path}: {error}") from None
        except ValidationError as error:
            first = error.errors()[0]
            place = ".".join(map(str, first["loc"])) or "the file"
            raise ValueError(f"{path}: {place}: {first['msg'].removeprefix('Value error, ')}") from None
