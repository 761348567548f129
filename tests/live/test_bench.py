import numpy as np

from bench import live, turns
from bench.support.utterances import Utterance
from tests.live.calling import quiet, voice


def test_the_benchmark_times_both_endings_and_a_growing_history(omni):
    row = live.waits(omni, voice(1), 0.5, 1)
    assert min(row["after silence, ms"], row["after commit, ms"], row["chat, ms"]) > 0
    early, late = live.host_work(omni, voice(1), 5)
    assert (early["turns"], late["turns"]) == (1, 5)
    assert late["prompt tokens"] > 5 * early["prompt tokens"]


def test_the_turns_benchmark_counts_false_cuts_and_times_from_the_last_word(omni):
    samples = np.concatenate((voice(0.2), quiet(0.4), voice(0.2)))
    outcome = turns.hold_turn(omni, {"silence_seconds": 0.2}, Utterance(samples, 0.8))
    assert outcome.false_cuts == 1
    assert 200 <= outcome.turn_ended <= outcome.first_audio
