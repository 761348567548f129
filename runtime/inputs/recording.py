"""A recording too long to hold, read a block at a time."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, closing
from typing import Self

from runtime.errors import InputError
from runtime.inputs import audio, sources
from runtime.inputs.audio import Chunk, Samples
from runtime.inputs.media import as_array
from runtime.inputs.options import InputOptions, ItemOptions

_BLOCK = 1 << 18


class Recording:
    """Mono samples at `rate`. A file on disk is decoded from there; any other source is first read into memory."""

    def __init__(self, source: object, rate: int, options: InputOptions, audio_track: int | None = None) -> None:
        self._source, self._rate, self._options = source, rate, options
        self._item = ItemOptions(audio_track=audio_track)
        self.seconds: float | None = None  # as the header has it

    def __enter__(self) -> Self:
        with ExitStack() as stack:
            self._chunks = self._open(stack)
            audio.check_seconds(self.seconds or 0.0, self._options.limits.seconds)
            self._close = stack.pop_all().close
        return self

    def __exit__(self, *exception: object) -> None:
        self._close()

    def __iter__(self) -> Iterator[Samples]:
        # A gap in the file's clock comes as one chunk of any length.
        chunks = ((rate, part[at : at + _BLOCK]) for rate, part in self._chunks for at in range(0, len(part), _BLOCK))
        empty = True
        for block in audio.resampled(chunks, self._rate, 0.0, None, self._options.limits.seconds):
            empty = False
            yield block
        if empty:
            raise InputError("has no sound")

    def _open(self, stack: ExitStack) -> Iterator[Chunk]:
        source, options = self._source, self._options
        source, rate = source if isinstance(source, tuple) and len(source) == 2 else (source, self._rate)
        if (array := as_array(source)) is not None:
            audio.check_track(self._item.audio_track, 1)
            rate = ItemOptions(sample_rate=rate).sample_rate or self._rate
            self.seconds = max(array.shape, default=0) / rate
            return audio.array_chunks(array, rate)
        import av  # only files need it, and the GPU check runs without it

        from runtime.inputs import containers

        file = sources.open_local(source, options.fetch)
        data = stack.enter_context(file) if file else sources.read(source, options.fetch, options.limits.bytes)
        with containers.opened(data) as container:
            if container.duration_estimation_method != "pts":  # that is last less first, on a clock that may leap
                self.seconds = container.duration and container.duration / av.time_base
            containers.check_counted(container, containers.audio_track(container, self._item.audio_track))
        return stack.enter_context(closing(containers.audio_chunks(data, self._item, 0.0)))
