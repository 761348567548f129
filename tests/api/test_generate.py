"""`generate` in transformers' place: the calls in Qwen's README and in transformers' docs, and where the two differ."""

import pytest
import torch
from transformers import GenerationConfig

from bench.support import checkpoint, models
from bench.support.checkpoint import picture, processor_inputs, sound, turn
from runtime import InputError, Omni

SHORT = {"thinker_max_new_tokens": 5, "talker_max_new_tokens": 5, "talker_min_new_tokens": 5}
GREEDY = SHORT | {"talker_do_sample": False}
ROWS = [
    [turn("user", picture(64, 96), "What can you see?")],
    [turn("user", sound(0.5), "What can you hear in this audio?")],
    [turn("system", "You are Qwen-Omni."), turn("user", "Who are you?")],
    [turn("user", picture(64, 64, seed=1), sound(1.005, seed=1), "And here?")],
]


@pytest.fixture(scope="module")
def saved():
    return models.saved("tiny")


def inputs_for(*conversations):
    return processor_inputs(models.saved("tiny").config, *conversations)


def test_the_calls_in_qwens_readme(saved):
    settings = {"dtype": "auto", "device_map": "auto", "attn_implementation": "flash_attention_2"}
    settings |= {"trust_remote_code": True, "low_cpu_mem_usage": True, "use_safetensors": True, "load_in_8bit": False}
    with Omni.from_pretrained(saved.folder, **settings, max_context=512, device="cpu").eval() as model:
        assert (model.device, model.thinker.device, model.dtype) == (torch.device("cpu"),) * 2 + (torch.float32,)
        inputs = inputs_for(ROWS[3])
        expected = checkpoint.reference_run(saved.reference, inputs, speaker="Chelsie", **SHORT)
        text_ids, audio = model.generate(**inputs, speaker="Chelsie", thinker_return_dict_in_generate=True, **GREEDY)
        assert torch.equal(text_ids.sequences, expected.ids)
        assert (audio.shape, audio.dtype) == (expected.waveform.shape, torch.float32)
        assert models.relative_error(audio, expected.waveform) < 1e-3
        assert torch.equal(model.generate(**inputs, return_audio=False, **SHORT), expected.ids)

        model.disable_talker()
        text_ids, audio = model.generate(**inputs, return_audio=False, thinker_return_dict_in_generate=True, **SHORT)
        assert (torch.equal(text_ids.sequences, expected.ids), audio, model.has_talker) == (True, None, False)
        assert torch.equal(model.generate(**inputs, **SHORT), expected.ids)
        with pytest.raises(InputError, match="without speech"):
            model.generate(**inputs, return_audio=True)


def test_each_row_of_a_padded_batch_is_as_if_alone(tiny):
    rows = [*ROWS, ROWS[0]]  # more than the engine has slots
    alone = [inputs_for(row) for row in rows]
    # One row ends early, and its end token must not be spoken.
    end = tiny.generate(**alone[2], return_audio=False, max_new_tokens=3)[0, -1].item()
    options = GREEDY | {"thinker_eos_token_id": end, "pad_token_id": 0}
    batch = inputs_for(*rows)
    # The processor's features for a clip change with its neighbours, so take each clip's own.
    for features, row in zip(batch["input_features"], (1, 3), strict=True):
        own = alone[row]["input_features"][0]
        features[:, : own.shape[1]] = own
    masks = [alone[row]["feature_attention_mask"].sum() for row in (1, 3)]
    batch["feature_attention_mask"] = (
        torch.arange(batch["input_features"].shape[2]) < torch.stack(masks)[:, None]
    ).int()
    ids, waves = tiny.generate(**batch, **options)
    width = batch["input_ids"].shape[1]
    assert torch.equal(ids[:, :width], batch["input_ids"])
    assert ids[2, width + 2 :].tolist() == [end, 0, 0]
    for row, wave, inputs in zip(ids[:, width:].tolist(), waves, alone, strict=True):
        own_ids, own_wave = tiny.generate(**inputs, **options)
        own = own_ids[0, inputs["input_ids"].shape[1] :].tolist()
        assert row == own + [0] * (len(row) - len(own))
        assert models.relative_error(wave, own_wave) < 1e-4


def test_thinker_and_talker_settings_are_transformers(tiny, saved):
    inputs = inputs_for(ROWS[2])
    settings = SHORT | {
        "thinker_max_new_tokens": 12,
        "thinker_repetition_penalty": 3.0,
        "talker_repetition_penalty": 2.0,
    }
    expected = checkpoint.reference_run(saved.reference, inputs, **settings)
    ids, wave = tiny.generate(**inputs, **settings, talker_do_sample=False)
    assert torch.equal(ids, expected.ids)
    assert models.relative_error(wave, expected.waveform) < 1e-3
    assert not torch.equal(ids, tiny.generate(**inputs, return_audio=False, max_new_tokens=12))


def test_sampling_follows_torchs_seed(tiny):
    def sampled(seed):
        torch.manual_seed(seed)
        return tiny.generate(**inputs, **SHORT, thinker_do_sample=True, thinker_temperature=2.0)

    inputs = inputs_for(ROWS[2])
    first, again, other = sampled(0), sampled(0), sampled(1)
    assert first[0].tolist() == again[0].tolist() != other[0].tolist()
    assert models.relative_error(first[1], again[1]) < 1e-4


def test_a_plain_max_new_tokens_is_honoured_unless_the_thinker_has_its_own(tiny):
    inputs = inputs_for(ROWS[2]) | {"return_audio": False, "max_new_tokens": 3}
    width = inputs["input_ids"].shape[1]
    assert tiny.generate(**inputs).shape[1] == width + 3
    assert tiny.generate(**inputs, thinker_max_new_tokens=2).shape[1] == width + 2


@pytest.mark.parametrize(
    ("conversation", "tokens"),
    [
        ([turn("user", "One word.")], 1),
        ([turn("system", picture(64, 96)), turn("user", picture(64, 64), "Compare.")], 5),
    ],
)
def test_it_speaks_where_transformers_raises(tiny, conversation, tokens):
    _, wave = tiny.generate(**inputs_for(conversation), **GREEDY | {"thinker_max_new_tokens": tokens})
    assert wave.shape == (1, 1, 4 * 1920 - 555)
    assert wave.std() > 0.01


def test_a_clip_too_short_for_transformers_is_heard(tiny):
    assert tiny.chat([turn("user", sound(200 / 16_000))], voice=None, max_tokens=1).usage.audio_tokens == 1


@pytest.mark.parametrize(
    ("arguments", "problem"),
    [
        ({"num_beams": 2}, "num_beams=2: use do_sample=True with num_return_sequences"),
        ({"thinker_num_return_sequences": 2}, "num_return_sequences=2 needs do_sample"),
        ({"spk": "Ethan", "talker_logits_processor": [print]}, "spk: use speaker; talker_logits_processor: only the"),
        ({"generation_config": GenerationConfig(typical_p=0.5)}, "typical_p=0.5: pass .* in logits_processor"),
        ({"return_audo": False}, "cannot honour return_audo"),
        ({"streamer": object()}, "streamer must be"),
        ({"stopping_criteria": print}, "stopping_criteria must be a list"),
        ({"thinker_top_p": 3}, "thinker_top_p"),
        ({"speaker": "Bob"}, "aiden, chelsie, ethan"),
        ({"talker_max_new_tokens": 1}, "talker_max_new_tokens"),
        ({"eos_token_id": 10**6}, "eos_token_id"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(tiny, arguments, problem):
    with pytest.raises(InputError, match=problem):
        tiny.generate(**inputs_for(ROWS[2]), **arguments)


@pytest.mark.parametrize(
    "setting",
    [
        {"attn_implementation": "paged"},
        {"dtype": "float16"},
        {"device_map": {"thinker": 0, "talker": 1}},
        {"use_safetensors": False},
        {"load_in_4bit": True},
    ],
)
def test_so_are_settings_for_loading(setting):
    with pytest.raises(ValueError, match=next(iter(setting))):
        models.load("random:tiny", **setting)
