"""The GPU command's plumbing, with stand-in stages."""

import json
import os
import signal
import subprocess
import sys
import tarfile
from importlib.metadata import PackageNotFoundError

import psutil
import pytest
import torch

from bench import gpu_check, report, stages, tune
from bench.stages import Stage
from runtime.doctor import report as doctor
from runtime.first_start.tune import Tuned
from runtime.kernels import tuning

HANGS = "\nimport time; time.sleep(60)"
LEAVES_A_WORKER = """
import signal, subprocess
signal.signal(signal.SIGINT, signal.SIG_IGN)
print(subprocess.Popen(["sleep", "60"]).pid, flush=True)
"""
SAVES_A_FIGURE = """
import json, sys
case = {"title": "a question", "ms": {"First audio": {"p50": 12.5, "p95": 14.0}}}
with open(sys.argv[1].removeprefix("--out=") + "/latency.json", "w") as file:
    json.dump({"sides": {"runtime": {"cases": {"question": case}}}}, file)
"""
SHOWS_THE_SWITCH = "import os; print(os.environ.get('OMNI_PERSISTENT_MTP'))"
REAL = {stage.name: stage for part in gpu_check.PARTS.values() for stage in part}


def stand_in(name, code, seconds=30, **rest):
    return Stage(name, seconds, [sys.executable, "-S", "-u", "-c", code, stages.OUT], **rest)


def files_in(archive):
    with tarfile.open(archive) as packed:
        return {it.name.rpartition("/")[2]: packed.extractfile(it).read().decode() for it in packed if it.isfile()}


@pytest.fixture
def check(monkeypatch, capsys):
    """Gives the exit status, each stage's result, and all that was printed."""
    monkeypatch.delenv("OMNI_PERSISTENT_MTP", raising=False)
    monkeypatch.setattr(stages, "GRACE", 0.2)

    def run(parts, *names):
        monkeypatch.setattr(gpu_check, "PARTS", parts)
        status = gpu_check.main([*names, "--seconds", str(max(map(stages.longest, parts.values())))])
        printed = capsys.readouterr().out
        rows = [line.split("|")[1:3] for line in printed.partition("Last line")[2].splitlines() if line[:2] == "| "]
        return status, {name.strip(): result.strip() for name, result in rows}, printed

    return run


@pytest.mark.parametrize("name", gpu_check.PARTS)
def test_a_part_fits_nine_minutes_on_a_bare_machine(name):
    part = gpu_check.PARTS[name]
    assert stages.longest(part) <= gpu_check.SECONDS < 9 * 60
    assert "build_ext" in part[0].command
    assert ("doctor" if part is next(iter(gpu_check.PARTS.values())) else "bench.precompile") in part[1].command


def test_it_goes_on_past_every_kind_of_failure(check, out):
    part = [
        stand_in("hangs", LEAVES_A_WORKER + HANGS, seconds=2),
        stand_in("latency", SAVES_A_FIGURE + "raise RuntimeError('the reason')"),
        Stage("absent", 30, ["no-such-tool"]),
        stand_in("careful", SHOWS_THE_SWITCH, persistent_mtp=False),
        stand_in("usual", SHOWS_THE_SWITCH),
    ]
    status, results, printed = check({"one": part})
    assert status == 1
    assert list(results.values()) == ["TIMED OUT", "FAILED", "FAILED", "ok", "ok"]
    assert "Traceback" in printed
    assert "no-such-tool" in printed
    assert "| First audio, a question, ms | 12.5" in printed
    [archive] = out.iterdir()
    files = files_in(archive)
    assert (files["careful.log"], files["usual.log"]) == ("0\n", "None\n")
    assert "12.5" in files["latency.json"]
    assert "the reason" in files["summary.txt"]
    worker = int(files["hangs.log"])
    assert not psutil.pid_exists(worker) or psutil.Process(worker).status() == psutil.STATUS_ZOMBIE


@pytest.mark.parametrize(
    ("code", "status", "result"),
    [(SAVES_A_FIGURE, 0, "cut short"), ("", 1, "TIMED OUT"), (SAVES_A_FIGURE + "print('WRONG with')", 1, "FAILED")],
    ids=["saved", "nothing saved", "wrong"],
)
def test_running_out_of_time_is_no_failure_with_sound_results(check, code, status, result):
    stage = stand_in("latency", code + HANGS, seconds=1.5, has_results=REAL["latency"].has_results)
    assert check({"one": [stage]})[:2] == (status, {"latency": result})


def test_unused_time_goes_to_later_stages(check):
    part = [stand_in("quick", ""), stand_in("slow", "import time; time.sleep(1)", seconds=0.01)]
    assert check({"one": part})[:2] == (0, {"quick": "ok", "slow": "ok"})


def test_every_failure_shows_its_tail_within_12_000_characters(check):
    part = [stand_in(f"s{n}", f"print('noise\\n' * 9999, 'cause {n}\\n', 'y' * 99); exit(1)") for n in range(12)]
    printed = check({"one": part})[2]
    summary = printed[printed.index("\n--- ") :]
    assert 11_000 < len(summary) < 11_900
    assert all(f"cause {n}\n" in summary for n in range(12))


def test_parts_and_stages_are_chosen_by_name(check, out, capsys):
    parts = {"one": [stand_in("good", "")], "two": [stand_in("bad", "1 / 0"), stand_in("fine", "")]}
    assert check(parts, "one")[:2] == (0, {"good": "ok"})
    assert check(parts, "fine", "good")[:2] == (0, {"fine": "ok", "good": "ok"})
    assert list(check(parts)[1]) == ["good", "bad", "fine"]
    assert {path.name for path in out.iterdir()} == {f"gpu-check-{name}.tar.gz" for name in ("one", "two", "stages")}
    with pytest.raises(SystemExit):
        check(parts, "god")
    assert "the parts one, two, or the stages good, bad, fine" in capsys.readouterr().err


def test_the_flag_chooses_the_results_folder(check, out):
    check({"one": [stand_in("good", "")]}, "--out", str(out / "new" / "folder"))
    assert list(out.rglob("*.gz")) == [out / "new" / "folder" / "gpu-check-one.tar.gz"]


def test_every_stage_that_saves_results_is_told_the_folder():
    saving = {name for name, stage in REAL.items() if stage.has_results and "bench.precompile" not in stage.command}
    assert {name for name, stage in REAL.items() if stages.OUT in stage.command} == saving | {"parity"}


def test_an_interruption_keeps_the_archive_and_starts_nothing_more(check, out):
    interrupts = f"import os, time; print('so far'); time.sleep(0.5); os.kill({os.getpid()}, {signal.SIGINT.value})"
    before = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job starts with it ignored
    try:
        status, results, _ = check(
            {"one": [stand_in("stopped", interrupts + HANGS), stand_in("next", "")], "two": [stand_in("later", "")]}
        )
    finally:
        signal.signal(signal.SIGINT, before)
    assert (status, results) == (1, {"stopped": "INTERRUPTED"})
    [archive] = out.iterdir()
    assert files_in(archive)["stopped.log"].startswith("so far")


def test_the_archive_is_whole_before_the_next_stage_starts(check, out):
    reads = f"import tarfile; tarfile.open('{out}/gpu-check-one.tar.gz').getmember('gpu-check-one/first.log')"
    assert check({"one": [stand_in("first", ""), stand_in("second", reads)]})[0] == 0


def test_tuning_keeps_each_winner_in_the_shipped_file_and_a_copy(monkeypatch, out, tmp_path_factory):
    shipped = tmp_path_factory.mktemp("kernels") / "tuned.json"
    shipped.write_text(json.dumps({"another card": {}}))
    monkeypatch.setattr(tuning, "SHIPPED", shipped)
    monkeypatch.setenv("XDG_CACHE_HOME", str(out / "cache"))

    def measure(case, *rest):
        if case == "interrupted":
            raise KeyboardInterrupt
        return Tuned({case: tuning.LaunchConfig(n=8)}, 2.0, 1.0, [], {})

    monkeypatch.setattr(doctor, "tune", measure)
    with pytest.raises(KeyboardInterrupt):
        tune.tune_shipped({"a": "first", "b": "interrupted"}, torch.device("cpu"))
    cards = json.loads(shipped.read_text())
    assert {card: list(winners) for card, winners in cards.items()} == {"another card": [], "interpreter": ["first"]}
    assert (out / "tuned.json").read_text() == shipped.read_text()
    assert REAL["tune"].has_results(json.loads((out / "tune.json").read_text()))
    assert not (out / "cache").exists()


def test_one_short_request_is_tuned_first():
    place = list(tune.cases_by_value()).index
    first = ("experts thinker x1", "linear mtp up x1", "experts talker x96", "linear audio up", "causal_conv last x1")
    assert max(map(place, first)) < place("experts thinker int4 x1") < place("linear thinker qkv x16")


def test_provenance_needs_no_transformers(monkeypatch):
    def version(package):
        if package == "transformers":
            raise PackageNotFoundError(package)
        return "1.0"

    monkeypatch.setattr(report, "version", version)
    assert report.provenance(None)["transformers"] == "not installed"


def test_its_commands_parse_with_only_what_a_stock_pytorch_machine_has():
    script = """
import argparse, importlib, json, sys
absent = "av soxr librosa pi_heif pybase64 silero_vad fastapi pydantic uvicorn openai ray"
sys.modules.update(dict.fromkeys(absent.split()))
modules, commands = json.loads(sys.argv[1])
for name in modules:
    importlib.import_module(name)

class Parsed(Exception):
    pass

def parse_and_stop(parser, *_, parse=argparse.ArgumentParser.parse_args):
    raise Parsed(parse(parser))

argparse.ArgumentParser.parse_args = parse_and_stop
for sys.argv in commands:
    try:
        importlib.import_module(sys.argv[0]).main()
    except Parsed:
        continue
    raise SystemExit(f"{sys.argv[0]} reads no arguments")
"""
    tests = (f"tests.gpu.{path.stem}" for path in report.ROOT.glob("tests/gpu/test_*.py"))
    modules = [
        "runtime.doctor.card",
        "runtime.doctor.media",
        "bench.baseline",
        "bench.kernels.conftest",
        "bench.kernels.test_kernels",
        *tests,
    ]
    commands = [stage.command[stage.command.index("-m") + 1 :] for stage in REAL.values() if "-m" in stage.command]
    ours = [[word.replace(stages.FOLDER, "=.") for word in command] for command in commands if command[0] != "pytest"]
    subprocess.run([sys.executable, "-c", script, json.dumps([modules, ours])], check=True, cwd=report.ROOT)
