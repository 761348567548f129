"""A user's program: `spoken_turn.py BASE_URL FILE` asks about an audio file or an MP4, and prints the reply as JSON.

It imports only `openai`, so that it runs in an environment with nothing of the tests'.
"""

import base64
import json
import sys
from pathlib import Path

import openai

url, path = sys.argv[1], Path(sys.argv[2])
data = base64.b64encode(path.read_bytes()).decode()
if path.suffix == ".mp4":
    part = {"type": "video_url", "video_url": {"url": f"data:video/mp4;base64,{data}"}}
else:
    part = {"type": "input_audio", "input_audio": {"data": data, "format": path.suffix[1:]}}

client = openai.OpenAI(base_url=url, api_key="none", max_retries=0, timeout=120)
completion = client.chat.completions.create(
    model="qwen3-omni",
    messages=[{"role": "user", "content": [part]}],
    modalities=["text", "audio"],
    audio={"voice": "ethan", "format": "mp3"},
    max_tokens=8,
    seed=0,
    extra_body={"min_tokens": 8, "min_audio_seconds": 0.8, "max_audio_seconds": 0.8},
)
print(json.dumps(completion.to_dict()))
