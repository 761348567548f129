"""Transcribes a recording's clips, as many at once as the engine has slots."""

from __future__ import annotations

import re
import time
from collections import deque
from collections.abc import Callable, Generator, Iterable
from contextlib import closing
from dataclasses import replace

from tqdm.auto import tqdm

from runtime._core import Priority
from runtime.engine.engine import Engine
from runtime.errors import InputError
from runtime.features.events import Events
from runtime.features.exiting import cancelled_at_exit
from runtime.features.output_processor import OutputProcessor, PreparedRequest
from runtime.features.transcribe.splitter import Clip, Splitter
from runtime.features.voice_activity import SAMPLE_RATE
from runtime.features.waiting import closed_by, submit_in_turn
from runtime.inputs.cache import MediaCache
from runtime.inputs.cancellation import Cancellation, watching
from runtime.inputs.messages import naming
from runtime.inputs.options import InputOptions
from runtime.inputs.prepare import Preparer
from runtime.inputs.recording import Recording
from runtime.inputs.tokenizer import Tokenizer
from runtime.keywords import UNLIMITED, TransformersSampling
from runtime.options import Options, checkpoint_sampling, pick, sampling_with
from runtime.types import Reply, Segment, SegmentDetails, Transcript, Usage
from runtime.validation import between

# The languages that Qwen lists for speech input.
LANGUAGES = {
    "ar": "Arabic", "de": "German", "en": "English", "es": "Spanish", "fr": "French", "id": "Indonesian",
    "it": "Italian", "ja": "Japanese", "ko": "Korean", "ms": "Malay", "nl": "Dutch", "pt": "Portuguese",
    "ru": "Russian", "th": "Thai", "tr": "Turkish", "ur": "Urdu", "vi": "Vietnamese", "yue": "Cantonese",
    "zh": "Chinese",
}  # fmt: skip

# Several times what the fastest speech takes, so that only a loop gets there.
_BASE_TOKENS, _TOKENS_PER_SECOND = 48, 24
_REASONING_TOKENS = 4096
_REPEATS = re.compile(r"(.{1,200}?)\1{4,}", re.DOTALL)
_LOOP_CHARACTERS = 100  # "no, no, no, no, no" is speech
_CHARACTERS_PER_SECOND = 40  # more than anyone says
_ANY_LANGUAGE = ("auto", "automatic", "auto-detect", "detect", "none", "unknown")


def transcription_prompt(language: str | None, translate_to: str | None, prompt: str | None) -> str:
    """The prompts under "Setting for Evaluation" in Qwen's README."""
    if isinstance(language, str) and language.lower() in _ANY_LANGUAGE:
        language = None
    if prompt is not None:
        if language or translate_to or not isinstance(prompt, str):
            raise InputError("prompt must be a string, and replaces language and translate_to")
        return prompt
    source = "" if language is None else f"{_language(language)} "
    if translate_to is not None:
        return f"Listen to the provided {source}speech and produce a translation in {_language(translate_to)} text."
    return "请将这段中文语音转换为纯文本。" if source == "Chinese " else f"Transcribe the {source}audio into text."


def _language(given: object) -> str:
    if isinstance(given, str) and given.lower() not in _ANY_LANGUAGE:
        if name := LANGUAGES.get(re.split("[-_]", given.lower())[0]):
            return name
        if re.fullmatch(r"[A-Za-z]{4}[A-Za-z ]{0,36}", given):
            return given.title()
    raise InputError(f"unknown language {given!r}; give its English name, or one of {', '.join(LANGUAGES)}")


def without_loops(text: str) -> str:
    return _REPEATS.sub(lambda run: run[1] if len(run[0]) >= _LOOP_CHARACTERS else run[0], text)


class Transcriber:
    """Transcribes one recording at offline priority. A clip whose text runs away is tried once more."""

    def __init__(
        self, engine: Engine, tokenizer: Tokenizer, prompt: str, options: Options, input_options: InputOptions
    ) -> None:
        self._engine, self._tokenizer, self._prompt = engine, tokenizer, prompt
        self._options, self._input_options = options.changed(voice=None), input_options
        # No clip is heard twice, so none is kept.
        self._preparer = Preparer(engine.config, tokenizer, engine.context, MediaCache(max_entries=0))
        self._usage = Usage(0)
        self._reasoning_tokens = 0  # allowed for once the checkpoint is seen to reason
        self._begun = False
        self._cancellation = input_options.cancellation or Cancellation()

    def run(
        self,
        audio: object,
        max_seconds: float,
        progress: bool,
        on_segment: Callable[[Segment], object] | None,
        audio_track: int | None = None,
    ) -> Transcript:
        between(1.0, 600.0).check("max_segment_seconds", max_seconds)
        splitter, segments = Splitter(max_seconds), []
        recording = Recording(audio, SAMPLE_RATE, self._input_options, audio_track)
        with cancelled_at_exit(self._cancellation), watching(self._cancellation), naming("audio"), recording:
            hidden = None if progress else True  # None shows it on a terminal only
            with tqdm(total=recording.seconds, desc="Transcribing", unit="s", unit_scale=True, disable=hidden) as bar:
                with closing(self._segments(splitter.split(recording))) as made:
                    for segment in made:
                        bar.update(segment.end - bar.n)
                        if segment.text:
                            segments.append(segment)
                            if on_segment:
                                on_segment(segment)
                bar.total = seconds = splitter.position / SAMPLE_RATE
                bar.update(seconds - bar.n)
        return Transcript(tuple(segments), seconds, self._usage)

    def _segments(self, clips: Iterable[Clip]) -> Generator[Segment, None, None]:
        live: deque[tuple[Clip, Events]] = deque()
        try:
            for clip in clips:
                if len(live) == self._engine.slots:
                    yield self._finish(*live.popleft())
                live.append((clip, self._start(clip, self._options)))
            while live:
                yield self._finish(*live.popleft())
        finally:
            for _, events in live:
                events.close()

    def _start(self, clip: Clip, options: Options) -> Events:
        config, began = self._engine.config, time.monotonic()
        content = [{"type": "audio", "audio": (clip.samples, SAMPLE_RATE)}, self._prompt]
        prompt, usage = self._preparer.prepare([{"role": "user", "content": content}], self._input_options)
        budget = _BASE_TOKENS + _TOKENS_PER_SECOND * len(clip.samples) // SAMPLE_RATE + self._reasoning_tokens
        most = options.given.get("max_tokens") or min(budget, config.generation.get("max_new_tokens") or UNLIMITED)
        task = replace(options.changed(max_tokens=most).task(config, prompt), priority=Priority.OFFLINE)
        request = PreparedRequest(task, options, usage, self._tokenizer, began)
        # Once it has begun, waiting for a full queue beats losing the work so far.
        handle = submit_in_turn(self._engine, self._cancellation, task) if self._begun else self._engine.submit(task)
        self._begun = True
        return Events(OutputProcessor(handle, request))

    def _finish(self, clip: Clip, events: Events) -> Segment:
        reply, options = self._reply(events), self._options
        if reply.reasoning:
            self._reasoning_tokens = _REASONING_TOKENS
        if retried := self._ran_away(clip, reply):
            # A greedy loop repeats for ever; a little chance and a penalty lead out of it.
            options = options.changed(temperature=0.4, repetition_penalty=1.1, seed=options.given.get("seed") or 0)
            reply = self._reply(self._start(clip, options))
        start, end = clip.start / SAMPLE_RATE, (clip.start + len(clip.samples)) / SAMPLE_RATE
        ran_away = self._ran_away(clip, reply)
        text = without_loops(reply.text) if ran_away else reply.text
        sampling = sampling_with(checkpoint_sampling(self._engine.config), **pick(options.given, TransformersSampling))
        details = SegmentDetails(self._usage, sampling.temperature, reply.logprobs, clip.speech_probability)
        looped = ran_away or reply.finish_reason == "length"
        return Segment(start, end, text.strip(), looped=looped, retried=retried, details=details)

    def _ran_away(self, clip: Clip, reply: Reply) -> bool:
        """People repeat themselves too. A loop never ends, or has more words than the clip has time for."""
        if reply.finish_reason == "length" and "max_tokens" not in self._options.given:
            return True
        sayable = _LOOP_CHARACTERS + _CHARACTERS_PER_SECOND * len(clip.samples) / SAMPLE_RATE
        return len(reply.text) > sayable and without_loops(reply.text) != reply.text

    def _reply(self, events: Events) -> Reply:
        with closed_by(self._cancellation, events):
            reply = events.reply()
        names = "prompt_tokens", "audio_tokens", "cached_tokens", "completion_tokens"
        self._usage = Usage(**{name: getattr(self._usage, name) + getattr(reply.usage, name) for name in names})
        return reply
