"""The ceilings, kernels.json in --out (results/), and the table that is printed last."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pytest
import torch
from tabulate import tabulate

from bench import report
from bench.kernels import ceilings as measuring
from bench.kernels.ceilings import Ceilings
from runtime.doctor.report import describe

_RESULTS: dict[str, dict[str, dict[str, Any]]] = defaultdict(dict)
_HEADING: list[str] = []


@pytest.fixture(scope="session")
def device() -> torch.device:
    if not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")
    return torch.device("cuda", torch.cuda.current_device())


@pytest.fixture(scope="session")
def ceilings(device: torch.device) -> Ceilings:
    found = measuring.measure(device)
    rates = f"{found.bytes_per_second / 1e9:,.0f} GB/s, {found.flops_per_second / 1e12:,.0f} TFLOP/s"
    _HEADING.append(f"{describe(device)}; measured ceilings {rates}")
    return found


@pytest.fixture(scope="session")
def about(device: torch.device) -> report.Json:
    return report.provenance(device) | {"ceilings": _HEADING}


@pytest.fixture
def results(about: report.Json) -> Iterator[dict[str, dict[str, dict[str, Any]]]]:
    """By case, then by implementation. Saved after each, as pytest-benchmark loses its own file when interrupted."""
    yield _RESULTS
    report.save("kernels", {"about": about, "cases": _RESULTS})


def pytest_terminal_summary(terminalreporter: pytest.TerminalReporter) -> None:
    rows = []
    for name, sides in _RESULTS.items():
        if ours := sides.get("ours"):
            others = (
                f"{side} {it['microseconds'] / ours['microseconds']:.2f}x"
                for side, it in sides.items()
                if side != "ours"
            )
            rows.append([name, f"{ours['microseconds']:.1f}", ours["rate"], f"{ours['share']:.0%}", ", ".join(others)])
    if rows:
        table = tabulate(rows, ["kernel", "us", "rate", "of ceiling", "baseline's time / ours"], disable_numparse=True)
        terminalreporter.write_line("\n".join([*_HEADING, table]))


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--out", type=Path, metavar="FOLDER", help=report.OUT_HELP)


@pytest.hookimpl(tryfirst=True)
def pytest_configure(config: pytest.Config) -> None:
    config.option.benchmark_quiet = True  # its own table is of whole replays
    if folder := config.getoption("--out", None):
        report.set_results_folder(folder)
