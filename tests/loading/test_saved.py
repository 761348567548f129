"""Files written by libraries and versions that are not installed here; `make_saved.py` says how."""

import json
import shutil

import pytest
from safetensors.torch import load_file, save_file

from runtime.loading.adapter import FILE
from runtime.models.config import CheckpointError
from tests.loading import files
from tests.loading.make_saved import SAVED, fingerprints

BASE = SAVED / "transformers-5.27"


def assert_holds(name, folder, **choices):
    expected = json.loads((SAVED / name / "expected.json").read_text())
    assert fingerprints(files.loaded_tensors(folder, **choices)) == pytest.approx(expected, abs=1e-5)


def test_a_checkpoint_with_the_names_of_transformers_5_27():
    assert "thinker.model.audio_tower.proj1.weight" in load_file(BASE / "model.safetensors")
    assert_holds(BASE.name, BASE)


@pytest.mark.parametrize("name", ["transformers-5.27-whole", "transformers-5.27-thinker", "peft-0.18"])
def test_an_adapter_gives_what_its_own_library_merges(name):
    assert_holds(f"adapter-{name}", BASE, adapter=SAVED / f"adapter-{name}")


def test_factors_of_both_layouts_in_one_adapter_are_refused(tmp_path):
    shutil.copytree(SAVED / "adapter-peft-0.18", tmp_path, dirs_exist_ok=True)
    tensors, module = load_file(tmp_path / FILE), "base_model.model.thinker.model.layers.0.mlp.experts"
    a, b = f"{module}.lora_A.weight", f"{module}.lora_B.weight"
    save_file(tensors | {a: tensors[b].T.contiguous(), b: tensors[a].T.contiguous()}, tmp_path / FILE)
    with pytest.raises(CheckpointError, match=r"misshapen tensors: thinker\.model\.layers\.0\.mlp\.experts$"):
        files.load_weights(BASE, adapter=tmp_path)


def modelopt_export(name, folder):
    shutil.copytree(SAVED / name, folder, dirs_exist_ok=True)
    base = {key.removeprefix("thinker."): x for key, x in files.loaded_tensors(BASE).items()}
    rest = {key: x.contiguous().clone() for key, x in base.items() if not key.startswith("model.layers.")}
    save_file(rest | load_file(folder / "layers.safetensors"), folder / "model.safetensors")
    return folder


@pytest.mark.parametrize("name", ["modelopt-tensor", "modelopt-row", "modelopt-block"])
def test_modelopt_fp8_gives_what_modelopt_dequantises(name, tmp_path):
    assert_holds(name, modelopt_export(name, tmp_path))


def test_modelopts_own_file_of_settings_is_enough(tmp_path):
    path = modelopt_export("modelopt-tensor", tmp_path) / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"quantization_config": None}))
    # The experts' down projections are too narrow to pack.
    assert files.kinds(files.load_weights(tmp_path).thinker.decoder) == ["fp8", "fp8", "fp8", "plain"]
