"""Caption recordings as one batch, as a script for vLLM's `LLM.generate` would. See docs/vllm.md."""

import argparse

from runtime import Omni

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("recordings", nargs="+", help="paths or URLs")
parser.add_argument("--model", default="Qwen/Qwen3-Omni-30B-A3B-Captioner")
parser.add_argument("--max-tokens", type=int, default=16384)
arguments = parser.parse_args()

# The messages are all that it takes: no processor, template or process_mm_info.
conversations = ([{"role": "user", "content": [{"type": "audio", "audio": file}]}] for file in arguments.recordings)
sampling = {"temperature": 0.6, "top_p": 0.95, "top_k": 20, "max_tokens": arguments.max_tokens, "seed": 1234}

with Omni.from_pretrained(arguments.model, max_context=32768, enable_audio_output=False) as omni:
    replies = omni.chat_many(conversations, return_exceptions=True, **sampling)
    for file, reply in zip(arguments.recordings, replies, strict=True):
        print(f"{file} failed: {reply}" if isinstance(reply, Exception) else f"{file}: {reply.text}")
