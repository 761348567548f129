"""One spoken turn through openai-agents' voice pipeline, against `omni serve`.

    pip install 'openai-agents[voice]'
    python examples/agents_call.py question.wav reply.wav

The question is a 16-bit mono WAV file at 24 kHz. It is transcribed, and the agent's answer is read out.
"""

import argparse
import asyncio
import os
import wave

import numpy as np
from agents import Agent, set_default_openai_api, set_default_openai_client, set_tracing_disabled
from agents.voice import SingleAgentVoiceWorkflow, StreamedAudioInput, VoicePipeline
from openai import AsyncOpenAI

RATE = 24_000


class Printing(SingleAgentVoiceWorkflow):
    async def run(self, transcription):
        async for text in super().run(transcription):
            print(text, end="", flush=True)
            yield text
        print()


async def main(arguments):
    set_tracing_disabled(True)  # traces go to OpenAI
    client = AsyncOpenAI(base_url=f"{arguments.url}/v1", api_key=os.environ.get("OMNI_API_KEY", "none"))
    set_default_openai_client(client, use_for_tracing=False)
    set_default_openai_api("chat_completions")
    agent = Agent(name="Assistant", instructions="Answer in a sentence or two.", model="qwen3-omni")

    microphone = StreamedAudioInput()
    with wave.open(arguments.question) as question:
        await microphone.add_audio(np.frombuffer(question.readframes(question.getnframes()), np.int16))
    await microphone.add_audio(None)
    result = await VoicePipeline(workflow=Printing(agent)).run(microphone)
    with wave.open(arguments.reply, "wb") as reply:
        reply.setparams((1, 2, RATE, 0, "NONE", ""))
        async for event in result.stream():
            if event.type == "voice_stream_event_audio":
                reply.writeframes(event.data.tobytes())


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("question")
    parser.add_argument("reply")
    parser.add_argument("--url", default="http://127.0.0.1:8000")
    asyncio.run(main(parser.parse_args()))
