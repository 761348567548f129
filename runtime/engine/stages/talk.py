"""The Talker's stage: its prefill, and a step that makes a whole frame, MTP's passes and their sampling included."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from runtime._core import EngineLimits, PlanField, PrefillChunk
from runtime.engine.buffers import StepBuffers
from runtime.engine.device import Stream
from runtime.engine.kv_cache import PagedKVCache, kv_slots_of
from runtime.engine.mtp_choice import MTP_SAMPLING, Frame, MtpChoice
from runtime.engine.prefill import PrefillInputs
from runtime.engine.prefix_cache import TalkerRows
from runtime.engine.request import SpeechTask
from runtime.engine.sampler import SamplerState
from runtime.engine.sizes import batch_sizes
from runtime.kernels.ops import Ops
from runtime.kernels.sampling import BARRED, ENDING, SamplingParams
from runtime.models.config import CONTROL_CODES
from runtime.models.decoder import ForwardBatch
from runtime.models.model import Model, Speech


class TalkerStage:
    """The Talker's and MTP's device state and steps. `open` and `stage` are for the host worker."""

    def __init__(
        self, model: Model, speech: Speech, limits: EngineLimits, buffers: StepBuffers, stream: Stream
    ) -> None:
        self.thinker = model.thinker
        self.talker = speech.talker
        self.ops = model.ops
        self.config = speech.config
        self.buffers = buffers
        self.stream = stream
        self.kv_cache = PagedKVCache(self.talker.decoder, limits.talker_pages, limits)
        self.sampler = SamplerState(self.config.talker_vocab, limits.slots, stream)
        # A staged row's fields: its token, the Thinker's KV slot for a media row or else 0, and its codes.
        self.inputs = PrefillInputs(self.kv_cache, 2 + self.config.codebooks, limits.lone_chunk, stream)
        self.mtp_params = self.sampler.params.clone()
        batches = batch_sizes(limits.slots) if stream.fixed_shapes else range(1, limits.slots + 1)
        self.mtp_choice = MtpChoice(self.talker, speech.mtp, speech.mtp.plans(batches))
        self.mtp_choice.choose(stream)
        # The sum of the embeddings of each slot's last codes.
        self.last_frames = self.talker.embedding.new_zeros((limits.slots + 1, self.config.talker.hidden_size))
        self._opening_codes = np.array([self.config.codec_bos] + [-1] * (self.config.codebooks - 1), np.int32)

    def tensors(self) -> list[Tensor]:
        state = [self.kv_cache.layers, self.kv_cache.page_table, self.sampler.params, self.sampler.marks]
        return [*state, self.inputs.staged, self.mtp_params, self.mtp_choice.plans[1].cache, self.last_frames]

    def open(self, chunk: PrefillChunk, task: SpeechTask) -> None:
        slot, frames = chunk.slot, chunk.codes.reshape(-1, self.config.codebooks)
        vocab, end = self.config.talker_vocab, self.config.codec_eos
        control = np.arange(vocab - CONTROL_CODES, vocab)
        marks: dict[int, ArrayLike] = {BARRED: control[control != end], ENDING: [end]}
        self.sampler.open(slot, task.sampling, marks, frames[:, 0])
        mtp_params = MTP_SAMPLING if task.sampling.temperature else SamplingParams()
        self.stream.copy(self.mtp_params[slot], torch.tensor(mtp_params))
        if len(frames):  # it gave up its last slot. The reference needs no compiling.
            last = self.stream.upload(torch.from_numpy(frames[-1:]))
            self.last_frames[slot] = Ops.embedding(self.talker.embedding, last, self.talker.offsets)[0]
        else:
            self.last_frames[slot] = self.talker.books[0][self.config.codec_bos]

    def stage(self, chunks: Sequence[tuple[PrefillChunk, TalkerRows]], padded_rows: int) -> None:
        staged = []
        for chunk, rows in chunks:
            prompt, frames = len(rows.tokens), len(chunk.tokens)
            fields = np.full((prompt + frames, 2 + self.config.codebooks), -1, np.int32)
            fields[:, 0] = np.concatenate((rows.tokens, chunk.tokens))
            fields[:, 1] = 0
            media = np.flatnonzero(rows.sources >= 0)
            fields[media, 1] = kv_slots_of(chunk.thinker_pages, rows.sources[media])
            fields[:prompt, 2] = rows.codes
            # A generated row holds the frame before its own.
            fields[prompt:, 2:] = np.concatenate((self._opening_codes, chunk.codes)).reshape(frames + 1, -1)[:-1]
            staged.append((chunk, rows, fields[chunk.start : chunk.start + chunk.rows]))
        self.inputs.stage(staged, padded_rows)

    def prefill(self, rows: int, taps: Tensor | None, *, eager: bool) -> None:
        prefill, fields = self.inputs.read(rows, eager=eager)
        x = self.talker.embed(self.thinker.embed(fields[0]), fields[2:].T.contiguous())
        if taps is not None:
            x = torch.where(fields[1, :, None] > 0, self.talker.media_projection(taps.index_select(0, fields[1])), x)
        self.talker.decoder.fill_cache(x, self.kv_cache.layers, ForwardBatch(prefill=prefill))

    def decode(self, rows: int) -> None:
        decode = self.kv_cache.decode_batch(self.buffers, rows)
        batch = self.sampler.batch(self.buffers, rows)
        text = self.thinker.embed(self.buffers.column(PlanField.TEXT, rows))
        x = self.talker.text_projection(text, self.last_frames.index_select(0, batch.slots))
        x = self.talker.decoder(x, self.kv_cache.layers, ForwardBatch(decode=decode))
        state, logits = self.talker.state_and_logits(x)
        codes = self.buffers.result_rows(rows, self.config.codebooks)
        first = self.ops.sample(logits, batch, codes[:, 0], 0, self.talker.books[0])
        assert first is not None
        mtp_batch = batch._replace(params=self.mtp_params, marks=None)
        self.mtp_choice(Frame(state, first, mtp_batch, codes, self.last_frames))
