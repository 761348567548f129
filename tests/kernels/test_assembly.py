"""The inline assembly, through its models in tests/support/assembly.py."""

import itertools
from dataclasses import replace
from fractions import Fraction
from unittest import mock

import ml_dtypes
import numpy as np
import pytest
import torch

from runtime.first_start import calls
from runtime.first_start.check import check
from runtime.kernels import hardware, linear, packed, tuning, unpack
from runtime.kernels.ops import TritonOps
from tests.kernels.cases import CASES
from tests.support import assembly

CPU = torch.device("cpu")
SCALES = [3e-7, -0.3, 0.0, 900.0, 0.0123, 1.9921875, -7.77e-4, 1.0]


def every_code(kind, zero_points, scale_dtype):
    """Each code at each place in a word, with each scale and each zero point."""
    levels, places = 1 << packed.BITS[kind], 32
    codes = ((torch.arange(levels)[:, None] + torch.arange(places)) % levels).flatten().to(torch.uint8)
    if kind == "fp8":
        codes[codes % 128 == 127] = 0  # NaN
    rows = list(itertools.product(SCALES, range(16) if zero_points else [0]))
    scales, zeros = (torch.tensor(column)[:, None].expand(-1, levels) for column in zip(*rows, strict=True))
    scales = scales.to(torch.float16 if zero_points else scale_dtype)
    source = packed.Codes(kind, codes.repeat(len(rows), 1), scales, places, zeros.byte() if zero_points else None)
    return source, packed.Packed.of(source, packed.Scheme(kind, places, scale_dtype, zero_points))


FORMATS = [(kind, False, dtype) for kind in packed.BITS for dtype in (torch.bfloat16, torch.float16)]
FORMATS.append(("int4", True, torch.float32))


@pytest.mark.parametrize(("kind", "zero_points", "scale_dtype"), FORMATS)
def test_every_code_unpacks_to_its_weight(kind, zero_points, scale_dtype):
    source, weight = every_code(kind, zero_points, scale_dtype)
    exact = source.dense()
    assert torch.equal(unpack.launch(weight, torch.float32), exact)
    rounded = unpack.launch(weight, torch.bfloat16)
    if scale_dtype == torch.bfloat16:
        assert torch.equal(rounded, exact.bfloat16())
    else:  # half a step of BF16, and the rounding of the scale's second part
        assert ((rounded - exact).abs() <= (2**-8 + 2**-15) * exact.abs()).all()


@pytest.mark.parametrize(("kind", "zero_points", "scale_dtype"), FORMATS[::2])
def test_one_row_meets_every_code_exactly(kind, zero_points, scale_dtype):
    source, weight = every_code(kind, zero_points, scale_dtype)
    x = torch.randn(1, weight.shape[1], generator=torch.Generator().manual_seed(0))
    error = linear.launch(x, weight).double() - x.double() @ source.dense().double().T
    assert (error.abs() <= 1e-6 * (x.abs() @ source.dense().abs().T)).all()


def test_the_model_of_the_multiply_add_rounds_the_exact_result_once():
    random = np.random.default_rng(0)
    a, b, c = (random.standard_normal((3, 400)) * [[1e-38], [1e37], [0.1]]).astype(ml_dtypes.bfloat16)
    results = assembly.multiply_add(*(x.view(np.int32) for x in (a, b, c))).view(np.int16)
    for *operands, bits in zip(a, b, c, results, strict=True):
        x, y, z = (Fraction(float(value)) for value in operands)
        neighbours = np.array([bits, bits - 1, bits + 1], np.int16).view(ml_dtypes.bfloat16)
        ours, *others = (abs(Fraction(float(value)) - (x * y + z)) for value in neighbours)
        assert ours < min(others) or (ours == min(others) and bits % 2 == 0)


@pytest.mark.parametrize("name", ["linear x37 bias gelu", "linear int4 x5", "conv dilated", "experts and the next qkv"])
def test_prefetches_cover_the_weights_once_and_stay_inside_them(name):
    hopper = replace(hardware.device_info(CPU), name="small Hopper", capability=90, multiprocessors=3)
    call = CASES[name](calls.Inputs(CPU, torch.bfloat16, torch.bfloat16))
    weight = call.keywords.get("upcoming", call.arguments[1])
    weight = getattr(weight, "words", getattr(weight, "weight", weight))
    with mock.patch.object(hardware, "device_info", return_value=hopper):
        with tuning.trial({}) as first:
            assert check(CASES[name], CPU, torch.bfloat16).passed
        with tuning.trial({key: offered[-1] for key, offered in first.faced.items() if "prefetch" in key}):
            assembly.prefetched.clear()
            call(TritonOps())
    starts, sizes = np.array(sorted(assembly.prefetched)).T
    assert starts.tolist() == (weight.data_ptr() + sizes.cumsum() - sizes).tolist()
    assert sizes.sum() == weight.nbytes // 16 * 16
