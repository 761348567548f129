"""What every benchmark leaves behind: a table, a JSON file that says how it was made, and a chart."""

from __future__ import annotations

import argparse
import json
import os
import platform
import shlex
import subprocess
import sys
from collections.abc import Iterable, Mapping, Sequence
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from tabulate import tabulate

if TYPE_CHECKING:
    import torch

ROOT = Path(__file__).parents[1]

Json = dict[str, Any]
Bars = Mapping[str, Mapping[str, float]]  # series, then label, to a value


OUT_HELP = "the folder for results; default: results"
_folder = Path("results")  # a process runs one benchmark, so it has one folder


def set_results_folder(folder: Path) -> None:
    global _folder  # noqa: PLW0603 (set once, from the command line)
    _folder = folder


def results_folder() -> Path:
    _folder.mkdir(parents=True, exist_ok=True)
    return _folder


class _SetResultsFolder(argparse.Action):
    def __call__(self, parser: object, namespace: object, folder: Any, option_string: str | None = None) -> None:
        set_results_folder(folder)


def add_out_flag(parser: argparse.ArgumentParser) -> None:
    """Parsing `--out` sets `results_folder()`, and adds nothing to the parsed arguments."""
    parser.add_argument(
        "--out", type=Path, action=_SetResultsFolder, default=argparse.SUPPRESS, metavar="FOLDER", help=OUT_HELP
    )


def _version(package: str) -> str:
    try:
        return version(package)
    except PackageNotFoundError:
        return "not installed"


def provenance(device: torch.device | None) -> Json:
    """`device` is None where the work is done by a server, whose hardware a client cannot see."""
    import torch

    if device is None:
        hardware = "a server's"
    elif device.type == "cuda":
        hardware = torch.cuda.get_device_name(device)
    else:
        hardware = f"{torch.cpu.get_capabilities()['cpu_name']}, {torch.get_num_threads()} thread(s)"
    commit = subprocess.getstatusoutput(f"git -C {shlex.quote(str(ROOT))} describe --always --dirty")
    return {
        "hardware": hardware,
        "python": platform.python_version(),
        **{name: _version(name) for name in ("torch", "triton", "transformers")},
        "commit": commit[1] if commit[0] == 0 else os.environ.get("OMNI_COMMIT", "unknown"),
        "command": shlex.join(["python", *sys.orig_argv[1:]]),
    }


def caption(about: Json) -> str:
    return "; ".join(f"{name}: {value}" for name, value in about.items())


def save(name: str, document: Json) -> None:
    """Whole or not at all, since a time limit may strike at any moment."""
    draft = results_folder() / f"{name}.part"
    draft.write_text(json.dumps(document, indent=1))
    draft.replace(draft.with_suffix(".json"))


def spread(values: Sequence[float]) -> Json:
    return {f"p{share}": float(np.percentile(values, share)) for share in (50, 95, 99)}


def table(rows: Iterable[Mapping[str, object]]) -> str:
    def cell(value: object) -> object:
        return (
            f"{value:,.{0 if abs(value) >= 1000 else 1 if abs(value) >= 10 else 2}f}"
            if isinstance(value, float)
            else value
        )

    cells = [{name: cell(value) for name, value in row.items()} for row in rows]
    return tabulate(cells, "keys", "github", disable_numparse=True)


def describe_experts(touched: Json) -> str:
    return ", ".join(f"{stack.title()} {n['touched']:.0f} ({n['if_uniform']:.0f})" for stack, n in touched.items())


def chart(name: str, about: Json, panels: Mapping[str, Bars], *, log: bool = False) -> None:
    """One panel of labelled bars for each title."""
    from matplotlib.figure import Figure

    labels = {title: list({label: 0 for bars in panel.values() for label in bars}) for title, panel in panels.items()}
    colours = {series: f"C{i}" for i, series in enumerate({series: 0 for panel in panels.values() for series in panel})}
    heights = [1 + 0.25 * len(labels[title]) * (len(panel) + 0.5) for title, panel in panels.items()]
    figure = Figure(figsize=(10, 0.8 + sum(heights)), layout="constrained")
    plots = figure.subplots(len(panels), squeeze=False, height_ratios=heights)[:, 0]
    for plot, (title, panel) in zip(plots, panels.items(), strict=True):
        thickness = 0.8 / len(panel)
        for index, (series, bars) in enumerate(panel.items()):
            places = [labels[title].index(label) + (index + 0.5) * thickness - 0.4 for label in bars]
            drawn = plot.barh(places, list(bars.values()), thickness, label=series, color=colours[series], log=log)
            plot.bar_label(drawn, fmt="{:,.1f}", padding=3, fontsize=8)
        plot.set_yticks(range(len(labels[title])), labels[title])
        plot.set_title(title + " (log scale)" * log, loc="left")
        plot.invert_yaxis()
        plot.margins(x=0.1)
        plot.spines[["top", "right"]].set_visible(False)
    figure.legend(*plots[0].get_legend_handles_labels(), loc="outside upper right", ncols=len(colours), frameon=False)
    figure.supxlabel(caption(about), fontsize=7, wrap=True)
    figure.savefig(results_folder() / f"{name}.png", dpi=120)
