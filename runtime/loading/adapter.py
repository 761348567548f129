"""A PEFT LoRA adapter, as changes to the checkpoint's tensors."""

from __future__ import annotations

import math
import re
from pathlib import Path
from typing import NamedTuple

from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from runtime.loading.checkpoint import read_json, refuse
from runtime.loading.formats import Upload
from runtime.models.config import CheckpointError, Config, DecoderConfig, Json

FILE = "adapter_model.safetensors"
_SETTINGS = "adapter_config.json"
_FACTOR = re.compile(r"(.*)\.lora_(A\.weight|embedding_A)")
# Other initialisations move part of the base weights into the adapter, which then needs that changed base.
_PLAIN_STARTS = (True, False, "gaussian", "eva", "orthogonal")


class Update(NamedTuple):
    """weight + scale * left @ right. With DoRA, each row is then given the length in `lengths`."""

    left: Tensor
    right: Tensor
    scale: float
    lengths: Tensor | None = None

    def fits(self, shape: tuple[int, ...]) -> bool:
        rows, rank = self.left.shape
        whole = self.lengths is None or self.lengths.numel() == rows
        return whole and rows == shape[0] and self.right.shape == (rank, math.prod(shape[1:]))

    def apply(self, weight: Tensor, upload: Upload) -> Tensor:
        merged = (
            weight.flatten(1).float().addmm(upload(self.left).float(), upload(self.right).float(), alpha=self.scale)
        )
        if self.lengths is not None:
            merged *= upload(self.lengths).view(-1, 1) / merged.norm(dim=1, keepdim=True)
        return merged


class Adapter:
    """A LoRA adapter, whose changes are merged into the weights as they load."""

    def __init__(self, folder: Path, config: Config) -> None:
        self._settings = settings = read_json(folder / _SETTINGS)
        _check(settings, folder)
        try:
            tensors = {_in_model(name): tensor for name, tensor in load_file(folder / FILE).items()}
        except (OSError, SafetensorError) as error:
            raise CheckpointError(f"cannot read {folder / FILE}: {error}") from None
        self.updates: dict[str, Update] = {}
        for found in filter(None, map(_FACTOR.fullmatch, list(tensors))):
            module, other = found[1], f"{found[1]}.lora_{found[2].replace('A', 'B')}"
            refuse("the adapter lacks", {other} - tensors.keys())
            a, b = tensors.pop(found[0]), tensors.pop(other)
            refuse("the adapter has misshapen", [found[0]] if min(a.ndim, b.ndim) < 2 or not len(a) else [])
            # PEFT wraps a module once for each of its parameters that it adapts.
            if (path := module.removesuffix(".base_layer")).endswith(".experts"):
                talker = config.speech and path.startswith("talker.") and config.speech.talker
                self._add_experts(path, a, b, talker or config.thinker)
            elif found[2] == "embedding_A":
                self.updates[f"{module}.weight"] = Update(a.T, b.T, self._scale(module, len(a)))
            else:
                lengths = tensors.pop(f"{module}.lora_magnitude_vector", None)
                self.updates[f"{module}.weight"] = Update(
                    b.flatten(1), a.flatten(1), self._scale(module, len(a)), lengths
                )
        # What was trained or saved whole: `modules_to_save`, biases, and the base of an adapted embedding.
        self.replacements = {name.replace(".base_layer.", "."): tensor for name, tensor in tensors.items()}

    def _add_experts(self, path: str, a: Tensor, b: Tensor, config: DecoderConfig) -> None:
        """An adapter of transformers 5's fused experts. Only its shapes tell which of their two tensors it is for."""
        parts = (
            ("gate", "up") if (len(b), a.shape[1]) == (2 * config.intermediate_size, config.hidden_size) else ("down",)
        )
        rank, rest = divmod(len(a), config.experts)
        refuse("the adapter has misshapen", [f"{path}.lora_A.weight"] if rest or b.shape[1] != len(a) else [])
        scale = self._scale(f"{path}.{'_'.join(parts)}_proj", rank)
        for expert, right in enumerate(a.split(rank)):
            for part, left in zip(parts, b[:, expert :: config.experts].chunk(len(parts)), strict=True):
                self.updates[f"{path}.{expert}.{part}_proj.weight"] = Update(left, right, scale)

    def _scale(self, module: str, rank: int) -> float:
        patterns = (self._settings.get("alpha_pattern") or {}).items()
        matching = (alpha for pattern, alpha in patterns if re.fullmatch(rf"(.*\.)?({pattern})", module))
        alpha: float = next(matching, self._settings["lora_alpha"])
        return alpha / (math.sqrt(rank) if self._settings.get("use_rslora") else rank)

    def changes(self, name: str) -> bool:
        return name in self.updates or name in self.replacements

    def check(self, shapes: dict[str, tuple[int, ...]], skip: tuple[str, ...]) -> None:
        changed = {name for name in (*self.updates, *self.replacements) if not name.startswith(skip)}
        refuse("the adapter has unexpected", changed - shapes.keys())
        misshapen = {name for name in changed & self.updates.keys() if not self.updates[name].fits(shapes[name])}
        misshapen |= {
            name for name in changed & self.replacements.keys() if self.replacements[name].shape != shapes[name]
        }
        refuse("the adapter has misshapen", misshapen)

    def apply(self, name: str, weight: Tensor, upload: Upload) -> Tensor:
        if name in self.replacements:
            weight = upload(self.replacements[name])
        return self.updates[name].apply(weight, upload) if name in self.updates else weight


def _check(settings: Json, folder: Path) -> None:
    if settings.get("peft_type") != "LORA" or "lora_alpha" not in settings:
        raise CheckpointError(f"{folder} has no {_SETTINGS} of peft_type LORA")
    unmergeable = [key for key in ("alora_invocation_tokens", "layer_replication", "use_qalora") if settings.get(key)]
    if settings.get("init_lora_weights", True) not in _PLAIN_STARTS:
        unmergeable.append("init_lora_weights")
    for key in unmergeable:
        raise CheckpointError(f"an adapter with {key}={settings[key]!r} cannot be merged into the original weights")


def _in_model(name: str) -> str:
    """An adapter that was trained on the Thinker alone lacks its prefix."""
    name = name.removeprefix("base_model.model.")
    return name if name.startswith(("thinker.", "talker.", "code2wav.")) else f"thinker.{name}"
