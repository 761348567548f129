"""Finding a checkpoint, and what its safetensors shards hold, before they are downloaded."""

from __future__ import annotations

import json
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from pathlib import Path

from huggingface_hub import parse_safetensors_file_metadata, snapshot_download
from safetensors import safe_open

from runtime.loading import formats
from runtime.loading.formats import Entry, Stored
from runtime.models.config import CheckpointError, Config, Json

SPEECH_PREFIXES = ("talker.", "code2wav.")
# All that speaking given text does without.
THINKING_PREFIXES = tuple(
    f"thinker.{part}." for part in ("audio_tower", "visual", "model.layers", "model.norm", "lm_head")
)
_INDEX = "model.safetensors.index.json"


def locate(name: str, revision: str | None = None, *, shards: Iterable[str] = ()) -> Path:
    """The folder of a local or hub checkpoint. Of its weights, only the `shards` are downloaded."""
    if (folder := Path(name).expanduser()).is_dir():
        return folder
    try:
        return Path(snapshot_download(name, revision=revision, allow_patterns=["*.json", "*.txt", "*.jinja", *shards]))
    except Exception as error:  # noqa: BLE001 (network errors are of whichever HTTP client the hub's version uses)
        raise CheckpointError(f"{name!r} is not a folder, and the hub did not give it: {error}") from None


def read_json(path: Path) -> Json:
    """Empty if there is no such file."""
    try:
        return dict(json.loads(path.read_bytes())) if path.exists() else {}
    except (TypeError, ValueError) as error:
        raise CheckpointError(f"{path} is not a valid JSON object: {error}") from None


def read_config(folder: Path) -> Config:
    model = read_json(folder / "config.json")
    if model.get("model_type") != "qwen3_omni_moe":
        raise CheckpointError(f"{folder} has no config.json of model_type qwen3_omni_moe")
    processor = read_json(folder / "preprocessor_config.json")
    return Config.from_json(model, processor, read_json(folder / "generation_config.json"))


class Checkpoint:
    """The tensors of the checkpoint that `locate` found in `folder`, but for those whose names start with `skip`."""

    def __init__(self, name: str, folder: Path, settings: Json, skip: tuple[str, ...]) -> None:
        formats.check_settings(settings)
        self.name, self.folder, self.settings, self.skip = name, folder, settings, skip
        # The hub's cache names a folder for its commit, which keeps the shards to it if the branch moves.
        self._commit = None if Path(name).expanduser().is_dir() else folder.name
        self._described: dict[str, Stored] = {}

    @cached_property
    def shards(self) -> list[str]:
        places = read_json(self.folder / _INDEX).get("weight_map") or {"": "model.safetensors"}
        return sorted({shard for name, shard in places.items() if not name.startswith(self.skip)})

    @cached_property
    def entries(self) -> dict[str, Entry]:
        """In the order that they lie in the shards."""
        with ThreadPoolExecutor(8) as pool:
            headers = list(pool.map(self._header, self.shards))
        return {name: entry for header in headers for name, entry in header.items() if not name.startswith(self.skip)}

    def _header(self, shard: str) -> dict[str, Entry]:
        try:
            if self._commit and not (self.folder / shard).exists():
                remote = parse_safetensors_file_metadata(self.name, shard, revision=self._commit).tensors
                in_order = sorted(remote.items(), key=lambda item: item[1].data_offsets)
                return {name: Entry(shard, tensor.dtype, tuple(tensor.shape)) for name, tensor in in_order}
            with safe_open(self.folder / shard, "pt") as tensors:
                slices = ((name, tensors.get_slice(name)) for name in tensors.offset_keys())
                return {name: Entry(shard, tensor.get_dtype(), tuple(tensor.get_shape())) for name, tensor in slices}
        except Exception as error:  # noqa: BLE001 (as in `locate`)
            raise CheckpointError(f"cannot read {shard} of {self.name}: {error}") from None

    def describe(self, name: str, shape: tuple[int, ...]) -> Stored:
        if name not in self._described:
            self._described[name] = formats.describe(name, shape, self.entries, self.settings)
        return self._described[name]

    def match(self, shapes: dict[str, tuple[int, ...]]) -> dict[str, Stored]:
        """How each of a model's weights is stored, in the shards' order. Every name and shape is checked."""
        stored, entries = {name: self.describe(name, shape) for name, shape in shapes.items()}, self.entries
        wanted = {part: shape for weight in stored.values() for part, shape in weight.parts.items()}
        refuse("the checkpoint lacks", wanted.keys() - entries.keys())
        refuse("the checkpoint has unexpected", entries.keys() - wanted.keys())
        misshapen = (name for name, entry in entries.items() if entry.shape != wanted[name])
        refuse(
            "the checkpoint has misshapen",
            (f"{name} {list(entries[name].shape)}, expected {list(wanted[name])}" for name in misshapen),
        )
        places = {name: place for place, name in enumerate(entries)}
        return dict(sorted(stored.items(), key=lambda item: places[next(iter(item[1].parts))]))

    def download(self) -> None:
        if not all((self.folder / shard).exists() for shard in self.shards):
            locate(self.name, self._commit, shards=self.shards)


def refuse(fault: str, tensors: Iterable[str]) -> None:
    if names := sorted(tensors):
        more = f" and {len(names) - 5} more" if len(names) > 5 else ""
        raise CheckpointError(f"{fault} tensors: {'; '.join(names[:5])}{more}")
