"""`/v1/chat/completions`."""

from __future__ import annotations

import asyncio
import base64
import secrets
import time
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing

from fastapi import APIRouter, Request, Response

from runtime import AudioChunk, Event, Logprob, ReasoningDelta, Reply, StreamEncoder, TextDelta, ToolCall, encode_audio
from runtime.server.audio_ids import KEPT_SECONDS
from runtime.server.errors import invalid
from runtime.server.json_sse import Json, event_stream, json_response
from runtime.server.routes.chat_request import ChatRequest
from runtime.server.service import Service, service_of

# Clients join the base64 pieces and then decode, or decode each: so no padding, and no half samples.
_PIECE_BYTES = 6
_LEAST_LOGPROB = -9999.0  # JSON has no infinity

router = APIRouter()


@router.post("/v1/chat/completions")
async def complete(request: Request) -> Response:
    completion = _Completion(service_of(request), await ChatRequest.read(request))
    return event_stream(completion.chunks()) if completion.asked.stream else await completion.whole()


class _Completion:
    """Answers one chat request, as one JSON body or as a stream of chunks."""

    def __init__(self, service: Service, asked: ChatRequest) -> None:
        self._service, self.asked = service, asked
        name, now = secrets.token_hex(16), int(time.time())
        self._header = {"id": f"chatcmpl-{name}", "created": now, "model": service.settings.model_name}
        self._audio_header = {"id": f"audio_{name}", "expires_at": now + KEPT_SECONDS}
        self._most_calls = float("inf") if asked.parallel_tool_calls else 1
        self._opened = self._audio_opened = False
        self._unsent = b""

    async def whole(self) -> Response:
        *_, reply = [event async for event in self._events()]
        assert isinstance(reply, Reply)
        message = reply.message
        if reply.tool_calls:
            message["content"] = reply.text or None
            message["tool_calls"] = message["tool_calls"][: None if self.asked.parallel_tool_calls else 1]
        if reply.audio is not None:
            file = await asyncio.to_thread(encode_audio, reply.audio, self.asked.audio.format)
            message["audio"] = self._audio_header | {"data": _base64(file), "transcript": reply.text}
        choice = {"index": 0, "message": message, "logprobs": _logprobs(reply.logprobs)} | _ending(reply)
        body = {"object": "chat.completion", "choices": [choice], "usage": self._usage(reply)}
        return json_response(self._header | body)

    async def chunks(self) -> AsyncGenerator[Json, None]:
        # DashScope's clients ask for WAV, and play what comes as bare samples.
        encoder = StreamEncoder("pcm" if self.asked.audio.format == "wav" else self.asked.audio.format)
        calls = scored = 0
        async with aclosing(self._events()) as events:
            async for event in events:
                match event:
                    case TextDelta() | ReasoningDelta():
                        scored += len(event.logprobs)
                        yield self._chunk(self._text(event), logprobs=_logprobs(event.logprobs))
                    case ToolCall() if calls < self._most_calls:
                        yield self._chunk({"tool_calls": [{"index": calls} | event.as_openai()]})
                        calls += 1
                    case AudioChunk() if self._service.settings.vllm_audio_chunks:
                        file = await asyncio.to_thread(encode_audio, event.samples, self.asked.audio.format)
                        yield self._chunk({"content": _base64(file)}) | {"modality": "audio"}
                    case AudioChunk():
                        if piece := self._aligned(await encoder.push(event.samples)):
                            yield self._chunk(self._audio(data=_base64(piece)))
        assert isinstance(event, Reply)
        if self.asked.speaks and not self._service.settings.vllm_audio_chunks:
            rest = self._unsent + await encoder.finish()
            if rest or not self._audio_opened:
                yield self._chunk(self._audio(data=_base64(rest)))
        yield self._chunk({}, logprobs=_logprobs((event.logprobs or ())[scored:]), **_ending(event))
        if self.asked.stream_options.include_usage:
            yield self._chunk({}) | {"choices": [], "usage": self._usage(event)}

    async def _events(self) -> AsyncGenerator[Event, None]:
        service, wanted = self._service, self.asked.wants_reasoning
        messages = service.audio_ids.restore(self.asked.sized_messages())
        async with aclosing(service.stream(messages, **self.asked.options(service.omni))) as events:
            async for event in events:
                # The template can close the reasoning but not open it. Reasoning can only begin a reply.
                if wanted not in (None, isinstance(event, ReasoningDelta)):
                    raise invalid("enable_thinking", f"this model {'does not reason' if wanted else 'always reasons'}")
                wanted = None
                if isinstance(event, Reply) and self.asked.speaks:
                    service.audio_ids.keep(str(self._audio_header["id"]), event.text)
                yield event

    def _chunk(self, delta: Json, **fields: object) -> Json:
        if not self._opened:
            self._opened = True
            delta = {"role": "assistant"} | delta
        choice = {"index": 0, "delta": delta, "finish_reason": None} | fields
        modality = {"modality": "text"} if self._service.settings.vllm_audio_chunks else {}
        return self._header | {"object": "chat.completion.chunk", "choices": [choice]} | modality

    def _text(self, event: TextDelta | ReasoningDelta) -> Json:
        if isinstance(event, ReasoningDelta):
            return {"reasoning_content": event.text}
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

    def _usage(self, reply: Reply) -> Json:
        usage, omni = reply.usage, self._service.omni
        media = {name: getattr(usage, name) for name in ("audio_tokens", "image_tokens", "video_tokens")}
        text = {"text_tokens": usage.prompt_tokens - sum(media.values()), "cached_tokens": usage.cached_tokens}
        reasoning = min(len(omni.tokenizer.encode(reply.reasoning)), usage.completion_tokens)
        frames = 0
        if reply.audio is not None and omni.config.speech:
            frames = -(-len(reply.audio) // omni.config.speech.code2wav.frame_samples)
        return {
            "prompt_tokens": usage.prompt_tokens,
            "completion_tokens": usage.completion_tokens,
            "total_tokens": usage.prompt_tokens + usage.completion_tokens,
            "prompt_tokens_details": media | text,
            "completion_tokens_details": {"reasoning_tokens": reasoning, "audio_tokens": frames},
        }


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
    def entry(token: Logprob) -> Json:
        return {"token": token.text, "bytes": list(token.utf8), "logprob": max(token.logprob, _LEAST_LOGPROB)}

    entries = [entry(token) | {"top_logprobs": list(map(entry, token.top))} for token in tokens or ()]
    return {"content": entries} if entries else None
