"""How each weight is stored, told from the names, types and shapes of a checkpoint's tensors."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Container, Mapping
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
_FOR_ACTIVATIONS = re.compile(r"\.(input|output|activation|q|k|v)_(scale|zero_point)$")
_METHODS = (None, "compressed-tensors", "fp8", "gptq", "auto-round", "modelopt")
_COMPRESSED_FORMATS = ("pack-quantized", "float-quantized", "int-quantized", "naive-quantized", "mixed-precision")
_MODELOPT_ALGORITHMS = (None, "FP8", "FP8_PER_CHANNEL_PER_TOKEN", "FP8_PB_WO", "MIXED_PRECISION")
_SUPPORTED = "FP8 (E4M3) and 4-bit or 8-bit integers (compressed-tensors; GPTQ and AutoRound if symmetric) are"


class Entry(NamedTuple):
    """A tensor in a shard's header."""

    shard: str
    key: str  # its name there
    dtype: str
    shape: tuple[int, ...]


class Stored(NamedTuple):
    """One weight. `decode` takes a way to the device, then the tensors named in `parts`, on the host."""

    parts: dict[str, tuple[int, ...]]  # with the shapes that they must have
    decode: Callable[..., Tensor | Codes]
    scheme: Scheme | None = None


def check_settings(settings: Json) -> None:
    """Refuses what `quantization_config` tells and the tensors' headers do not, before they are downloaded."""
    method = settings.get("quant_method")
    found = {
        f"quant_method={method!r}": method not in _METHODS,
        f"quant_algo={settings.get('quant_algo')!r}": settings.get("quant_algo") not in _MODELOPT_ALGORITHMS,
        f"format={settings.get('format')!r}": method == "compressed-tensors"
        and settings.get("format", "pack-quantized") not in _COMPRESSED_FORMATS,
        f"packing_format={settings.get('packing_format')!r}": "awq" in (settings.get("packing_format") or ""),
        "sym=false": settings.get("sym") is False,
        "desc_act=true": settings.get("desc_act") and not settings.get("static_groups"),
        "transform_config": settings.get("transform_config"),
    }
    for setting, present in found.items():
        if present:
            raise CheckpointError(f"a quantization_config with {setting} is not supported; {_SUPPORTED}")


def is_for_activations(name: str) -> bool:
    """Activations and the cache are never rounded here, so the scales for that are not read."""
    return bool(_FOR_ACTIVATIONS.search(name))


def describe(name: str, shape: tuple[int, ...], entries: Mapping[str, Entry], settings: Json) -> Stored:
    """A weight that is nowhere to be found is described as plain, so that it is missed by its usual name."""
    module, entry = name.removesuffix(".weight"), entries.get(name)
    if entry is None and len(shape) == 2:
        if f"{module}.weight_packed" in entries:
            return _compressed_tensors(module, shape, entries, settings)
        if f"{module}.qweight" in entries:
            return _gptq(module, shape, entries)
        if (expert := _EXPERT.fullmatch(name)) and (
            fused := _fused(expert[1], int(expert[2]), expert[3], shape, entries)
        ):
            return fused
    if entry is None or entry.dtype in _FLOATS:
        return Stored({name: shape}, lambda upload, weight: upload(weight))
    if entry.dtype == "F8_E4M3" and len(shape) == 2:
        if f"{name}_scale" in entries:
            return _scaled_bytes(name, "fp8", shape, entries, settings)
        return _block_fp8(name, shape, entries, settings)
    if entry.dtype == "I8" and len(shape) == 2 and settings.get("quant_method") == "compressed-tensors":
        return _scaled_bytes(name, "int8", shape, entries, settings)
    raise CheckpointError(f"{name} is stored as {entry.dtype}, which is not supported; {_SUPPORTED}")


def _fused(experts: str, index: int, part: str, shape: tuple[int, ...], entries: Mapping[str, Entry]) -> Stored | None:
    """transformers 5 holds a layer's experts in two tensors, and can save them so."""
    name, (rows, depth) = f"{experts}.{'down' if part == 'down' else 'gate_up'}_proj", shape
    if name not in entries:
        return None
    if entries[name].dtype not in _FLOATS:
        raise CheckpointError(f"{name} is stored as {entries[name].dtype}; quantised experts must be stored one by one")
    whole = max((index + 1, *entries[name].shape[:1])), rows if part == "down" else 2 * rows, depth
    return Stored({name: whole}, lambda upload, stack: upload(stack[index].narrow(0, rows * (part == "up"), rows)))


def _scales(name: str, entries: Mapping[str, Entry], dtypes: Container[str] = _FLOATS) -> Entry:
    if name not in entries:
        raise CheckpointError(f"the checkpoint lacks tensors: {name}")
    if entries[name].dtype not in dtypes:
        raise CheckpointError(f"{name} is stored as {entries[name].dtype}, which is not supported for scales")
    return entries[name]


def _stated_weights(settings: Json) -> list[Json]:
    """How compressed-tensors and ModelOpt describe the weights of each group of modules."""
    return [group["weights"] for group in (settings.get("config_groups") or {}).values() if group.get("weights")]


def _has_zero_points(module: str, entries: Mapping[str, Entry], settings: Json) -> bool:
    """Or must have, so that a checkpoint that lost them is refused."""
    stated = {weights.get("symmetric") for weights in _stated_weights(settings)}
    return f"{module}.weight_zero_point" in entries or stated == {False}


def _integers(words: str, scales: str, axis: int, depth: int, entries: Mapping[str, Entry]) -> Scheme:
    """A row lies along `axis` of both tensors."""
    codes, steps = entries[words], _scales(scales, entries)
    if codes.dtype == "I32" and len(codes.shape) == len(steps.shape) == 2:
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


def _compressed_tensors(module: str, shape: tuple[int, ...], entries: Mapping[str, Entry], settings: Json) -> Stored:
    words, scales, (rows, depth) = f"{module}.weight_packed", f"{module}.weight_scale", shape
    scheme = _integers(words, scales, 1, depth, entries)
    kind, group = scheme.kind, scheme.group

    def decode(upload: Upload, words: Tensor, scales: Tensor, _: Tensor, zeros: Tensor | None = None) -> Codes:
        # Zero points are packed down the columns.
        points = (
            None if zeros is None else split_words(upload(zeros).T.flatten(), kind).view(depth // group, -1).T[:rows]
        )
        return Codes(kind, split_words(upload(words), kind), upload(scales), group, points)

    parts = {words: (rows, depth * BITS[kind] // 32), scales: (rows, depth // group), f"{module}.weight_shape": (2,)}
    if not _has_zero_points(module, entries, settings):
        return Stored(parts, decode, _held(scheme))
    parts[f"{module}.weight_zero_point"] = (math.ceil(rows * BITS[kind] / 32), depth // group)
    # Only 4-bit weights have a packed form with zero points.
    return Stored(
        parts, decode, _held(Scheme(kind, group, torch.float32, zero_points=True)) if kind == "int4" else None
    )


def _gptq(module: str, shape: tuple[int, ...], entries: Mapping[str, Entry]) -> Stored:
    words, scales, (rows, depth) = f"{module}.qweight", f"{module}.scales", shape
    scheme = _integers(words, scales, 0, depth, entries)
    kind, group = scheme.kind, scheme.group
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


def _scaled_bytes(
    name: str, kind: QuantKind, shape: tuple[int, ...], entries: Mapping[str, Entry], settings: Json
) -> Stored:
    """A byte for each weight, times a `weight_scale` for the tensor or for each row, group or block."""
    steps, (rows, depth) = _scales(f"{name}_scale", entries), shape
    tall, group = _block(f"{name}_scale", steps.shape, rows, depth, settings)

    def decode(upload: Upload, codes: Tensor, scales: Tensor, zeros: Tensor | None = None) -> Codes:
        def unsigned(values: Tensor) -> Tensor:
            return values.view(torch.uint8) ^ 128 if kind == "int8" else values.view(torch.uint8)

        def by_row(values: Tensor) -> Tensor:
            return upload(values.view(math.ceil(rows / tall), -1)).repeat_interleave(tall, 0)[:rows]

        points = None if zeros is None else unsigned(by_row(zeros.to(torch.int8)))
        return Codes(kind, unsigned(upload(codes)), by_row(scales), group, points)

    parts = {name: shape, f"{name}_scale": steps.shape}
    if kind == "int8" and _has_zero_points(name.removesuffix(".weight"), entries, settings):
        return Stored(parts | {f"{name}_zero_point": steps.shape}, decode)
    return Stored(parts, decode, _held(Scheme(kind, group, _FLOATS[steps.dtype])))


def _block(name: str, grid: tuple[int, ...], rows: int, depth: int, settings: Json) -> tuple[int, int]:
    """The rows and columns that share a scale. The last block may be short, so the scales' shape alone cannot tell."""
    stated = (each.get("block_structure") or (1, each.get("group_size") or depth) for each in _stated_weights(settings))
    blocks = [(rows, depth), (1, depth), *stated]
    # ModelOpt leaves out axes of length one, and gives the scales of blocks two more.
    counts = grid[::2] if len(grid) == 4 and grid[1::2] == (1, 1) else grid + (1,) * (2 - len(grid))
    fitting = {
        (min(tall, rows), min(wide, depth))
        for tall, wide in blocks
        if (math.ceil(rows / tall), math.ceil(depth / wide)) == counts
    }
    if len(fitting) != 1:
        raise CheckpointError(f"the quantization_config does not tell which weights share each of {name} {list(grid)}")
    return fitting.pop()


def _block_fp8(name: str, shape: tuple[int, ...], entries: Mapping[str, Entry], settings: Json) -> Stored:
    _scales(f"{name}_scale_inv", entries, (*_FLOATS, "F8_E8M0"))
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
