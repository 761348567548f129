"""The samplers' distributions against transformers' logits processors."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import transformers

from runtime.engine.mtp_choice import MTP_SAMPLING
from runtime.kernels import sampling
from runtime.kernels.sampling import BARRED, DRAWN, ENDING, PROMPTED, SamplingBatch, SamplingParams
from runtime.options import TALKER_SAMPLING

VOCAB = 120
LOGITS = 2 * torch.randn(VOCAB, generator=torch.Generator().manual_seed(0))
SEEN, BANNED = [*LOGITS.topk(6).indices[::2].tolist(), int(LOGITS.argmin())], LOGITS.topk(4).indices[1::2].tolist()
SETTINGS = {
    "talker": TALKER_SAMPLING,
    "mtp": MTP_SAMPLING,
    "thinking": SamplingParams(0.6, 20, 0.95),
    "plain": SamplingParams(1.4),
    "nucleus": SamplingParams(1.0, 0, 0.5, 1.8),
    "min-p": SamplingParams(1.4, min_p=0.1),
    "min-p after top-p": SamplingParams(2.0, 40, 0.7, min_p=0.3),
}


def expected_chances(settings):
    processors = transformers.LogitsProcessorList(
        [
            transformers.RepetitionPenaltyLogitsProcessor(settings.repetition_penalty),
            transformers.SuppressTokensLogitsProcessor(BANNED),
            transformers.TemperatureLogitsWarper(settings.temperature),
            transformers.TopKLogitsWarper(settings.top_k or VOCAB),
            transformers.TopPLogitsWarper(settings.top_p),
            transformers.MinPLogitsWarper(settings.min_p),
        ]
    )
    return processors(torch.tensor([SEEN]), LOGITS[None].clone()).softmax(1)[0]


def sample(sampler, settings, count, logits=LOGITS, marks=None, may_end=1, salt=0):
    if marks is None:
        marks = {PROMPTED: SEEN[:2], DRAWN: SEEN[2:], BARRED: BANNED}
    flags = torch.zeros((count, len(logits)), dtype=torch.int32)
    for flag, ids in marks.items():
        flags[:, ids] += flag
    rows = torch.arange(count, dtype=torch.int32)  # consecutive keys are the hardest for a weak hash
    sampling_batch = SamplingBatch(
        torch.tensor([settings] * count, dtype=torch.float32), flags, rows, rows, torch.full_like(rows, may_end)
    )
    out = torch.empty_like(rows)
    sampler(logits.expand(count, -1).contiguous(), sampling_batch, out, salt)
    return out


def chi_square_excess(ids, chances):
    """In standard deviations above its mean. Rare ids share a cell."""
    counts, expected = ids.bincount(minlength=len(chances)), chances * len(ids)
    assert not counts[chances == 0].any()
    common = expected >= 5
    rare = (counts[~common].sum() - expected[~common].sum()) ** 2 / expected[~common].sum().clamp(min=1)
    statistic = ((counts - expected)[common] ** 2 / expected[common]).sum() + rare
    return float((statistic - common.sum()) / (2 * common.sum()) ** 0.5)


@pytest.mark.parametrize("name", SETTINGS)
def test_draws_follow_transformers_distribution(name):
    ids = sample(sampling.reference, SETTINGS[name], 40_000)
    assert chi_square_excess(ids, expected_chances(SETTINGS[name])) < 3.5
    # The kernel is too slow in the interpreter for statistics, and does not need them: its samples are the same.
    assert sample(sampling.launch, SETTINGS[name], 40).tolist() == ids[:40].tolist()


def test_the_statistic_tells_a_slightly_wrong_temperature():
    ids = sample(sampling.reference, SamplingParams(1.5), 40_000)
    assert chi_square_excess(ids, expected_chances(SamplingParams(1.4))) > 3.5


def test_salts_give_independent_draws():
    first, second = (
        sample(sampling.reference, SamplingParams(1.0), 20_000, torch.zeros(8), {}, salt=salt) for salt in (1, 2)
    )
    assert chi_square_excess(first * 8 + second, torch.full((64,), 1 / 64)) < 3.5


@pytest.mark.parametrize("sampler", [sampling.reference, sampling.launch])
class TestRules:
    def test_ties_at_the_kth_place_are_all_kept(self, sampler):
        ids = sample(sampler, SamplingParams(5.0, 2), 40, torch.tensor([3.0, 2, 2, 2, 1.9, 1.9]), {})
        assert set(ids.tolist()) == {0, 1, 2, 3}

    def test_an_end_id_waits_until_it_is_allowed(self, sampler):
        ids = [
            sample(sampler, SamplingParams(), 1, torch.tensor([1.0, 3, 2]), {ENDING: [1]}, may_end).item()
            for may_end in (0, 1)
        ]
        assert ids == [2, 1]

    def test_presence_and_frequency_count_draws_and_not_the_prompt(self, sampler):
        logits, marks = torch.tensor([3.0, 2.5, 2, 1.9]), {3 * DRAWN: [0], DRAWN: [1], PROMPTED: [2]}
        assert sample(sampler, SamplingParams(presence_penalty=0.9), 1, logits, marks).item() == 0
        assert sample(sampler, SamplingParams(frequency_penalty=0.4), 1, logits, marks).item() == 1
        assert sample(sampler, SamplingParams(presence_penalty=1.1), 1, logits, marks).item() == 2


@pytest.mark.parametrize("vocab", [100, 5000])
@pytest.mark.parametrize(
    "params", [SamplingParams(), SamplingParams(1.0, 20, 0.9), SamplingParams(1.0, min_p=1.0)], ids=str
)
def test_a_mask_is_as_if_the_other_ids_had_no_chance(params, vocab):
    generator = torch.Generator().manual_seed(0)
    logits, allowed = torch.randn(3, vocab, generator=generator), torch.rand(2, vocab, generator=generator) < 0.1
    allowed[1] = torch.arange(vocab) == 63  # a word's sign bit
    words = np.packbits(F.pad(allowed, (0, -vocab % 32)).numpy(), axis=1, bitorder="little").view(np.int32)
    rows, numbers = torch.arange(3, dtype=torch.int32), torch.tensor([2, 0, 1], dtype=torch.int32)
    plain = SamplingBatch(torch.tensor([params] * 3, dtype=torch.float32), None, rows, rows, rows)
    barred = torch.stack((~allowed[1], torch.zeros(vocab, dtype=torch.bool), ~allowed[0]))
    expected, drawn = torch.empty_like(rows), torch.empty_like(rows)
    sampling.reference(logits.masked_fill(barred, float("-inf")), plain, expected)
    for sampler in (sampling.reference, sampling.launch):
        sampler(logits, plain._replace(masks=torch.from_numpy(words), mask_numbers=numbers), drawn.zero_())
        assert drawn.tolist() == expected.tolist()


@pytest.mark.parametrize("value", [float("nan"), float("inf"), float("-inf")])
@pytest.mark.parametrize("vocab", [100, 5000])
def test_the_kernel_ends_with_a_valid_id_whatever_the_logits(value, vocab):
    assert 0 <= sample(sampling.launch, SamplingParams(1.0, 5, 0.5), 1, torch.full((vocab,), value), {}).item() < vocab


@pytest.mark.parametrize("top_k", [1, 20, 64, 65])
@pytest.mark.parametrize("layout", ["spread", "in one group", "tied", "few allowed"])
def test_a_shortlist_of_groups_gives_the_samples_of_a_whole_search(layout, top_k):
    logits = torch.randn(9000, generator=torch.Generator().manual_seed(top_k))
    if layout == "in one group":
        logits[4100:4150] += 6
    elif layout == "tied":
        logits[::70] = 5  # in more groups than a shortlist holds
    elif layout == "few allowed":
        logits[:8990] = float("-inf")
    params = SamplingParams(2.0, top_k, 0.9)
    assert (
        sample(sampling.launch, params, 4, logits, {}).tolist()
        == sample(sampling.reference, params, 4, logits, {}).tolist()
    )
