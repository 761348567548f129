"""Each format's own library packs a weight and unpacks it again. A packer gives the stored parts and their meaning."""

import re
from types import SimpleNamespace

import torch
from compressed_tensors.compressors.naive_quantized.base import NaiveQuantizationCompressor
from compressed_tensors.compressors.pack_quantized.base import PackedQuantizationCompressor
from compressed_tensors.quantization import QuantizationArgs, QuantizationScheme
from compressed_tensors.quantization.utils import calculate_qparams, maybe_pad_tensor_for_block_quant
from transformers import FineGrainedFP8Config
from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize

THINKER = r"thinker\.model\.layers\..*_proj\.weight"
ALL_DECODERS = r"(thinker|talker|talker\.code_predictor)\.model\.layers\..*_proj\.weight"


def compressed_tensors(weight, bits, group=32, symmetric=True):
    """With no `group`, each row has one scale."""
    strategy = {"strategy": "group", "group_size": group} if group else {"strategy": "channel"}
    scheme = QuantizationScheme(
        targets=["Linear"], weights=QuantizationArgs(num_bits=bits, symmetric=symmetric, **strategy)
    )
    scales, zeros = calculate_qparams(
        *weight.view(len(weight), -1, group or weight.shape[1]).aminmax(dim=-1), scheme.weights
    )
    state = {"weight": weight, "weight_scale": scales.bfloat16().float(), "weight_zero_point": zeros}
    parts = PackedQuantizationCompressor.compress(state, scheme)
    unpacked = PackedQuantizationCompressor.decompress(parts, scheme)["weight"]
    return parts | {"weight_scale": scales.bfloat16()}, unpacked


def compressed_bytes(weight, **arguments):
    """compressed-tensors' `float-quantized` and `int-quantized`, with the scale of a calibrated input."""
    scheme, (rows, depth) = QuantizationScheme(targets=["Linear"], weights=arguments), weight.shape
    blocks = {"tensor": (rows, depth), "channel": (1, depth), "group": (1, scheme.weights.group_size)}
    tall, wide = scheme.weights.block_structure or blocks[scheme.weights.strategy]
    tiles = maybe_pad_tensor_for_block_quant(weight, (tall, wide)).unflatten(0, (-1, tall)).unflatten(2, (-1, wide))
    scales, zeros = calculate_qparams(tiles.amin((1, 3)), tiles.amax((1, 3)), scheme.weights)
    if scheme.weights.strategy == "tensor":
        scales, zeros = scales.view(1), zeros.view(1)
    state = {"weight": weight, "weight_scale": scales, "weight_zero_point": zeros, "input_scale": torch.ones(1)}
    parts = NaiveQuantizationCompressor.compress(state, scheme)
    return parts, NaiveQuantizationCompressor.decompress(parts, scheme)["weight"]


def auto_round(weight, bits, group=64, symmetric=True, g_idx=False):
    from auto_round.data_type.int import quant_tensor_asym, quant_tensor_sym
    from auto_round_extension.torch.qlinear_torch_zp import QuantLinear

    rows, depth = weight.shape
    rounded, scales, zeros = (quant_tensor_sym if symmetric else quant_tensor_asym)(weight.clone(), bits, group)
    linear, packed = torch.nn.Linear(depth, rows, bias=False), QuantLinear(bits, group, depth, rows, False)
    linear.weight.data = rounded
    packed.pack(linear, scales.view(rows, -1), zeros if symmetric else zeros.view(rows, -1).int(), device="cpu")
    parts = QuantLinear(bits, group, depth, rows, False, g_idx=g_idx).state_dict() | packed.state_dict()
    return parts, packed.float()(torch.eye(depth)).T


def block_fp8(weight, divide=False):
    quantizer = SimpleNamespace(quantization_config=FineGrainedFP8Config(weight_block_size=(16, 32)))
    codes, scales = Fp8Quantize(quantizer).convert({"m.weight": weight}).values()
    unpacked = Fp8Dequantize(quantizer)._dequantize_one(codes, scales, torch.float32)
    return {"weight": codes, "weight_scale_inv": 1 / scales if divide else scales}, unpacked


def pack(tensors, packers):
    """`packers` maps patterns of names to packers; the first match counts. Gives all tensors, and those unpacked."""
    stored, unpacked = {}, {}
    for name, tensor in tensors.items():
        packer = next((packer for pattern, packer in packers.items() if re.fullmatch(pattern, name)), None)
        if packer is None:
            stored[name] = tensor
        else:
            parts, unpacked[name] = packer(tensor)
            stored |= {name.removesuffix("weight") + part: value for part, value in parts.items()}
    return stored, unpacked
