"""The first start, with Triton's interpreter and the mock driver standing in for a GPU."""

import json
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from unittest import mock

import pytest
import torch

from bench.support import checkpoint, models, native
from runtime import EngineError
from runtime.cli import main
from runtime.doctor import card
from runtime.engine import mtp_choice, sizes
from runtime.engine.memory import Capacity
from runtime.first_start import cases, choices, compiler, layout, sequence, tune, whole
from runtime.first_start.catalogue import catalogue
from runtime.first_start.record import Outcome, Record
from runtime.first_start.rehearsal import OPERATIONS, Blueprint
from runtime.kernels import hardware, tuning
from runtime.kernels.ops import Ops, TritonOps
from runtime.kernels.packed import Packed
from runtime.kernels.tuning import LaunchConfig
from runtime.loading.source import ModelSource

CPU = torch.device("cpu")
GPU = hardware.device_info(CPU)
H100 = hardware.DeviceInfo("H100", 90, 132, 232_448)
SMALL = {"kernels": "triton", "max_context": 64, "max_streams": 1}
BLUEPRINT = Blueprint.of(ModelSource.find("random:tiny"), torch.float32, Capacity(64, 1))


def new_process():
    tuning._chosen.clear()
    tuning.winners.cache_clear()
    hardware.unchained.clear()
    mtp_choice.held.clear()


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "triton"))
    monkeypatch.delenv("OMNI_CHECK")
    monkeypatch.setattr(whole, "TOKENS", 2)
    monkeypatch.setattr(whole, "FRAMES", 1)
    monkeypatch.setattr(whole, "CAPACITY", Capacity(64, 1))
    monkeypatch.setattr(sizes, "PROMPT_SIZES", (64,))
    monkeypatch.setattr(sizes, "AUDIO_CHUNK_SIZES", (2,))
    new_process()
    yield tmp_path / "qwen3-omni-runtime"
    new_process()


@pytest.fixture(scope="module")
def selection():
    return cases.select(BLUEPRINT, GPU)


@pytest.fixture
def few_cases(selection, monkeypatch):
    """The interpreter is slow. Gives a one-row product, and its tuning key."""
    product = next(it for it in selection.cases if it.timed and it.name.startswith("linear"))
    norm = next(it for it in selection.cases if it.name.startswith("norm audio"))
    monkeypatch.setattr(cases, "select", lambda *_: replace(selection, cases=[product, norm]))
    return product, next(iter(product.offers))


@pytest.fixture
def no_whole_check(monkeypatch):
    monkeypatch.setattr(whole, "check_whole", mock.Mock())


@pytest.fixture
def quick_kernels(monkeypatch, few_cases):
    """The references stand in for the kernels, and graphs call their steps."""
    for name in OPERATIONS:
        monkeypatch.setattr(TritonOps, name, staticmethod(getattr(Ops, name)))
    monkeypatch.setattr(native, "MockStream", QuickStream)


class QuickStream(native.MockStream):
    in_replay = False

    def __init__(self, device, *, record, **settings):
        super().__init__(device, record=False, **settings)

    def run_graph(self, handle):
        with mock.patch.object(QuickStream, "in_replay", True):
            super().run_graph(handle)


def start(name="tiny", **settings):
    new_process()
    with models.load(name, **SMALL | settings) as omni:
        return omni.first_start


def spoil(monkeypatch, name, when=lambda: True, by=lambda out: out.flip(-1)):
    right = getattr(TritonOps, name)

    def faulty(*arguments, **keywords):
        out = right(*arguments, **keywords)
        return by(out) if when() else out

    monkeypatch.setattr(TritonOps, name, staticmethod(faulty))


def test_first_start_passes_on_the_kernels_in_recorded_graphs_and_a_second_does_nothing(few_cases, cache):
    with native.load(dtype="bfloat16", **SMALL) as omni:
        first = omni.first_start
        assert not omni._engine.stream.library.mock_launches()
    assert not first.notes
    errors = first.findings["whole model"]
    assert [error for name, error in errors.items() if name.startswith("graph replay")] == [0] * 5
    assert [1e-4 < error < 0.1 for name, error in errors.items() if name.startswith("kernels")] == [True] * 4
    assert first.findings["weights compared with their files"] > 100

    idle = mock.Mock(side_effect=AssertionError)
    with (
        mock.patch.object(cases, "select", idle),
        mock.patch.object(layout, "check_layout", idle),
        mock.patch.object(whole, "check_whole", idle),
    ):
        assert start(dtype="bfloat16") == first
        with pytest.raises(AssertionError):
            start(dtype="bfloat16", quantize="int8")


def test_first_start_stops_at_a_wrong_kernel(few_cases, no_whole_check, monkeypatch, cache):
    spoil(monkeypatch, "norm", by=lambda out: 1.02 * out)
    with pytest.raises(EngineError, match=r"kernel norm audio disagrees.*omni doctor --report.*OMNI_CHECK=0"):
        start()
    assert not list(cache.rglob("*.json"))
    monkeypatch.setenv("OMNI_CHECK", "0")
    assert start() is None
    monkeypatch.setenv("OMNI_CHECK", "no")
    with pytest.raises(ValueError, match="OMNI_CHECK must be"):
        start()


def test_first_start_replaces_a_wrong_candidate_for_good(few_cases, no_whole_check, monkeypatch):
    product, key = few_cases
    offered = product.offers[key]

    def in_use():
        return tuning.choose(GPU, key, lambda: offered)

    tuning.save(GPU, {key: offered[2]}, tuning.user_cache())
    spoil(monkeypatch, "linear", when=lambda: in_use() in (offered[0], offered[2]))
    with pytest.warns(UserWarning, match=r"on interpreter, linear .* uses .* gave: WRONG") as warned:
        start()
    assert (len(warned), in_use()) == (1, offered[1])
    monkeypatch.setenv("OMNI_CHECK", "0")
    start()
    assert in_use() == offered[1]


def test_first_start_keeps_the_fastest_right_candidate(few_cases, no_whole_check, monkeypatch):
    product, key = few_cases
    _, wrong, right = choices.shortlist(product.offers[key])

    def in_use():
        return tuning.choose(GPU, key, lambda: product.offers[key])

    spoil(monkeypatch, "linear", when=lambda: in_use() == wrong)
    monkeypatch.setattr(choices, "can_time", lambda device: True)
    monkeypatch.setattr(tune, "timer", lambda *_: lambda: {wrong: 1e-6, right: 2e-6}.get(in_use(), 5e-6))
    with pytest.warns(UserWarning, match="which are wrong"):
        assert start().findings["trial"] == {product.name: "5.0 -> 2.0 us"}
    monkeypatch.setattr(tune, "timer", mock.Mock(side_effect=AssertionError))
    start()
    assert in_use() == right


@pytest.mark.parametrize(
    ("operation", "symptom"), [("experts", "the Thinker's tokens|row of logits"), ("depthwise_conv", "the waveform")]
)
def test_first_start_stops_at_a_fault_that_shows_only_in_replay(quick_kernels, monkeypatch, operation, symptom):
    spoil(monkeypatch, operation, when=lambda: QuickStream.in_replay)
    with pytest.raises(EngineError, match=f"graph replay against eager: .*({symptom})"):
        native.load(**SMALL)


def test_first_start_stops_at_a_kernel_that_only_the_whole_model_shows(quick_kernels, monkeypatch):
    spoil(monkeypatch, "patch_embed", by=lambda out: out * torch.nan)
    with pytest.raises(EngineError, match="off by nan"):
        native.load(**SMALL)


def test_first_start_does_without_dependent_launch_if_that_is_right(quick_kernels, monkeypatch):
    monkeypatch.setattr(hardware, "device_info", lambda device: H100)
    spoil(monkeypatch, "experts", when=lambda: QuickStream.in_replay and hardware.chained(H100)["CHAINED"])
    with pytest.warns(UserWarning, match="does without dependent launch, as at first graph replay") as warned:
        native.load(**SMALL).close()
    assert len(warned) == 1
    assert not start().dependent_launch
    assert hardware.chained(H100) == {"CHAINED": False}


def test_first_start_is_not_alarmed_by_ties(quick_kernels, monkeypatch, tmp_path):
    """Every expert ties with every other, and the kernels break the ties another way than the references."""
    saved = models.save("tiny")
    for name, weight in saved.reference.named_parameters():
        if name.endswith("mlp.gate.weight"):
            weight.data[:] = weight.data[0]
        elif name.endswith("experts.down_proj"):
            weight.data *= 30
    folder = checkpoint.save_in_hub_layout(saved.reference, saved.config, tmp_path)
    spoil(monkeypatch, "linear", by=lambda out: out + 1e-6 * torch.arange(out.shape[1]) / out.shape[1])
    with native.load(folder, **SMALL) as omni:
        assert max(omni.first_start.findings["whole model"].values()) < 1e-3


def test_first_start_stops_at_a_weight_packed_in_the_wrong_order(quick_kernels, monkeypatch):
    pack = Packed.of

    def out_of_order(source, scheme):
        packed = pack(source, scheme)
        return replace(packed, words=packed.words.roll(1, -1))

    assert start(quantize="int4").findings["weights compared with their files"] > 100
    monkeypatch.setattr(Packed, "of", out_of_order)
    monkeypatch.setenv("OMNI_CHECK", "again")
    with pytest.raises(EngineError, match=r"the weight thinker\.model\.layers.*differs from the checkpoint"):
        start(quantize="int4")


@pytest.mark.parametrize("settings", [{"speech_only": True}, {"enable_audio_output": False, "enable_vision": False}])
def test_first_start_checks_a_part_of_the_model(quick_kernels, settings):
    outcome = start(**settings)
    assert not outcome.notes
    assert ("waveform" in str(outcome.findings["whole model"])) == ("speech_only" in settings)


def test_first_start_has_a_case_for_each_operation_and_each_product_in_its_format():
    source = ModelSource.find("random:tiny", quantize="int8", quantize_head="fp8").without_speech()
    selection = cases.select(Blueprint.of(source, torch.bfloat16, Capacity(64, 2)), H100)
    covered = {key for selected in selection.cases for key in selected.offers}
    assert {key for key in selection.offers if "attention" not in key} <= covered
    assert {kind for kind in ("int4", "int8", "fp8") if kind in str(covered)} == {"int8", "fp8"}
    operations = {selected.name.split()[0] for selected in selection.cases}
    assert {"linear", "experts", "decode_attention", "sample", "patch_embed"} <= operations
    assert "causal_conv" not in operations
    blind = cases.select(Blueprint.of(source.without_vision(), torch.bfloat16, Capacity(64, 1)), H100)
    assert "patch_embed" not in {selected.name.split()[0] for selected in blind.cases}


def test_first_start_checks_nearly_every_choice_at_the_real_shapes(monkeypatch):
    monkeypatch.undo()  # of the few sizes
    selection = cases.select(Blueprint.of(ModelSource.find("random:30b"), torch.bfloat16, Capacity()), H100)
    assert len(selection.offers) > 100
    assert [key for key in selection.uncovered if not key.startswith("window_attention small")] == []


def test_first_start_is_done_once_among_eight_replicas(few_cases, monkeypatch):
    monkeypatch.setattr(whole, "check_whole", mock.Mock())
    source = ModelSource.find("random:tiny")
    monkeypatch.setattr(choices.Choices, "settle", mock.Mock())

    def replica(_):
        return sequence.load(source, CPU, torch.float32, TritonOps(), Capacity(64, 1), mock.Mock())[1]

    with pytest.warns(UserWarning, match="random weights"), ThreadPoolExecutor(8) as threads:
        outcomes = list(threads.map(replica, range(8)))
    assert whole.check_whole.call_count == 1
    assert outcomes == [outcomes[0]] * 8


@pytest.mark.parametrize("damage", [lambda text: text[:50], lambda text: "[]", lambda text: text.replace("8", "9")])
def test_first_start_ignores_a_damaged_record(damage):
    outcome = Outcome({"key": LaunchConfig(n=8)}, mtp={"a": mtp_choice.Trial(1, "", 2.0, 1.0)})
    record = Record(BLUEPRINT, CPU)
    record.write(outcome)
    record.read().apply(GPU)
    assert mtp_choice.held == outcome.mtp
    record.path.write_text(damage(record.path.read_text()))
    assert record.read() is None


def test_first_start_needs_no_cache_that_can_be_written(few_cases, no_whole_check, cache, caplog):
    cache.write_text("a file where the folder should be")
    assert start().findings["kernels"]
    assert "cannot be saved" in caplog.text


def test_first_start_opens_a_released_tuned_json_and_survives_a_damaged_one(cache):
    offered = [LaunchConfig(), LaunchConfig(n=8, k=64)]
    released = {"interpreter": {"key": {"k": 64, "library": "", "m": 1, "n": 8, "stages": 1, "warps": 4}}}
    cache.mkdir()
    for text, expected in ((json.dumps(released), offered[1]), ('{"interpreter": 3}', offered[0]), ("{", offered[0])):
        (cache / "tuned.json").write_text(text)
        new_process()
        assert tuning.choose(GPU, "key", lambda: offered) == expected


def test_first_start_compiles_in_other_processes_and_a_failure_there_is_only_told(tmp_path, caplog):
    product = catalogue(BLUEPRINT.config)["linear mtp qkv x1"]
    jobs = [partial(compiler.candidates, product, torch.float32, choices.shortlist)] * 2
    with compiler.Compilation(H100, jobs) as sound, compiler.Compilation(H100, [int]) as broken:
        assert (sound.wait(), broken.wait()) == (True, False)
    assert sound.done == len(list(tmp_path.glob("triton/*/*.cubin"))) == 3
    assert "one at a time" in caplog.text


@pytest.mark.parametrize("faulty", [False, True])
def test_first_start_report_has_what_a_maintainer_needs_and_no_path(quick_kernels, monkeypatch, tmp_path, faulty):
    monkeypatch.setattr(card, "_LENGTHS", (2, 2))
    monkeypatch.setattr(card, "_REPEATS", 1)
    monkeypatch.setattr(card, "_QUESTION_SECONDS", 1)
    monkeypatch.setattr(card, "_COPY_BYTES", 1 << 20)
    if faulty:
        monkeypatch.setattr(TritonOps, "norm", mock.Mock(side_effect=OSError(f"no {tmp_path}/secret/file")))
    model, file = models.saved("tiny").folder, tmp_path / "report.json"
    flags = ["--device", "cpu", "--kernels", "triton", "--max-context", "64", "--max-streams", "1"]
    assert main(["doctor", "--model", str(model), "--report", str(file), *flags]) == faulty
    assert not any(part in file.read_text() for part in (model.name, tmp_path.name, "secret"))
    report = json.loads(file.read_text())
    assert report["versions"]["torch"]
    assert report["first start"]["findings"]["kernels"]
    if faulty:
        assert "norm audio" in report["error"]
    else:
        assert list(report["times"]) == ["first audio", "frame", "token"]
        assert all(0 < row["floor ms"] < row["ms"] for row in report["times"].values())
