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
    assert run("threads", sanitizer, driver)["whole"] >= 150


def test_deadlines_in_simulation():
    alone = run("deadlines", ["-O1"], 1, 0)
    assert alone["opening"] == [
        kind.value for kind in (StepKind.ENCODE, StepKind.THINK, StepKind.TALK, StepKind.VOCODE, StepKind.THINK)
    ]
    packets = alone["packets"][:-1]
    assert packets == sorted(packets)
    assert set(packets) == {1, 2, 4, 8}

    for callers in (1, 8, 32):
        assert run("deadlines", ["-O1"], callers, 0)["dry_seconds"] == 0
    crowded = run("deadlines", ["-O1"], 64, 30_000)
    assert crowded["dry_seconds"] == 0
    assert 0 < crowded["long_wait"] < 20  # the long prompt is not starved
