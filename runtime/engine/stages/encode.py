"""The encoders' stage: media to Thinker rows, in bounded pieces and only just ahead of the prefill that needs them."""

from __future__ import annotations

import math
from collections.abc import Generator, Iterator
from functools import partial

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from runtime.engine import sizes
from runtime.engine.device import Graph, Stream
from runtime.kernels.attention import PAGE_SIZE
from runtime.lru import LruCache
from runtime.models.mel import FFT_BATCHES
from runtime.models.model import Model
from runtime.prompt import AudioInput, Prompt, Span, VisualInput

# Yields None after a piece of a slice, and rows [count, planes, width] after each whole one.
Pieces = Generator[Tensor | None, None, None]

_CACHED_ENDINGS, _CACHED_ENDINGS_BYTES = 1024, 64 << 20


class EncoderStage:
    """Runs AuT, the audio encoder, as graphs and the vision encoder eagerly, a piece at a time."""

    def __init__(self, model: Model, stream: Stream) -> None:
        self.model, self.stream = model, stream
        audio, like = model.config.audio, model.thinker.embedding
        self._slice_chunks = sizes.AUDIO_SLICE_BLOCKS * audio.block_chunks
        self._mel = like.new_zeros((self._slice_chunks * audio.chunk_frames, audio.mel_bins))
        self._audio_rows = like.new_zeros((self._slice_chunks * audio.chunk_tokens, 1, like.shape[1]))
        self._clip_frames, self._tokens = (like.new_ones(1, dtype=torch.int32) for _ in range(2))
        self._graphs: dict[int, Graph] = {}
        # The page in which a medium ends is not cached, as it also holds the question. These rows fill it again.
        self._endings = LruCache[tuple[bytes, bytes], Tensor](
            max_entries=_CACHED_ENDINGS, max_size=_CACHED_ENDINGS_BYTES
        )

    def tensors(self) -> list[Tensor]:
        return [self._mel, self._audio_rows, self._clip_frames, self._tokens]

    def prepare(self) -> None:
        """Capture the audio encoder, and run all else once."""
        for chunks in reversed(sizes.up_to(sizes.AUDIO_CHUNK_SIZES, self._slice_chunks)):
            self._graphs[chunks] = self.stream.capture(partial(self.encode_audio, chunks))
        self.stream.warm(self.warm_eager_parts)

    def warm_eager_parts(self) -> None:
        audio, vision = self.model.config.audio, self.model.config.vision
        for frames in FFT_BATCHES:
            self.model.mel(self._mel.new_ones(frames * audio.hop, dtype=torch.float32))
        for side in (vision.merge, 16 * vision.merge) if self.model.config.sees else ():
            frame = self._mel.new_zeros((1, side * vision.patch, side * vision.patch, 3), dtype=torch.uint8)
            patches = self._mel.new_zeros((side * side, 3 * vision.patch_frames * vision.patch**2))
            for pixels in (frame, patches):
                list(self.model.vision(pixels, (1, side, side)))

    def encode_audio(self, chunks: int) -> None:
        rows = self.model.audio(
            self._mel[: chunks * self.model.config.audio.chunk_frames], self._clip_frames, self._tokens
        )
        self._audio_rows[: len(rows), 0] = rows

    def pieces(self, span: Span, first: int, salt: bytes) -> Pieces:
        """A medium's rows from `first` on."""
        medium, left = span.medium, len(span.rows) - first
        if left <= PAGE_SIZE and (cached := self._endings.get((salt, medium.key))) is not None:
            yield cached[-left:]
            return
        ending: list[Tensor] = []
        for rows in (
            self._audio_pieces(medium, first) if isinstance(medium, AudioInput) else self._visual_pieces(medium, first)
        ):
            if rows is not None:
                ending = [*ending[-1:], rows[-PAGE_SIZE:].clone()]
                left -= len(rows)
                if left == 0 and sum(map(len, ending)) >= min(PAGE_SIZE, len(span.rows)):
                    kept = torch.cat(ending)[-PAGE_SIZE:].clone()
                    self._endings.put((salt, medium.key), kept, kept.nbytes)
            yield rows

    def _audio_pieces(self, clip: AudioInput, first: int) -> Pieces:
        audio = self.model.config.audio
        mel = self.stream.upload(clip.data)
        mel = self.model.mel(mel) if mel.ndim == 1 else mel
        block, skip = divmod(first, audio.block_chunks * audio.chunk_tokens)
        for some in mel[block * audio.block_chunks * audio.chunk_frames :].split(len(self._mel)):
            chunks, tokens = math.ceil(len(some) / audio.chunk_frames), audio.tokens(len(some))
            self._mel[: len(some)] = some
            self._mel[len(some) :].zero_()
            self._clip_frames.fill_(clip.frames)
            self._tokens.fill_(tokens)
            if self._graphs:
                self._graphs[sizes.covering(self._graphs, chunks)].replay()
            else:
                self.encode_audio(chunks)
            yield self._audio_rows[skip:tokens].clone()
            skip = 0

    def _visual_pieces(self, visual: VisualInput, first: int) -> Pieces:
        if visual.encoded and (rows := visual.encoded.rows) is not None:
            yield rows[first:]
            return
        vision, (pairs, height, width) = self.model.config.vision, visual.grid
        patches = height * width
        start, skip = divmod(first, patches // vision.merge**2)
        step = max(1, sizes.VISION_SLICE_PATCHES // patches)
        per_pair = vision.patch_frames if visual.data.dtype == torch.uint8 else patches
        for pair in range(start, pairs, step):
            count = min(step, pairs - pair)
            pixels = self.stream.upload(visual.data[pair * per_pair : (pair + count) * per_pair])
            blocks = self.model.vision(pixels, (count, height, width))
            del pixels
            block_cost = (
                4 * count * patches * vision.hidden_size * (2 * vision.hidden_size + vision.intermediate_size + patches)
            )
            spent = 0
            try:
                while True:
                    next(blocks)
                    if (spent := spent + block_cost) > max(sizes.VISION_PIECE_OPERATIONS, block_cost):
                        spent = block_cost
                        yield None
            except StopIteration as finished:
                if visual.encoded and visual.encoded.wanted:
                    visual.encoded.rows = finished.value
                yield finished.value[skip:]
            skip = 0


class _SpanRows:
    """One span's rows that are encoded and not yet staged."""

    def __init__(self, span: Span) -> None:
        self.span = span
        self.first = self.end = 0
        self.held: list[Tensor] = []
        self.pieces: Pieces | None = None

    def seek(self, prompt_row: int) -> None:
        """A cached prefix starts a span part way, and a preemption starts it again."""
        wanted = int(self.span.rows.searchsorted(prompt_row))
        if wanted != self.first:
            self.first = self.end = wanted
            self.held, self.pieces = [], None

    @property
    def next_row(self) -> float:
        return int(self.span.rows[self.end]) if self.end < len(self.span.rows) else math.inf


class PromptMedia:
    """One request's progress through its media: `advance` encodes them, and `take` hands the rows to prefill."""

    def __init__(self, prompt: Prompt, salt: bytes = b"") -> None:
        self._salt = salt
        self._spans, self._length = [_SpanRows(span) for span in prompt.spans], len(prompt.token_ids)

    def advance(self, encode: EncoderStage, start: int, end: int) -> int:
        """Do one piece toward prompt rows [start, end). Returns the row up to which all is ready."""
        for rows in self._spans:
            rows.seek(start)
        behind = min(self._spans, key=lambda rows: rows.next_row)
        if behind.next_row < end:
            behind.pieces = behind.pieces or encode.pieces(behind.span, behind.end, self._salt)
            if (encoded := next(behind.pieces)) is not None:
                behind.held.append(encoded)
                behind.end += len(encoded)
            if behind.next_row == math.inf:
                behind.pieces = None
        return int(min(self._length, *(rows.next_row for rows in self._spans)))

    def take(self, start: int, end: int) -> Iterator[tuple[NDArray[np.int64], Tensor]]:
        """Hand over the encoded rows among prompt rows [start, end), with their places."""
        for rows in self._spans:
            rows.seek(start)
            last = int(rows.span.rows.searchsorted(end))
            while rows.first < last:
                taken, rest = rows.held.pop(0).tensor_split([last - rows.first])
                if len(rest):
                    rows.held.insert(0, rest)
                rows.first += len(taken)
                yield rows.span.rows[rows.first - len(taken) : rows.first], taken
