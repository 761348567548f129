"""The requests of `vllm bench serve` 0.36 and of vLLM-Omni 0.30's benchmark, and what they read in the answers."""

import base64
import json

import pytest

from bench.support import media
from tests.server.asking import CHAT, RESPONSES, SPOKEN, b64, decoded, saying, user

WAV = media.wav(media.sound(1))
PICTURE = {"url": f"data:image/jpeg;base64,{b64(media.picture_file(media.picture(64, 64)))}"}
SAMPLING = {"temperature": 0.7, "top_p": 0.9, "top_k": 20, "min_p": 0.05, "repetition_penalty": 1.0}
COMMON = {"model": "Qwen/Qwen3-Omni-30B-A3B-Instruct", "stream": True}


def events_of(response):
    assert response.status_code == 200, response.text
    *data, done = [line.removeprefix("data: ") for line in response.text.split("\n") if line.startswith("data: ")]
    assert done == "[DONE]"
    return list(map(json.loads, data))


def test_vllms_chat(server):
    messages = user({"type": "text", "text": "Hi"}, {"type": "image_url", "image_url": PICTURE})
    body = {"messages": messages, "max_completion_tokens": 12, "stream_options": {"include_usage": True}}
    *chunks, last = events_of(server.http.post(CHAT, json=COMMON | SAMPLING | body | {"ignore_eos": True}))
    assert any(chunk["choices"][0]["delta"].get("content") for chunk in chunks)
    assert (last["choices"], last["usage"]["completion_tokens"]) == ([], 12)


def test_vllms_responses(server):
    body = {"input": "Hi", "max_output_tokens": 12, "store": False, "ignore_eos": True}
    *events, last = events_of(server.http.post(RESPONSES, json=COMMON | SAMPLING | body))
    assert "response.output_text.delta" in [event["type"] for event in events]
    assert (last["type"], last["response"]["usage"]["output_tokens"]) == ("response.incomplete", 12)


@pytest.mark.parametrize(("path", "task"), [("transcriptions", {}), ("translations", {"translate_to": "en"})])
def test_vllms_audio(server, omni, path, task):
    flags = {"stream_include_usage": True, "stream_continuous_usage_stats": True}
    fields = COMMON | SAMPLING | flags | {"max_completion_tokens": 9, "language": "en", "seed": 1}
    form = {name: str(value) for name, value in fields.items()}
    *chunks, last = events_of(server.http.post(f"/v1/audio/{path}", data=form, files={"file": ("audio.wav", WAV)}))
    heard = omni.transcribe(WAV, language="en", max_tokens=9, seed=1, **SAMPLING, **task)
    assert "".join(chunk["choices"][0]["delta"]["content"] for chunk in chunks) == heard.text != ""
    assert (last["choices"], last["usage"]["prompt_tokens"]) == ([], heard.usage.prompt_tokens)
    assert chunks[0]["usage"]["completion_tokens"] == heard.usage.completion_tokens


def test_vllm_omnis_chat_counts_tokens_in_every_chunk(scripted):
    [message] = saying("A", "B")
    sound = {"type": "audio_url", "audio_url": {"url": f"data:audio/mpeg;base64,{b64(WAV)}"}}
    body = {
        "messages": [message | {"content": [{"type": "text", "text": "Hi"}, sound]}],
        "temperature": 0.0,
        "max_tokens": 6,
        "ignore_eos": True,
        "stream_options": {"include_usage": True, "continuous_usage_stats": True},
        "return_stage_metrics": True,
        "max_audio_seconds": 0.24,  # a random Talker does not end by itself
    }
    *chunks, ending, last = events_of(scripted.http.post(CHAT, json=COMMON | SPOKEN | body))
    text, audio = ([chunk for chunk in chunks if chunk["modality"] == kind] for kind in ("text", "audio"))
    written = ""
    for chunk in text:
        written += chunk["choices"][0]["delta"]["content"]
        assert len(written) <= chunk["usage"]["completion_tokens"] <= 6
        assert chunk["usage"]["prompt_tokens"] == last["usage"]["prompt_tokens"]
    assert (written, ending["usage"]["completion_tokens"], last["usage"]["completion_tokens"]) == ("AB", 6, 6)
    files = [decoded(base64.b64decode(chunk["choices"][0]["delta"]["content"])) for chunk in audio]
    assert {codec for codec, _ in files} == {"pcm_s16le"}
    thinker = ending["metrics"]["stage_metrics"]["0"]
    assert thinker["num_tokens_out"] == 6
    assert thinker["vllm_tpot_ms"] > 0


def test_vllm_omnis_speech(server):
    body = {"input": "Hi", "stream_format": "audio", "response_format": "pcm", "ignore_eos": True}
    answer = server.http.post("/v1/audio/speech", json=COMMON | body | {"max_audio_seconds": 0.16})
    assert (answer.status_code, len(answer.content) > 0) == (200, True)
