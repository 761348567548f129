"""A library's part in a long prefill. On a CPU, torch's own fused attention stands in for cuDNN."""

import sys
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import torch

from runtime.first_start import calls
from runtime.first_start.check import check
from runtime.kernels import library_attention, prefill_attention, tuning
from runtime.kernels.ops import TritonOps
from runtime.kernels.prefill_attention import LoneChunk
from runtime.kernels.tuning import LaunchConfig
from tests.kernels.cases import GROUPED

CPU = torch.device("cpu")
KEY = "prefill_attention 16x6x32 b2 eager"


@pytest.fixture(autouse=True)
def short_extents(monkeypatch):
    monkeypatch.setattr(prefill_attention, "EXTENT", 32)


@pytest.mark.parametrize(
    ("pages", "expected"),
    [
        ([], 0),
        ([7, 3, 9], 0),
        ([4, 5, 6, 7, 8], (0, 4 * 16, 64)),
        ([1, 9, 8, 7, 3, 4], (16, 8 * 16, 32)),
    ],
)
def test_the_longest_run_of_neighbouring_pages_is_found(pages, expected):
    found = LoneChunk(np.array(pages, np.int32)).neighbours
    assert (found if found[2] else 0) == expected


@pytest.mark.parametrize("cached", [0, 16, 37, 150])
@pytest.mark.parametrize("library", ["cudnn", "flash"])
def test_a_library_and_our_kernel_together_give_the_reference(monkeypatch, library, cached):
    def flash_attn_func(q, k, v, *, causal, return_lse, attend=library_attention.attend):
        assert return_lse
        return attend("cudnn", q, k, v, causal=causal)

    monkeypatch.setitem(sys.modules, "flash_attn.cute", SimpleNamespace(flash_attn_func=flash_attn_func))
    with tuning.trial({KEY: LaunchConfig(library=library)}) as trial:
        assert check(
            lambda make: calls.prefill_attention(make, GROUPED, [(cached, 9)], eager=True), CPU, torch.bfloat16
        ).passed
    assert KEY in trial.faced


def test_keys_and_values_are_read_where_they_lie_in_two_shapes():
    call = calls.prefill_attention(calls.Inputs(CPU, torch.bfloat16, torch.bfloat16), GROUPED, [(150, 9)], eager=True)
    qkv, _, _, cache, _ = call.arguments
    with (
        tuning.trial({KEY: LaunchConfig(library="cudnn")}),
        mock.patch.object(library_attention, "attend", wraps=library_attention.attend) as attend,
    ):
        call(TritonOps())
    read = [
        (part.untyped_storage().data_ptr(), part.shape[1]) for made in attend.call_args_list for part in made.args[2:]
    ]
    assert read == [(qkv.data_ptr(), 9)] * 2 + [(cache.data_ptr(), 32)] * 8
