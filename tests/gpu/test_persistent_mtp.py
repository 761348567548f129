"""The persistent MTP kernel on a GPU: real memory ordering, capture, and the launches around it."""

import functools

import pytest
import torch

from bench.persistent_mtp import full_size_paths
from bench.support import models
from runtime.engine.device import open_stream
from runtime.engine.mtp_choice import MTP_SAMPLING
from runtime.kernels import hardware
from runtime.kernels.ops import TritonOps
from runtime.kernels.persistent_mtp import Grid, Operands, PersistentMtp
from tests.persistent.cases import MIXED, paths_of

pytest.importorskip("cupy")
DEVICE = torch.device("cuda", 0)
full_size = functools.cache(functools.partial(full_size_paths, DEVICE))


def kernel_for(paths, streams):
    weights = paths.mtp.kernel_weights()
    return PersistentMtp(Operands(weights, streams, Grid.on(hardware.device_info(DEVICE), len(weights.final_gain))))


@pytest.mark.parametrize(("model", "streams"), [("small", 1), ("awkward", 3), ("awkward", 8), ("long", 8)])
def test_float32_gives_the_codes_of_the_torch_reference(model, streams):
    paths, reference = paths_of(model, device=DEVICE, ops=TritonOps), paths_of(model)
    paths.kernels[streams] = kernel_for(paths, streams)
    ours, expected = paths.random_frame(MIXED[:streams]), reference.random_frame(MIXED[:streams])
    paths(ours)
    reference(expected)
    assert ours.codes.tolist() == expected.codes.tolist()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("streams", [1, 8])
def test_it_agrees_with_the_graph_path_at_the_real_sizes(dtype, streams):
    paths = full_size(dtype)
    kernel = kernel_for(paths, streams)
    for seed in range(3):
        assert paths.fault_of(kernel, paths.random_frame(MIXED[:streams], seed)) == ""


@pytest.mark.parametrize("streams", [1, 8])
def test_replays_repeat_between_chained_kernels_and_beside_other_work(streams):
    paths = full_size(torch.bfloat16)
    kernel, frame = kernel_for(paths, streams), paths.random_frame([MTP_SAMPLING] * streams)
    norm, after = paths.mtp.decoder.norm, torch.empty_like(frame.sums)
    square = torch.randn((4096, 4096), device=DEVICE, dtype=torch.bfloat16)

    def step():
        kernel(TritonOps.norm(frame.state, norm), frame.sampling_batch, frame.codes, frame.sums)
        after.copy_(TritonOps.norm(frame.sums, norm))

    stream = open_stream(DEVICE, fixed_shapes=True)
    with stream.current():
        step()
        results = (kernel.operands.logits, frame.codes[:, 1:], frame.sums, after)
        expected, graph = [result.clone() for result in results], stream.capture(step)
        for _ in range(50):
            for result in results:
                result.fill_(-1)
            with stream.beside():
                torch.mm(square, square)
            graph.replay()
            stream.rejoin()
            assert all(map(torch.equal, results, expected))


def test_start_up_tries_each_batch_size(monkeypatch):
    monkeypatch.delenv("OMNI_PERSISTENT_MTP", raising=False)
    with models.load("random:tiny", device="cuda", max_context=512) as omni:
        trials = omni._engine.runner.talk.mtp_choice.trials.values()
        assert [(trial.streams, trial.fault) for trial in trials] == [(1, ""), (2, ""), (4, "")]
