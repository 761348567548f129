"""Thinking's published generation config and template, which is Captioner's too, on small random weights."""

import json
import shutil

import pytest
import torch
from starlette.testclient import TestClient
from transformers import Qwen3OmniMoeForConditionalGeneration

from bench.support import checkpoint, models
from runtime import InputError
from runtime.server.app import create_app
from runtime.server.settings import Settings
from tests.api.script import frames

SEEDED = {"max_tokens": 12, "seed": 0}
SAMPLING = {"temperature": 0.6, "top_p": 0.95, "top_k": 20}


@pytest.fixture(scope="module")
def folder(thinking_files, tmp_path_factory):
    published = json.loads((thinking_files / "config.json").read_bytes())
    config = checkpoint.tiny_json() | {"enable_audio_output": published["enable_audio_output"]}
    folder = tmp_path_factory.mktemp("thinking")
    checkpoint.save_in_hub_layout(checkpoint.make_reference(config), config, folder)
    for name in ("generation_config.json", "chat_template.jinja"):
        shutil.copyfile(thinking_files / name, folder / name)
    return folder


@pytest.fixture(scope="module")
def thinking(folder):
    with models.load(folder) as omni:
        yield omni


def test_chat_samples_as_the_checkpoint_says(thinking):
    reply = thinking.chat("Hi", **SEEDED)
    assert (reply.audio, reply.audio_finish_reason) == (None, None)
    assert reply.token_ids == thinking.chat("Hi", **SEEDED, **SAMPLING).token_ids
    assert reply.token_ids != thinking.chat("Hi", **SEEDED, temperature=0).token_ids


def test_generate_is_greedy_as_in_transformers(thinking, folder):
    ids = torch.tensor([thinking.tokenizer.encode_chat([{"role": "user", "content": "Hi"}], None)])
    reference = Qwen3OmniMoeForConditionalGeneration.from_pretrained(folder, dtype=torch.float32)
    settings = {"input_ids": ids, "thinker_max_new_tokens": 8, "return_audio": False}
    assert thinking.generate(**settings).tolist() == reference.generate(**settings).tolist()


def test_the_server_samples_and_passes_enable_thinking_on(thinking):
    body = {"messages": [{"role": "user", "content": "Hi"}]} | SEEDED
    with TestClient(create_app(thinking, Settings()), base_url="http://localhost") as http:
        plain, closed, wrapped = (
            http.post("/v1/chat/completions", json=body | fields).json()
            for fields in ({}, {"enable_thinking": False}, {"chat_template_kwargs": {"enable_thinking": False}})
        )
    assert plain["choices"][0]["message"]["content"] == thinking.chat("Hi", **SEEDED, **SAMPLING).text
    assert closed["choices"] == wrapped["choices"]
    block = thinking.tokenizer.encode("<think>\n\n</think>\n\n")
    assert closed["usage"]["prompt_tokens"] == plain["usage"]["prompt_tokens"] + len(block)


def test_a_checkpoint_with_no_talker_refuses_a_voice(thinking):
    with pytest.raises(InputError, match=r"voice 'ethan'.*without speech or has none"):
        thinking.chat("Hi", voice="ethan")
    with pytest.raises(InputError, match="Talker"):
        thinking.speak("Hi")


def test_a_reply_with_thinking_switched_off_can_be_spoken(builtin, script):
    script.write("So", ".")
    reply = builtin.chat("Hi", enable_thinking=False, **frames(4))
    assert script.said == reply.text == "So."
    assert reply.usage.prompt_tokens > builtin.count_tokens("Hi").prompt_tokens
