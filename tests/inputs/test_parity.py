"""Whole requests against qwen-omni-utils followed by the transformers processor."""

from fractions import Fraction

import numpy as np
import pytest
import torch
from hypothesis import assume, given
from hypothesis import strategies as st
from PIL import Image
from qwen_omni_utils import process_audio_info
from qwen_omni_utils.v2_5 import vision_process

from bench.support import media
from runtime.inputs import sizing
from runtime.inputs.options import InputOptions, ItemOptions
from runtime.inputs.prepare import Preparer
from runtime.models.mel import LogMel
from tests.inputs.asking import CONFIG, ask, decoded, part, user
from tests.inputs.reference import assert_same_positions, load, seeded, unpatch

SIDE = st.integers(20, 5000)
RATE = st.sampled_from([Fraction(30_000, 1001), Fraction(24_000, 1001), 10, 25, 30, 60])
PIXELS = st.sampled_from([{}, {"max_pixels": 200_000}, {"min_pixels": 9000, "max_pixels": 20_000}, {"min_pixels": 3e5}])
RESIZED = st.fixed_dictionaries({"resized_height": st.integers(20, 300), "resized_width": st.integers(20, 300)})
SAMPLING = st.sampled_from([{}, {"fps": 0.7}, {"fps": 5}, {"nframes": 5}, {"min_frames": 7}, {"max_frames": 3}])
RANGE = st.sampled_from([{}, {"video_start": 0.3}, {"video_end": 0.9}, {"video_start": 0.21, "video_end": 1.4}])


def distance(ours, theirs):
    assert ours.shape == theirs.shape
    return np.abs(ours.astype(int) - theirs).max()


@seeded(300)
@given(total=st.integers(100, 200_000), rate=RATE, sampling=SAMPLING, span=RANGE)
def test_the_same_frames_are_chosen(total, rate, sampling, span):
    options, rate = sampling | span, float(rate)
    first, last, available = vision_process.calculate_video_frame_range(options, total, rate)
    count = vision_process.smart_nframes(options, available, rate)
    expected = torch.linspace(first, last, count).round().long().tolist(), count / available * rate
    assert sizing.choose_frames(total, rate, 2, ItemOptions(**options), InputOptions()) == expected


@seeded(300)
@given(
    size=st.tuples(SIDE, SIDE),
    steps=st.integers(1, 384),
    options=PIXELS | RESIZED | st.fixed_dictionaries({"total_pixels": st.integers(10**6, 10**8)}),
)
def test_frames_get_the_same_size(size, steps, options):
    assume(max(size) < 8 * min(size))  # past that, the reference can round a side down to nothing
    frames = torch.empty(2 * steps, 3, *size, dtype=torch.uint8, device="meta")
    with pytest.MonkeyPatch.context() as patch:
        reader = vision_process.get_video_reader_backend()
        patch.setitem(vision_process.VIDEO_READER_BACKENDS, reader, lambda _: (frames, None, 2.0))
        expected = vision_process.fetch_video({"video": "", **options}, 16).shape[2:]
    ours = sizing.frame_size(CONFIG.vision, size, steps, ItemOptions(**options), InputOptions(), 768)
    assert ours == expected


@seeded(25)
@given(height=st.integers(20, 400), width=st.integers(20, 400), options=PIXELS | RESIZED)
def test_pictures_have_the_same_pixels(tiny_folder, height, width, options):
    image = Image.fromarray(media.picture(height, width))
    ours = decoded("image", media.picture_file(image), **options)
    theirs = np.asarray(vision_process.fetch_image({"image": image, **options}, 16))
    assert distance(ours[0], theirs) <= 2  # Pillow and torch may each round a level away in each of two passes

    if not options and min(height, width) >= 64:
        tensors = load(tiny_folder)[2].image_processor(image, return_tensors="pt")
        assert distance(ours, unpatch(tensors["pixel_values"], tensors["image_grid_thw"][0])[:1]) == 0


def test_a_huge_picture_gets_the_processors_cap(tiny_folder):
    patches = load(tiny_folder)[2].image_processor.get_number_of_image_patches(6000, 8000, {})
    height, width = sizing.image_size(CONFIG.vision, (6000, 8000), ItemOptions(), InputOptions())
    assert height * width == patches * 16**2


@seeded(30)
@given(
    rate=st.sampled_from([8000, 16_000, 22_050, 44_100, 48_000]),
    seconds=st.floats(1.5, 4),
    channels=st.integers(1, 2),
    span=st.sampled_from([{}, {"audio_start": 0.37}, {"audio_end": 1.1}, {"audio_start": 1.06, "audio_end": 1.45}]),
)
def test_sound_has_the_same_samples_tokens_and_features(tiny_folder, tmp_path, rate, seconds, channels, span):
    path = tmp_path / "clip.wav"
    path.write_bytes(media.wav(np.stack([media.sound(seconds, rate, seed) for seed in range(channels)], 1), rate))
    item = part("audio", str(path), **span)
    (theirs,) = process_audio_info(user(item), False)
    prompt, usage = ask(item)
    ours = prompt.spans[0].medium.data
    np.testing.assert_allclose(ours, theirs, rtol=0, atol=1e-6)

    tensors = load(tiny_folder)[2](text="<|audio_pad|>", audio=[theirs], return_tensors="pt")
    assert usage.audio_tokens == tensors["input_ids"].numel()
    mel = LogMel(CONFIG.audio, torch.device("cpu"))(ours)
    torch.testing.assert_close(mel, tensors["input_features"][0].T, rtol=0, atol=1e-4)


@seeded(10)
@given(rate=RATE, seconds=st.floats(1.5, 3), sampling=SAMPLING, span=RANGE, with_sound=st.booleans())
def test_a_video_and_a_picture_give_the_same_prompt(folder, tmp_path, rate, seconds, sampling, span, with_sound):
    config, tokenizer, processor = load(folder)
    scene, path = media.picture(144, 400), tmp_path / "clip.mov"
    frames = [scene[:, shift : shift + 192] for shift in range(round(seconds * rate))]
    samples = np.rint(media.sound(seconds) * 32768) / 32768
    path.write_bytes(media.video_file(frames, rate, container="mov", soundtrack=samples, sound_codec="pcm_s16le"))
    video = part("video", str(path), min_pixels=4096, max_pixels=20_000, **sampling, **span)
    image = Image.fromarray(media.picture(64, 96))
    messages = user(video, {"type": "text", "text": "And this?"}, part("image", image))
    prompt, _ = Preparer(config, tokenizer, 4096).prepare(messages, InputOptions(with_sound))

    pixels, fps = vision_process.fetch_video(video, 16, return_video_sample_fps=True)
    # qwen-omni-utils wants the ffmpeg program for a soundtrack, so it is given the same samples as a clip.
    (tmp_path / "clip.wav").write_bytes(media.audio_file(samples, 16_000, "wav", "pcm_s16le"))
    clip = part("audio", str(tmp_path / "clip.wav"), **{key.replace("video", "audio"): span[key] for key in span})
    tensors = processor(
        text=processor.apply_chat_template(messages, add_generation_prompt=True, tokenize=False),
        images=[image],
        videos=[pixels],
        audio=process_audio_info(user(clip), False) if with_sound else None,
        fps=fps,
        do_resize=False,
        use_audio_in_video=with_sound,
        return_tensors="pt",
    )
    assert prompt.token_ids.tolist() == tensors["input_ids"][0].tolist()
    assert_same_positions(config, prompt, tensors, with_sound)
    sight = prompt.spans[0].medium
    assert list(sight.grid) == tensors["video_grid_thw"][0].tolist()
    assert distance(sight.data.numpy(), unpatch(tensors["pixel_values_videos"], sight.grid)) <= 1
