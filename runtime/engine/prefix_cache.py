"""A request's prompt rows for Thinker and Talker, and the prefix cache's keys for their pages.

A page's key hashes its rows and the key before it, so equal keys mean equal prefixes. The core looks them up.
Every hash takes the request's salt, so requests with different salts share no key.
"""

from __future__ import annotations

from dataclasses import dataclass
from hashlib import blake2b

import numpy as np
from numpy.typing import NDArray

from runtime.kernels.attention import PAGE_SIZE
from runtime.models.config import Config, SpeechConfig
from runtime.prompt import Chains, Prompt

Ints = NDArray[np.int32]
KEY_WORDS = 4


@dataclass(frozen=True)
class PromptRows:
    """What one model prefills."""

    tokens: Ints
    positions: NDArray[np.float32]  # [rows, 3]
    first_position: float  # of the row after these
    second_position: float  # each later row adds one
    keys: Ints  # [pages, KEY_WORDS]; the last page may be part full
    salt: bytes

    @property
    def full_page_keys(self) -> bytes:
        return self.keys[: len(self.tokens) // PAGE_SIZE].tobytes()

    def positions_with(self, generated: int) -> NDArray[np.float32]:
        later = np.float32(self.second_position) + np.arange(-1, generated - 1, dtype=np.float32)
        later[:1] = self.first_position
        return np.concatenate((self.positions, later[:, None].repeat(3, 1)))


@dataclass(frozen=True)
class TalkerRows(PromptRows):
    """The user's turns, and the reply's start up to the row that holds its first token."""

    codes: Ints  # of the first codebook; -1 for none
    sources: Ints  # the Thinker row whose state stands for a media row; -1 for text


def salt_of(cache_salt: str | None) -> bytes:
    if cache_salt is None:
        return b""
    return blake2b(cache_salt.encode(errors="surrogatepass"), digest_size=blake2b.SALT_SIZE).digest()


def thinker_rows(prompt: Prompt, salt: bytes = b"") -> PromptRows:
    tokens, positions = prompt.token_ids.astype(np.int32), np.ascontiguousarray(prompt.positions.axes.T)
    media = np.zeros((len(tokens), KEY_WORDS), np.int32)
    for span in prompt.spans:
        media[span.rows] = np.frombuffer(span.medium.key, np.int32)
    following = prompt.positions.following
    keys = _chain(prompt.chains, "thinker", salt, tokens, positions.view(np.int32), media)
    return PromptRows(tokens, positions, following, following + 1, keys, salt)


def talker_rows(prompt: Prompt, thinker: PromptRows, config: Config, speech: SpeechConfig, voice: int) -> TalkerRows:
    assert prompt.reply_header is not None
    ids, user = config.tokens, prompt.user_rows
    reply_codes = [*speech.codec_preamble, voice, speech.codec_pad]
    reply_text = [ids.tts_pad] * (len(reply_codes) - 1) + [ids.tts_bos]
    tokens = np.concatenate((thinker.tokens[user], prompt.reply_header, reply_text)).astype(np.int32)
    codes, sources = np.full((2, len(tokens)), -1, np.int32)
    codes[-len(reply_codes) :] = reply_codes
    is_media = np.zeros(len(thinker.tokens), bool)
    for span in prompt.spans:
        is_media[span.rows] = True
    sources[: len(user)] = np.where(is_media[user], user, -1)
    # A media row depends on all that the Thinker read before it, other turns included.
    context = thinker.keys[sources // PAGE_SIZE] * (sources >= 0)[:, None]
    positions = np.ascontiguousarray(prompt.talker_positions.axes.T)
    keys = _chain(prompt.chains, "talker", thinker.salt, tokens, positions[:-1].view(np.int32), codes, context)
    first, second = float(positions[-1, 0]), prompt.talker_positions.following
    return TalkerRows(tokens, positions[:-1], first, second, keys, thinker.salt, codes, sources)


def _chain(chains: Chains, model: str, salt: bytes, *columns: Ints) -> Ints:
    name = model + salt.hex()
    table = np.column_stack(columns)
    earlier, known = chains.get(name, (table[:0], np.zeros((0, KEY_WORDS), np.int32)))
    shared = min(len(table), len(earlier))
    agreeing = int(np.append(table[:shared] != earlier[:shared], True).argmax()) // table.shape[1]
    known = known[: agreeing // PAGE_SIZE]
    content, step = table[len(known) * PAGE_SIZE :].tobytes(), PAGE_SIZE * table[0].nbytes
    keys = [known[:-1].tobytes(), known[-1:].tobytes()]
    for start in range(0, len(content), step):
        keys.append(blake2b(keys[-1] + content[start : start + step], digest_size=4 * KEY_WORDS, salt=salt).digest())
    chained = np.frombuffer(b"".join(keys), np.int32).reshape(-1, KEY_WORDS)
    chains[name] = table, chained
    return chained
