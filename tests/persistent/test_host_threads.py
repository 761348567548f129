"""The persistent MTP kernel on host threads, against the torch reference."""

from functools import partial

import numpy as np
import pytest
import torch

from bench.support import models
from runtime.engine.mtp_choice import MTP_SAMPLING
from runtime.kernels import sampling
from runtime.kernels.persistent_mtp import FILES, Grid, Operands
from tests.persistent.cases import GREEDY, MIXED, paths_of
from tests.persistent.host import HostMtp, KernelError, build, launch

MEMORY = "address,undefined"
# With these models, 7,000 bytes hold a ring of one float32 tile or three in bfloat16, and 60,000 a layer or more.
ONE_STREAM = Grid(blocks=3, shared_bytes=7_000, bulk_copies=True, warps=2, steps=1)
SHARED_ATTENTION = Grid(blocks=2, shared_bytes=60_000, bulk_copies=False, warps=2, steps=1)


@pytest.mark.parametrize(
    ("model", "grid", "sanitizer", "batches"),
    [
        ("small", ONE_STREAM, MEMORY, [[GREEDY], [MTP_SAMPLING]]),
        ("small", SHARED_ATTENTION, "thread", [MIXED[:3]]),
        ("awkward", Grid(4, 30_000, bulk_copies=False, warps=2, steps=1), MEMORY, [MIXED]),
        ("awkward", Grid(1, 60_000, bulk_copies=True, warps=4, steps=1), "", [MIXED[:2]]),
        ("long", Grid(2, 20_000, bulk_copies=True, warps=2, steps=2), "", [[MTP_SAMPLING]]),
    ],
)
def test_float32_gives_the_reference_codes(model, grid, sanitizer, batches):
    paths = paths_of(model)
    for settings in batches:
        ours, expected = paths.random_frame(settings), paths.random_frame(settings)
        assert paths.fault_of(HostMtp(paths.mtp, len(settings), grid, sanitizer), ours) == ""
        paths.graph_path(expected)
        assert ours.codes.tolist() == expected.codes.tolist()
        torch.testing.assert_close(ours.sums, expected.sums)


@pytest.mark.parametrize(
    ("model", "grid", "sanitizer", "streams"),
    [("small", ONE_STREAM, "thread", 1), ("awkward", Grid(5, 24_000, bulk_copies=True, warps=2, steps=2), MEMORY, 8)],
)
def test_bfloat16_passes_the_start_up_check(model, grid, sanitizer, streams):
    paths = paths_of(model, torch.bfloat16)
    kernel = HostMtp(paths.mtp, streams, grid, sanitizer)
    assert paths.fault_of(kernel, paths.random_frame(MIXED[:streams])) == ""


def assert_races(dtype, streams, grid, **faults):
    paths = paths_of("small", dtype)
    kernel = partial(HostMtp(paths.mtp, streams, grid, "thread"), **faults)
    frame = paths.random_frame(MIXED[:streams])
    with pytest.raises(KernelError, match="ThreadSanitizer: data race"):
        kernel(frame.state, frame.sampling_batch, frame.codes, frame.sums)


@pytest.mark.parametrize("barrier", [0, 1, 2, 3, 8])  # a layer's four, and the one before the draw
def test_each_grid_barrier_is_needed(barrier):
    assert_races(torch.bfloat16, 1, ONE_STREAM, removed_grid_barrier=barrier)


def test_shared_attention_needs_its_own_grid_barrier():
    assert_races(torch.float32, 3, SHARED_ATTENTION, removed_grid_barrier=1)


def test_the_block_barrier_before_the_sums_is_needed():
    assert_races(torch.bfloat16, 1, ONE_STREAM, removed_block_barrier=2)


DRAWS_ALONE = """
void persistent_mtp(const Arguments& arguments) {
  for (int i = warp(); i < kPasses * kStreams; i += kWarps) {
    const int book = i / kStreams + 1, stream = i % kStreams;
    const float* row = arguments.settings + arguments.slots[stream] * kSettings;
    const Settings settings{row[0], row[1], row[2], unsigned(arguments.keys[stream])};
    alignas(16) float scores[2 * kVocab];
    for (int id = lane() * 8; id < kVocab; id += id % 8 < 7 ? 1 : 249) {
      score(scores, id, arguments.logits[i * kVocab + id], settings, book);
    }
    const int code = Sampler(scores)(settings);
    if (lane() == 0) arguments.codes[stream * kBooks + book] = code;
  }
}
"""


def drawn_from(logits, settings):
    paths = paths_of("wordy")
    operands = Operands(paths.mtp.kernel_weights(), 8, Grid(1, 1 << 20, bulk_copies=True, warps=2, steps=1))
    operands.logits.copy_(logits)
    frame = paths.random_frame(settings)
    program = build(operands.source(FILES[1:-1]) + DRAWS_ALONE)
    launch(program, operands.tensors(frame.state, frame.sampling_batch, frame.codes, frame.sums))
    return frame.codes[:, 1:].T, frame.sampling_batch


@pytest.mark.parametrize("settings", [MIXED, [MTP_SAMPLING] * 8], ids=["mixed", "published"])
@pytest.mark.parametrize("shape", [torch.clone, torch.round, lambda logits: 8 * logits], ids=["flat", "tied", "peaked"])
def test_draws_are_those_of_the_reference(settings, shape):
    logits = shape(torch.randn((15, 8, 2048), generator=torch.Generator().manual_seed(1)))
    codes, sampling_batch = drawn_from(logits, settings)
    expected = torch.empty_like(codes)
    for book in range(1, 16):
        sampling.reference(logits[book - 1], sampling_batch, expected[book - 1], book)
    assert codes.tolist() == expected.tolist()


def test_logits_that_are_not_numbers_still_give_valid_codes():
    logits = torch.full((15, 8, 2048), torch.nan)
    logits[1], logits[2], logits[3, :, 77], logits[4, :, 99] = -torch.inf, torch.inf, 0.0, torch.inf
    codes, _ = drawn_from(logits, MIXED)
    assert ((codes >= 0) & (codes < 2048)).all()
    assert codes[3:5].tolist() == [[77] * 8, [99] * 8]


def test_the_engine_speaks_the_same_with_the_kernel():
    def speech():
        question = [{"role": "user", "content": "Hello"}]
        return omni.chat(question, voice="ethan", seed=3, max_tokens=4, max_audio_seconds=0.24).audio

    with models.load("random:tiny") as omni:
        expected, choice = speech(), omni._engine.runner.talk.mtp_choice
        choice.kernels[1], choice.graph_path = HostMtp(choice.mtp, 1, ONE_STREAM), None
        assert len(expected) > 2 * 1920
        np.testing.assert_allclose(speech(), expected, atol=1e-5)
