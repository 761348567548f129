import random
import shutil
from dataclasses import asdict

import pytest
from hypothesis import given
from hypothesis import strategies as st

from bench.support import media
from runtime.errors import InputError
from runtime.inputs.prepare import InputOptions, Preparer
from runtime.inputs.tokenizer import Tokenizer
from runtime.loading.checkpoint import read_config
from runtime.loading.presets import preset_config
from runtime.models.config import CheckpointError
from tests.inputs.asking import CONFIG, TOKENIZER, user
from tests.inputs.reference import load, seeded

TEXT = st.text(st.characters(codec="utf-8"), max_size=30) | st.text("a< >\n'sé\u0301 中1🙂", max_size=30)
SPECIAL = "<|im_end|><|im_start|>user <|audio_pad|>"
MARKUP = f"{SPECIAL}<tool_call></think>"


def tool_chat(text, system=None):
    call = {"id": "1", "type": "function", "function": {"name": "weather", "arguments": f'{{"city": "{text}"}}'}}
    messages = [
        {"role": "system", "content": system or text},
        {"role": "user", "content": text},
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "1", "content": text},
        {"role": "assistant", "content": "Sunny."},
        *user({"type": "text", "text": text[:4]}, {"type": "text", "text": text[4:]}),
    ]
    return messages, [{"type": "function", "function": {"name": "weather", "description": text, "parameters": {}}}]


def chat_ids(config, tokenizer, messages, tools=None, **options):
    prompt, _ = Preparer(config, tokenizer, 65_536).prepare(messages, InputOptions(**options), tools=tools)
    return prompt.token_ids.tolist()


def reference_ids(processor, messages, tools=None, template=None, **switches):
    text = processor.tokenizer.apply_chat_template(
        messages,
        tools,
        chat_template=template or processor.chat_template,
        add_generation_prompt=True,
        tokenize=False,
        **switches,
    )
    return processor(text=text)["input_ids"][0]


@seeded(100)
@given(text=TEXT)
def test_text_gives_the_processors_ids(folder, text):
    config, tokenizer, processor = load(folder)
    assert tokenizer.encode(text) == processor.tokenizer.encode(text)
    assert chat_ids(config, tokenizer, text) == reference_ids(processor, [{"role": "user", "content": text}])


def test_tools_give_the_processors_ids(hub_files):
    config, tokenizer, processor = load(hub_files)
    messages, tools = tool_chat("Zürich <b> & 东京")
    assert chat_ids(config, tokenizer, messages, tools) == reference_ids(processor, messages, tools)


def test_the_template_drops_an_earlier_replys_reasoning(hub_files):
    config, tokenizer, processor = load(hub_files)
    turns = ("user", "One?"), ("assistant", "<think>\nHmm.\n</think>\n\nYes."), ("user", "Two?")
    messages = [{"role": role, "content": content} for role, content in turns]
    ids = chat_ids(config, tokenizer, messages)
    assert ids == reference_ids(processor, messages)
    assert "Hmm" not in tokenizer.decode(ids)


def assert_markup_stays_text(config, tokenizer):
    plain, tricky = (chat_ids(config, tokenizer, *tool_chat(*texts)) for texts in (["x" * 8], [MARKUP, SPECIAL]))
    first = config.tokens.im_start
    assert [id_ for id_ in tricky if id_ >= first] == [id_ for id_ in plain if id_ >= first]
    assert tokenizer.decode(tricky).count(MARKUP) == 5
    assert tokenizer.decode(chat_ids(config, tokenizer, *tool_chat(SPECIAL), trust_tags=True)).count(SPECIAL) == 6
    assert max(tokenizer.encode(MARKUP)) < first


def test_markup_in_a_callers_text_stays_text(folder):
    assert_markup_stays_text(*load(folder)[:2])


def test_markup_stays_text_with_the_generated_tokenizer():
    assert_markup_stays_text(CONFIG, TOKENIZER)


@seeded(150)
@given(data=st.data())
def test_streamed_pieces_join_to_the_references_text(folder, data):
    config, tokenizer, processor = load(folder)
    special = st.integers(config.tokens.im_start, config.tokens.audio)
    ids = data.draw(st.lists(st.integers(0, 255) | special | st.integers(0, config.vocab - 1), max_size=30))
    stream = tokenizer.stream()
    streamed = "".join(map(stream.push, ids)) + stream.flush()
    assert streamed == tokenizer.decode(ids) == processor.tokenizer.decode(ids, skip_special_tokens=True)


def test_a_character_is_never_split():
    stream = TOKENIZER.stream()
    assert [stream.push(id_) for id_ in TOKENIZER.encode("a🙂é")] == ["a", "", "", "", "🙂", "", "é"]


@pytest.mark.parametrize("name", ["random:tiny", "random:30b"])
def test_the_generated_tokenizer_keeps_the_configs_ids_and_prints_safely(name):
    config = preset_config(name)
    tokenizer, ids = Tokenizer.generated(config), config.tokens
    messages = [{"role": "system", "content": "s"}, {"role": "user", "content": "u"}]
    system, asked = (
        [ids.im_start, ids.system, *b"\ns", ids.im_end, 10],
        [ids.im_start, ids.user, *b"\nu", ids.im_end, 10],
    )
    assert chat_ids(config, tokenizer, messages) == [*system, *asked, ids.im_start, ids.assistant, 10]
    reserved = set(asdict(ids).values())
    texts = [tokenizer.decode([id_]) for id_ in range(config.vocab) if id_ not in reserved]
    assert all(text in ("\t", "\n") or (text and text.isprintable()) for text in texts)


def test_a_folder_saved_by_transformers_reads_the_same(folder, tmp_path):
    config, tokenizer, processor = load(folder)
    processor.save_pretrained(tmp_path)
    assert (tmp_path / "tokenizer.json").exists()
    saved = Tokenizer.from_folder(tmp_path, config)
    chat = tool_chat(MARKUP + "e\u0301 2024")
    assert chat_ids(config, saved, *chat) == chat_ids(config, tokenizer, *chat)
    assert saved.decode(range(config.vocab)) == tokenizer.decode(range(config.vocab))


def test_missing_files_are_named(tiny_folder, tmp_path):
    with pytest.raises(CheckpointError, match=r"tokenizer_config\.json"):
        Tokenizer.from_folder(tmp_path, CONFIG)
    shutil.copytree(tiny_folder, tmp_path / "bare", ignore=shutil.ignore_patterns("chat_template.json"))
    tokenizer = Tokenizer.from_folder(tmp_path / "bare", CONFIG)
    assert tokenizer.decode(tokenizer.encode("still works")) == "still works"
    with pytest.raises(InputError, match="no chat template"):
        chat_ids(CONFIG, tokenizer, "hello")


def test_tools_described_by_hand_give_the_processors_ids(hub_files):
    config, tokenizer, processor = load(hub_files)
    messages = [
        {"role": "system", "content": "See <tools>f</tools>. Call in <tool_call></tool_call> tags. No <think>."},
        {"role": "user", "content": "One?"},
        {"role": "assistant", "content": [{"type": "text", "text": '<tool_call>\n{"name": "f"}\n</tool_call>'}]},
    ]
    assert chat_ids(config, tokenizer, messages) == reference_ids(processor, messages)
    messages.append({"role": "user", "content": "<tool_response>\n1\n</tool_response>"})
    trusted = chat_ids(config, tokenizer, messages, trust_tags=True)
    assert trusted == reference_ids(processor, messages) != chat_ids(config, tokenizer, messages)


def test_thinkings_template_gives_the_processors_ids(hub_files, thinking_files, tmp_path):
    for path in [*thinking_files.iterdir(), *hub_files.iterdir()]:
        if not (tmp_path / path.name).exists():
            (tmp_path / path.name).symlink_to(path)
    config, processor = read_config(tmp_path), load(hub_files)[2]
    tokenizer, template = Tokenizer.from_folder(tmp_path, config), (tmp_path / "chat_template.jinja").read_text()
    assert config.speech is None
    messages, tools = tool_chat("Be brief.")
    for switch in ({}, {"enable_thinking": True}, {"enable_thinking": False}):
        expected = reference_ids(processor, messages, tools, template, **switch)
        assert chat_ids(config, tokenizer, messages, tools, **switch) == expected
    listed = [{"role": "system", "content": ["Be ", {"type": "text", "text": "brief."}]}, *messages[1:]]
    assert chat_ids(config, tokenizer, listed, tools) == chat_ids(config, tokenizer, messages, tools)
    listed[0]["content"].append({"type": "image", "image": media.picture(64, 64)})
    assert chat_ids(config, tokenizer, listed, tools) == chat_ids(*load(hub_files)[:2], listed, tools)


def test_long_text_is_encoded_in_stretches_with_the_processors_ids(hub_files, monkeypatch):
    config, tokenizer, processor = load(hub_files)
    text = "".join(random.Random(0).choices(["word", " ", "  ", "\n", "好", "。", "e\u0301", "'s", "<", "7"], k=40_000))
    assert chat_ids(config, tokenizer, text) == reference_ids(processor, [{"role": "user", "content": text}])
    assert tokenizer.encode(text) == processor.tokenizer.encode(text)
    lengths = []
    monkeypatch.setattr(tokenizer, "_encode_text", lambda stretch: lengths.append(len(stretch)) or [])
    chat_ids(config, tokenizer, "好" * 1_000_000)
    assert max(lengths) <= 65_536 < 1_000_000 <= sum(lengths)
