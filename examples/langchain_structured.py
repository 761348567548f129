"""LangChain's three ways to get structured output, against `omni serve`.

pip install langchain-openai
OPENAI_BASE_URL=http://127.0.0.1:8000/v1 OPENAI_API_KEY=none python examples/langchain_structured.py
"""

import os
from typing import Literal

from langchain_openai import ChatOpenAI
from pydantic import BaseModel, ConfigDict

# json_mode sends no schema, so the question has to name the keys.
QUESTION = 'It is pouring. Answer in JSON, with "sky" as "sun" or "rain", and "umbrella" as true or false.'


class Advice(BaseModel):
    """What to take along today."""

    model_config = ConfigDict(extra="forbid")

    sky: Literal["sun", "rain"]
    umbrella: bool


if __name__ == "__main__":
    model = ChatOpenAI(model="qwen3-omni", base_url=os.environ.get("OPENAI_BASE_URL", "http://127.0.0.1:8000/v1"))
    for method in ("json_schema", "function_calling", "json_mode"):
        print(model.with_structured_output(Advice, method=method).invoke(QUESTION).model_dump_json())
