"""The C++ core on its own: properties and threads under the sanitizers, and deadlines on a simulated clock."""

import json
import subprocess
from pathlib import Path

import pytest

from bench.support import native
from runtime._core import StepKind

ADDRESSES = "-fsanitize=address,undefined", "-fno-sanitize-recover=all", "-D_GLIBCXX_ASSERTIONS"
THREADS = ("-fsanitize=thread",)


def run(name, flags, *arguments):
    program = native.build(Path(__file__).with_name(f"{name}.cpp"), *flags)
    # Older sanitizer runtimes cannot start under recent kernels' address randomisation.
    command = ["setarch", "-R", program, *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=600, check=False)
    assert done.returncode == 0, done.stderr[-3000:]
    return json.loads(done.stdout)


def test_random_traffic_keeps_every_page_and_changes_no_reply():
    totals = run("properties", ADDRESSES, 60)
    assert min(totals.values()) > 50, "the traffic must reach every path"


@pytest.mark.parametrize("sanitizer", [ADDRESSES, THREADS], ids=["address", "thread"])
def test_loop_worker_and_callers_together(sanitizer):
    driver = native.build(native.MOCK_DRIVER, "-shared", "-fPIC", *sanitizer)
    totals = run("threads", sanitizer, driver)
    assert totals["whole"] >= 150
    assert totals["host_hit_tokens"] > 0


def simulate(**settings):
    return run("deadlines", ["-O1"], *(f"{name}={value}" for name, value in settings.items()))


def test_deadlines_in_simulation():
    alone = simulate(callers=1)
    assert alone["opening"] == [
        kind.value for kind in (StepKind.ENCODE, StepKind.THINK, StepKind.TALK, StepKind.VOCODE, StepKind.THINK)
    ]
    packets = alone["packets"]
    assert packets == sorted(packets)
    assert set(packets) == {1, 2, 4, 8}

    for callers in (1, 8, 32):
        assert simulate(callers=callers)["dry_seconds"] == 0
    crowded = simulate(long_rows=30_000)
    assert crowded["dry_seconds"] == 0
    assert 0 < crowded["long_wait"] < 20  # the long prompt is not starved


@pytest.mark.parametrize("seed", [1, 2, 3])
def test_a_simulated_crowd_keeps_in_step(seed):
    crowd = simulate(callers=64, seed=seed)
    assert crowd["speech_a_second"] >= 220
    assert crowd["dry_seconds"] == 0


@pytest.mark.parametrize("beside", [{}, {"turns": 12}, {"offline": 100}], ids=str)
def test_simulated_listeners_are_answered_promptly(beside):
    listeners = simulate(callers=32, listen=1, **beside)
    assert listeners["p95"] < 0.1
    assert listeners["dry_seconds"] == 0
    if "offline" in beside:
        assert listeners["speech_a_second"] > 4 * 32, "offline work fills the time that they leave"


def test_a_simulated_history_returns_from_the_host_almost_as_soon_as_from_the_device():
    def wait(**tiers):
        return simulate(callers=8, listen=1, turns=4, requests=4, opening=1800, **tiers)["p50"]

    on_device, from_host, recomputed = wait(), wait(pages=600, host_pages=4096), wait(pages=600)
    assert on_device < from_host < on_device + 0.01 < recomputed
