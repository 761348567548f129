"""What a reply is split into, and what of it is spoken, does not depend on where its tokens are cut."""

import itertools
import random
from types import SimpleNamespace

import pytest

from runtime.features.chat import _VerbatimFeed
from runtime.features.parser import Parser, PieceKind
from runtime.features.words import LONGEST_WORD, words
from runtime.inputs.tokenizer import Tokenizer
from runtime.loading.checkpoint import read_config


def call(body):
    return f"<tool_call>\n{body}\n</tool_call>"


F, G = call('{"name": "f", "arguments": {"city": "東京"}}'), call('{"name": "g"}')
TAGGED = call('{"name": "f", "arguments": {"x": "</tool_call>"}}')
NAN = call('{"name": "f", "arguments": {"x": NaN}}')
BROKEN = call('{"name": "f", "arguments": {oops}}')

# The reply, and its spoken answer, reasoning, calls and malformed calls.
CASES = {
    "plain": ("  1 < 2, <b>é</b> <tool \n", "  1 < 2, <b>é</b> <tool \n", "", [], ""),
    "a call": (f"I'll check.\n{F}", "I'll check.", "", [("f", {"city": "東京"})], ""),
    "two calls": (f"{F}\n{G}\n", "", "", [("f", {"city": "東京"}), ("g", {})], ""),
    "text after a call": (f"One.\n{G}\nTwo. ", "One.\nTwo. ", "", [("g", {})], ""),
    "a tag in an argument": (TAGGED, "", "", [("f", {"x": "</tool_call>"})], ""),
    "arguments in a string": (call(r'{"name": "f", "arguments": "{\"x\": 1}"}'), "", "", [("f", {"x": 1})], ""),
    "malformed": (f"Hm.\n{BROKEN}{G}", "Hm.", "", [("g", {})], f"\n{BROKEN}"),
    "not a call": (call("[1]"), "", "", [], call("[1]")),
    "not JSON": (NAN, "", "", [], NAN),
    "cut short": ('So <tool_call>{"name": "f', "So", "", [], ' <tool_call>{"name": "f'),
    "reasoning": ("<think>\nIs 1 < 2?\n\nYes.\n</think>\n\nIt is.", "It is.", "Is 1 < 2?\n\nYes.", [], ""),
    "a call and a stop in reasoning": (f"<think>{G} END</think>Ok", "Ok", f"{G} END", [], ""),
    "reasoning cut short": ("\n<think>Hm </thi", "", "Hm </thi", [], ""),
    "nearly reasoning": ("<thin ice", "<thin ice", "", [], ""),
    "a later think tag": ("Write <think> so", "Write <think> so", "", [], ""),
    "a stop": (f"EN, ENEND more {G}", "EN, EN", "", [], ""),
    "the stop that ends first": ("xabcd", "xa", "", [], ""),
    "a stop in a call": (call('{"name": "END"}'), "", "", [("END", {})], ""),
}  # fmt: skip


def cuttings(text, seed=0):
    yield from ([text], list(text))
    yield from ([text[:at], text[at:]] for at in range(1, len(text)))
    chance = random.Random(seed)
    for _ in range(20):
        cuts = [0, *sorted(chance.sample(range(1, len(text)), len(text) // 4)), len(text)]
        yield [text[start:end] for start, end in itertools.pairwise(cuts)]


@pytest.mark.parametrize("case", CASES)
def test_every_cutting_gives_the_same_parts(case):
    text, answer, reasoning, calls, malformed = CASES[case]
    for chunks in cuttings(text):
        parser, pieces, said = Parser(["END", "abcd", "bc"], tools=True, reasoning=False), [], []
        # Here a token's id is its text.
        handle = SimpleNamespace(say=lambda tokens, close, said=said: said.extend(tokens))
        speaker = _VerbatimFeed(handle, SimpleNamespace(encode=list))
        for chunk in [*chunks, ""]:
            pieces += (settled := parser.push(chunk, last=not chunk))
            speaker([chunk], chunk, settled, not chunk)

        def of(kind, pieces=pieces):
            return "".join(piece.text for piece in pieces if piece.kind == kind and not piece.call)

        assert "".join(piece.text for piece in pieces) == text
        assert (of(PieceKind.ANSWER), of(PieceKind.REASONING), of(PieceKind.CALL)) == (answer, reasoning, malformed)
        assert [(piece.call.name, piece.call.arguments) for piece in pieces if piece.call] == calls
        assert "".join(said) == answer


def test_without_tools_a_call_is_text():
    assert Parser([], tools=False, reasoning=False).push(F) == [(PieceKind.ANSWER, F, None)]


PROSE = (
    "Dr. O'Neil's  3.14%, isn't it?\n\n\t\"Cafe\u0301—naïve\" (e.g. a_b,c)... "
    "你好\uff0c我是通义。真的吗\uff1f😀 नमस्ते दुनिया। \r\n end  "
)


def test_words_do_not_depend_on_the_pieces():
    text = PROSE + "x" * (2 * LONGEST_WORD) + " y"
    whole = list(words([text]))
    assert "".join(whole) == text
    assert max(map(len, whole)) == LONGEST_WORD
    assert all(list(words(chunks)) == whole for chunks in cuttings(text))


def test_words_encode_apart_as_they_do_together(hub_files):
    tokenizer, chance = Tokenizer.from_folder(hub_files, read_config(hub_files)), random.Random(0)
    for text in [PROSE, *("".join(chance.choices(PROSE, k=40)) for _ in range(500))]:
        assert [token for word in words([text]) for token in tokenizer.encode(word)] == tokenizer.encode(text)
