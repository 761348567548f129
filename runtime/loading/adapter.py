"""A PEFT LoRA adapter, as changes to the checkpoint's tensors."""

from __future__ import annotations

import math
import re
from pathlib import Path
from typing import NamedTuple

from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from runtime.loading.checkpoint import published_name, read_json, refuse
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


class _FusedFactors(NamedTuple):
    """The factors for one of the two tensors in which transformers 5 holds a layer's experts."""

    module: str
    a: Tensor
    b: Tensor
    config: DecoderConfig

    def parts(self, transposed: bool) -> tuple[str, ...]:
        """Only their shapes tell which projections they are for. Empty if they fit none."""
        hidden, width = self.config.hidden_size, self.config.intermediate_size
        if len(self.a) % self.config.experts or self.b.shape[1] != len(self.a):
            return ()
        shape = (self.a.shape[1], len(self.b)) if transposed else (len(self.b), self.a.shape[1])
        return {(2 * width, hidden): ("gate", "up"), (hidden, width): ("down",)}.get(shape, ())


def _are_transposed(fused: list[_FusedFactors]) -> bool:
    """PEFT 0.18 took an expert's rows for its inputs, so its factors multiply to the transpose of the update."""
    misfits, transposed_misfits = ([f.module for f in fused if not f.parts(turned)] for turned in (False, True))
    fewest = min(misfits, transposed_misfits, key=len)
    refuse("the adapter has misshapen", fewest)
    if not misfits and not transposed_misfits:
        refuse("cannot tell whether PEFT transposed the adapter's factors for the square", [f.module for f in fused])
    return bool(misfits)


class Adapter:
    """A LoRA adapter, whose changes are merged into the weights as they load."""

    def __init__(self, folder: Path, config: Config) -> None:
        self._settings = settings = read_json(folder / _SETTINGS)
        _check(settings, folder)
        try:
            tensors = {name.removeprefix("base_model.model."): x for name, x in load_file(folder / FILE).items()}
        except (OSError, SafetensorError) as error:
            raise CheckpointError(f"cannot read {folder / FILE}: {error}") from None
        self.updates: dict[str, Update] = {}
        fused: list[_FusedFactors] = []
        for found in filter(None, map(_FACTOR.fullmatch, list(tensors))):
            module, other = found[1], f"{found[1]}.lora_{found[2].replace('A', 'B')}"
            refuse("the adapter lacks", {other} - tensors.keys())
            a, b = tensors.pop(found[0]), tensors.pop(other)
            refuse("the adapter has misshapen", [found[0]] if min(a.ndim, b.ndim) < 2 or not len(a) else [])
            name = published_name(f"{module}.weight")
            # PEFT wraps a module once for each of its parameters that it adapts.
            if (path := module.removesuffix(".base_layer")).endswith(".experts"):
                talker = config.speech and path.startswith("talker.") and config.speech.talker
                fused.append(_FusedFactors(path, a, b, talker or config.thinker))
            elif found[2] == "embedding_A":
                self.updates[name] = Update(a.T, b.T, self._scale(module, len(a)))
            else:
                lengths = tensors.pop(f"{module}.lora_magnitude_vector", None)
                self.updates[name] = Update(b.flatten(1), a.flatten(1), self._scale(module, len(a)), lengths)
        transposed = _are_transposed(fused)
        for factors in fused:
            self._add_experts(factors, transposed)
        # What was trained or saved whole: `modules_to_save`, biases, and the base of an adapted embedding.
        self.replacements = {published_name(name.replace(".base_layer.", ".")): x for name, x in tensors.items()}

    def _add_experts(self, factors: _FusedFactors, transposed: bool) -> None:
        parts, experts = factors.parts(transposed), factors.config.experts
        rank = len(factors.a) // experts
        scale = self._scale(f"{factors.module}.{'_'.join(parts)}_proj", rank)
        for expert, a in enumerate(factors.a.split(rank)):
            b = factors.b[:, expert::experts]
            left, right = (a.T, b.T) if transposed else (b, a)
            for part, rows in zip(parts, left.chunk(len(parts)), strict=True):
                name = published_name(f"{factors.module}.{expert}.{part}_proj.weight")
                self.updates[name] = Update(rows, right, scale)

    def _scale(self, module: str, rank: int) -> float:
        """Patterns are matched against the name that was trained: a module's, or that of a targeted parameter."""
        if any(f".{module}.weight".endswith(f".{target}") for target in self._settings.get("target_parameters") or ()):
            module += ".weight"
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
