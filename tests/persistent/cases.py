"""Small MTP models, and sampling settings that reach every branch."""

from dataclasses import replace

import torch

from bench.persistent_mtp import loud_paths
from runtime.engine.mtp_choice import MTP_SAMPLING
from runtime.kernels.ops import Ops
from runtime.kernels.sampling import SamplingParams
from runtime.loading.presets import preset_config

GREEDY = SamplingParams()
MIXED = [
    MTP_SAMPLING,
    GREEDY,
    SamplingParams(temperature=0.7),
    SamplingParams(temperature=1.5, top_k=3),
    SamplingParams(temperature=2.0, top_p=0.3),
    SamplingParams(temperature=1.0, top_k=1),
    SamplingParams(temperature=3.0, top_k=5000, top_p=0.05),
    SamplingParams(top_k=4, top_p=0.5),
]

# Codebooks, vocabulary, and the decoder's sizes.
MODELS = {
    "small": (
        3,
        64,
        {"layers": 2, "hidden_size": 48, "heads": 2, "kv_heads": 1, "head_dim": 32, "intermediate_size": 64},
    ),
    "awkward": (
        3,
        264,
        {"layers": 2, "hidden_size": 104, "heads": 6, "kv_heads": 2, "head_dim": 16, "intermediate_size": 72},
    ),
    "long": (
        16,
        40,
        {"layers": 1, "hidden_size": 16, "heads": 2, "kv_heads": 1, "head_dim": 128, "intermediate_size": 16},
    ),
    "wordy": (
        16,
        2048,
        {"layers": 1, "hidden_size": 8, "heads": 1, "kv_heads": 1, "head_dim": 16, "intermediate_size": 8},
    ),
}


def paths_of(name, dtype=torch.float32, device="cpu", ops=Ops):
    books, vocab, sizes = MODELS[name]
    speech = preset_config("random:tiny").speech
    decoder = replace(speech.mtp, rope_theta=100.0, eps=1e-2, **sizes)
    speech = replace(speech, codebooks=books, mtp_vocab=vocab, mtp=decoder)
    return loud_paths(speech, torch.device(device), dtype, ops())
