"""Every launch setting that the tuner may try, on the fake GPU."""

from functools import partial

import torch

from runtime.first_start.calls import Inputs
from runtime.kernels import tuning
from runtime.kernels.ops import TritonOps


def every_candidate(gpu, case, dtype):
    """A trace of the case with its defaults, and then one for each other candidate of each choice that it faces."""
    with torch.inference_mode():
        run = partial(case(Inputs(torch.device("cuda", 0), dtype, dtype)), TritonOps())
        with tuning.trial({}) as defaults:
            traces = [gpu.trace(run)]
        for key, offered in defaults.faced.items():
            for candidate in offered[1:]:
                with tuning.trial({key: candidate}):
                    traces.append(gpu.trace(run))
    yield from traces
