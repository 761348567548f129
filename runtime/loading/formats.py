"""How each weight is stored, told from the names, types and shapes of a checkpoint's tensors."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from runtime.kernels.packed import BITS, Codes, QuantKind, Scheme, split_words
from runtime.models.config import CheckpointError, Json

Upload = Callable[[Tensor], Tensor]

_FLOATS = {"BF16": torch.bfloat16, "F16": torch.float16, "F32": torch.float32}
_INTEGERS: tuple[QuantKind, ...] = ("int4", "int8")
_EXPERT = re.compile(r"(.*\.experts)\.(\d+)\.(gate|up|down)_proj\.weight")
# Groups are cut to this, so that matrices with a scale for each row agree on a scheme whatever their depth.
_LARGEST_GROUP = 128
_SUPPORTED = "symmetric 4-bit or 8-bit integers (compressed-tensors, GPTQ, AutoRound) and block FP8 are"


class Entry(NamedTuple):
    """A tensor in a shard's header."""

    shard: str
    dtype: str
    shape: tuple[int, ...]


class Stored(NamedTuple):
    """One weight. `decode` takes a way to the device, then the tensors named in `parts`, on the host."""

    parts: dict[str, tuple[int, ...]]  # with the shapes that they must have
    decode: Callable[..., Tensor | Codes]
    scheme: Scheme | None = None


def check_settings(settings: Json) -> None:
    """Refuses what `quantization_config` tells and the tensors' headers do not, before they are downloaded."""
    method, groups = settings.get("quant_method"), (settings.get("config_groups") or {}).values()
    found = {
        f"quant_method={method!r}": method not in (None, "compressed-tensors", "fp8", "gptq", "auto-round"),
        f"format={settings.get('format')!r}": method == "compressed-tensors"
        and settings.get("format", "pack-quantized") not in ("pack-quantized", "mixed-precision"),
        f"packing_format={settings.get('packing_format')!r}": "awq" in (settings.get("packing_format") or ""),
        "sym=false": settings.get("sym") is False,
        "symmetric=false": any((group.get("weights") or {}).get("symmetric") is False for group in groups),
        "desc_act=true": settings.get("desc_act") and not settings.get("static_groups"),
        "transform_config": settings.get("transform_config"),
    }
    for setting, present in found.items():
        if present:
            raise CheckpointError(f"a quantization_config with {setting} is not supported; {_SUPPORTED}")


def describe(name: str, shape: tuple[int, ...], entries: Mapping[str, Entry], settings: Json) -> Stored:
    """A weight that is nowhere to be found is described as plain, so that it is missed by its usual name."""
    module, entry = name.removesuffix(".weight"), entries.get(name)
    if entry is None and len(shape) == 2:
        if f"{module}.weight_packed" in entries:
            return _compressed_tensors(module, shape, entries)
        if f"{module}.qweight" in entries:
            return _gptq(module, shape, entries)
        if (expert := _EXPERT.fullmatch(name)) and (
            fused := _fused(expert[1], int(expert[2]), expert[3], shape, entries)
        ):
            return fused
    if entry is None or entry.dtype in _FLOATS:
        return Stored({name: shape}, lambda upload, weight: upload(weight))
    if entry.dtype == "F8_E4M3" and len(shape) == 2:
        return _block_fp8(name, shape, settings)
    raise CheckpointError(f"{name} is stored as {entry.dtype}, which is not supported; {_SUPPORTED}")


def _fused(experts: str, index: int, part: str, shape: tuple[int, ...], entries: Mapping[str, Entry]) -> Stored | None:
    """transformers 5 holds a layer's experts in two tensors, and can save them so."""
    name, (rows, depth) = f"{experts}.{'down' if part == 'down' else 'gate_up'}_proj", shape
    if name not in entries or entries[name].dtype not in _FLOATS:
        return None
    whole = max((index + 1, *entries[name].shape[:1])), rows if part == "down" else 2 * rows, depth
    return Stored({name: whole}, lambda upload, stack: upload(stack[index].narrow(0, rows * (part == "up"), rows)))


def _integers(words: str, scales: str, axis: int, depth: int, entries: Mapping[str, Entry]) -> Scheme:
    """A row lies along `axis` of both tensors."""
    if scales not in entries:
        raise CheckpointError(f"the checkpoint lacks tensors: {scales}")
    codes, steps = entries[words], entries[scales]
    if codes.dtype == "I32" and steps.dtype in _FLOATS and len(codes.shape) == len(steps.shape) == 2:
        groups = steps.shape[axis]
        for kind in _INTEGERS:
            if codes.shape[axis] * 32 == depth * BITS[kind] and groups and depth % groups == 0:
                return Scheme(kind, depth // groups, _FLOATS[steps.dtype])
    raise CheckpointError(
        f"{words} is {codes.dtype} {list(codes.shape)} with {steps.dtype} scales {list(steps.shape)}, "
        f"which is not rows of {depth} integers of 4 or 8 bits in equal groups"
    )


def _held(scheme: Scheme) -> Scheme:
    return scheme._replace(group=math.gcd(scheme.group, _LARGEST_GROUP))


def _compressed_tensors(module: str, shape: tuple[int, ...], entries: Mapping[str, Entry]) -> Stored:
    words, scales, (rows, depth) = f"{module}.weight_packed", f"{module}.weight_scale", shape
    kind, group, _ = scheme = _integers(words, scales, 1, depth, entries)

    def decode(upload: Upload, words: Tensor, scales: Tensor, _: Tensor) -> Codes:
        return Codes(kind, split_words(upload(words), kind), upload(scales), group)

    parts = {words: (rows, depth * BITS[kind] // 32), scales: (rows, depth // group), f"{module}.weight_shape": (2,)}
    return Stored(parts, decode, _held(scheme))


def _gptq(module: str, shape: tuple[int, ...], entries: Mapping[str, Entry]) -> Stored:
    words, scales, (rows, depth) = f"{module}.qweight", f"{module}.scales", shape
    kind, group, _ = scheme = _integers(words, scales, 0, depth, entries)
    bits = BITS[kind]

    def decode(upload: Upload, words: Tensor, scales: Tensor, zeros: Tensor, groups: Tensor | None = None) -> Codes:
        # GPTQ's first format stores each zero point less one; its second, and AutoRound's own, store it as it is.
        middle, points = 1 << bits - 1, tuple(map(int, split_words(zeros, kind).aminmax()))
        if points not in ((middle - 1, middle - 1), (middle, middle)):
            raise CheckpointError(f"{module}.qzeros holds asymmetric zero points, which are not supported")
        if groups is not None and not groups.equal(torch.arange(depth, dtype=groups.dtype) // group):
            raise CheckpointError(f"{module}.g_idx reorders the groups (desc_act), which is not supported")
        return Codes(kind, split_words(upload(words).T, kind), upload(scales).T, group)

    parts: dict[str, tuple[int, ...]] = {
        words: (depth * bits // 32, rows),
        scales: (depth // group, rows),
        f"{module}.qzeros": (depth // group, rows * bits // 32),
    }
    if f"{module}.g_idx" in entries:
        parts[f"{module}.g_idx"] = (depth,)
    return Stored(parts, decode, _held(scheme))


def _block_fp8(name: str, shape: tuple[int, ...], settings: Json) -> Stored:
    (rows, depth), (tall, group) = shape, settings.get("weight_block_size") or (128, 128)

    def decode(upload: Upload, codes: Tensor, scales: Tensor) -> Codes:
        by_block = upload(_multipliers(f"{name}_scale_inv", scales.float()))
        return Codes("fp8", upload(codes.view(torch.uint8)), by_block.repeat_interleave(tall, 0)[:rows], group)

    parts = {name: shape, f"{name}_scale_inv": (math.ceil(rows / tall), math.ceil(depth / group))}
    return Stored(parts, decode, _held(Scheme("fp8", group, torch.float32)))


def _multipliers(name: str, scales: Tensor) -> Tensor:
    """Most checkpoints multiply by `weight_scale_inv` and some divide, and no config says which.

    A block's largest code is 448 and no weight is near that, so multipliers are well under one and divisors well over.
    An empty block may have a scale of one.
    """
    telling = scales[scales != 1]
    if (telling.abs() < 1 / 4).all():
        return scales
    if (telling.abs() > 4).all():
        return 1 / scales
    raise CheckpointError(
        f"cannot tell whether to multiply or divide by {name}, which runs from {scales.min():.3g} to {scales.max():.3g}"
    )
