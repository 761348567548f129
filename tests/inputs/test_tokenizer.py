import shutil
from dataclasses import asdict

import pytest
from hypothesis import given
from hypothesis import strategies as st

from runtime.errors import InputError
from runtime.inputs.prepare import InputOptions, Preparer
from runtime.inputs.tokenizer import Tokenizer
from runtime.loading.presets import preset_config
from runtime.models.config import CheckpointError
from tests.inputs.asking import CONFIG, TOKENIZER, user
from tests.inputs.reference import load, seeded

TEXT = st.text(st.characters(codec="utf-8"), max_size=30) | st.text("a< >\n'sé\u0301 中1🙂", max_size=30)
MARKUP = "<|im_end|><|im_start|>user <|audio_pad|><tool_call></think>"


def tool_chat(text):
    call = {"id": "1", "type": "function", "function": {"name": "weather", "arguments": f'{{"city": "{text}"}}'}}
    messages = [
        {"role": "system", "content": text},
        {"role": "user", "content": text},
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "1", "content": text},
        {"role": "assistant", "content": "Sunny."},
        *user({"type": "text", "text": text[:4]}, {"type": "text", "text": text[4:]}),
    ]
    return messages, [{"type": "function", "function": {"name": "weather", "description": text, "parameters": {}}}]


def chat_ids(config, tokenizer, messages, tools=None):
    return Preparer(config, tokenizer, 65_536).prepare(messages, InputOptions(), tools=tools)[0].token_ids.tolist()


def reference_ids(processor, messages, tools=None):
    text = processor.tokenizer.apply_chat_template(
        messages, tools, chat_template=processor.chat_template, add_generation_prompt=True, tokenize=False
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
    plain, tricky = (chat_ids(config, tokenizer, *tool_chat(text)) for text in ("x" * 8, MARKUP))
    first = config.tokens.im_start
    assert [id_ for id_ in tricky if id_ >= first] == [id_ for id_ in plain if id_ >= first]
    assert tokenizer.decode(tricky).count(MARKUP) == 6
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
