"""The engine's stages at the 30B shapes and default settings, on a fake GPU."""

from contextlib import contextmanager
from functools import partial

import torch

from bench.support.compile import fake_gpu
from runtime.engine import sizes
from runtime.engine.device import Stream
from runtime.engine.memory import Capacity, Footprint, Memory, limits_for
from runtime.engine.runner import ModelRunner
from runtime.kernels.ops import TritonOps
from runtime.loading.presets import preset_config, preset_json
from runtime.models.config import Config
from runtime.models.model import Model
from runtime.models.weights import Weights

H100_MEMORY = Memory(free=(81_559 - 600) << 20, total=81_559 << 20)  # less a CUDA context


def shallow_config():
    """Layers repeat their launches, so two of each show every kernel."""
    raw = preset_json("random:30b")
    thinker, talker = raw["thinker_config"], raw["talker_config"]
    for stack in (
        thinker["text_config"],
        talker["text_config"],
        talker["code_predictor_config"],
        raw["code2wav_config"],
    ):
        stack["num_hidden_layers"] = 1
    thinker["text_config"]["num_hidden_layers"], talker["accept_hidden_layer"] = 2, 1
    thinker["audio_config"]["encoder_layers"] = thinker["vision_config"]["depth"] = 1
    thinker["vision_config"]["deepstack_visual_indexes"] = [0]
    talker["num_code_groups"] = 16
    return Config.from_json(raw, {}, {})


def full_plan():
    return Footprint(preset_config("random:30b"), torch.bfloat16, Capacity()).plan(H100_MEMORY, fill=True)


@contextmanager
def runner_on(capability, config, cache_tokens=65_536, schemes=None):
    with fake_gpu(capability) as gpu, torch.inference_mode():
        device = torch.device("cuda", 0)
        model = Model(config, Weights(device, torch.bfloat16, schemes), TritonOps())
        yield gpu, ModelRunner(model, limits_for(model, Capacity(), cache_tokens), Stream(device, fixed_shapes=True))


def start_up_steps(runner):
    """Everything that start-up runs."""
    yield from (partial(runner.run, shape) for shape in runner.shapes())
    yield from (partial(runner.encode.encode_audio, chunks) for chunks in sizes.up_to(sizes.AUDIO_CHUNK_SIZES, 32))
    yield runner.encode.warm_eager_parts
