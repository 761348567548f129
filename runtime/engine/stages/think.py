"""The Thinker's stage: one pass over staged prompt rows and decode rows, ending in a token for each request."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from runtime._core import MAX_CHUNKS, THINK_WORDS, TOP_SCORES, ChoiceBuffers, EngineLimits, PlanField, PrefillChunk
from runtime.engine.buffers import StepBuffers
from runtime.engine.device import Stream
from runtime.engine.kv_cache import PagedKVCache
from runtime.engine.prefill import PrefillInputs
from runtime.engine.prefix_cache import PromptRows
from runtime.engine.request import TextTask
from runtime.engine.sampler import SamplerState
from runtime.engine.stages.encode import PromptMedia
from runtime.kernels.sampling import ENDING, PROMPTED
from runtime.models.decoder import ForwardBatch
from runtime.models.model import Model

# A staged row's fields: its token, and its rows in `media` for the embedding and for DeepStack. Row 0 there is zero.
_FIELDS = 3


class ThinkerStage:
    """The Thinker's device state and steps. `open` and `stage` are for the host worker; graphs capture the rest."""

    def __init__(self, model: Model, limits: EngineLimits, buffers: StepBuffers, stream: Stream) -> None:
        config, like = model.config, model.thinker.embedding
        hidden_size = config.thinker.hidden_size
        self.thinker = model.thinker
        self.ops = model.ops
        self.buffers = buffers
        self.kv_cache = PagedKVCache(self.thinker.decoder, limits.thinker_pages, limits)
        self.sampler = SamplerState(config.vocab, limits.slots, stream)
        self.inputs = PrefillInputs(self.kv_cache, _FIELDS, limits.lone_chunk, stream)
        self.last_tokens = like.new_zeros(limits.slots + 1, dtype=torch.int32)
        self.logits = like.new_zeros((MAX_CHUNKS + limits.slots, config.vocab), dtype=torch.float32)
        planes = 1 + len(config.vision.taps) if config.sees else 1
        self.media = like.new_zeros((planes, 1 + limits.lone_chunk, hidden_size))
        # The state that the Talker reads for media, by KV slot, so that it is cached and shared along with the pages.
        self.taps = like.new_empty((self.kv_cache.layers.shape[2], hidden_size)) if model.speech else None

    def tensors(self) -> list[Tensor]:
        state = [self.kv_cache.layers, self.kv_cache.page_table, self.sampler.params, self.sampler.marks]
        state += [self.inputs.staged, self.last_tokens, self.logits, self.media]
        return state if self.taps is None else [*state, self.taps]

    def choice_buffers(self) -> ChoiceBuffers:
        vocab = self.logits.shape[1]
        return ChoiceBuffers(logits=self.logits.data_ptr(), last_tokens=self.last_tokens.data_ptr(), vocab=vocab)

    def open(self, chunk: PrefillChunk, task: TextTask, rows: PromptRows) -> None:
        marks: dict[int, ArrayLike] = {ENDING: task.end_tokens, PROMPTED: rows.tokens}
        self.sampler.open(chunk.slot, task.sampling, marks, chunk.tokens)

    def stage(self, chunks: Sequence[tuple[PrefillChunk, PromptRows, PromptMedia]], padded_rows: int) -> None:
        staged = []
        used = 1
        for chunk, rows, media in chunks:
            end = chunk.start + chunk.rows
            fields = np.zeros((chunk.rows, _FIELDS), np.int32)
            fields[:, 0] = np.concatenate((rows.tokens, chunk.tokens))[chunk.start : end]
            for places, encoded in media.take(chunk.start, end):
                count, planes, _ = encoded.shape
                self.media[:planes, used : used + count] = encoded.transpose(0, 1)
                fields[places - chunk.start, 1] = np.arange(used, used + count)
                if planes > 1:  # only images and video have DeepStack rows
                    fields[places - chunk.start, 2] = np.arange(used, used + count)
                used += count
            staged.append((chunk, rows, fields))
        self.inputs.stage(staged, padded_rows)

    def decode(self, rows: int) -> None:
        batch, rotation = self.kv_cache.decode_batch(self.buffers, rows)
        x = self.thinker.embed(self.last_tokens.index_select(0, batch.slots))
        x = self.thinker(x, self.kv_cache.layers, ForwardBatch(decode=(batch, rotation)))
        self._sample(x, rows, with_chunks=False)

    def prefill(self, prompt_rows: int, decode_rows: int, on_tap: Callable[[], None], *, eager: bool) -> None:
        """The decode rows share the pass. `on_tap` is called once the Talker's media rows are stored."""
        (batch, rotation), (tokens, media_rows, deep_rows) = self.inputs.read(prompt_rows, eager=eager)
        x = torch.where(media_rows[:, None] > 0, self.media[0].index_select(0, media_rows), self.thinker.embed(tokens))
        last_rows = (batch.chunks[:, 2] + batch.chunks[:, 3] - 1).clamp_(min=0)
        decode = self.kv_cache.decode_batch(self.buffers, decode_rows) if decode_rows else None
        if decode is not None:
            x = torch.cat((x, self.thinker.embed(self.last_tokens.index_select(0, decode[0].slots))))
            last_rows = torch.cat(
                (last_rows, torch.arange(prompt_rows, len(x), dtype=last_rows.dtype, device=x.device))
            )

        def tap(state: Tensor) -> None:
            if self.taps is not None:
                self.taps[batch.kv_slots] = state
            on_tap()

        deepstack = self.media[1:].index_select(1, deep_rows).unbind()
        x = self.thinker(x, self.kv_cache.layers, ForwardBatch((batch, rotation), decode), last_rows, deepstack, tap)
        self._sample(x, decode_rows, with_chunks=True)

    def _sample(self, x: Tensor, rows: int, *, with_chunks: bool) -> None:
        used = slice(0 if with_chunks else MAX_CHUNKS, MAX_CHUNKS + rows)
        batch = self.sampler.batch(self.buffers, rows, with_chunks=with_chunks)
        mask_numbers = self.buffers.column(PlanField.MASK, rows, with_chunks=with_chunks)
        batch = batch._replace(masks=self.buffers.masks, mask_numbers=mask_numbers)
        tokens = self.buffers.result_rows(MAX_CHUNKS + rows, THINK_WORDS)[used, 0]
        self.ops.sample(self.logits[used].copy_(self.thinker.logits(x)), batch, tokens)
        self.last_tokens[batch.slots] = tokens

    def score(self, rows: int) -> None:
        """Adds log-probabilities, before penalties and temperature, to the results of the pass just run."""
        results = self.buffers.result_rows(rows, THINK_WORDS)
        scores = self.logits[:rows].log_softmax(1)
        tokens = results[:, :1].long().clamp_(0, scores.shape[1] - 1)  # rows that the pass did not use hold anything
        top = scores.topk(TOP_SCORES)
        words = scores.gather(1, tokens).view(torch.int32), top.indices.int(), top.values.view(torch.int32)
        results[:, 1:] = torch.cat(words, 1)
