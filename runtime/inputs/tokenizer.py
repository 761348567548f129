"""Text to ids and back, and the chat template."""

from __future__ import annotations

import codecs
import copy
import functools
import json
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import jinja2.sandbox
import tokenizers
from tokenizers import normalizers, pre_tokenizers

from runtime.errors import InputError
from runtime.inputs import builtin
from runtime.models.config import CheckpointError, Config, Json

# Markup starts with "<". While the template runs, a caller's "<" is this lone surrogate, which valid text never holds.
_PLAIN_ANGLE = "\ud800"

# Where Qwen's BPE splits words. The hub's files leave it implied.
_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)


class TextStream:
    """Decodes a token at a time, holding back the bytes of an unfinished character."""

    def __init__(self, pieces: Sequence[bytes]) -> None:
        self._pieces = pieces
        self._utf8 = codecs.getincrementaldecoder("utf-8")("replace")

    def push(self, token_id: int) -> str:
        return self._utf8.decode(self._pieces[token_id])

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
        self._split = re.compile(f"({'|'.join(map(re.escape, sorted(markup, key=len, reverse=True)))})").split
        self._encode_short = functools.lru_cache(256)(encode_text)  # role names and newlines come again and again
        self._template = _compile(template) if template else None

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
        return cls(lambda text: bpe.encode(text).ids, pieces, markup, template)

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
        return self._encode_text(_valid(text))

    def encode_chat(self, messages: Sequence[Json], tools: Sequence[Json] | None, max_characters: int) -> list[int]:
        """The ids of a conversation up to the start of the reply, with one placeholder for each medium."""
        if self._template is None:
            raise InputError(
                "this checkpoint has no chat template: load it with tokenizer= (--tokenizer) naming the model that it "
                "was made from, such as Qwen/Qwen3-Omni-30B-A3B-Instruct"
            )
        try:
            rendered = self._template.render(
                messages=[_quote_message(message) for message in messages],
                tools=_quote(tools),
                add_generation_prompt=True,
            )
        except (jinja2.TemplateError, TypeError) as error:
            raise InputError(f"the chat template cannot render these messages and tools: {error}") from None
        if len(rendered) > max_characters:
            raise InputError(f"the messages hold {len(rendered):,} characters; the limit is {max_characters:,}")
        ids: list[int] = []
        for piece in filter(None, self._split(rendered)):
            encode = self._encode_short if len(piece) < 16 else self._encode_text
            ids += self._markup.get(piece) or encode(piece.replace(_PLAIN_ANGLE, "<"))
        return ids

    def decode(self, ids: Iterable[int]) -> str:
        """The text of some ids, without the special tokens."""
        return b"".join([self._pieces[token_id] for token_id in ids]).decode(errors="replace")

    def piece(self, token_id: int) -> bytes:
        return self._pieces[token_id]

    def stream(self) -> TextStream:
        return TextStream(self._pieces)


def _valid(text: str) -> str:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        excerpt = text[max(error.start - 20, 0) : error.end]
        raise InputError(f"the text {excerpt!a} ends in a lone surrogate, which is not a character") from None
    return text


def _quote(value: Any) -> Any:
    if isinstance(value, str):
        return _valid(value).replace("<", _PLAIN_ANGLE)
    if isinstance(value, Mapping):
        return {_quote(key): _quote(inner) for key, inner in value.items()}
    if isinstance(value, list | tuple):
        return [_quote(inner) for inner in value]
    return value


def _quote_message(message: Json) -> Json:
    quoted: Json = _quote(message)
    if message["role"] == "assistant" and isinstance(message["content"], str):
        # A reply sent back as it came: the template must see its reasoning block in order to drop it.
        quoted["content"] = re.sub(f"{_PLAIN_ANGLE}(?=/?think>)", "<", quoted["content"])
    return quoted


def _compile(template: str) -> jinja2.Template:
    """Compile with the settings that chat templates on the hub are written for."""

    def refuse(reason: str) -> None:
        raise jinja2.TemplateError(reason)

    environment = jinja2.sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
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
