"""Text to ids and back, and the chat template."""

from __future__ import annotations

import codecs
import copy
import functools
import json
import re
import sys
from array import array
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import jinja2.sandbox
import tokenizers
from tokenizers import normalizers, pre_tokenizers

from runtime.errors import InputError
from runtime.inputs import builtin
from runtime.inputs.cancellation import check_cancelled
from runtime.inputs.grammars import Grammars
from runtime.models.config import CheckpointError, Config, Json

# Markup starts with "<". While the template runs, a caller's "<" is this lone surrogate, which valid text never holds.
_PLAIN_ANGLE = "\ud800"

# Where Qwen's BPE splits words. The hub's files leave it implied.
_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
# It never joins across these, so text cut there encodes apart as it does together.
WORD_BOUNDARY = re.compile(r"(?<=\S)(?= )|(?<=[^\W_])(?=[\n,.;:!?\u3001\u3002\uff01\uff0c\uff1a\uff1b\uff1f])")
# Long text is handled a stretch at a time, since quoting it and turning its ids into Python's both hold the GIL.
_STRETCH, _LONGEST_STRETCH = 8192, 65_536
_SHORT_TEXT = 1024  # takes less time to encode than the GIL may take to come back

# The markup that a caller's own text may spell. It opens no turn and stands for no medium.
_TAGS = [f"{slash}{name}>" for name in ("think", "tool_call", "tool_response") for slash in ("", "/")]
_PLACEHOLDERS = {
    "audio": "<|audio_start|><|audio_pad|><|audio_end|>",
    "image": "<|vision_start|><|image_pad|><|vision_end|>",
    "video": "<|vision_start|><|video_pad|><|vision_end|>",
}


class TextStream:
    """Decodes a token at a time, holding back the bytes of an unfinished character."""

    def __init__(self, pieces: Sequence[bytes], specials: Mapping[int, bytes]) -> None:
        self._pieces, self._specials = pieces, specials
        self._utf8 = codecs.getincrementaldecoder("utf-8")("replace")

    def push(self, token_id: int) -> str:
        return self._utf8.decode(self._pieces[token_id] or self._specials.get(token_id, b""))

    def flush(self) -> str:
        return self._utf8.decode(b"", final=True)


class Tokenizer:
    """Text to token ids and back, and the chat template. A caller's text can never spell a special token."""

    def __init__(
        self,
        encode_text: Callable[[str], list[int]],
        pieces: Sequence[bytes],  # what each id decodes to
        markup: Mapping[str, list[int]],  # what only the template may write
        template: str | None,
    ) -> None:
        self._encode_text = encode_text
        self._pieces = pieces
        self._markup = markup
        self._find_markup = re.compile("|".join(map(re.escape, sorted(markup, key=len, reverse=True)))).finditer
        self._encode_short = functools.lru_cache(256)(encode_text)  # role names and newlines come again and again
        self._template = _compile(template) if template else None
        self.grammars = Grammars(encode_text, pieces, markup)

    @classmethod
    def from_folder(cls, folder: Path, config: Config) -> Tokenizer:
        try:
            bpe, added = _read_vocabulary(folder)
            template = _read_template(folder)
        except Exception as error:  # the tokenizers library raises nothing narrower
            raise CheckpointError(f"cannot read the tokenizer in {folder}: {error}") from error
        vocabulary = bpe.get_vocab()
        pieces = [b""] * max(config.vocab, len(vocabulary), max(added, default=0) + 1)
        to_latin1 = _byte_alphabet()
        for spelling, token_id in vocabulary.items():
            pieces[token_id] = spelling.translate(to_latin1).encode("latin-1")
        for token_id, token in added.items():
            pieces[token_id] = b"" if token["special"] else token["content"].encode()
        markup = {token["content"]: [token_id] for token_id, token in added.items()}
        return cls(functools.partial(_encode, bpe), pieces, markup, template)

    @classmethod
    def generated(cls, config: Config) -> Tokenizer:
        """One token a byte, for models with random weights."""
        ids = asdict(config.tokens)
        byte_ids = [token_id for token_id in range(256 + len(ids)) if token_id not in ids.values()][:256]
        return cls(
            lambda text: [byte_ids[byte] for byte in text.encode()],
            builtin.pieces(ids, byte_ids, config.vocab),
            builtin.markup(ids),
            builtin.TEMPLATE,
        )

    def remembering(self) -> Tokenizer:
        """A copy for one conversation, which encodes each of its texts once."""
        twin = copy.copy(self)
        twin._encode_text = functools.lru_cache(4096)(self._encode_text)
        return twin

    def encode(self, text: str) -> list[int]:
        """The ids of plain text: whatever looks like markup stays text."""
        return [token for stretch in _stretches(text) for token in self._encode_text(_valid(stretch))]

    def tag(self, spelling: str) -> list[int]:
        """The ids of a tag such as <tool_call>, as the template writes it."""
        return self._markup.get(spelling) or self._encode_short(spelling)

    def encode_chat(
        self,
        messages: Sequence[Json],
        tools: Sequence[Json] | None,
        max_characters: int = sys.maxsize,
        *,
        enable_thinking: bool | None = None,
        trust_tags: bool = False,
        continuing: bool = False,
    ) -> Sequence[int]:
        """The ids of a conversation up to the start of the reply, with one placeholder for each medium.

        With `continuing`, the last message is left open instead.
        """
        if continuing and (messages[-1]["role"] != "assistant" or messages[-1].get("tool_calls")):
            raise InputError("continue_final_message needs the last message to be the assistant's, with no tool calls")
        if self._template is None:
            raise InputError(
                "this checkpoint has no chat template: load it with tokenizer= (--tokenizer) naming the model that it "
                "was made from, such as Qwen/Qwen3-Omni-30B-A3B-Instruct"
            )
        _check_length(_characters([tools, *messages]), max_characters)  # before any copy is made
        turns = [_quote_message(message, trust_tags) for message in messages]
        if tools and turns and turns[0]["role"] == "system":  # Thinking's template takes only a string here
            turns[0]["content"] = _as_string(turns[0]["content"])
        switches = {} if enable_thinking is None else {"enable_thinking": enable_thinking}
        try:
            rendered = self._template.render(
                messages=turns, tools=_quote(tools, trust_tags), add_generation_prompt=not continuing, **switches
            )
        except (jinja2.TemplateError, TypeError) as error:
            raise InputError(f"the chat template cannot render these messages and tools: {error}") from None
        _check_length(len(rendered), max_characters)
        if continuing:
            rendered = rendered.rpartition("<|im_end|>")[0]
        ids, start = array("q"), 0
        for markup in self._find_markup(rendered):
            self._append_text(ids, rendered[start : markup.start()])
            ids.fromlist(self._markup[markup[0]])
            start = markup.end()
        self._append_text(ids, rendered[start:])
        return ids

    def _append_text(self, ids: array[int], quoted: str) -> None:
        for stretch in _stretches(quoted):
            encode = self._encode_short if len(stretch) < 16 else self._encode_text
            ids.fromlist(encode(stretch.replace(_PLAIN_ANGLE, "<")))

    def decode(self, ids: Iterable[int]) -> str:
        """The text of some ids, without the special tokens."""
        return b"".join([self._pieces[token_id] for token_id in ids]).decode(errors="replace")

    def piece(self, token_id: int) -> bytes:
        return self._pieces[token_id]

    def stream(self, *, skip_special_tokens: bool = True) -> TextStream:
        shown = {} if skip_special_tokens else self._markup
        return TextStream(self._pieces, {ids[0]: text.encode() for text, ids in shown.items() if len(ids) == 1})


def _valid(text: str) -> str:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        excerpt = text[max(error.start - 20, 0) : error.end]
        raise InputError(f"the text {excerpt!a} ends in a lone surrogate, which is not a character") from None
    return text


def _encode(bpe: tokenizers.Tokenizer, text: str) -> list[int]:
    """Only the library's calls for a batch let go of the GIL."""
    ids: list[int] = (bpe.encode(text) if len(text) < _SHORT_TEXT else bpe.encode_batch_fast([text])[0]).ids
    return ids


def _stretches(text: str) -> Iterator[str]:
    start = 0
    while start < len(text):
        check_cancelled()
        boundary = WORD_BOUNDARY.search(text, start + _STRETCH, start + _LONGEST_STRETCH)
        end = boundary.start() if boundary else start + _LONGEST_STRETCH
        yield text[start:end]
        start = end


def _characters(value: Any) -> int:
    if isinstance(value, Mapping):
        check_cancelled()
        return sum(_characters(inner) for key, inner in value.items() if key not in ("role", "type"))
    if isinstance(value, list | tuple):
        return sum(map(_characters, value))
    return len(value) if isinstance(value, str) else 0


def _check_length(characters: int, most: int) -> None:
    if characters > most:
        raise InputError(f"the messages hold {characters:,} characters; the limit is {most:,}")


def _quote_text(text: str, keep_tags: bool) -> str:
    quoted = _valid(text).replace("<", _PLAIN_ANGLE)
    for tag in _TAGS if keep_tags else ():
        quoted = quoted.replace(_PLAIN_ANGLE + tag, "<" + tag)
    return quoted


def _quote(value: Any, keep_tags: bool) -> Any:
    if isinstance(value, str):
        return "".join(_quote_text(stretch, keep_tags) for stretch in _stretches(value))
    if isinstance(value, Mapping):
        return {_quote(key, keep_tags): _quote(inner, keep_tags) for key, inner in value.items()}
    if isinstance(value, list | tuple):
        return [_quote(inner, keep_tags) for inner in value]
    return value


def _quote_message(message: Json, trust_tags: bool) -> Json:
    """The system's and the assistant's text is the caller's own. A call's arguments may quote anyone."""
    own = message["role"] in ("system", "assistant")
    return {key: _quote(value, trust_tags or (own and key != "tool_calls")) for key, value in message.items()}


def _as_string(content: str | list[Json]) -> str:
    if isinstance(content, str):
        return content
    return "".join(part["text"] if part["type"] == "text" else _PLACEHOLDERS[part["type"]] for part in content)


def _compile(template: str) -> jinja2.Template:
    """Compile with the settings that chat templates on the hub are written for."""

    def refuse(reason: str) -> None:
        raise jinja2.TemplateError(reason)

    def checked(output: object) -> object:
        check_cancelled()
        return output

    environment = jinja2.sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, finalize=checked, extensions=["jinja2.ext.loopcontrols"]
    )
    environment.filters["tojson"] = lambda value, **style: json.dumps(value, **{"ensure_ascii": False} | style)
    return environment.from_string(template, {"raise_exception": refuse})


def _read_vocabulary(folder: Path) -> tuple[tokenizers.Tokenizer, dict[int, Json]]:
    """The BPE alone, and apart from it the added tokens, so that text can never spell one."""
    if (saved := folder / "tokenizer.json").exists():
        whole = json.loads(saved.read_bytes())
        bare = whole | dict.fromkeys(("post_processor", "padding", "truncation")) | {"added_tokens": []}
        return tokenizers.Tokenizer.from_str(json.dumps(bare)), {token["id"]: token for token in whole["added_tokens"]}
    added = json.loads((folder / "tokenizer_config.json").read_bytes())["added_tokens_decoder"]
    bpe = tokenizers.Tokenizer(tokenizers.models.BPE.from_file(str(folder / "vocab.json"), str(folder / "merges.txt")))
    bpe.normalizer = normalizers.NFC()
    bpe.pre_tokenizer = pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split(tokenizers.Regex(_WORDS), "isolated"),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )
    return bpe, {int(token_id): token for token_id, token in added.items()}


def _read_template(folder: Path) -> str | None:
    if (saved := folder / "chat_template.jinja").exists():
        return saved.read_text(encoding="utf-8")
    for path in (folder / "chat_template.json", folder / "tokenizer_config.json"):
        if path.exists() and (template := json.loads(path.read_bytes()).get("chat_template")):
            return str(template)
    return None


def _byte_alphabet() -> dict[int, int]:
    """Byte-level BPE spells the bytes that do not print as the characters from U+0100 on."""
    hidden = [byte for byte in range(256) if byte == 32 or not chr(byte).isprintable()]
    return dict(enumerate(hidden, start=256))
