import json

import pytest
from tokenizers.pre_tokenizers import ByteLevel

from runtime.inputs import builtin
from runtime.loading.presets import preset_json

VARIABLES = (
    "ENABLE_AUDIO_OUTPUT",
    "FPS",
    "FPS_MIN_FRAMES",
    "FPS_MAX_FRAMES",
    "IMAGE_MAX_TOKEN_NUM",
    "VIDEO_MAX_TOKEN_NUM",
    "VIDEO_TOTAL_PIXELS",
    "USE_AUDIO_IN_VIDEO",
)


@pytest.fixture(autouse=True)
def plain_environment(monkeypatch):
    for name in VARIABLES:
        monkeypatch.delenv(name, raising=False)


@pytest.fixture(scope="session")
def tiny_folder(tmp_path_factory):
    """The tiny model's config with a BPE of its own, laid out as on the hub."""
    model = preset_json("random:tiny")
    roles = ("system", "user", "assistant")
    merges = [(role[:end], role[end]) for role in roles for end in range(1, len(role))]
    words = [*sorted(ByteLevel.alphabet()), *roles, *(a + b for a, b in merges if a + b not in roles)]
    ids = {key.removesuffix("_token_id"): value for key, value in (model | model["thinker_config"]).items()}
    names = {ids[name]: f"<|{name}_pad|>" for name in ("audio", "image", "video")}
    for name in ("im", "audio", "vision"):
        names |= {ids[f"{name}_{side}"]: f"<|{name}_{side}|>" for side in ("start", "end")}
    ordinary = {274: "<tool_call>", 275: "</tool_call>", 276: "<think>", 277: "</think>"}
    names |= ordinary | {278: "<|endoftext|>"}
    added = {
        id_: {"content": names.get(id_, f"<|spare_{id_}|>"), "special": id_ not in ordinary}
        for id_ in range(len(words), max(names) + 1)
    }
    named = {f"{kind}_token": f"<|{kind}_pad|>" for kind in ("audio", "image", "video")}
    for kind in ("audio", "vision"):
        named |= {f"{kind}_bos_token": f"<|{kind}_start|>", f"{kind}_eos_token": f"<|{kind}_end|>"}
    files = {
        "config.json": model,
        "vocab.json": {word: id_ for id_, word in enumerate(words)},
        "chat_template.json": {"chat_template": builtin.TEMPLATE},
        "tokenizer_config.json": {
            "tokenizer_class": "Qwen2Tokenizer",
            "added_tokens_decoder": added,
            "extra_special_tokens": named,
        },
        "preprocessor_config.json": {
            "feature_extractor_type": "WhisperFeatureExtractor",
            "image_processor_type": "Qwen2VLImageProcessor",
            "feature_size": 128,
            "image_mean": [0.5] * 3,
            "image_std": [0.5] * 3,
            "min_pixels": 3136,
            "max_pixels": 12_845_056,
            "patch_size": 16,
        },
    }
    folder = tmp_path_factory.mktemp("tiny")
    for name, content in files.items():
        (folder / name).write_text(json.dumps(content))
    (folder / "merges.txt").write_text("".join(f"{a} {b}\n" for a, b in merges))
    return folder


@pytest.fixture(scope="session", params=["tiny_folder", "hub_files"])
def folder(request):
    return request.getfixturevalue(request.param)
