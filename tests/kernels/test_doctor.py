"""The doctor and the tuner, with the interpreter standing in for a GPU."""

from dataclasses import replace
from unittest import mock

import pytest
import torch

from bench.support import models
from runtime.cli import main
from runtime.doctor import replay, report
from runtime.first_start import tune
from runtime.first_start.catalogue import catalogue
from runtime.kernels import hardware, tuning
from runtime.kernels.ops import Ops, TritonOps
from runtime.loading.presets import preset_config
from tests.kernels.cases import CASES

CPU = torch.device("cpu")
DOCTOR = ["doctor", "--model", "random:tiny", "--device", "cpu"]


def test_doctor_shows_the_plan_and_checks_kernels(capsys):
    assert main([*DOCTOR, "--kernels", "triton", "--only", "mtp"]) == 0
    shown = capsys.readouterr().out
    assert "GiB  weights" in shown
    assert shown.count(" ok  rms") == 6


def test_doctor_goes_on_past_a_kernel_that_raises(capsys):
    with mock.patch.object(TritonOps, "linear", mock.Mock(side_effect=RuntimeError("no luck"))):
        assert main([*DOCTOR, "--kernels", "triton", "--only", "mtp"]) == 1
    shown = capsys.readouterr().out
    assert (shown.count("FAILED  RuntimeError: no luck"), shown.count(" ok  rms")) == (4, 2)


def test_catalogue_covers_every_operation():
    names = catalogue(preset_config("random:30b"), batches=True)
    assert {name.split()[0] for name in names} == {name for name in vars(Ops) if not name.startswith("_")}


def test_replay_check_tells_equal_runs_from_different_ones():
    with models.load("tiny") as omni:
        (first, _), (second, _) = (replay.outcomes(omni._engine.model, graphs=graphs) for graphs in (True, False))
    assert all(replay.same(first[name], second[name]) for name in first)
    nudged = first["audio"].samples.copy()
    nudged[-1] += 1e-6
    assert not replay.same(first["audio"], replace(first["audio"], samples=nudged))


@pytest.fixture
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    yield
    tuning.save(hardware.device_info(CPU), {}, tmp_path / "forget.json")


def test_tuning_goes_on_past_a_case_and_a_candidate_that_raise(empty_cache, capsys):
    timings = mock.Mock(side_effect=[5e-6, RuntimeError("invalid argument"), 2e-6, *[9e-6] * 20])
    cases = {"broken": mock.Mock(side_effect=RuntimeError("no luck")), "sound": CASES["linear x1 bias silu"]}
    with mock.patch.object(tune, "timer", return_value=timings):
        assert not report.tune_kernels(cases, CPU, torch.float32)
    shown = capsys.readouterr().out
    for line in ("FAILED  RuntimeError: no luck", "5.0 ->       2.0 us", "FAILED  RuntimeError: invalid argument"):
        assert line in shown


def test_the_fastest_correct_candidate_is_saved_and_then_used(empty_cache, capsys):
    case, gpu = CASES["linear x1 bias silu"], hardware.device_info(CPU)
    with tuning.trial({}) as first:
        tune.check(case, CPU, torch.float32)
    [(key, offered)] = first.faced.items()
    broken, fastest_correct = offered[1], offered[2]

    def current():
        return tuning.choose(gpu, key, lambda: offered)

    def check(*arguments, real=tune.check):
        return replace(real(*arguments), passed=current() != broken)

    seconds = {broken: 1e-6, fastest_correct: 2e-6}
    with (
        mock.patch.object(tune, "timer", return_value=lambda: seconds.get(current(), 5e-6)),
        mock.patch.object(tune, "check", check),
    ):
        assert not report.tune_kernels({"case": case}, CPU, torch.float32)
    assert "5.0 ->       2.0 us  WRONG" in capsys.readouterr().out
    assert current() == fastest_correct
    assert tuning.choose(replace(gpu, name="another card"), key, lambda: offered) == offered[0]
