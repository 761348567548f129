"""The start-up trial, with a stand-in for the kernel and for the clock."""

import logging
import sys
from unittest import mock

import pytest
import torch

from runtime.engine import mtp_choice
from runtime.engine.device import CudaStream, Stream
from runtime.kernels.ops import Ops
from runtime.kernels.persistent_mtp import Grid, Operands, PersistentMtp
from tests.persistent.cases import MIXED, paths_of


def stand_in(paths, spoil=lambda logits, codes, sums: None):
    class Kernel:
        def __init__(self, operands):
            self.operands = operands

        def __call__(self, state, sampling_batch, codes, sums):
            books, plan = paths.talker.books, paths.plans[len(codes)]
            for book, logits in enumerate(self.operands.logits, start=1):
                logits.copy_(paths.mtp.logits(book, state, books[book - 1][codes[:, book - 1]], plan))
                Ops.sample(logits, sampling_batch, codes[:, book], book)
            sums[sampling_batch.slots] = Ops.embedding(paths.talker.embedding, codes, paths.talker.offsets)
            spoil(self.operands.logits, codes, sums)

    return Kernel


@pytest.fixture
def paths(monkeypatch, caplog):
    """On what passes for a GPU with Triton kernels and CuPy. The kernel is the faster for one and two streams."""
    paths, times = paths_of("small"), iter([1.5, 1.0, 1.5, 1.4, 1.5, 1.6])
    paths.plans = paths.mtp.plans([1, 2, 8, 16])
    caplog.set_level(logging.INFO)
    monkeypatch.delenv("OMNI_PERSISTENT_MTP", raising=False)
    monkeypatch.setattr(mtp_choice, "held", {})
    monkeypatch.setattr(mtp_choice, "_warned", set())
    monkeypatch.setattr(mtp_choice, "TritonOps", Ops)
    monkeypatch.setattr(mtp_choice, "find_spec", mock.Mock())
    monkeypatch.setattr(mtp_choice, "PersistentMtp", stand_in(paths))
    monkeypatch.setattr(mtp_choice, "_milliseconds", lambda step: step() or next(times))
    return paths


def test_the_kernel_is_used_where_it_is_faster(paths, caplog):
    paths.choose(mock.Mock(CudaStream))
    assert list(paths.kernels) == [1, 2]
    assert str(paths).splitlines() == [
        "MTP at batch 1 uses the persistent kernel: graph path 1.500 ms, persistent kernel 1.000 ms",
        "MTP at batch 2 uses the persistent kernel: graph path 1.500 ms, persistent kernel 1.400 ms",
        "MTP at batch 8 uses the graph path: graph path 1.500 ms, persistent kernel 1.600 ms",
        "MTP otherwise uses the graph path: the persistent kernel takes at most 8 streams",
    ]
    assert caplog.record_tuples == [(mtp_choice.__name__, logging.INFO, str(paths))]


def test_a_second_engine_takes_the_same_paths_with_no_trial(paths):
    second = mtp_choice.MtpChoice(paths.talker, paths.mtp, paths.plans)
    paths.choose(mock.Mock(CudaStream))
    with mock.patch.object(second, "trial", side_effect=AssertionError):
        second.choose(mock.Mock(CudaStream))
    assert (second.trials, list(second.kernels)) == (paths.trials, [1, 2])


@pytest.mark.parametrize(
    ("spoil", "fault"),
    [
        (lambda logits, codes, sums: logits[1, -1].mul_(1.001), "logits for codebook 2 are off by 0.001"),
        (lambda logits, codes, sums: logits[0, 0, 5].fill_(torch.nan), "logits for codebook 1 are off by nan"),
        (lambda logits, codes, sums: codes[-1, 1].bitwise_xor_(1), "draws for codebook 1 differ"),
        (lambda logits, codes, sums: codes[0, 1].fill_(1 << 20), "draws for codebook 1 differ"),
        (lambda logits, codes, sums: sums[0].zero_(), "sums of embeddings are off by 1"),
    ],
)
def test_a_kernel_that_disagrees_is_not_used(paths, monkeypatch, caplog, spoil, fault):
    monkeypatch.setattr(mtp_choice, "PersistentMtp", stand_in(paths, spoil))
    paths.choose(mock.Mock(CudaStream))
    assert not paths.kernels
    assert [(record.levelno, record.message.count(fault)) for record in caplog.records] == [(logging.WARNING, 3)]


@pytest.mark.parametrize("moment", ["import", "version", "compile", "launch", "capture"])
def test_a_cupy_that_fails_leaves_the_graph_path_and_one_warning(paths, monkeypatch, caplog, moment):
    cupy, failure = mock.MagicMock(__version__="13.6.0"), RuntimeError(f"no {moment}")
    cupy.cuda.driver.occupancyMaxActiveBlocksPerMultiprocessor.return_value = 1
    cupy.cuda.Device().__enter__().attributes = {"MultiProcessorCount": 132}
    kernel = cupy.RawKernel()

    def time_in_a_graph(step):
        kernel.side_effect = failure
        return step() or 1.0

    if moment == "version":
        del cupy.cuda.Stream.from_external
    kernel.compile.side_effect = failure if moment == "compile" else None
    kernel.side_effect = failure if moment == "launch" else None
    monkeypatch.setitem(sys.modules, "cupy", None if moment == "import" else cupy)
    monkeypatch.setattr(torch.cuda, "current_stream", mock.Mock())
    monkeypatch.setattr(mtp_choice, "PersistentMtp", PersistentMtp)
    monkeypatch.setattr(mtp_choice, "_milliseconds", time_in_a_graph)
    paths.choose(mock.Mock(CudaStream))

    [(_, level, message)] = caplog.record_tuples
    cause = {"import": "import of cupy halted", "version": "it needs CuPy 14"}.get(moment, str(failure))
    assert level == logging.WARNING
    assert message.startswith(f"MTP uses the graph path: the persistent kernel cannot be used: {cause}")
    frame = paths.random_frame(MIXED[:1])
    paths(frame)
    assert frame.codes.min() >= 0


@pytest.mark.parametrize("lack", ["CUDA device", "Triton kernels", "CuPy", "OMNI_PERSISTENT_MTP"])
def test_no_trial_without_all_that_it_needs(paths, monkeypatch, lack):
    if lack == "Triton kernels":
        monkeypatch.setattr(mtp_choice, "TritonOps", type("Other", (Ops,), {}))
    mtp_choice.find_spec.return_value = None if lack == "CuPy" else object()
    monkeypatch.setenv("OMNI_PERSISTENT_MTP", "0" if lack == "OMNI_PERSISTENT_MTP" else "1")
    paths.choose(Stream(torch.device("meta"), fixed_shapes=True) if lack == "CUDA device" else mock.Mock(CudaStream))
    assert not paths.trials
    assert lack in str(paths)


def test_tensors_that_the_kernel_would_misread_are_refused(paths):
    operands = Operands(paths.mtp.kernel_weights(), 2, Grid(1, 0, bulk_copies=False))
    state, _, sampling_batch, codes, sums = paths.random_frame(MIXED[:2])
    with pytest.raises(ValueError, match="for 2 streams"):
        operands.tensors(state[:1], sampling_batch, codes, sums)
    with pytest.raises(ValueError, match="contiguous"):
        operands.tensors(state, sampling_batch, codes.T.contiguous().T, sums)
