"""The one class that applications use."""

from __future__ import annotations

import asyncio
import os
import time
import warnings
import weakref
from collections.abc import AsyncGenerator, AsyncIterable, Callable, Generator, Iterable
from dataclasses import replace
from typing import Any, Literal, Self, Unpack, overload

import torch
from torch import Tensor

from runtime._core import EngineStats, Priority
from runtime.engine import device as streams
from runtime.engine.engine import Engine
from runtime.engine.memory import Capacity, MemoryPlan, WontFitError, memory_of
from runtime.errors import InputError
from runtime.features import chat, generate, speak
from runtime.features.batch import Batch, Conversation, chat_many
from runtime.features.events import Events
from runtime.features.exiting import delaying_exit
from runtime.features.live.call import Call
from runtime.features.output_processor import PreparedRequest
from runtime.features.talker_runs import INSTRUCTION
from runtime.features.transcribe import transcriber
from runtime.first_start import sequence
from runtime.first_start.record import Outcome
from runtime.inputs.cancellation import Cancellation
from runtime.inputs.options import InputOptions, audio_output_enabled
from runtime.inputs.prepare import Messages, Preparer
from runtime.inputs.tokenizer import Tokenizer
from runtime.kernels.ops import TritonOps
from runtime.kernels.packed import QuantKind
from runtime.keywords import CallOptions, ChatOptions, SpeakOptions, TranscribeOptions
from runtime.loading.hub import HubOptions, hub_access
from runtime.loading.source import DeviceLike, Kernels, ModelSource, Startup, choose_device, choose_dtype, choose_ops
from runtime.models.config import Config
from runtime.models.model import Model
from runtime.options import Options, split_options
from runtime.types import Event, Reply, Segment, Transcript, Usage
from runtime.validation import check_names

# transformers' choices all compute the same attention, which our kernels do too.
_ATTENTION = (None, "eager", "sdpa", "flex_attention", "flash_attention_2", "flash_attention_3", "flash_attention_4")


class Omni:
    """Qwen3-Omni on one device. Any number of threads and coroutines may call it at once."""

    def __init__(
        self,
        model: Model,
        tokenizer: Tokenizer,
        capacity: Capacity,
        memory: MemoryPlan,
        startup: Startup,
        first_start: Outcome | None,
    ) -> None:
        self.device, self.dtype = model.device, model.dtype
        self.tokenizer = tokenizer
        self.memory = memory
        self.first_start = first_start
        self.speech_only = model.speech_only
        self._capacity = capacity
        self._start(model)
        self._fit_cache(model)
        self._preparer = Preparer(model.config, tokenizer, self._engine.context)
        self.startup = startup
        startup.finished("kernels and graphs")

    @classmethod
    def from_pretrained(
        cls,
        model: str | os.PathLike[str],
        *,
        device: DeviceLike | None = None,
        dtype: torch.dtype | str | None = None,
        kernels: Kernels = "auto",
        max_context: int | None = None,
        max_streams: int = Capacity.max_streams,
        max_waiting: int = Capacity.max_waiting,
        cache_tokens: int | None = None,
        host_cache_bytes: int | None = None,
        enable_audio_output: bool | None = None,
        enable_vision: bool = True,
        speech_only: bool = False,
        quantize: QuantKind | None = None,
        quantize_talker: QuantKind | None = None,
        quantize_head: QuantKind | None = None,
        adapter: str | os.PathLike[str] | None = None,
        tokenizer: str | os.PathLike[str] | None = None,
        revision: str | None = None,
        device_map: DeviceLike | dict[str, DeviceLike] | None = None,
        torch_dtype: torch.dtype | str | None = None,
        attn_implementation: str | None = None,
        **hub: Unpack[HubOptions],
    ) -> Self:
        """Load a hub id, a folder, "random:tiny" or "random:30b". From `device_map` on, the names are transformers'."""
        if attn_implementation not in _ATTENTION:
            raise ValueError(f"attn_implementation={attn_implementation!r} is not supported")
        startup = Startup()
        chosen_device = choose_device(device, device_map)
        chosen_dtype = choose_dtype(dtype or torch_dtype, chosen_device)
        ops = choose_ops(kernels, chosen_device)
        context = Capacity.max_context if max_context is None else max_context
        capacity = Capacity(context, max_streams, max_waiting, cache_tokens, host_cache_bytes)
        source = ModelSource.find(
            os.fspath(model),
            revision,
            quantize=quantize,
            quantize_talker=quantize_talker,
            quantize_head=quantize_head,
            adapter=adapter,
            tokenizer=tokenizer,
            hub=hub_access(hub),
        )
        if enable_audio_output is None:
            enable_audio_output = speech_only or audio_output_enabled()
        if not enable_audio_output:
            source = source.without_speech()
        if not enable_vision:
            source = source.without_vision()
        if speech_only:
            source = source.only_speech()
            capacity = replace(capacity, max_context=min(context, speak.CONTEXT))
        memory = source.plan(chosen_device, chosen_dtype, capacity, shorten=max_context is None)
        wanted = capacity.max_context
        capacity = replace(capacity, max_context=memory.context)
        if memory.host_weights:
            source = replace(source, embedding_on_host=True)
        loaded_tokenizer = source.tokenizer()
        startup.finished("plan and tokenizer")
        loaded, outcome = sequence.load(source, chosen_device, chosen_dtype, ops, capacity, startup)
        omni = cls(loaded, loaded_tokenizer, capacity, memory, startup, outcome)
        if omni.memory.context < wanted:
            warnings.warn(
                f"the context is {omni.memory.context:,} tokens, as {wanted:,} would not fit; "
                "`omni doctor` shows what would give more",
                stacklevel=2,
            )
        return omni

    def _start(self, model: Model) -> None:
        stream = streams.open_stream(model.device, fixed_shapes=isinstance(model.ops, TritonOps))
        self.config: Config = model.config
        self._engine = Engine(model, self._capacity, self.memory.cache_tokens, stream)
        self._stop = weakref.finalize(self, self._engine.close)

    def _fit_cache(self, model: Model) -> None:
        """Graphs hold the cache's address, so a cache that proves too large means capturing them again."""
        if not (left := memory_of(model.device)).on_gpu:
            return
        planned = self.memory
        try:
            self.memory = planned.corrected(left.free, self._capacity)
        except WontFitError:
            self._stop()
            raise
        if self.memory != planned:
            self._stop()
            torch.cuda.empty_cache()
            self._start(model)

    @property
    def has_talker(self) -> bool:
        return self.config.speech is not None

    @property
    def voices(self) -> list[str]:
        return sorted(self.config.speech.voices) if self.config.speech else []

    def disable_talker(self) -> None:
        """Free the speech models. The engine starts afresh, so call it while no request is running."""
        self._check_thinker()
        if self.has_talker:
            model = self._engine.model
            self._stop()
            model.speech, model.config = None, replace(model.config, speech=None)
            self._start(model)

    @property
    def thinker(self) -> generate.Thinker:
        """As in transformers, its `generate` gives text alone."""
        return generate.Thinker(self.device, self.dtype, self.generate)

    def eval(self) -> Self:
        """As on a torch module; there is no other mode."""
        return self

    def generate(self, input_ids: Tensor, **arguments: Any) -> Any:
        """transformers' call: `(ids, waveform)` with speech, and the ids alone without."""
        self._check_thinker()
        return generate.generate(self._engine, input_ids, arguments)

    def chat(self, messages: Messages, **options: Unpack[ChatOptions]) -> Reply:
        """The whole reply."""
        request = self._prepare(messages, options)
        return chat.answer(
            self._engine.submit, replace(request, task=replace(request.task, priority=Priority.INTERACTIVE))
        ).reply()

    def stream(self, messages: Messages, **options: Unpack[ChatOptions]) -> Events:
        """Text and audio as they are made, and last the Reply."""
        return chat.answer(self._engine.submit, self._prepare(messages, options)).keeping(self)

    async def astream(self, messages: Messages, **options: Unpack[ChatOptions]) -> AsyncGenerator[Event, None]:
        """`stream` for an event loop. Media are decoded on another thread, which stops if this task is cancelled."""
        own = Cancellation()  # the caller's may serve other requests too
        callers = InputOptions(cancellation=options.get("cancellation")).cancellation or own
        try:
            with callers.calling(own.cancel):
                request = await asyncio.to_thread(self._prepare, messages, options | {"cancellation": own})
        finally:
            own.cancel()
        with chat.answer(self._engine.submit, request) as events:
            async for event in events:
                yield event

    @overload
    def chat_many(
        self,
        conversations: Iterable[Conversation],
        *,
        return_exceptions: Literal[False] = False,
        **options: Unpack[ChatOptions],
    ) -> Generator[Reply, None, None]: ...

    @overload
    def chat_many(
        self, conversations: Iterable[Conversation], *, return_exceptions: bool, **options: Unpack[ChatOptions]
    ) -> Generator[Reply | Exception, None, None]: ...

    def chat_many(
        self, conversations: Iterable[Conversation], *, return_exceptions: bool = False, **options: Unpack[ChatOptions]
    ) -> Generator[Reply | Exception, None, None]:
        """A reply for each conversation, in order, at offline priority. Closing or dropping it cancels the rest.

        A conversation may be `{"messages": ..., **its_own_options}`. A bad one raises in its turn, which ends the
        work, or with `return_exceptions` gives its error in place of a reply.
        """
        self._check_thinker()
        if isinstance(conversations, str | dict) or not isinstance(conversations, Iterable):
            raise InputError("conversations must be an iterable of conversations; for a single one, use chat")
        split_options(options)[0].speech(self.config)  # a bad option is no conversation's fault
        return chat_many(self._batch(), conversations, options, return_exceptions=return_exceptions)

    def speak(
        self,
        text: str | Iterable[str] | AsyncIterable[str],
        *,
        instruction: str = INSTRUCTION,
        **options: Unpack[SpeakOptions],
    ) -> Events:
        """Say a string, or text that is still arriving, word for word. It returns at once, so event loops may call it.

        The Talker sees `instruction` as the user's turn. The options are those of `chat` that bear on speech.
        """
        began = time.monotonic()
        check_names(options, SpeakOptions)
        chosen = Options(**options)
        if chosen.speech(self.config) is None:
            raise InputError("speak needs a voice, and a model that has its Talker")
        if not isinstance(instruction, str):
            raise InputError(f"instruction must be a string, not a {type(instruction).__name__}")
        prompt, usage = self._preparer.prepare(instruction, InputOptions())
        request = PreparedRequest(chosen.task(self.config, prompt), chosen, usage, self.tokenizer, began)
        return speak.speak(self._engine, request, text).keeping(self)

    def transcribe(
        self,
        audio: object,
        *,
        language: str | None = None,
        translate_to: str | None = None,
        prompt: str | None = None,
        audio_track: int | None = None,
        max_segment_seconds: float = 30.0,
        progress: bool = True,
        on_segment: Callable[[Segment], object] | None = None,
        **options: Unpack[TranscribeOptions],
    ) -> Transcript:
        """A recording of any length, split at its pauses. The options are those of `chat`, and hold for each segment.

        `prompt` replaces Qwen's own. `on_segment` gets each segment in order; an error that it raises ends the work.
        """
        self._check_thinker()
        check_names(options, TranscribeOptions)
        instruction = transcriber.transcription_prompt(language, translate_to, prompt)
        job = transcriber.Transcriber(self._engine, self.tokenizer, instruction, *split_options(options))
        return job.run(audio, max_segment_seconds, progress, on_segment, audio_track)

    def live(self, **settings: Unpack[CallOptions]) -> Call:
        """A call: push microphone audio and camera frames, and read events."""
        self._check_thinker()
        return Call(self._engine, self.tokenizer, settings, owner=self)

    def count_tokens(self, messages: Messages, **options: Unpack[ChatOptions]) -> Usage:
        """What these messages would use, with no model run."""
        chosen, input_options = split_options(options)
        return self._preparer.count(messages, input_options, tools=chosen.tools)

    def health(self) -> EngineStats:
        """Requests, slots and pages in use. Raises EngineError if the engine has failed or is closed."""
        self._engine.check()
        return self._engine.stats()

    def close(self) -> None:
        """Stop the engine and free its memory. Requests that are still live raise EngineError."""
        self._stop()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _batch(self) -> Batch:
        """Prompts that fill the cache twice over are enough to keep it full."""
        return Batch(self._engine, self._prepare, ahead_tokens=2 * self.memory.cache_tokens)

    def _check_thinker(self) -> None:
        self._engine.check()  # before any media are decoded
        if self.speech_only:
            raise InputError("this model was loaded with speech_only, so it can only speak given text")

    @delaying_exit()
    def _prepare(self, messages: Messages, given: ChatOptions) -> PreparedRequest:
        began = time.monotonic()
        self._check_thinker()
        options, input_options = split_options(given)
        options.speech(self.config)  # an unknown voice is refused before any media are decoded
        prompt, usage = self._preparer.prepare(messages, input_options, tools=options.tools)
        request = PreparedRequest(options.task(self.config, prompt), options, usage, self.tokenizer, began)
        return request.guided(self.config)
