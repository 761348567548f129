"""Chat completions over HTTP, in the dialects of this project's server, vLLM-Omni and SGLang-Omni."""

from __future__ import annotations

import base64
import io
import json
import wave
from collections.abc import AsyncGenerator, Callable, Sequence
from dataclasses import dataclass

import aiohttp
import numpy as np
from numpy.typing import NDArray

from bench.report import Json
from bench.support import media
from bench.workload import SAMPLE_RATE, Lengths, conversation
from runtime.models.config import Code2WavConfig
from runtime.options import TALKER_SAMPLING

# Greedy text from random weights is the same for every caller, so a batch would share one token's experts.
TEMPERATURE = 1.0
_LONGEST_EVENT = 1 << 26


def _runtime(lengths: Lengths, seed: int) -> Json:
    return lengths.options()


def _vllm_omni(lengths: Lengths, seed: int) -> Json:
    """A list of settings by stage replaces the top-level ones, and the stage's defaults."""
    thinker = {"min_tokens": lengths.tokens, "max_tokens": lengths.tokens, "temperature": TEMPERATURE}
    talker = {name: getattr(TALKER_SAMPLING, name) for name in ("temperature", "top_k", "repetition_penalty")}
    talker |= {"min_tokens": lengths.frames, "max_tokens": lengths.frames, "detokenize": False}
    return {"sampling_params_list": [thinker | {"seed": seed}, talker | {"seed": seed}]}


def _sglang_omni(lengths: Lengths, seed: int) -> Json:
    """It has no least lengths, so its replies may be shorter."""
    return {"max_tokens": lengths.tokens, "talker_max_new_tokens": lengths.frames}


DIALECTS: dict[str, Callable[[Lengths, int], Json]] = {
    "runtime": _runtime,
    "vllm-omni": _vllm_omni,
    "sglang-omni": _sglang_omni,
}


class ServerError(RuntimeError):
    pass


@dataclass(frozen=True)
class Server:
    session: aiohttp.ClientSession
    dialect: str
    url: str  # ends with /v1
    model: str

    @classmethod
    async def find(cls, session: aiohttp.ClientSession, dialect: str, url: str) -> Server:
        url = url.rstrip("/").removesuffix("/v1") + "/v1"
        async with session.get(f"{url}/models", raise_for_status=True) as response:
            return cls(session, dialect, url, (await response.json())["data"][0]["id"])

    def prepare(self, questions: Sequence[NDArray[np.float32]], reply: Json, lengths: Lengths, seed: int) -> bytes:
        files = (base64.b64encode(media.wav(question, SAMPLE_RATE)).decode() for question in questions)
        sounds = [{"type": "input_audio", "input_audio": {"data": file, "format": "wav"}} for file in files]
        body = {
            "model": self.model,
            "messages": conversation(sounds, reply),
            "modalities": ["text", "audio"],
            "audio": {"voice": "ethan", "format": "wav"},
            "stream": True,
            "temperature": TEMPERATURE,
            "seed": seed,
        }
        return json.dumps(body | DIALECTS[self.dialect](lengths, seed)).encode()

    async def packets(self, body: bytes) -> AsyncGenerator[float, None]:
        """The length of each piece of speech, in seconds, as it arrives."""
        headers = {"Content-Type": "application/json"}
        async with self.session.post(f"{self.url}/chat/completions", data=body, headers=headers) as response:
            if not response.ok:
                raise ServerError(f"HTTP {response.status}: {(await response.text())[:200]}")
            async for line in response.content:
                if not line.startswith(b"data:"):
                    continue
                if (payload := line[5:].strip()) == b"[DONE]":
                    await response.read()  # or the connection could not be used again
                    return
                event = json.loads(payload)
                if "error" in event:
                    raise ServerError(str(event["error"])[:200])
                for delta in (choice.get("delta") or {} for choice in event.get("choices", ())):
                    is_speech = event.get("modality") == "audio"  # vLLM-Omni's way
                    if data := delta.get("content") if is_speech else (delta.get("audio") or {}).get("data"):
                        yield _seconds(base64.b64decode(data))
        raise ServerError("the stream ended before [DONE]")


def open_session() -> aiohttp.ClientSession:
    return aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0), read_bufsize=_LONGEST_EVENT)


def _seconds(piece: bytes) -> float:
    """A WAV file of its own, or bare 16-bit samples."""
    if not piece.startswith(b"RIFF"):
        return len(piece) / 2 / Code2WavConfig.sample_rate
    with wave.open(io.BytesIO(piece)) as file:
        return float(file.getnframes() / file.getframerate())
