"""`generate`'s streamers, criteria, processors and scores, beside transformers' on the same checkpoint."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import transformers
from transformers import GenerationConfig, LogitsProcessorList, StoppingCriteriaList

from bench.support import checkpoint, models, native
from bench.support.checkpoint import picture, processor_inputs, turn
from runtime import EngineError, InputError

ROWS = [
    [turn("user", "Who are you?")],
    [turn("user", picture(64, 64), "What can you see?")],
    [turn("system", "Be brief."), turn("user", "Name three rivers.")],
]
SPEECH = {"talker_max_new_tokens": 8, "talker_min_new_tokens": 8, "talker_do_sample": False}
RECORD = {"return_dict_in_generate": True, "output_scores": True, "output_logits": True}
TEXT = {"return_audio": False, "thinker_max_new_tokens": 6}


def inputs_for(*conversations):
    return processor_inputs(models.saved("tiny").config, *conversations)


def theirs(**arguments):
    reference = models.saved("tiny").reference
    return reference.generate(**{"thinker_eos_token_id": reference.config.im_end_token_id} | arguments)


def runner_up(ids, scores):
    """Never the token that the device draws."""
    return scores.scatter(1, scores.argmax(1, keepdim=True), -torch.inf)


def reseed(ids, scores):
    torch.manual_seed(ids.shape[1])
    return scores


def assert_same_record(ours, expected):
    assert torch.equal(ours.sequences, expected.sequences)
    ends = ours.sequences[:, -len(expected.scores) :] == models.saved("tiny").reference.config.im_end_token_id
    live = ends.cumsum(1) - ends.int() == 0  # transformers goes on computing rows that have ended
    for name in ("logits", "scores"):
        torch.testing.assert_close(
            torch.stack(ours[name], 1)[live], torch.stack(expected[name], 1)[live], atol=1e-4, rtol=0
        )


class Recorder:
    def __init__(self):
        self.calls = []

    def put(self, value):
        self.calls.append((value.dtype, value.tolist()))

    def end(self):
        self.calls.append("end")


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"repetition_penalty": 1.5, "min_new_tokens": 3, "thinker_logits_processor": [runner_up]},
        {"do_sample": True, "temperature": 1.5, "top_k": 30, "top_p": 0.8, "logits_processor": [runner_up, reseed]},
        {"do_sample": True, "top_k": 0, "thinker_min_p": 0.1, "logits_processor": [reseed]},
        {"logits_processor": LogitsProcessorList([transformers.NoRepeatNGramLogitsProcessor(1)])},
    ],
)
def test_scores_logits_and_processors_on_a_padded_batch(tiny, settings):
    arguments = inputs_for(*ROWS) | TEXT | RECORD | settings
    assert_same_record(tiny.generate(**arguments), theirs(**arguments))


def test_the_engines_own_min_p_keeps_what_transformers_keeps(tiny):
    arguments = inputs_for(ROWS[0]) | TEXT | {"thinker_max_new_tokens": 1, "do_sample": True, "min_p": 0.4}
    kept = theirs(**arguments, **RECORD).scores[0][0].isfinite().nonzero().flatten().tolist()
    torch.manual_seed(0)
    drawn = tiny.generate(**arguments, num_return_sequences=60)[:, -1].tolist()
    assert 1 < len(kept) < 10
    assert set(drawn) == set(kept)


def test_num_return_sequences_beyond_the_engines_slots(tiny):
    sampled = {"do_sample": True, "thinker_num_return_sequences": 3, "logits_processor": [reseed]}
    arguments = inputs_for(ROWS[0], ROWS[2]) | TEXT | RECORD | sampled | {"thinker_max_new_tokens": 3}
    ours = tiny.generate(**arguments)
    assert_same_record(ours, theirs(**arguments))
    assert len({tuple(row) for row in ours.sequences.tolist()}) == 6


@pytest.mark.parametrize("hooks", [{}, {"logits_processor": [lambda ids, scores: scores]}])
def test_a_streamer_gets_the_same_calls_when_a_row_ends_early(tiny, hooks):
    arguments = inputs_for(*ROWS) | TEXT | hooks
    end = tiny.generate(**arguments)[0, -4].item()
    arguments |= {"thinker_eos_token_id": end, "pad_token_id": 0}
    ours, expected = Recorder(), Recorder()
    ids = tiny.generate(**arguments, streamer=ours)
    assert torch.equal(ids, theirs(**arguments, thinker_streamer=expected))
    assert ours.calls == expected.calls
    assert ids[0, -3:].tolist() == [0, 0, 0]


def test_text_iterator_streamer_from_a_thread(tiny):
    class Numbers:
        def decode(self, ids, **_):
            return "".join(f"{token} " for token in ids)

    inputs, streamer = inputs_for(ROWS[0]), transformers.TextIteratorStreamer(Numbers(), skip_prompt=True, timeout=30)
    with ThreadPoolExecutor(1) as pool:
        job = pool.submit(tiny.generate, **inputs, **SPEECH, max_new_tokens=6, thinker_streamer=streamer)
        pieces = list(streamer)
    assert pieces == [*(f"{token} " for token in theirs(**inputs, **TEXT)[0, -6:].tolist()), ""]
    assert job.result()[1].shape == (1, 1, 7 * 1920 - 555)


def test_stopping_criteria_end_each_row_and_see_the_scores(tiny):
    inputs, seen = inputs_for(*ROWS), []

    def stop(ids, scores):
        seen.append((ids.tolist(), len(scores)))
        return torch.tensor([1, 4, 2]) <= len(scores)

    arguments = inputs | TEXT | RECORD | {"stopping_criteria": StoppingCriteriaList([stop]), "pad_token_id": 0}
    assert torch.equal(tiny.generate(**arguments).sequences, theirs(**arguments).sequences)
    assert len(seen) == 8
    assert seen[:4] == seen[4:]


def test_the_talker_speaks_what_the_host_chose(tiny):
    inputs = inputs_for(ROWS[0])
    width = inputs["input_ids"].shape[1]
    stop = StoppingCriteriaList([lambda ids, scores: ids.shape[1] == width + 5])
    hooks = {"thinker_logits_processor": [runner_up], "thinker_stopping_criteria": stop}
    expected = checkpoint.reference_run(models.saved("tiny").reference, inputs, **SPEECH, **hooks)
    ids, wave = tiny.generate(**inputs, **SPEECH, **hooks)
    assert torch.equal(ids, expected.ids)
    assert models.relative_error(wave, expected.waveform) < 1e-3
    assert models.relative_error(wave, tiny.generate(**inputs, **SPEECH, max_new_tokens=5)[1]) > 0.1
    # Six rows take turns in four slots.
    ids, waves = tiny.generate(**inputs_for(*[ROWS[0]] * 6), **SPEECH, **hooks)
    assert torch.equal(ids, expected.ids.expand(6, -1))
    assert max(models.relative_error(wave, expected.waveform) for wave in waves) < 1e-3


def test_a_generation_config_yields_to_arguments(tiny):
    config = GenerationConfig(repetition_penalty=3.0, min_new_tokens=2, num_beams=1, talker_top_k=50, **RECORD)
    for more in ({"generation_config": config}, {"thinker_generation_config": config, "repetition_penalty": 0.5}):
        arguments = inputs_for(ROWS[0]) | TEXT | more
        assert_same_record(tiny.generate(**arguments), theirs(**arguments))


def test_the_thinker_gives_ids_and_runs_no_talker(tiny, monkeypatch):
    monkeypatch.setattr(tiny._engine.runner, "talk", None)  # a step of the Talker would stop the engine
    arguments = inputs_for(*ROWS) | {"generation_config": GenerationConfig(max_new_tokens=4)}
    assert torch.equal(tiny.thinker.generate(**arguments), models.saved("tiny").reference.thinker.generate(**arguments))


def test_values_that_ask_for_nothing(tiny):
    idle = {
        "output_scores": False,
        "output_attentions": False,
        "no_repeat_ngram_size": 0,
        "talker_logits_processor": [],
    }
    defaults = GenerationConfig(num_beams=1, typical_p=1.0, length_penalty=1.0, max_length=20, use_cache=True)
    arguments = inputs_for(ROWS[0]) | TEXT
    ours = tiny.generate(**arguments, **idle, generation_config=defaults, return_dict_in_generate=True)
    assert (ours.scores, ours.logits) == (None, None)
    assert torch.equal(ours.sequences, tiny.generate(**arguments, output_logits=True))


@pytest.mark.parametrize(
    ("hooks", "error"),
    [
        ({"logits_processor": [lambda ids, scores: 1 / 0]}, ZeroDivisionError),
        ({"stopping_criteria": [lambda ids, scores: 1 / 0]}, ZeroDivisionError),
        ({"logits_processor": [lambda ids, scores: scores.repeat(1, 2)]}, InputError),
        ({"logits_processor": [lambda ids, scores: scores - torch.inf], "do_sample": True}, InputError),
        ({"num_beams": 2}, InputError),
    ],
)
def test_an_error_ends_the_streamer_and_leaves_the_engine_well(tiny, hooks, error):
    inputs, streamer = inputs_for(*ROWS), Recorder()
    with pytest.raises(error):
        tiny.generate(**inputs, **hooks, streamer=streamer)
    assert streamer.calls[-1] == "end"
    tiny.generate(**inputs_for(*ROWS, ROWS[0]), **TEXT, **RECORD)
    assert tiny.health().free_slots == 4


def test_a_hook_that_blocks_with_every_slot_keeps_nobody_waiting(tiny):
    blocked, released = threading.Event(), threading.Event()

    def block(ids, scores):
        blocked.set()
        assert released.wait(60)
        return scores

    arguments = inputs_for(*ROWS, ROWS[0]) | TEXT
    expected = tiny.generate(**arguments)
    with ThreadPoolExecutor(1) as pool:
        job = pool.submit(tiny.generate, **arguments, logits_processor=[block])
        assert blocked.wait(60)
        beside, reply = tiny.generate(**arguments), tiny.chat("Hi", voice=None, max_tokens=2)
        released.set()
    assert len(reply.token_ids) == 2
    assert beside.tolist() == job.result().tolist() == expected.tolist()


def test_two_hooked_batches_that_do_not_fit_the_cache_both_finish():
    arguments = inputs_for(*ROWS) | TEXT | RECORD | {"logits_processor": [runner_up], "thinker_max_new_tokens": 4}
    with models.load(max_context=96, cache_tokens=96) as omni, ThreadPoolExecutor(2) as pool:
        jobs = [pool.submit(omni.generate, **arguments) for _ in range(2)]
        for job in jobs:
            assert_same_record(job.result(), theirs(**arguments))
        assert omni.health().preemptions > 0


def test_closing_the_model_ends_a_hooked_call():
    with models.load() as omni, pytest.raises(EngineError, match="closed"):
        omni.generate(**inputs_for(ROWS[0]), logits_processor=[lambda ids, scores: omni.close() or scores])


@pytest.mark.parametrize("kernels", ["torch", "triton"])
def test_graphs_hand_over_the_right_logits_beside_a_neighbour(kernels):
    """The mock driver runs work late, and the neighbour's passes, which are launched ahead, overwrite the logits."""
    rows, tokens = (ROWS[::2], 6) if kernels == "torch" else (ROWS[:1], 2)
    arguments = inputs_for(*rows) | TEXT | RECORD | {"logits_processor": [runner_up], "thinker_max_new_tokens": tokens}
    settings = {"enable_audio_output": False, "enable_vision": False, "max_streams": len(rows) + 1}
    with native.load(
        kernels=kernels, max_context=4096 if kernels == "torch" else 128, cache_tokens=8192, **settings
    ) as omni:
        with omni.stream("Hi", min_tokens=4000, max_tokens=4000) as neighbour:
            next(neighbour)
            ours = omni.generate(**arguments)
            assert omni.health().running == 1, "the neighbour must have outlasted it"
        assert not omni._engine.stream.errors
    assert_same_record(ours, theirs(**arguments))
