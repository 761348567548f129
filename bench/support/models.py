"""Test checkpoints, made once a process, and ways to run and compare them."""

import contextlib
import functools
import json
import tempfile
import warnings
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import numpy as np
import torch

from bench.support import checkpoint
from runtime import Omni
from runtime.features import generate
from runtime.loading import presets

CONFIGS = {
    "tiny": checkpoint.tiny_json,
    "unlike": checkpoint.unlike_json,
    "real_widths": checkpoint.real_widths_json,
    "as_if_trained": checkpoint.tiny_json,
}

# Exact tests need every choice to be this far from a tie; float32 rounding moves a logit by about 1e-6.
CLEAR_MARGIN = 2e-5


class Saved(NamedTuple):
    config: dict
    reference: torch.nn.Module
    folder: Path
    keeper: tempfile.TemporaryDirectory


def save(name):
    config, keeper = CONFIGS[name](), tempfile.TemporaryDirectory()
    reference = checkpoint.make_reference(config)
    if name == "as_if_trained":
        checkpoint.as_if_trained(reference)
    return Saved(config, reference, checkpoint.save_in_hub_layout(reference, config, Path(keeper.name)), keeper)


saved = functools.cache(save)


def load(name="tiny", **settings):
    """`name` is one of CONFIGS, a built-in model or a folder. The defaults are a small engine on the CPU."""
    source = saved(name).folder if name in CONFIGS else name
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*random weights")
        return Omni.from_pretrained(source, **{"device": "cpu", "max_context": 2048, "max_streams": 4} | settings)


@contextlib.contextmanager
def published_vocabulary(folder):
    """Gives random:tiny the vocabulary of the checkpoint in `folder`. Load it with `tokenizer=folder`."""
    raw, published = presets.preset_json("random:tiny"), json.loads((Path(folder) / "config.json").read_bytes())
    for ours, theirs in ((raw, published), (raw["thinker_config"], published["thinker_config"])):
        ours |= {name: value for name, value in theirs.items() if name.endswith("_token_id")}
    raw["thinker_config"]["text_config"]["vocab_size"] = published["thinker_config"]["text_config"]["vocab_size"]
    with mock.patch.object(presets, "preset_json", return_value=raw):
        yield


def greedy_outcomes(omni, inputs, **limits):
    """What `generate` computes for each row, codec codes included."""
    return generate.run(omni._engine, inputs | {"talker_do_sample": False} | limits)[0]


def relative_error(ours, expected):
    ours, expected = (np.asarray(torch.as_tensor(x).detach().cpu().double()).ravel() for x in (ours, expected))
    assert ours.shape == expected.shape
    return np.linalg.norm(ours - expected) / np.linalg.norm(expected)


def assert_matches_transformers(omni, reference, inputs, tokens=6, frames=8):
    limits = {
        "thinker_max_new_tokens": tokens,
        "talker_max_new_tokens": frames + 1,
        "talker_min_new_tokens": frames + 1,
    }
    expected = checkpoint.reference_run(reference, inputs, **limits)
    assert min(expected.router_margin, expected.logit_margin) > CLEAR_MARGIN, "choose an input clear of near ties"
    [ours] = greedy_outcomes(omni, inputs, **limits)
    assert ours.tokens == expected.ids[0, inputs["input_ids"].shape[1] :].tolist()
    assert ours.summary.codes.reshape(frames, -1).T.tolist() == expected.codes[0].tolist()
    assert relative_error(ours.samples, expected.waveform) < 1e-3


def assert_same_reply(ours, expected):
    """Batching changes the order of sums, so samples agree to rounding. One other code would move them far more."""
    assert (ours.token_ids, ours.finish_reason) == (expected.token_ids, expected.finish_reason)
    assert (ours.audio is None) == (expected.audio is None)
    if expected.audio is not None:
        np.testing.assert_allclose(ours.audio, expected.audio, atol=1e-4, rtol=0)
