"""Tokens, spans and positions against the processor and `get_rope_index`, and the processor's tensors as prompts."""

import math

import numpy as np
import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st

from bench.support import media
from runtime.errors import InputError
from runtime.inputs.layout import MediaShape, item_ids
from runtime.inputs.prepare import InputOptions, Preparer
from runtime.inputs.processed import prompts_from_tensors
from tests.inputs.asking import ask, part, user
from tests.inputs.reference import assert_same_positions, load, seeded

GRID = st.tuples(st.integers(1, 5), st.integers(1, 4), st.integers(1, 30))
STEP = st.sampled_from([0.5, 1.0, 2.0, 1 / 13, 15 / 13]) | st.floats(0.05, 3)
ITEM = st.tuples(st.sampled_from(["audio", "image", "video", "video", "turn"]), GRID, st.integers(1, 700), STEP)


def tensors_for(folder, items, with_sound):
    """What the processor would give for media of these sizes, and each medium's Shape."""
    config, _, processor = load(folder)
    messages, shapes, frames, images, videos, steps = user(), [], [], [], [], []
    for kind, (t, h, w), mel_frames, step in items:
        if kind == "turn":
            messages += [{"role": "assistant", "content": "I see."}, *user()]
            continue
        messages[-1]["content"] += [{"type": kind}, {"type": "text", "text": "so " * (mel_frames % 3)}]
        heard = kind == "audio" or (kind == "video" and with_sound)
        grid = {"audio": (0, 0, 0), "image": (1, h, w), "video": (t, h, w)}[kind]
        shapes.append(MediaShape(grid, config.audio.tokens(mel_frames) * heard, step if kind == "video" else None))
        frames += [mel_frames] * heard
        images += [(1, 2 * h, 2 * w)] * (kind == "image")
        videos += [(t, 2 * h, 2 * w)] * (kind == "video")
        steps += [step] * (kind == "video")
    text = processor.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
    lengths, grids = map(config.audio.tokens, frames), (iter(np.array(images)), iter(np.array(videos)))
    text = processor.replace_multimodal_special_tokens([text], lengths, *grids, iter(steps), with_sound, 13.0, 2.0)
    tensors = {"input_ids": torch.tensor(processor.tokenizer(text)["input_ids"])}
    if frames:
        tensors["input_features"] = torch.zeros(len(frames), 128, max(frames))
        tensors["feature_attention_mask"] = torch.arange(max(frames)) < torch.tensor(frames)[:, None]
    for grids, name, pixels in (images, "image", "pixel_values"), (videos, "video", "pixel_values_videos"):
        if grids:
            tensors[f"{name}_grid_thw"] = torch.tensor(grids)
            tensors[pixels] = torch.zeros(sum(map(math.prod, grids)), 1536, dtype=torch.bfloat16)
    return tensors | ({"video_second_per_grid": torch.tensor(steps)} if steps else {}), shapes


@seeded(200)
@given(items=st.lists(ITEM, max_size=5), with_sound=st.booleans())
@example(items=[("video", (2, 1, 30), 100, 0.3)], with_sound=True)  # a wide frame, then sound that outlasts it
@example(
    items=[("image", (1, 2, 2), 1, 1), ("video", (3, 2, 2), 300, 0.7), ("image", (1, 2, 2), 1, 1)], with_sound=True
)
def test_tokens_and_positions_are_the_references_to_the_last_bit(tiny_folder, items, with_sound):
    config = load(tiny_folder)[0]
    tensors, shapes = tensors_for(tiny_folder, items, with_sound)
    (prompt,) = prompts_from_tensors(config, **tensors)
    assert_same_positions(config, prompt, tensors, with_sound)

    ids = prompt.token_ids
    ours = np.concatenate([[], *(item_ids(config, shape) for shape in shapes)])
    np.testing.assert_array_equal(ids[ids >= config.tokens.vision_start], ours)
    owned = np.sort(np.concatenate([[], *(span.rows for span in prompt.spans)]))
    placeholders = (config.tokens.audio, config.tokens.image, config.tokens.video)
    np.testing.assert_array_equal(owned, np.flatnonzero(np.isin(ids, placeholders)))


def test_the_talker_takes_the_user_turns_and_their_grids_only(tiny_folder):
    config, tokenizer, _ = load(tiny_folder)
    prepare = Preparer(config, tokenizer, 4096).prepare
    asked = user(part("image", media.picture(64, 96)), "what?")
    alone, _ = prepare(asked, InputOptions())
    system = {"role": "system", "content": [part("image", media.picture(128, 64))]}
    prompt, _ = prepare([system, {"role": "assistant", "content": "Hello."}, *asked], InputOptions())
    np.testing.assert_array_equal(prompt.token_ids[prompt.user_rows], alone.token_ids[:-3])
    np.testing.assert_array_equal(prompt.talker_positions.axes, alone.talker_positions.axes)
    assert tokenizer.decode(prompt.reply_header) == "assistant\n"
    assert prompts_from_tensors(config, torch.from_numpy(prompt.token_ids[None, -8:-1]))[0].reply_header is None


def test_a_picture_takes_its_rows_and_columns_from_the_marker_on():
    prompt, _ = ask(part("image", media.picture(64, 96)))
    expected = [[4, 4, 4, 4, 4, 4, 7], [4, 4, 4, 5, 5, 5, 7], [4, 5, 6, 4, 5, 6, 7]]
    assert prompt.positions.axes[:, 4:11].tolist() == expected


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_each_row_of_a_padded_batch_is_as_if_alone(tiny_folder, side, dtype):
    config, _, processor = load(tiny_folder)
    chats = [user({"type": "image"}, {"type": "audio"}), user({"type": "audio"}, {"type": "image"}, {"type": "image"})]
    texts = processor.apply_chat_template(chats, add_generation_prompt=True, tokenize=False)
    images, clips = [media.picture(64, 32 * n, n) for n in (2, 3, 4)], [media.sound(0.5), media.sound(1.3)]
    batch = processor(text=texts, images=images, audio=clips, padding=True, padding_side=side, return_tensors="pt")
    assert not batch["attention_mask"].all()
    prompts = prompts_from_tensors(config, **batch.to(dtype))
    for prompt, text, own, clip in zip(prompts, texts, (images[:1], images[1:]), clips, strict=True):
        tensors = processor(text=text, images=own, audio=[clip], return_tensors="pt").to(dtype)
        assert prompt.token_ids.tolist() == tensors["input_ids"][0].tolist()
        assert_same_positions(config, prompt, tensors, False)
        sights = [span.medium.data for span in prompt.spans if hasattr(span.medium, "grid")]
        assert torch.equal(torch.cat(sights), tensors["pixel_values"])
    assert torch.equal(prompts[0].spans[1].medium.data, batch["input_features"][0, :, :50].T.float())
    assert len({span.medium.key for prompt in prompts for span in prompt.spans}) == 5


@pytest.mark.parametrize(
    ("change", "problem"),
    [
        (lambda t: {"pixel_values": None}, "pixel_values and image_grid_thw must be given together"),
        (lambda t: {"pixel_values": t["pixel_values"][1:]}, r"image_grid_thw needs floats \[16, 1536\]"),
        (lambda t: {"image_grid_thw": torch.tensor([[1, 1, 16]])}, "multiples of 2"),
        (lambda t: {"input_features": None}, "more items than input_features holds"),
        (lambda t: {"video_second_per_grid": None}, "more items than video_second_per_grid holds"),
        (lambda t: {"video_second_per_grid": [0.0]}, "must be positive"),
        (lambda t: {"input_features": t["input_features"][:, :80]}, r"must be \[clips, 128, frames\]"),
        (lambda t: {"feature_attention_mask": torch.arange(90)[None] < 50}, "needs 8 visual and 7 audio tokens"),
        (lambda t: {"feature_attention_mask": torch.zeros(1, 90)}, r"input_features\[0\] has no sound"),
        (lambda t: {"input_ids": t["input_ids"][:, :2]}, "input_features holds 1 more"),
        (lambda t: {"input_ids": t["input_ids"][:, :6]}, "do not match their medium"),
        (lambda t: {"input_ids": t["input_ids"][:, 4:]}, "4 media token"),
        (lambda t: {"input_ids": t["input_ids"] + 100}, "outside the vocabulary"),
        (lambda t: {"input_ids": t["input_ids"][0]}, r"\[batch, tokens\]"),
        (lambda t: {"attention_mask": torch.ones(1, 3)}, "attention_mask has shape"),
        (lambda t: {"attention_mask": 0 * t["input_ids"]}, r"input_ids\[0\] is empty"),
    ],
)
def test_tensors_that_disagree_are_refused(tiny_folder, change, problem):
    tensors, _ = tensors_for(tiny_folder, [("image", (1, 2, 2), 3, 1), ("video", (2, 2, 2), 90, 1.0)], True)
    with pytest.raises(InputError, match=problem):
        prompts_from_tensors(load(tiny_folder)[0], **tensors | change(tensors))
