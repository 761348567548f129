"""Finding a checkpoint, and what its safetensors shards hold, before they are downloaded."""

from __future__ import annotations

import json
import re
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cached_property
from pathlib import Path

from huggingface_hub import parse_safetensors_file_metadata, snapshot_download
from safetensors import safe_open

from runtime.loading import formats
from runtime.loading.formats import Entry, Stored
from runtime.loading.hub import DEFAULT_ACCESS, HubAccess
from runtime.models.config import CheckpointError, Config, Json

VISION_PREFIXES = ("thinker.visual.",)
SPEECH_PREFIXES = ("talker.", "code2wav.")
# All that speaking given text does without.
THINKING_PREFIXES = tuple(
    f"thinker.{part}." for part in ("audio_tower", "visual", "model.layers", "model.norm", "lm_head")
)
_INDEX = "model.safetensors.index.json"
# The ids that only the whole model's config holds, with their spellings and published values.
_OUTER_TOKENS = {
    "im_start": ("<|im_start|>", 151_644),
    "im_end": ("<|im_end|>", 151_645),
    "system": ("system", 8948),
    "user": ("user", 872),
    "assistant": ("assistant", 77_091),
    "tts_pad": ("<tts_pad>", 151_671),
    "tts_bos": ("<tts_text_bos>", 151_672),
    "tts_eos": ("<tts_text_eod>", 151_673),
}


def locate(
    name: str, revision: str | None = None, *, shards: Iterable[str] = (), hub: HubAccess = DEFAULT_ACCESS
) -> Path:
    """The folder of a local or hub checkpoint. Of its weights, only the `shards` are downloaded."""
    if (folder := Path(name).expanduser()).is_dir():
        return folder
    patterns = ["*.json", "*.txt", "*.jinja", *shards]
    try:
        return Path(snapshot_download(name, revision=revision, allow_patterns=patterns, **vars(hub)))
    except Exception as error:  # noqa: BLE001 (network errors are of whichever HTTP client the hub's version uses)
        raise CheckpointError(f"{name!r} is not a folder, and the hub did not give it: {error}") from None


def read_json(path: Path) -> Json:
    """Empty if there is no such file."""
    try:
        return dict(json.loads(path.read_bytes())) if path.exists() else {}
    except (TypeError, ValueError) as error:
        raise CheckpointError(f"{path} is not a valid JSON object: {error}") from None


def read_config(folder: Path, tokenizer_folder: Path | None = None) -> Config:
    model = read_json(folder / "config.json")
    if model.get("model_type") == "qwen3_omni_moe_thinker":
        model = _around_thinker(model, tokenizer_folder or folder)
    elif model.get("model_type") != "qwen3_omni_moe":
        raise CheckpointError(f"{folder} has no config.json of model_type qwen3_omni_moe or qwen3_omni_moe_thinker")
    if not model.get("quantization_config") and (modelopt := read_json(folder / "hf_quant_config.json")):
        model["quantization_config"] = {"quant_method": "modelopt"} | modelopt.get("quantization", {})
    return Config.from_json(model, _read_processor(folder), read_json(folder / "generation_config.json"))


def _around_thinker(thinker: Json, tokenizer_folder: Path) -> Json:
    """The config of a whole model that has this Thinker and no speech."""
    tokenizer = read_json(tokenizer_folder / "tokenizer.json")
    ids = tokenizer.get("model", {}).get("vocab", {})
    ids |= {token["content"]: token["id"] for token in tokenizer.get("added_tokens", ())}
    return {f"{name}_token_id": ids.get(*token) for name, token in _OUTER_TOKENS.items()} | {
        "thinker_config": thinker,
        "enable_audio_output": False,
        "quantization_config": thinker.get("quantization_config"),
    }


def _read_processor(folder: Path) -> Json:
    """transformers 5 saves a section for each medium, and prefers it to the hub's one flat file."""
    flat, sections = (read_json(folder / f"{name}_config.json") for name in ("preprocessor", "processor"))
    return {part: sections.get(part) or flat for part in ("feature_extractor", "image_processor")}


def published_name(name: str) -> str:
    """A Thinker that is saved alone lacks its prefix, and transformers 5.27 holds its parts one level down."""
    if name.startswith(SPEECH_PREFIXES):
        return name
    name = re.sub(r"^model\.(?=language_model\.|audio_tower\.|visual\.)", "", name.removeprefix("thinker."))
    return "thinker." + re.sub(r"^language_model\.", "model.", name)


class Checkpoint:
    """The tensors of the checkpoint that `locate` found in `folder`, but for those whose names start with `skip`.

    They go by their published names, whatever the shards call them.
    """

    def __init__(
        self, name: str, folder: Path, settings: Json, skip: tuple[str, ...], hub: HubAccess = DEFAULT_ACCESS
    ) -> None:
        self.name, self.folder, self.settings, self.skip = name, folder, settings, skip
        # The hub's cache names a folder for its commit, which keeps the shards to it if the branch moves.
        self._commit = None if Path(name).expanduser().is_dir() else folder.name
        self._hub = hub
        self._described: dict[str, Stored] = {}

    @cached_property
    def _index(self) -> dict[str, str]:
        """Each tensor's shard. Empty for a checkpoint of one file."""
        places = read_json(self.folder / _INDEX).get("weight_map") or {}
        return {published_name(name): shard for name, shard in places.items()}

    def lacks_speech(self) -> bool:
        """transformers' `disable_talker()` removes the tensors and leaves the config as it was."""
        with suppress(CheckpointError):  # a config is of use without weights, and loading them reports the fault
            return not any(name.startswith(SPEECH_PREFIXES) for name in self._index or self.entries)
        return False

    @cached_property
    def shards(self) -> list[str]:
        places = self._index or {"": "model.safetensors"}
        return sorted({shard for name, shard in places.items() if not name.startswith(self.skip)})

    @cached_property
    def entries(self) -> dict[str, Entry]:
        """In the order that they lie in the shards."""
        formats.check_settings(self.settings)
        with ThreadPoolExecutor(8) as pool:
            headers = list(pool.map(self._header, self.shards))
        named = ((published_name(entry.key), entry) for header in headers for entry in header)
        return {
            name: entry for name, entry in named if not (name.startswith(self.skip) or formats.is_for_activations(name))
        }

    def _to_fetch(self, shard: str) -> bool:
        if self._commit is None or self._hub.local_files_only:
            return False
        return self._hub.force_download or not (self.folder / shard).exists()

    def _header(self, shard: str) -> list[Entry]:
        try:
            if self._to_fetch(shard):
                remote = parse_safetensors_file_metadata(self.name, shard, revision=self._commit, token=self._hub.token)
                in_order = sorted(remote.tensors.items(), key=lambda item: item[1].data_offsets)
                return [Entry(shard, key, tensor.dtype, tuple(tensor.shape)) for key, tensor in in_order]
            with safe_open(self.folder / shard, "pt") as tensors:
                slices = ((name, tensors.get_slice(name)) for name in tensors.offset_keys())
                return [Entry(shard, key, tensor.get_dtype(), tuple(tensor.get_shape())) for key, tensor in slices]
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
        if any(map(self._to_fetch, self.shards)):
            locate(self.name, self._commit, shards=self.shards, hub=self._hub)


def refuse(fault: str, tensors: Iterable[str]) -> None:
    if names := sorted(tensors):
        more = f" and {len(names) - 5} more" if len(names) > 5 else ""
        raise CheckpointError(f"{fault} tensors: {'; '.join(names[:5])}{more}")
