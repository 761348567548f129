"""One spoken question through every way in, and one ten times as long with a reply ten times as long.

    python -m bench.interfaces --speech FILE    # a few seconds of real speech, which the inputs repeat

Each cell is the median wait for the first output and for the last, in ms. `speak` gets a text as long as the reply, and
`transcribe` a recording ten times as long as the question. `generate` is timed without transformers' processor, and the
command from the start of its process. `live` and the WebSocket get the whole turn at once, so nothing is done ahead.
"""

from __future__ import annotations

import base64
import secrets
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import soxr

from bench import features, live, report, subject, workload
from bench.baseline import Processor
from bench.support import media
from bench.support.serving import serving
from bench.workload import SAMPLE_RATE, Lengths
from runtime import AudioChunk, Omni, Reply
from runtime.encoding import pcm16
from runtime.inputs.audio import Samples

SIZES = {"3.7 s": (3.7, Lengths(12, 20)), "37 s": (37.0, Lengths(120, 200))}

# Yields when the clock should start, and then at each piece of output.
Way = Callable[[Samples, Lengths], Iterator[object]]


def asking(sound: object) -> list[dict[str, Any]]:
    return workload.asking({"type": "audio", "audio": sound})


@dataclass
class Ways:
    model: subject.Subject
    omni: Omni
    client: Any
    folder: Path

    def generate(self, sound: Samples, lengths: Lengths) -> Iterator[object]:
        inputs = Processor(self.model)(asking(sound))
        yield None
        yield self.omni.generate(**inputs, **lengths.generate_arguments())

    def chat(self, sound: Samples, lengths: Lengths) -> Iterator[object]:
        yield None
        yield self.omni.chat(asking(sound), **lengths.options())

    def stream(self, sound: Samples, lengths: Lengths) -> Iterator[object]:
        yield None
        yield from (e for e in self.omni.stream(asking(sound), **lengths.options()) if isinstance(e, AudioChunk))

    def speak(self, sound: Samples, lengths: Lengths) -> Iterator[object]:
        seconds, text = lengths.frames * workload.FRAME_SECONDS, secrets.token_hex(lengths.tokens // 2)
        yield None
        events = self.omni.speak(text, min_audio_seconds=seconds, max_audio_seconds=seconds)
        yield from (event for event in events if isinstance(event, AudioChunk))

    def transcribe(self, sound: Samples, lengths: Lengths) -> Iterator[object]:
        recording = np.tile(sound, 10) * np.linspace(1, 0.8, 10 * len(sound), dtype=np.float32)
        yield None
        yield self.omni.transcribe(recording, progress=False)

    def live(self, sound: Samples, lengths: Lengths) -> Iterator[object]:
        with self.omni.live(detect_turns=False, **lengths.options()) as call:
            yield None
            call.push_audio(sound)
            call.commit()
            for event in call:
                if isinstance(event, Reply):
                    return
                if isinstance(event, AudioChunk):
                    yield event

    def command(self, sound: Samples, lengths: Lengths) -> Iterator[object]:
        (question := self.folder / "question.wav").write_bytes(media.wav(sound))
        limits = "--max-tokens", lengths.tokens, "--max-audio-seconds", lengths.frames * workload.FRAME_SECONDS
        yield None
        yield features.command(self.model, "chat", "--audio", question, "--out", self.folder / "reply.wav", *limits)

    def http(self, sound: Samples, lengths: Lengths) -> Iterator[object]:
        data = base64.b64encode(media.wav(sound)).decode()
        messages = workload.asking({"type": "input_audio", "input_audio": {"data": data, "format": "wav"}})
        yield None
        chunks = self.client.chat.completions.create(
            model="omni", messages=messages, modalities=["text", "audio"], stream=True, extra_body=lengths.options()
        )
        yield from (chunk for chunk in chunks if chunk.choices[0].delta.to_dict().get("audio", {}).get("data"))

    def websocket(self, sound: Samples, lengths: Lengths) -> Iterator[object]:
        data = base64.b64encode(pcm16(soxr.resample(sound, SAMPLE_RATE, 24_000))).decode()
        settings = lengths.options()
        settings |= {"max_output_tokens": settings.pop("max_tokens"), "audio": {"input": {"turn_detection": None}}}
        with self.client.realtime.connect(model="omni") as connection:
            connection.session.update(session={"type": "realtime", **settings})
            while (event := connection.recv()).type != "session.updated":
                assert event.type != "error", event
            yield None
            connection.input_audio_buffer.append(audio=data)
            connection.input_audio_buffer.commit()
            connection.response.create()
            while (event := connection.recv()).type != "response.done":
                assert event.type != "error", event
                if event.type == "response.output_audio.delta":
                    yield event


def timed(way: Way, speech: Samples, seconds: float, lengths: Lengths, repeats: int) -> str:
    runs = [[time.monotonic() for _ in way(live.fresh(speech, seconds), lengths)] for _ in range(1 + repeats)][1:]
    first, last = (1000 * statistics.median(run[place] - run[0] for run in runs) for place in (1, -1))
    return f"{last:,.0f}" if first == last else f"{first:,.0f} / {last:,.0f}"


def main() -> None:
    parser = subject.parser_for(__doc__)
    parser.add_argument("--speech", type=Path, required=True)
    parser.add_argument("--repeats", type=subject.positive, default=3)
    arguments = parser.parse_args()
    speech = live.unbroken_speech(arguments.speech)
    with (
        subject.chosen(arguments) as model,
        model.load() as omni,
        serving("--model", model.model, *model.flags()) as server,  # a second copy of the model
        tempfile.TemporaryDirectory() as folder,
    ):
        client = server.client().with_options(websocket_base_url=f"ws://127.0.0.1:{server.port}/v1")
        ways, about = Ways(model, omni, client, Path(folder)), model.about()
        rows = [
            {"Way in": name}
            | {size: timed(getattr(ways, name), speech, *case, arguments.repeats) for size, case in SIZES.items()}
            for name in ("generate", "chat", "stream", "speak", "transcribe", "live", "command", "http", "websocket")
        ]
    report.save("interfaces", {"about": about, "rows": rows})
    print(f"{report.table(rows)}\n{report.caption(about)}")


if __name__ == "__main__":
    main()
