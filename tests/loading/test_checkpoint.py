"""Plain checkpoints: their faults, other ways to save them, and the published one's layout."""

import re
import shutil
from collections import Counter
from dataclasses import replace

import pytest
import torch
import transformers
from safetensors.torch import load_file

from bench.support import checkpoint, models
from runtime import InputError
from runtime.kernels.ops import Ops
from runtime.loading import weight_loader
from runtime.loading.checkpoint import read_config
from runtime.loading.presets import preset_config
from runtime.models.config import CheckpointError
from runtime.models.model import Model
from runtime.models.weights import Weights
from tests.loading import files

EXPERT = "talker.model.layers.0.mlp.experts.3.up_proj.weight"
FUSED = "talker.model.layers.0.mlp.experts.gate_up_proj"


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({EXPERT: None}, f"lacks tensors: {EXPERT}"),
        ({"thinker.spare.weight": torch.ones(2)}, "unexpected tensors: thinker.spare.weight"),
        ({EXPERT: torch.ones(32, 128)}, f"misshapen tensors: {EXPERT} [32, 128], expected [64, 64]"),
        ({EXPERT: torch.ones(64, 64, dtype=torch.int8)}, f"{EXPERT} is stored as I8"),
        ({EXPERT: None, FUSED: torch.ones(4, 128, 64).to(torch.float8_e4m3fn)}, f"{FUSED} is stored as F8_E4M3"),
    ],
)
def test_a_faulty_tensor_is_named(changes, message, tmp_path):
    tensors = {name: x for name, x in (files.tensors_of(files.packable()) | changes).items() if x is not None}
    with pytest.raises(CheckpointError, match=re.escape(message)):
        models.load(files.store(files.packable(), tensors, tmp_path))


@pytest.mark.parametrize("kept", [0, 100, -1, None], ids=["empty", "in its header", "by a byte", "absent"])
def test_a_truncated_shard_is_named(kept, tmp_path):
    shard = sorted(shutil.copytree(files.packable().folder, tmp_path / "model").glob("*.safetensors"))[1]
    content = shard.read_bytes()
    shard.unlink() if kept is None else shard.write_bytes(content[:kept])
    with pytest.raises(CheckpointError, match=f"cannot read {shard.name}"):
        models.load(shard.parent)


def test_threads_share_out_the_weights(monkeypatch):
    monkeypatch.setattr(weight_loader, "_RUN_ELEMENTS", 20_000)
    saved = files.packable()
    files.assert_runs_as(saved.reference, saved, saved.folder)


@pytest.mark.parametrize("fused", [False, True], ids=["experts apart", "experts fused"])
def test_a_checkpoint_saved_again_by_transformers_loads(fused, tmp_path):
    saved = files.packable()
    again = type(saved.reference).from_pretrained(saved.folder, dtype=torch.float32)
    again.save_pretrained(tmp_path, save_original_format=not fused)
    assert any(name.endswith("gate_up_proj") for name in load_file(tmp_path / "model.safetensors")) == fused
    files.assert_runs_as(saved.reference, saved, tmp_path, tokenizer=saved.folder)


@pytest.mark.parametrize(
    ("part", "saving"),
    [("thinker", {}), ("thinker", {"save_original_format": False}), ("", {}), ("", {"max_shard_size": "1MB"})],
    ids=["the Thinker", "the Thinker, fused", "no Talker", "no Talker, in shards"],
)
def test_a_checkpoint_saved_without_speech_loads_for_text(part, saving, tmp_path):
    saved = files.packable()
    again = type(saved.reference).from_pretrained(saved.folder, dtype=torch.float32)
    again.disable_talker()
    again.get_submodule(part).save_pretrained(tmp_path, **saving)
    question = [checkpoint.turn("user", checkpoint.picture(64, 64), checkpoint.sound(0.5), "What is this?")]
    inputs = checkpoint.processor_inputs(saved.config, question)
    expected = checkpoint.reference_run(again, inputs, thinker_max_new_tokens=4).ids[0, -4:].tolist()
    with models.load(tmp_path, tokenizer=saved.folder) as omni:
        assert omni.chat(question, max_tokens=4, temperature=0).token_ids == expected
        assert omni.config.tokens.im_end == saved.config["im_end_token_id"]
        assert omni.config.speech is None


def test_the_published_thinker_alone_has_the_published_ids(hub_files, tmp_path):
    transformers.AutoConfig.from_pretrained(hub_files).thinker_config.save_pretrained(tmp_path)
    assert read_config(tmp_path) == replace(
        read_config(hub_files), speech=None, generation=read_config(tmp_path).generation
    )


def save_processor(folder, **pictures):
    pictures = checkpoint.PICTURE_SETTINGS | pictures
    transformers.Qwen3OmniMoeProcessor(
        image_processor=transformers.Qwen2VLImageProcessor(**pictures),
        video_processor=transformers.Qwen2VLVideoProcessor(**pictures),
        feature_extractor=transformers.WhisperFeatureExtractor(**checkpoint.SOUND_SETTINGS | {"hop_length": 200}),
        tokenizer=checkpoint.make_tokenizer(files.packable().config),
    ).save_pretrained(
        shutil.copytree(files.packable().folder, folder, ignore=shutil.ignore_patterns("chat_template.*"))
    )
    return folder


def test_the_processor_that_transformers_saves_outranks_the_hubs(tmp_path):
    config = read_config(save_processor(tmp_path / "model", min_pixels=4096, max_pixels=65_536, image_std=[0.25] * 3))
    assert (config.vision.min_pixels, config.vision.max_pixels, config.vision.pixel_std) == (4096, 65_536, 0.25)
    assert config.audio.hop == 200


def test_a_processor_that_scales_pixels_otherwise_is_refused(tmp_path):
    with pytest.raises(CheckpointError, match="do_normalize=False"):
        read_config(save_processor(tmp_path / "model", do_normalize=False))


def test_a_missing_chat_template_comes_from_another_model(tmp_path):
    original = files.packable().folder
    folder = shutil.copytree(original, tmp_path / "model", ignore=shutil.ignore_patterns("chat_template.*"))
    with models.load(folder) as omni, pytest.raises(InputError, match="no chat template"):
        omni.chat("Hi")
    with models.load(folder, tokenizer=original) as omni:
        assert omni.chat("Hi", max_tokens=1).token_ids


def test_a_load_accounts_for_its_time():
    with models.load(files.packable().folder) as omni:
        assert list(omni.startup.seconds) == [
            "plan and tokenizer",
            "layout",
            "download",
            "weights",
            "kernels and graphs",
        ]
        assert re.match(r"ready in \d+\.\d s: plan and tokenizer \d", str(omni.startup))


def test_the_preset_is_the_published_config(hub_files):
    published = read_config(hub_files)
    assert replace(preset_config("random:30b"), generation=published.generation) == published


def test_the_published_config_asks_for_the_published_tensors(hub_files):
    weights = Weights(torch.device("meta"), torch.bfloat16)
    Model(read_config(hub_files), weights, Ops())
    ours = Counter((re.sub(r"\d+(?=\.)", "N", name), str(list(to.shape))) for name, to in weights.destinations.items())
    published = Counter()
    for name, shape, count in re.findall(r"(\S+) (\[.*\]) x(\d+)", (hub_files / "tensors.txt").read_text()):
        published[re.sub(r"(\d+|E)(?=\.)", "N", name), shape] += int(count)
    assert ours == published
    assert ours.total() == 28_010
