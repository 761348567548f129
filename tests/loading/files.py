"""Checkpoints for the loader's tests: one whose widths can be packed, and ways to store it differently."""

import functools
import json
import shutil
import tempfile
from pathlib import Path
from unittest import mock

import torch
from safetensors.torch import save_file

from bench.support import checkpoint, models
from runtime.kernels import packed
from runtime.kernels.ops import Ops
from runtime.loading import weight_loader
from runtime.loading.source import ModelSource, Startup

INDEX = "model.safetensors.index.json"
QUESTION = [checkpoint.turn("user", "Name three rivers.")]


@functools.cache
def packable():
    config, keeper = checkpoint.tiny_json(), tempfile.TemporaryDirectory()
    thinker, talker = config["thinker_config"], config["talker_config"]
    thinker["text_config"] |= {
        "hidden_size": 192,
        "moe_intermediate_size": 64,
        "num_hidden_layers": 2,
        "num_experts": 4,
    }
    thinker["audio_config"]["output_dim"] = thinker["vision_config"]["out_hidden_size"] = 192
    thinker["vision_config"]["deepstack_visual_indexes"] = [0]
    talker |= {"thinker_hidden_size": 192, "accept_hidden_layer": 1}
    # The shared expert is cut into one and a half ordinary ones.
    talker["text_config"] |= {"hidden_size": 64, "moe_intermediate_size": 64, "shared_expert_intermediate_size": 96}
    talker["text_config"] |= {"num_hidden_layers": 1, "num_experts": 4}
    talker["code_predictor_config"]["hidden_size"] = 64
    reference = checkpoint.make_reference(config)
    return models.Saved(config, reference, checkpoint.save_in_hub_layout(reference, config, Path(keeper.name)), keeper)


def tensors_of(saved):
    return checkpoint.hub_tensors(saved.reference)


def store(saved, tensors, folder, **config):
    """`saved` with other tensors, dealt between two shards so that the parts of one weight lie apart."""
    shutil.copytree(saved.folder, folder, ignore=shutil.ignore_patterns("*.safetensors"), dirs_exist_ok=True)
    places = {name: f"shard-{index % 2}.safetensors" for index, name in enumerate(tensors)}
    for shard in set(places.values()):
        save_file(
            {name: tensors[name].contiguous().clone() for name in tensors if places[name] == shard}, folder / shard
        )
    (folder / INDEX).write_text(json.dumps({"weight_map": places}))
    (folder / "config.json").write_text(json.dumps(saved.config | config))
    return folder


def reference_with(saved, changed):
    """transformers' model, with some tensors changed."""
    model = checkpoint.build_model(saved.config)
    tensors = tensors_of(saved) | changed
    for name, view in checkpoint.hub_tensors(model).items():
        view.copy_(tensors[name])
    return model


def assert_runs_as(reference, saved, folder, **settings):
    with models.load(folder, **settings) as omni:
        inputs = checkpoint.processor_inputs(saved.config, QUESTION)
        models.assert_matches_transformers(omni, reference, inputs, tokens=4, frames=3)
        return omni._engine.model


def load_weights(folder, **choices):
    """The model alone, with no engine."""
    return ModelSource.find(str(folder), **choices).load(torch.device("cpu"), torch.float32, Ops(), Startup())


def loaded_tensors(folder, **choices):
    """What the Thinker holds, unpacked, by published name."""
    with mock.patch.object(weight_loader, "fill", wraps=weight_loader.fill) as fill:
        load_weights(folder, **choices)
    return {
        name: packed.reference(place.views[0], torch.float32).reshape(place.shape)
        for name, place in fill.call_args.args[0].destinations.items()
        if name.startswith("thinker.")
    }


def kinds(decoder):
    """How the first layer's qkv, output, gate_up and down are held."""
    layer = decoder.layers[0]
    matrices = layer.qkv, layer.output, layer.mlp.gate_up, layer.mlp.down
    return [matrix.kind if isinstance(matrix, packed.Packed) else "plain" for matrix in matrices]
