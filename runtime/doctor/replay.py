"""Graph replay against eager runs of the same steps, on requests that reach every kind of graph."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from runtime._core import Priority
from runtime.engine import device as streams
from runtime.engine.engine import Engine
from runtime.engine.handle import RequestOutput
from runtime.engine.memory import Capacity
from runtime.first_start.rehearsal import shallow
from runtime.inputs.prepare import InputOptions, Preparer
from runtime.inputs.tokenizer import Tokenizer
from runtime.models.config import Config
from runtime.models.model import Model
from runtime.options import Options

_CAPACITY = Capacity(max_context=512, max_streams=1, host_cache_bytes=0)


def fitting_any_gpu(config: Config) -> Config:
    """MTP keeps its layers, so that the times of its two paths are the real ones."""
    cut = shallow(config)
    return replace(cut, speech=replace(cut.speech, mtp=config.speech.mtp)) if cut.speech and config.speech else cut


def _requests() -> Iterator[tuple[str, list[dict[str, object]]]]:
    random = np.random.default_rng(0)
    yield "text", [{"type": "text", "text": "How are you?"}]
    yield "audio", [{"type": "audio", "audio": random.uniform(-0.5, 0.5, 40_000).astype(np.float32)}]
    yield "picture", [{"type": "image", "image": random.integers(256, size=(192, 256, 3), dtype=np.uint8)}]


def outcomes(model: Model, *, graphs: bool) -> tuple[dict[str, RequestOutput], str]:
    """Each request's outcome, and what the engine says of its MTP path."""
    config = model.config
    preparer = Preparer(config, Tokenizer.generated(config), _CAPACITY.max_context)
    options = Options(max_tokens=6, min_tokens=6, temperature=0.8, seed=1, min_audio_seconds=0.8, max_audio_seconds=0.8)
    stream = streams.open_stream(model.device, fixed_shapes=True, graphs=graphs)
    engine, results = Engine(model, _CAPACITY, _CAPACITY.max_context, stream), {}
    try:
        for name, parts in _requests():
            prompt, _ = preparer.prepare([{"role": "user", "content": parts}], InputOptions())
            results[name] = engine.submit(replace(options.task(config, prompt), priority=Priority.OFFLINE)).outcome()
        return results, str(engine.runner.talk.mtp_choice) if engine.runner.talk else ""
    finally:
        engine.close()


def same(first: RequestOutput, second: RequestOutput) -> bool:
    """Bit for bit: both ran the same kernels, and every sum has a fixed order."""
    codes_agree = np.array_equal(first.summary.codes, second.summary.codes)
    return first.tokens == second.tokens and codes_agree and np.array_equal(first.samples, second.samples)
