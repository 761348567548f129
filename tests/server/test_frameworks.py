"""Structured output through real clients. `make test-clients` gives LangChain and openai-agents their environments."""

import os
import subprocess
from pathlib import Path
from typing import Literal

import openai
import pytest
from pydantic import BaseModel

from tests.api.script import Script
from tests.live.calling import KEY, serving
from tests.server.asking import HELLO

ROOT = Path(__file__).parents[2]


class Advice(BaseModel):
    sky: Literal["sun", "rain"]
    umbrella: bool


@pytest.fixture(scope="module")
def url(omni):
    with pytest.MonkeyPatch.context() as patch, serving(omni) as address:
        patch.setitem(omni.config.generation, "max_new_tokens", 256)  # random:tiny's own is too few for a call
        yield f"{address}/v1"


@pytest.fixture
def client(url):
    with openai.OpenAI(base_url=url, api_key=KEY) as opened:
        yield opened


@pytest.fixture
def run_example(omni, url, monkeypatch):
    """The grammar makes random weights finish, but some choices are the model's. Those alone are scripted."""
    if not (folder := os.environ.get("OMNI_CLIENTS")):
        pytest.skip("run `make test-clients`")
    script, stream = Script(omni, monkeypatch), omni.stream

    def choosing(messages, **options):
        if options.get("response_format") == {"type": "json_object"}:
            script.write(*'?"sky": "rain", "umbrella": true}')  # the grammar has to mend its start
        else:
            script.write("{" if messages[-1]["role"] == "tool" else "<")  # a call if there is a tool, then the answer
        return stream(messages, **options)

    def run(client, example):
        settings = {"OPENAI_BASE_URL": url, "OPENAI_API_KEY": KEY, "LANGSMITH_TRACING": "false"}
        command = [Path(folder, client, "bin/python"), ROOT / "examples" / example]
        done = subprocess.run(command, env=settings, capture_output=True, text=True, timeout=180, check=False)
        assert done.returncode == 0, done.stderr
        return done.stdout.splitlines()

    monkeypatch.setattr(omni, "stream", choosing)
    return run


def test_the_sdk_parses_answers(client):
    assert isinstance(
        client.chat.completions.parse(model="x", messages=HELLO, response_format=Advice).choices[0].message.parsed,
        Advice,
    )
    asked = {"model": "x", "input": "Hello", "text_format": Advice}
    assert isinstance(client.responses.parse(**asked).output_parsed, Advice)
    with client.responses.stream(**asked) as stream:
        assert isinstance(stream.get_final_response().output_parsed, Advice)


def test_the_sdk_parses_calls(client):
    asked = {"model": "x", "tools": [openai.pydantic_function_tool(Advice)], "parallel_tool_calls": False}
    answer = client.chat.completions.parse(**asked, messages=HELLO, tool_choice="required")
    [call] = answer.choices[0].message.tool_calls
    assert isinstance(call.function.parsed_arguments, Advice)
    [call] = client.responses.parse(**asked, input="Hello", tool_choice={"type": "function", "name": "Advice"}).output
    assert isinstance(call.parsed_arguments, Advice)


def test_langchains_three_methods(run_example):
    answers = list(map(Advice.model_validate_json, run_example("langchain", "langchain_structured.py")))
    assert (len(answers), answers[-1]) == (3, Advice(sky="rain", umbrella=True))


def test_an_agent_with_a_tool_and_an_output_type(run_example):
    lines = run_example("agents", "agents_tool.py")
    assert len(lines) == 4  # whole, and streamed
    for looked_up, answer in (lines[:2], lines[2:]):
        assert looked_up in ("Looked up Oslo", "Looked up Lima")
        Advice.model_validate_json(answer)
