"""Loading a model whose kernels are compiled, and at a first start checked and chosen, before it gets its KV cache."""

from __future__ import annotations

import contextlib
import gc
import logging
import os
import tempfile
import warnings
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
import triton

from runtime.engine import device as streams
from runtime.engine import mtp_choice, sizes
from runtime.engine.memory import Capacity
from runtime.errors import EngineError
from runtime.first_start import cases, compiler, layout, whole
from runtime.first_start.choices import Choices, NoVerdictError, WrongResultError, unchecked
from runtime.first_start.record import Outcome, Record
from runtime.first_start.rehearsal import Blueprint
from runtime.kernels import hardware
from runtime.kernels.ops import Ops, TritonOps
from runtime.kernels.persistent_mtp import MOST_STREAMS
from runtime.loading.adapter import Adapter
from runtime.loading.source import ModelSource, Startup
from runtime.models.model import Model

SWITCH = "OMNI_CHECK"
_ADVICE = (
    "No request was served. `omni doctor --report FILE`, with the same model and options, writes what a maintainer "
    f"needs. Meanwhile kernels='torch' runs without our kernels, slowly, and {SWITCH}=0 skips this check."
)

_log = logging.getLogger(__name__)


class CheckError(EngineError):
    """A first start found a wrong result and no way around it. `outcome` has all that it found until then."""

    def __init__(self, message: str, outcome: Outcome | None = None) -> None:
        super().__init__(message)
        self.outcome = outcome


def load(
    source: ModelSource, device: torch.device, dtype: torch.dtype, ops: Ops, capacity: Capacity, startup: Startup
) -> tuple[Model, Outcome | None]:
    """The outcome is this start's or an earlier one's, and None if there was no check."""
    if not isinstance(ops, TritonOps):
        return source.load(device, dtype, ops, startup), None
    mode = os.environ.get(SWITCH) or "1"
    if mode not in ("0", "1", "again"):
        raise ValueError(f"{SWITCH} must be 0, 1 or again, not {mode!r}")
    blueprint = Blueprint.of(source, dtype, capacity)
    with Record(blueprint, device) as record, contextlib.ExitStack() as running:
        start = _Start(blueprint, device, startup, running)

        def read() -> Outcome | None:
            if outcome := None if mode == "again" else record.read():
                outcome.apply(start.gpu)
            return outcome

        saved = read()
        checking = mode != "0" and saved is None
        compiled = _compiled_marker(record)
        # A replica that is not first leaves the cores, and the work, to the one that is.
        first = checking and record.lock(wait=False)
        if first and (saved := read()):  # another has only just finished
            record.unlock()
            checking = first = False
        if first or not (checking or compiled.exists()):
            start.compile(saved or Outcome(), checks=checking)
        try:
            after_fill = partial(start.check_layout, source.adapter) if checking else None
            model = source.load(device, dtype, ops, startup, after_fill)
            if checking and not first:
                record.lock(wait=True)
                if saved := read():
                    record.unlock()
                if not (saved and compiled.exists()):
                    start.compile(saved or Outcome(), checks=saved is None)
            if checking and saved is None:
                saved = start.prove(model)
                record.write(saved)
        except WrongResultError as error:
            raise CheckError(f"on {start.gpu.name}, {error}. {_ADVICE}", start.outcome) from error
        if start.await_compilation():
            with contextlib.suppress(OSError):
                compiled.touch()
    return model, saved


def _compiled_marker(record: Record) -> Path:
    """It lies in Triton's cache, and so is lost with it. Triton cannot compile at all into one that is read-only."""
    marker = Path(triton.knobs.cache.dir) / f"omni-{record.key}"
    with contextlib.suppress(OSError):
        marker.parent.mkdir(parents=True, exist_ok=True)
    if not (os.access(marker, os.R_OK) or os.access(marker.parent, os.W_OK)):
        triton.knobs.cache.dir = tempfile.mkdtemp(prefix="triton-")
    return Path(triton.knobs.cache.dir) / marker.name


class _Start:
    """The steps of one start. `outcome` grows as they pass."""

    def __init__(
        self, blueprint: Blueprint, device: torch.device, startup: Startup, running: contextlib.ExitStack
    ) -> None:
        self.blueprint = blueprint
        self.device = device
        self.gpu = hardware.device_info(device)
        self.outcome = Outcome()
        self._startup = startup
        self._running = running
        self._compilation: compiler.Compilation | None = None
        self._compiled = False

    def compile(self, outcome: Outcome, *, checks: bool) -> None:
        """Returns at once."""
        if triton.knobs.runtime.interpret:
            return
        jobs: list[compiler.Job] = [partial(compiler.start_up, self.blueprint, outcome.chosen)]
        if checks:
            jobs.append(partial(compiler.start_up, replace(self.blueprint, capacity=whole.CAPACITY), outcome.chosen))
            jobs.append(partial(compiler.checks, self.blueprint))
        try:
            self._compilation = self._running.enter_context(compiler.Compilation(self.gpu, jobs))
        except OSError as error:
            _log.warning("Kernels will be compiled one at a time, as no process could be started: %s", error)

    def await_compilation(self) -> bool:
        """Whether there was one, and it compiled everything."""
        if compilation := self._compilation:
            self._compilation = None
            self._compiled = compilation.wait()
            self._startup.finished("compilation")
        return self._compiled

    def check_layout(self, adapter: Adapter | None, *loaded: Any) -> None:
        self.outcome.findings["weights compared with their files"] = layout.check_layout(adapter, *loaded)

    def prove(self, model: Model) -> Outcome:
        selection = cases.select(self.blueprint, self.gpu)
        self.outcome.findings["choices that no case faces"] = selection.uncovered
        self.outcome.dependent_launch = self.gpu not in hardware.unchained
        try:
            self._attempt(model, selection)
        except WrongResultError as error:
            if not self._give_up_overlap(error):
                raise
            self.compile(self.outcome, checks=True)
            self._attempt(model, selection)
        finally:
            gc.collect()  # an engine's stages refer to each other, and the KV cache is about to take their room
            torch.cuda.empty_cache()
        if self.outcome.notes:
            warnings.warn(f"on {self.gpu.name}, {'; '.join(self.outcome.notes)}", stacklevel=4)
        return self.outcome

    def _attempt(self, model: Model, selection: cases.Selection) -> None:
        outcome = self.outcome
        self.await_compilation()
        choices = Choices(selection, self.device, self.blueprint.dtype)
        outcome.findings |= {"kernels": choices.checks, "trial": choices.trials}
        choices.settle()
        outcome.chosen = choices.chosen
        outcome.apply(self.gpu)
        outcome.mtp = self._try_persistent_kernel(model)
        self._startup.finished("kernel checks and trials")
        outcome.findings["whole model"] = {}
        try:
            whole.check_whole(model, outcome.findings["whole model"])
        except (NoVerdictError, torch.OutOfMemoryError, EngineError) as error:
            if isinstance(error, EngineError) and not isinstance(error.__cause__, torch.OutOfMemoryError):
                raise WrongResultError(f"a short request failed: {error}") from error
            choices.notes.append(f"the whole model was {unchecked(error)}")
        outcome.notes += dict.fromkeys(choices.notes)
        self._startup.finished("whole-model check")

    def _try_persistent_kernel(self, model: Model) -> dict[str, mtp_choice.Trial]:
        if model.speech is None:
            return {}
        stream = streams.open_stream(self.device, fixed_shapes=True)
        batches = [size for size in sizes.batch_sizes(self.blueprint.capacity.max_streams) if size <= MOST_STREAMS]
        with stream.current():
            choice = mtp_choice.MtpChoice(model.speech.talker, model.speech.mtp, model.speech.mtp.plans(batches))
            choice.choose(stream)
            stream.synchronize()
        return choice.trials

    def _give_up_overlap(self, cause: WrongResultError) -> bool:
        """Dependent launch and the persistent kernel are where a race could hide. False if neither was in use."""
        outcome = self.outcome
        winners = {key: trial for key, trial in outcome.mtp.items() if trial.won}
        dropped = ["the persistent MTP kernel"] if winners else []
        outcome.mtp |= {key: replace(trial, fault="whole reply was wrong") for key, trial in winners.items()}
        if hardware.chained(self.gpu)["CHAINED"]:
            outcome.dependent_launch = False
            dropped.append("dependent launch")
        if dropped:
            outcome.notes.append(f"the engine does without {' and '.join(dropped)}, as at first {cause}")
            outcome.apply(self.gpu)
        return bool(dropped)
