"""What a conversation reuses from its last prompt never shows in the next."""

import numpy as np
import pytest

from bench.support import media
from runtime import ToolCall
from runtime.engine.prefix_cache import talker_rows, thinker_rows
from runtime.features.live.conversation import Conversation
from runtime.features.live.settings import CallSettings
from runtime.inputs.prepare import Preparer
from runtime.loading import source as loading
from tests.live.calling import voice

CONTEXT = 32_768
SETTINGS = CallSettings().changed({"instructions": "Be <brief>.", "tools": [{"name": "f"}], "video_max_tokens": 6})


@pytest.fixture(params=["builtin", "published"])
def source(request):
    return loading.ModelSource.find(
        "random:tiny" if request.param == "builtin" else str(request.getfixturevalue("hub_files")), None
    )


def exchanges(random):
    """Each as a call holds it, where a tool call is an entry of its own, and as `chat` takes it."""
    seed, call = int(random.integers(100)), ToolCall("id", "f", {"x": 1})
    parts = [
        {"type": "audio", "audio": voice(random.uniform(0.1, 3), seed)},
        {"type": "image", "image": media.picture(64, 96, seed)},
        {"type": "video", "video": [media.picture(64, 96, seed)] * 4, "fps": 1.7},  # its positions are fractional
        {"type": "text", "text": f"A question of some length, number {seed}."},
    ]
    question = {"role": "user", "content": [parts[place] for place in random.integers(4, size=2)]}
    answer, calls = {"role": "assistant", "content": "Well."}, {"tool_calls": [call.as_openai()]}
    if random.random() < 0.5:
        return [question, answer], [question, answer]
    return [question, answer, {"role": "assistant"} | calls, call.result("x")], [
        question,
        answer | calls,
        call.result("x"),
    ]


def test_prompts_and_page_keys_are_chats_through_any_edits(source):
    config, tokenizer, random = source.config, source.tokenizer(), np.random.default_rng(0)
    conversation, preparer = Conversation(config, tokenizer, CONTEXT, pytest.fail), Preparer(config, tokenizer, CONTEXT)
    held = []
    for step in range(16):
        if step % 4 == 3:
            for name in held.pop(random.integers(len(held)))[0]:
                conversation.remove(name)
        entries, messages = exchanges(random)
        held.append(([f"{step}.{place}" for place in range(len(entries))], messages))
        for name, entry in zip(held[-1][0], entries, strict=True):
            conversation.insert(conversation.read(name, entry, SETTINGS.inputs), None, SETTINGS)
        last = {"role": "user", "content": [{"type": "audio", "audio": voice(1, step)}]}
        [pending] = conversation.read("", last, SETTINGS.inputs).items
        history = [{"role": "system", "content": SETTINGS.instructions}, *(m for _, each in held for m in each), last]

        made = []
        for prompt, usage in (
            conversation.prompt(SETTINGS, pending),
            preparer.prepare(history, SETTINGS.inputs, tools=SETTINGS.options.given["tools"]),
        ):
            thinker = thinker_rows(prompt)
            talker = talker_rows(prompt, thinker, config, config.speech, 0)
            made.append([vars(thinker), vars(talker), vars(usage) | {"items": ()}])
        np.testing.assert_equal(*made)
