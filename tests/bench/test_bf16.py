"""In BF16, with tokens and routing forced, the runtime is about as close to float32 as transformers is."""

import functools
from unittest import mock

import pytest

from bench import parity
from bench.subject import Subject
from bench.support import models
from bench.workload import Lengths, asking, picture, sound
from runtime.kernels.ops import Ops

ALLOW = 1.5
CASES = {"sound and picture": asking(sound(1.3, 0), picture(64, 96, 0), {"type": "text", "text": "Well?"})}
LENGTHS = Lengths(8, 8)


def subject(name, **options):
    return Subject(str(models.saved(name).folder), {"device": "cpu", "dtype": "bfloat16"} | options)


@functools.cache
def expected(name):
    return parity.run_transformers(subject(name), CASES, LENGTHS)


def errors(rows):
    return {row["output"]: row["error"] for row in rows if "error" in row}


def assert_about_as_close(rows):
    assert list(errors(rows)) == ["thinker logits", "talker logits", "mtp logits", "waveform"]
    for output, error in errors(rows).items():
        assert 1e-3 < error["transformers"] < 0.1, output  # BF16's rounding: neither float32's, nor a flipped choice's
        assert error["runtime"] < ALLOW * error["transformers"], output


@pytest.mark.parametrize("name", ["tiny", "unlike", "as_if_trained"])
def test_torch_references(name):
    assert_about_as_close(parity.compare(subject(name), CASES, LENGTHS, expected(name)))


@pytest.mark.parametrize("name", ["tiny", "as_if_trained"])
def test_triton_kernels(name):
    cases, lengths, tuned = (
        {"text": asking({"type": "text", "text": "Hm?"})},
        Lengths(2, 1),
        subject(name, kernels="triton"),
    )
    assert_about_as_close(parity.compare(tuned, cases, lengths, parity.run_transformers(tuned, cases, lengths)))


def test_in_float32_forcing_leaves_only_rounding():
    exact = subject("unlike", dtype="float32")
    rows = parity.compare(exact, CASES, LENGTHS, parity.run_transformers(exact, CASES, LENGTHS))
    assert max(error["runtime"] for error in errors(rows).values()) < 1e-4
    assert {row["agreement"]["runtime"] for row in rows if "agreement" in row} == {1}
    assert not any(parity.too_far(row, ALLOW) for row in rows)


def test_experts_that_are_slightly_wrong_are_found():
    def experts(x, *arguments, right=Ops.experts):
        return x + 1.2 * (right(x, *arguments) - x)

    with mock.patch.object(Ops, "experts", staticmethod(experts)):
        rows = parity.compare(subject("tiny"), CASES, LENGTHS, expected("tiny"))
    assert [row["output"] for row in rows if parity.too_far(row, ALLOW)][:2] == ["thinker logits", "talker logits"]
