"""Compiles grammars for one vocabulary, with llguidance, and keeps what it has compiled."""

from __future__ import annotations

import json
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING

from runtime.lru import LruCache

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer

_SPECIAL = b"\xff"  # llguidance's mark of a token that only its id can match. No UTF-8 text holds this byte


class Grammars:
    """One tokenizer's compiled grammars. Nothing is built until the first is asked for. Any thread may call it."""

    def __init__(
        self, encode_text: Callable[[str], list[int]], pieces: Sequence[bytes], markup: Mapping[str, list[int]]
    ) -> None:
        self._encode_text, self._pieces, self._markup = encode_text, pieces, markup
        self._vocabulary: LLTokenizer | None = None
        self._lock = threading.Lock()
        self._matchers: LruCache[tuple[str | None, str], LLMatcher] = LruCache(max_entries=64, max_size=1 << 20)

    def terminal(self, tag: str) -> str:
        """A tag such as <tool_call> in Lark: its token, or its text where it has none."""
        return f"<[{self._markup[tag][0]}]>" if tag in self._markup else json.dumps(tag)

    def matcher(self, grammar: str, cache_salt: str | None, vocab: int, end_token: int) -> LLMatcher:
        """A new one, at the grammar's start. The last two arguments are the model's, and never change."""
        from llguidance import LLMatcher, LLParserLimits

        if (compiled := self._matchers.get((cache_salt, grammar))) is None:
            with self._lock:
                self._vocabulary = self._vocabulary or self._compile_vocabulary(vocab, end_token)
            compiled = LLMatcher(self._vocabulary, grammar, log_level=0, limits=LLParserLimits(verbose_errors=False))
            compiled.compute_bitmask()  # its copies inherit what this has worked out
            self._matchers.put((cache_salt, grammar), compiled, len(grammar))
        return compiled.deep_copy()

    def _compile_vocabulary(self, vocab: int, end_token: int) -> LLTokenizer:
        from llguidance import LLTokenizer, TokenizerWrapper

        tags = {ids[0] for ids in self._markup.values()}
        tokens = [
            piece if piece and token not in tags and not piece.startswith(_SPECIAL) else b"%s<[%d]>" % (_SPECIAL, token)
            for token, piece in enumerate(self._pieces[:vocab])
        ]
        return LLTokenizer(TokenizerWrapper(_Vocabulary(tokens, end_token, self._encode_text)))


class _Vocabulary:
    """A tokenizer in the shape that llguidance asks for. It encodes the text that a grammar leaves no choice in."""

    bos_token_id = None

    def __init__(self, tokens: list[bytes], end_token: int, encode_text: Callable[[str], list[int]]) -> None:
        self.tokens, self.eos_token_id = tokens, end_token
        self._encode_text = encode_text
        self._byte_tokens = {piece[0]: token for token, piece in enumerate(tokens) if len(piece) == 1}

    def __call__(self, text: bytes) -> list[int]:
        ids = self._encode_text(text.decode())
        if b"".join([self.tokens[token] for token in ids]) == text:
            return ids
        return [self._byte_tokens[byte] for byte in text]  # the tokenizer has normalised it
