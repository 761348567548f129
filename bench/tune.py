"""Tunes every kernel at the 30B shapes on this card, the most valuable first, into the shipped kernels/tuned.json.

    python -m bench.precompile candidates    # or else they compile one at a time
    python -m bench.tune

After every case it writes that file, and to --out (results/) a copy of it and tune.json, with this run's winners.
It exits with 1 if a candidate is wrong.
"""

from __future__ import annotations

import argparse
import re
import shutil
from dataclasses import asdict
from pathlib import Path
from unittest import mock

import torch

from bench import report
from bench.report import Json
from runtime.doctor.report import tune_kernels
from runtime.first_start.catalogue import Case, catalogue
from runtime.kernels import tuning
from runtime.kernels.hardware import DeviceInfo
from runtime.kernels.packed import SCHEMES
from runtime.kernels.tuning import LaunchConfig
from runtime.loading.presets import preset_config

_ONE_SHORT_REQUEST = r"x(1|96)$|audio"  # decoding one stream, a short prefill, and hearing a question
_PACKED = "|".join(SCHEMES)


def _rank(name: str) -> int:
    packed = re.search(_PACKED, name)
    if re.search(_ONE_SHORT_REQUEST, name):
        return 1 if packed else 0
    return 3 if packed else 2


def cases_by_value() -> dict[str, Case]:
    cases = catalogue(preset_config("random:30b"), batches=True)
    return {name: cases[name] for name in sorted(cases, key=_rank)}


def tune_shipped(cases: dict[str, Case], device: torch.device) -> bool:
    """The user's own winners are neither read nor changed."""
    document: Json = {"about": report.provenance(device), "winners": {}}
    save = tuning.save

    def save_and_copy(card: DeviceInfo, winners: dict[str, LaunchConfig], path: Path) -> None:
        save(card, winners, path)
        shutil.copyfile(path, report.results_folder() / "tuned.json")
        document["winners"] |= {key: asdict(tiles) for key, tiles in winners.items()}
        report.save("tune", document)

    with mock.patch.multiple(tuning, user_cache=lambda: tuning.SHIPPED, save=save_and_copy):
        return tune_kernels(cases, device, torch.bfloat16)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    report.add_out_flag(parser)
    parser.parse_args()
    if not torch.cuda.is_available():
        raise SystemExit("there is no CUDA device to tune for")
    return int(not tune_shipped(cases_by_value(), torch.device("cuda", 0)))


if __name__ == "__main__":
    raise SystemExit(main())
