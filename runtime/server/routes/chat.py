"""`/v1/chat/completions`."""

from __future__ import annotations

import asyncio
import base64
import secrets
import time
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing
from dataclasses import replace

from fastapi import APIRouter, Request, Response

from runtime import (
    AudioChunk,
    Event,
    Logprob,
    ReasoningDelta,
    Reply,
    StreamEncoder,
    TextDelta,
    ToolCall,
    encode_audio,
)
from runtime.server.audio_ids import KEPT_SECONDS
from runtime.server.json_sse import InBase64, Json, chat_usage, event_stream, json_response_with_files, read_body
from runtime.server.routes.chat_request import ChatRequest
from runtime.server.routes.replies import logprob_entries, reasoning_tokens, reply_events
from runtime.server.service import Service, service_of

# Clients join the base64 pieces and then decode, or decode each: so no padding, and no half samples.
_PIECE_BYTES = 6

router = APIRouter()


@router.post("/v1/chat/completions")
async def complete(request: Request) -> Response:
    service = service_of(request)
    completion = await read_body(request, lambda body: Completion(service, ChatRequest.model_validate(body)))
    return event_stream(completion.chunks()) if completion.asked.stream else await completion.whole()


class Completion:
    """Answers one chat request, as one JSON body or as a stream of chunks.

    Its choices are made in turn, so it holds one slot like any other request, and they share a cached prompt.
    """

    def __init__(self, service: Service, asked: ChatRequest) -> None:
        self._service, self.asked = service, asked
        self._question = asked.question(service.omni, service.audio_ids.restore(asked.messages, asked.cache_salt))
        name, now = secrets.token_hex(16), int(time.time())
        self._header = {"id": f"chatcmpl-{name}", "created": now, "model": service.settings.model_name}
        self._audio_header = {"id": f"audio_{name}", "expires_at": now + KEPT_SECONDS}
        self._replies: list[Reply] = []
        self._reasoning_tokens = 0
        self._usage_so_far: Json | None = None
        self._opened = self._audio_opened = False
        self._unsent = b""

    async def whole(self) -> Response:
        choices = []
        for index in range(self.asked.n):
            *_, reply = [event async for event in self._events(index)]
            assert isinstance(reply, Reply)
            logprobs = await asyncio.to_thread(_logprobs, reply.logprobs) if reply.logprobs else None
            choice = {"index": index, "message": await self._message(reply), "logprobs": logprobs}
            choices.append(choice | _ending(reply))
        body = {"object": "chat.completion", "choices": choices, "usage": self._usage()}
        return await json_response_with_files(self._header | body | self._stage_metrics())

    async def chunks(self) -> AsyncGenerator[Json, None]:
        for index in range(self.asked.n):
            self._opened = False
            async with aclosing(self._choice_chunks(index)) as chunks:
                async for chunk in chunks:
                    yield chunk
        if self.asked.stream_options.include_usage:
            yield self._chunk(0, {}) | {"choices": [], "usage": self._usage()}

    async def _message(self, reply: Reply) -> Json:
        message = reply.message | (_reasoning(reply.reasoning) if reply.reasoning else {})
        if reply.tool_calls:
            message["content"] = reply.text or None
        if reply.audio is not None:
            file = await asyncio.to_thread(encode_audio, reply.audio, self.asked.audio.format)
            message["audio"] = self._audio_header | {"data": InBase64(file), "transcript": reply.text}
        return message

    async def _choice_chunks(self, index: int) -> AsyncGenerator[Json, None]:
        # DashScope's clients ask for WAV, and play what comes as bare samples.
        encoder = StreamEncoder("pcm" if self.asked.audio.format == "wav" else self.asked.audio.format)
        calls = scored = 0
        async with aclosing(self._events(index)) as events:
            async for event in events:
                match event:
                    case TextDelta() | ReasoningDelta():
                        scored += len(event.logprobs)
                        yield self._chunk(index, self._text(event), logprobs=_logprobs(event.logprobs))
                    case ToolCall():
                        yield self._chunk(index, {"tool_calls": [{"index": calls} | event.as_openai()]})
                        calls += 1
                    case AudioChunk() if self._service.settings.vllm_audio_chunks:
                        file = await asyncio.to_thread(encode_audio, event.samples, self.asked.audio.format)
                        yield self._chunk(index, {"content": _base64(file)}) | {"modality": "audio"}
                    case AudioChunk():
                        if piece := self._aligned(await encoder.push(event.samples)):
                            yield self._chunk(index, self._audio(data=_base64(piece)))
        assert isinstance(event, Reply)
        if self.asked.speaks and not self._service.settings.vllm_audio_chunks:
            rest = self._unsent + await encoder.finish()
            if rest or not self._audio_opened:
                yield self._chunk(index, self._audio(data=_base64(rest)))
        unscored = _logprobs((event.logprobs or ())[scored:])
        yield self._chunk(index, {}, logprobs=unscored, **_ending(event)) | self._stage_metrics()

    async def _events(self, index: int) -> AsyncGenerator[Event, None]:
        question = self._question
        if index and (seed := question.options.get("seed")) is not None:
            question = replace(question, options=question.options | {"seed": (seed + index) % (1 << 64)})
        async with aclosing(reply_events(self._service, question)) as events:
            async for event in events:
                if isinstance(event, TextDelta | ReasoningDelta | Reply) and event.usage:
                    self._usage_so_far = chat_usage(event.usage)
                if isinstance(event, Reply):
                    self._replies.append(event)
                    self._reasoning_tokens += await reasoning_tokens(self._service.omni, event)
                    if self.asked.speaks:
                        self._service.audio_ids.keep(str(self._audio_header["id"]), event.text, self.asked.cache_salt)
                yield event

    def _chunk(self, index: int, delta: Json, **fields: object) -> Json:
        if not self._opened:
            self._opened = True
            delta = {"role": "assistant"} | delta
        choice = {"index": index, "delta": delta, "finish_reason": None} | fields
        chunk = self._header | {"object": "chat.completion.chunk", "choices": [choice]}
        if self._service.settings.vllm_audio_chunks:
            chunk["modality"] = "text"
        if self.asked.stream_options.continuous_usage_stats:
            chunk["usage"] = self._usage_so_far
        return chunk

    def _text(self, event: TextDelta | ReasoningDelta) -> Json:
        if isinstance(event, ReasoningDelta):
            return _reasoning(event.text)
        return {"content": event.text} | (self._audio(transcript=event.text) if self.asked.speaks else {})

    def _audio(self, **fields: str) -> Json:
        """The id and the expiry go once, since the SDK's helper joins strings and adds numbers."""
        header = {} if self._audio_opened else self._audio_header
        self._audio_opened = True
        return {"audio": header | fields}

    def _aligned(self, data: bytes) -> bytes:
        data = self._unsent + data
        size = len(data) - len(data) % _PIECE_BYTES
        self._unsent = data[size:]
        return data[:size]

    def _usage(self) -> Json:
        """The prompt counts once, however many choices there are."""
        first, omni = self._replies[0], self._service.omni
        usage = replace(first.usage, completion_tokens=sum(reply.usage.completion_tokens for reply in self._replies))
        media = {name: getattr(usage, name) for name in ("audio_tokens", "image_tokens", "video_tokens")}
        text = {"text_tokens": usage.prompt_tokens - sum(media.values()), "cached_tokens": usage.cached_tokens}
        frames = 0
        if first.audio is not None and omni.config.speech:
            frames = -(-len(first.audio) // omni.config.speech.code2wav.frame_samples)
        return chat_usage(usage) | {
            "prompt_tokens_details": media | text,
            "completion_tokens_details": {"reasoning_tokens": self._reasoning_tokens, "audio_tokens": frames},
        }

    def _stage_metrics(self) -> Json:
        """The Thinker's, which vLLM-Omni's benchmark falls back on when it reads all tokens at once."""
        if not self.asked.return_stage_metrics:
            return {}
        usage, timings = self._replies[-1].usage, self._replies[-1].timings
        thinker: Json = {"num_tokens_in": usage.prompt_tokens, "num_tokens_out": usage.completion_tokens}
        if timings.first_token is not None and timings.last_token is not None:
            gaps = max(1, usage.completion_tokens - 1)
            thinker["vllm_ttft_ms"] = 1000 * timings.first_token
            thinker["vllm_tpot_ms"] = 1000 * (timings.last_token - timings.first_token) / gaps
        return {"metrics": {"stage_metrics": {"0": thinker | {"final_output_type": "text"}}}}


def _reasoning(text: str) -> Json:
    """Under DashScope's and SGLang's name, and under vLLM's."""
    return {"reasoning_content": text, "reasoning": text}


def _base64(data: bytes) -> str:
    return base64.b64encode(data).decode()


def _ending(reply: Reply) -> Json:
    """Clients know no reasons for speech, so ours stand beside theirs."""
    reason = reply.finish_reason
    return {
        "finish_reason": reason if reason in ("stop", "tool_calls") else "length",
        "stop_reason": reason,
        "text_finish_reason": reply.text_finish_reason,
        "audio_finish_reason": reply.audio_finish_reason,
    }


def _logprobs(tokens: Sequence[Logprob] | None) -> Json | None:
    return {"content": logprob_entries(tokens)} if tokens else None
