"""One request, timed: by the runtime, and by transformers. Both sides give the same record."""

from __future__ import annotations

import contextlib
import statistics
import time
from collections import defaultdict
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any

import torch

from bench import workload
from bench.player import Player
from bench.report import Json
from bench.subject import Subject
from bench.workload import Lengths
from runtime import AudioChunk, Omni, Reply
from runtime.engine.device import open_stream
from runtime.engine.mtp_choice import MTP_SAMPLING
from runtime.engine.stages.talk import TalkerStage
from runtime.models.config import Code2WavConfig

STAGES = ("preprocessing", "Thinker first token", "Talker first token", "MTP", "codec", "rest of the reply")


@dataclass
class Timed:
    """Seconds from the call."""

    player: Player
    prompt_tokens: int
    cached_tokens: int
    tokens: int
    first_token: float
    last_token: float
    finished: float
    frame: float = 0.0  # Talker, MTP and Code2Wav for one frame, on average
    stages: dict[str, float] = field(default_factory=dict)  # they add up to first audio


class Runtime:
    def __init__(self, omni: Omni) -> None:
        self.omni = omni

    def listen(self, request: list[Json] | str, lengths: Lengths) -> tuple[Player, Reply]:
        """A string is to be spoken as it is."""
        options = lengths.options()
        if isinstance(request, str):
            start = partial(self.omni.speak, request, **{k: v for k, v in options.items() if "tokens" not in k})
        else:
            start = partial(self.omni.stream, request, **options)
        player = Player(time.monotonic())
        with start() as events:
            for event in events:
                if isinstance(event, AudioChunk):
                    player.receive(time.monotonic(), len(event.samples) / Code2WavConfig.sample_rate)
        assert isinstance(event, Reply)
        return player, event

    def __call__(self, request: list[Json] | str, lengths: Lengths) -> Timed:
        mtp = self.mtp_seconds if lengths.frames else 0.0  # first, as its capture empties the allocator's cache
        player, reply = self.listen(request, lengths)
        finished, at = time.monotonic() - player.asked, reply.timings
        counts = reply.usage.prompt_tokens, reply.usage.cached_tokens, len(reply.token_ids)
        timed = Timed(player, *counts, at.first_token or 0.0, at.last_token or 0.0, finished)
        if player.first_audio and at.first_token and at.first_frame:
            ready = at.encoded or at.prepared
            talker, codec = at.first_frame - at.first_token - mtp, player.first_audio - at.first_frame
            spent = ready, at.first_token - ready, talker, mtp, codec, 0.0
            timed.stages = dict(zip(STAGES, spent, strict=True))
            timed.frame = (finished - player.first_audio) / max(1, lengths.frames - 1)
        return timed

    @cached_property
    def mtp_seconds(self) -> float:
        """The engine runs Talker and MTP as one graph, so MTP's share is timed by a graph of its own."""
        engine = self.omni._engine
        talk, stream = engine.runner.talk, open_stream(self.omni.device, fixed_shapes=engine.stream.fixed_shapes)
        assert isinstance(talk, TalkerStage)
        with stream.current():
            frame = talk.mtp_choice.random_frame([MTP_SAMPLING])
            graph, seconds = stream.capture(partial(talk.mtp_choice, frame)), []
            for _ in range(11):
                stream.synchronize()
                start = time.monotonic()
                graph.replay()
                stream.synchronize()
                seconds.append(time.monotonic() - start)
        return statistics.median(seconds)


class Transformers:
    """It does not stream: its first audio is its whole reply."""

    def __init__(self, subject: Subject) -> None:
        from bench import baseline

        start = time.monotonic()
        self._model, self._processor = baseline.load_model(subject), baseline.Processor(subject)
        self._placed = partial(baseline.placed, model=self._model)
        self.start_up = self._now() - start
        self.experts = min(("eager", "grouped_mm"), key=self._try_experts)
        self._model.set_experts_implementation(self.experts)

    def _try_experts(self, implementation: str) -> float:
        self._model.set_experts_implementation(implementation)
        lengths = Lengths(4, 4 * self._model.has_talker)
        return min(self(workload.asking(workload.sound(5, seed)), lengths).finished for seed in range(3))

    def _now(self) -> float:
        if self._model.device.type == "cuda":
            torch.cuda.synchronize(self._model.device)
        return time.monotonic()

    def __call__(self, request: list[Json] | str, lengths: Lengths) -> Timed:
        assert not isinstance(request, str)
        model, began, ended = self._model, defaultdict[str, list[float]](list), defaultdict[str, list[float]](list)
        parts = {"layers": model.thinker.model, "thinker": model.thinker}
        if lengths.frames:
            parts |= {"talker": model.talker, "code2wav": model.code2wav}

        def note(moments: list[float], *_: Any) -> None:
            moments.append(self._now() - player.asked)

        # `generate` waits for the device at every step anyway, so these hooks cost it next to nothing.
        with contextlib.ExitStack() as hooks, torch.inference_mode():
            for name, module in parts.items():
                hooks.enter_context(module.register_forward_pre_hook(partial(note, began[name])))
                hooks.enter_context(module.register_forward_hook(partial(note, ended[name])))
            player = Player(time.monotonic())
            inputs = self._placed(self._processor(request))
            output = model.generate(**inputs, **lengths.generate_arguments())
            ids, samples = (output[0], output[1].cpu().numel()) if lengths.frames else (output, 0)
            now = self._now()
        player.receive(now, samples / Code2WavConfig.sample_rate)
        prompt, thinker = inputs["input_ids"].numel(), ended["thinker"]
        timed = Timed(player, prompt, 0, ids.numel() - prompt, thinker[0], thinker[-1], now - player.asked)
        if lengths.frames:
            ready, talker = began["layers"][0], ended["talker"][0]
            codec = timed.finished - began["code2wav"][0]
            spent = ready, thinker[0] - ready, talker - thinker[-1], began["talker"][1] - talker, codec
            timed.stages = dict(zip(STAGES, (*spent, timed.finished - sum(spent)), strict=True))
            timed.frame = (timed.finished - talker) / lengths.frames
        return timed
