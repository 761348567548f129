"""What follows a reply: its file, and on standard error its counts and timings."""

from __future__ import annotations

import sys
from pathlib import Path

from runtime.types import Reply

_MOMENTS = ("prepared", "admitted", "encoded", "first_token", "first_frame", "first_audio", "last_token", "finished")
_CUT_SHORT = {
    "length": "the text reached its token limit",
    "audio_length": "the speech reached its length limit",
    "speech_cap": "the speech ran on past its text and was stopped",
}


def conclude(reply: Reply, out: Path | None) -> None:
    usage = reply.usage
    counts = f"{usage.prompt_tokens:,} tokens in ({usage.cached_tokens:,} cached), {usage.completion_tokens:,} out"
    if out and reply.audio is not None:
        reply.save(out)
        counts += f"; {len(reply.audio) / reply.sample_rate:.2f} s of speech in {out}"
    for reason in (reply.text_finish_reason, reply.audio_finish_reason):
        if reason in _CUT_SHORT:
            counts += f"; {_CUT_SHORT[reason]}"
    moments = sorted((at, order, name) for order, name in enumerate(_MOMENTS) if (at := getattr(reply.timings, name)))
    timings = ", ".join(f"{name.replace('_', ' ')} {1000 * at:,.1f}" for at, _, name in moments)
    print(f"{counts}\nms from the call: {timings}", file=sys.stderr)
