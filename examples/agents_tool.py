"""An openai-agents `Agent` with a tool and a typed answer, on its defaults, against `omni serve`.

pip install openai-agents
OPENAI_BASE_URL=http://127.0.0.1:8000/v1 OPENAI_API_KEY=none python examples/agents_tool.py
"""

import asyncio
import os
from typing import Literal

from agents import Agent, Runner, function_tool, set_tracing_disabled
from pydantic import BaseModel


class Advice(BaseModel):
    sky: Literal["sun", "rain"]
    umbrella: bool


@function_tool
def weather(city: Literal["Oslo", "Lima"]) -> str:
    """Today's weather in a city."""
    print("Looked up", city)
    return "rain" if city == "Oslo" else "sun"


async def main():
    agent = Agent(name="Adviser", instructions="Look the weather up first.", tools=[weather], output_type=Advice)
    question = "Do I need an umbrella in Oslo?"
    print((await Runner.run(agent, question)).final_output.model_dump_json())

    streamed = Runner.run_streamed(agent, question)
    async for _ in streamed.stream_events():
        pass
    print(streamed.final_output.model_dump_json())


if __name__ == "__main__":
    os.environ.setdefault("OPENAI_BASE_URL", "http://127.0.0.1:8000/v1")
    set_tracing_disabled(True)  # traces go to OpenAI
    asyncio.run(main())
