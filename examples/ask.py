"""Answer a spoken question, and write the spoken answer to reply.wav.

With no question, it first makes a short video with sound, ball.mp4, and a question about it, question.mp3.
"""

import argparse
from contextlib import suppress

import av
import numpy as np
import torch

from runtime import Omni, Reply, TextDelta, WontFitError

REAL_MODEL = "Qwen/Qwen3-Omni-30B-A3B-Instruct"
SPEECH_RATE = 24_000
FPS = 10

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("question", nargs="?", help="an audio file")
parser.add_argument("--model", help=f"default: {REAL_MODEL} if a GPU fits it, and else random:tiny")
arguments = parser.parse_args()


def load() -> Omni:
    if arguments.model:
        return Omni.from_pretrained(arguments.model)
    if torch.cuda.is_available():
        with suppress(WontFitError):  # raised before any weights are downloaded
            return Omni.from_pretrained(REAL_MODEL)
    print("No GPU here fits the real model, so this uses random:tiny, whose text and speech are noise.")
    print(f"With an 80 GB GPU: python examples/ask.py --model {REAL_MODEL}")
    print("With a smaller one, `omni doctor` shows what fits.\n")
    return Omni.from_pretrained("random:tiny")


def say(omni: Omni, text: str) -> av.AudioFrame:
    spoken = omni.speak(text, voice="chelsie", min_audio_seconds=1, max_audio_seconds=4).reply()
    sound = av.AudioFrame.from_ndarray(spoken.audio[None], "fltp", "mono")
    sound.sample_rate, sound.pts = SPEECH_RATE, 0
    return sound


def write_mp3(path: str, sound: av.AudioFrame) -> None:
    with av.open(path, "w") as file:
        track = file.add_stream("libmp3lame", SPEECH_RATE, layout="mono")
        file.mux([*track.encode(sound), *track.encode(None)])


def write_video(path: str, sound: av.AudioFrame) -> None:
    """For two seconds, a red ball crosses a white picture."""
    y, x = np.mgrid[:128, :224]
    with av.open(path, "w") as file:
        pictures = file.add_stream("libx264", FPS, width=224, height=128)
        track = file.add_stream("aac", SPEECH_RATE, layout="mono")
        for centre in np.linspace(24, 200, 2 * FPS):
            pixels = np.full((128, 224, 3), 255, np.uint8)
            pixels[np.hypot(x - centre, y - 64) < 20] = (220, 30, 30)
            file.mux(pictures.encode(av.VideoFrame.from_ndarray(pixels, "rgb24")))
        file.mux([*pictures.encode(None), *track.encode(sound), *track.encode(None)])


with load() as omni:
    if arguments.question:
        content = [{"type": "audio", "audio": arguments.question}]
    else:
        write_video("ball.mp4", say(omni, "There it goes!"))
        write_mp3("question.mp3", say(omni, "What happens in this video?"))
        print("Made ball.mp4, and question.mp3, which asks what happens in it.")
        content = [{"type": "video", "video": "ball.mp4"}, {"type": "audio", "audio": "question.mp3"}]

    messages = [
        {"role": "system", "content": "You are a voice assistant. Answer in a sentence or two."},
        {"role": "user", "content": content},
    ]
    for event in omni.stream(messages, voice="ethan", min_audio_seconds=1, max_audio_seconds=20):
        if isinstance(event, TextDelta):
            print(event.text, end="", flush=True)
        elif isinstance(event, Reply):
            event.save("reply.wav")
            usage = event.usage
            print(f"\nIt heard {usage.audio_tokens} tokens of sound and saw {usage.video_tokens} of video.")
            print(f"Wrote reply.wav. Its first audio came {1000 * event.timings.first_audio:.0f} ms after the call.")
