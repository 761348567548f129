"""The vocabulary and chat template of the `random:*` models."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

_ROLES = ("system", "user", "assistant")
_PLACEHOLDERS = ("audio", "image", "video")

TEMPLATE = r"""
{%- macro body(content) %}
    {%- if content is string %}{{ content }}{% else %}
        {%- for part in content %}
            {%- if part.type == "text" %}{{ part.text }}
            {%- elif part.type == "audio" %}<|audio_start|><|audio_pad|><|audio_end|>
            {%- else %}<|vision_start|><|{{ part.type }}_pad|><|vision_end|>
            {%- endif %}
        {%- endfor %}
    {%- endif %}
{%- endmacro %}
{%- if tools %}{{ "<|im_start|>system\n<tools>" ~ tools | tojson ~ "</tools><|im_end|>\n" }}{% endif %}
{%- for message in messages %}
    {%- if message.role == "tool" %}
        {{- "<|im_start|>user\n<tool_response>" ~ body(message.content) ~ "</tool_response>" }}
    {%- else %}
        {{- "<|im_start|>" ~ message.role ~ "\n" ~ body(message.content) }}
    {%- endif %}
    {%- for call in message.tool_calls %}<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}
    {{- "<|im_end|>\n" }}
{%- endfor %}
{%- if add_generation_prompt %}{{ "<|im_start|>assistant\n" }}{% endif %}
{%- if enable_thinking is false %}{{ "<think>\n\n</think>\n\n" }}{% endif %}"""


def markup(ids: Mapping[str, int]) -> dict[str, list[int]]:
    turns = {f"<|im_start|>{role}": [ids["im_start"], ids[role]] for role in _ROLES}
    return turns | {
        f"<|{name}_pad|>" if name in _PLACEHOLDERS else f"<|{name}|>": [token_id]
        for name, token_id in ids.items()
        if name not in _ROLES
    }


def pieces(ids: Mapping[str, int], byte_ids: Sequence[int], vocab: int) -> list[bytes]:
    """What each id decodes to. Noise must be safe to print: spare ids are syllables, and control bytes are drawn."""
    syllables = [f" {consonant}{vowel}".encode() for consonant in "bdfgklmnprstvz" for vowel in "aeiou"]
    table = [syllables[token_id % len(syllables)] for token_id in range(vocab)]
    drawn = {byte: chr(0x2400 + byte) for byte in range(32) if byte not in b"\t\n"} | {127: "\N{SYMBOL FOR DELETE}"}
    for byte, token_id in enumerate(byte_ids):
        table[token_id] = drawn[byte].encode() if byte in drawn else bytes([byte])
    for name, token_id in ids.items():
        table[token_id] = name.encode() if name in _ROLES else b""
    return table
