"""The two paths of MTP (multi-token prediction), Triton launches or one persistent kernel, and the trial of them."""

from __future__ import annotations

import hashlib
import logging
import os
from collections.abc import Callable
from dataclasses import dataclass
from importlib.util import find_spec
from typing import NamedTuple

import torch
from torch import Tensor

from runtime.engine.device import CudaStream, Stream
from runtime.engine.timing import Replay
from runtime.kernels import hardware
from runtime.kernels.ops import TritonOps
from runtime.kernels.persistent_mtp import MOST_STREAMS, Grid, Operands, PersistentMtp
from runtime.kernels.sampling import SamplingBatch, SamplingParams
from runtime.models.mtp import Mtp, MtpPlan
from runtime.models.talker import Talker

MTP_SAMPLING = SamplingParams(temperature=1.0, top_k=50, top_p=0.8)
# Of the relative error in a row of logits. The paths round at different places, so their codes may rightly differ.
TOLERANCES = {torch.bfloat16: 3e-2, torch.float32: 1e-4}

_log = logging.getLogger(__name__)
_warned: set[str] = set()


class Frame(NamedTuple):
    """The arguments of either path."""

    state: Tensor
    first_code: Tensor  # the embedding of codes[:, 0]
    sampling_batch: SamplingBatch
    codes: Tensor
    sums: Tensor  # [slots, width]: gets the sum of the codes' embeddings


@dataclass(frozen=True)
class Trial:
    """How the two paths compared at one batch size."""

    streams: int
    fault: str  # how the kernel disagrees with the graph path; empty if it does not
    graph_ms: float
    kernel_ms: float

    @property
    def won(self) -> bool:
        return not self.fault and self.kernel_ms < self.graph_ms

    def __str__(self) -> str:
        times = f"graph path {self.graph_ms:.3f} ms, persistent kernel {self.kernel_ms:.3f} ms"
        choice = "the persistent kernel" if self.won else "the graph path"
        return f"MTP at batch {self.streams} uses {choice}: {times}" + (f", whose {self.fault}" if self.fault else "")


# By GPU and kernel source. Each is held once, and a first start saves them for later processes, so that a close race
# cannot give two engines different paths, and so different rounding.
held: dict[str, Trial] = {}


def obstacle_here() -> str:
    """What rules out the persistent kernel in this process, if anything."""
    if os.environ.get("OMNI_PERSISTENT_MTP") == "0":
        return "OMNI_PERSISTENT_MTP=0"
    return "" if find_spec("cupy") else "the persistent kernel needs CuPy, from the `cupy` extra"


class MtpChoice:
    """Fills in a frame by whichever path won its batch size. The persistent kernel must be both right and faster."""

    def __init__(self, talker: Talker, mtp: Mtp, plans: dict[int, MtpPlan]) -> None:
        self.talker, self.mtp, self.plans = talker, mtp, plans
        self.kernels: dict[int, PersistentMtp] = {}  # by batch size; the other sizes take the graph path
        self.trials: dict[str, Trial] = {}  # keyed as in `held`
        self.obstacle = ""

    def __call__(self, frame: Frame) -> None:
        if kernel := self.kernels.get(len(frame.codes)):
            kernel(frame.state, frame.sampling_batch, frame.codes, frame.sums)
        else:
            self.graph_path(frame)

    def __str__(self) -> str:
        rest = self.obstacle or f"the persistent kernel takes at most {MOST_STREAMS} streams"
        subject = "MTP otherwise" if self.trials else "MTP"
        return "\n".join([*map(str, self.trials.values()), f"{subject} uses the graph path: {rest}"])

    def graph_path(self, frame: Frame) -> None:
        self.mtp(frame.state, frame.first_code, self.plans[len(frame.codes)], frame.sampling_batch, frame.codes)
        frame.sums[frame.sampling_batch.slots] = self._sum_of(frame.codes)

    def choose(self, stream: Stream) -> None:
        if not (isinstance(stream, CudaStream) and isinstance(self.mtp.ops, TritonOps)):
            self.obstacle = "the persistent kernel needs a CUDA device and the Triton kernels"
            return
        known = set(held)
        self.obstacle = obstacle_here() or self.hold_trials()
        new_fault = any(trial.fault for key, trial in self.trials.items() if key not in known)
        new_failure = "cannot be used" in self.obstacle and self.obstacle not in _warned
        _warned.add(self.obstacle)
        _log.log(logging.WARNING if new_fault or new_failure else logging.INFO, "%s", self)

    def hold_trials(self) -> str:
        """Those not held before. Returns what stopped them, if anything. A kernel that once lost is not built again."""
        weights = self.mtp.kernel_weights()
        gpu = hardware.device_info(weights.final_gain.device)
        grid = Grid.on(gpu, len(weights.final_gain))
        for streams in (size for size in self.plans if size <= MOST_STREAMS):
            try:
                operands = Operands(weights, streams, grid)
                key = hashlib.sha256((gpu.name + operands.source()).encode()).hexdigest()[:16]
                if key not in held or held[key].won:
                    kernel = PersistentMtp(operands)
                    if key not in held:
                        held[key] = self.trial(kernel)
                    if held[key].won:
                        self.kernels[streams] = kernel
            except Exception as error:  # noqa: BLE001 (CuPy's errors share no base)
                return f"the persistent kernel cannot be used: {error}"
            self.trials[key] = held[key]
        return ""

    def trial(self, kernel: PersistentMtp) -> Trial:
        frame = self.random_frame([MTP_SAMPLING] * kernel.operands.streams)
        return Trial(
            streams=kernel.operands.streams,
            fault=self.fault_of(kernel, frame),
            graph_ms=_milliseconds(lambda: self.graph_path(frame)),
            kernel_ms=_milliseconds(lambda: kernel(frame.state, frame.sampling_batch, frame.codes, frame.sums)),
        )

    def random_frame(self, params: list[SamplingParams], seed: int = 0) -> Frame:
        """One stream for each of `params`. Their slots run backwards, so that a row cannot pass for its slot."""
        streams, book = len(params), self.talker.books[0]
        generator = torch.Generator().manual_seed(seed)
        state = torch.randn((streams, book.shape[1]), generator=generator).to(book)
        keys = torch.randint(-(2**31), 2**31, (streams,), generator=generator).int().to(book.device)
        codes = torch.full((streams, len(self.talker.books)), -1, dtype=torch.int32)
        codes[:, 0] = torch.randint(len(book), (streams,), generator=generator)
        codes, slots = codes.to(book.device), torch.arange(streams - 1, -1, -1).to(keys)
        sampling_batch = SamplingBatch(
            torch.tensor(params[::-1], device=book.device), None, slots, keys, torch.zeros_like(keys)
        )
        return Frame(state, book[codes[:, 0]], sampling_batch, codes, torch.full_like(state, torch.nan))

    def fault_of(self, kernel: PersistentMtp, frame: Frame) -> str:
        """Runs the kernel, then leads the graph path through the same codes, and compares each stage."""
        state, _, sampling_batch, codes, sums = frame
        kernel(state, sampling_batch, codes, sums)
        tolerance = TOLERANCES[state.dtype]
        sampled = torch.empty_like(sampling_batch.slots)
        for book, logits in enumerate(kernel.operands.logits, start=1):
            before = self.talker.books[book - 1][codes[:, book - 1]]
            error = _error(logits, self.mtp.logits(book, state, before, self.plans[len(codes)]))
            if not error <= tolerance:
                return f"logits for codebook {book} are off by {error:.2g}"
            self.mtp.ops.sample(logits, sampling_batch, sampled, book)
            if not torch.equal(sampled, codes[:, book]):
                return f"draws for codebook {book} differ"
        error = _error(sums[sampling_batch.slots], self._sum_of(codes))
        return "" if error <= tolerance else f"sums of embeddings are off by {error:.2g}"

    def _sum_of(self, codes: Tensor) -> Tensor:
        return self.mtp.ops.embedding(self.talker.embedding, codes, self.talker.offsets)


def _error(rows: Tensor, expected: Tensor) -> float:
    """That of the worst row."""
    return float(((rows.float() - expected).norm(dim=1) / expected.float().norm(dim=1)).max())


def _milliseconds(step: Callable[[], None]) -> float:
    return 1000 * Replay([step]).median()
