"""Answer a spoken request with the help of a tool. The call itself is never spoken."""

import argparse
from datetime import datetime
from zoneinfo import ZoneInfo

from runtime import Omni

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("request", help='an audio file that asks, say, "What time is it in Tokyo?"')
parser.add_argument("--model", default="Qwen/Qwen3-Omni-30B-A3B-Instruct")
arguments = parser.parse_args()

CLOCK = {
    "type": "function",
    "function": {
        "name": "local_time",
        "description": "The time now in an IANA time zone, such as Europe/Paris.",
        "parameters": {"type": "object", "properties": {"zone": {"type": "string"}}, "required": ["zone"]},
    },
}


def local_time(zone: str) -> str:
    return f"{datetime.now(ZoneInfo(zone)):%A %H:%M}"


# Speech is steadier when the text is written to be said.
SYSTEM = "You are talking aloud. Answer in a few plain sentences in the user's language, with no lists or markup."

messages = [
    {"role": "system", "content": SYSTEM},
    {"role": "user", "content": [{"type": "audio", "audio": arguments.request}]},
]
with Omni.from_pretrained(arguments.model) as omni:
    for _ in range(4):
        reply = omni.chat(messages, tools=[CLOCK], voice="chelsie", max_audio_seconds=20)
        print(reply.text)
        if not reply.tool_calls:
            break
        messages.append(reply.message)
        for call in reply.tool_calls:
            try:
                result = local_time(**call.arguments)
            except (TypeError, ValueError, KeyError) as error:  # the model wrote the arguments, and can try again
                result = f"error: {error}"
            print(f"[{call.name}({call.arguments}) -> {result}]")
            messages.append(call.result(result))
    reply.save("reply.wav")
