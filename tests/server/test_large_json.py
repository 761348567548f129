"""A large body is read in pieces, to the same result as a small one."""

import asyncio
import json
import tracemalloc

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic_core import from_json

from runtime import Cancellation, RequestCancelledError
from runtime.inputs import sources
from runtime.server import large_json
from runtime.server.context import serving_request
from runtime.server.errors import ApiError
from runtime.server.json_sse import read_json
from tests.server.asking import b64, user


def read_in_pieces(document):
    return large_json.Reader(document, Cancellation()).read()


def read(document):
    return asyncio.run(read_json(document, lambda value: value, "body"))


VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.text('a"\\/,[{é中😀\n', max_size=40),
    lambda inner: st.lists(inner, max_size=4) | st.dictionaries(st.text('a"é', max_size=4), inner, max_size=4),
)


@settings(max_examples=200, derandomize=True, deadline=None)
@given(VALUES, st.booleans(), st.integers(12, 20), st.integers(0, 400), st.sampled_from([b"", b'"', b"\\", b"\xff"]))
def test_json_read_in_pieces_is_json_read_whole(value, escaped, piece, place, damage):
    def outcome(read, *given):
        try:
            return read(*given)
        except ValueError:
            return ValueError

    whole = json.dumps(value, ensure_ascii=escaped).encode()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(large_json, "_PIECE_BYTES", piece)
        assert read_in_pieces(whole) == value
        damaged = whole[:place] + damage + whole[place + 1 :]
        assert outcome(read_in_pieces, damaged) == outcome(from_json, damaged)


def test_large_json_is_bounded_and_stops_with_its_request():
    with serving_request() as context:
        assert read(json.dumps(["a,[{" * 200_000]).encode()) == ["a,[{" * 200_000]
        assert read(json.dumps(["é😀" * 200_000], ensure_ascii=False)) == ["é😀" * 200_000]
        for document in ("[" + " " * (9 << 20), f'{{"{"a" * (1 << 20)}": 1}}', f'{{"audio": "{"a" * 9_000_000}é"}}'):
            with pytest.raises(ApiError, match="too large"):
                read(document.encode())
        context.cancellation.cancel()
        with pytest.raises(RequestCancelledError):
            read(json.dumps("a" * (1 << 20)).encode())


@pytest.mark.parametrize(
    "body",
    [
        {"messages": [{"role": "@"}]},
        {"messages": [{"role": {"url": "@"}}]},
        {"messages": user({"image": "data:,", "max_pixels": "@"})},
        {"input": "Hi", "metadata": {"data": "@"}},
        {"tools": [{"type": "@"}]},
        {"session": {"instructions": "@"}},
    ],
    ids=json.dumps,
)
def test_only_a_file_may_be_longer_than_any_prompt(body):
    for spelling in f'"data:;base64,{"A" * 8_000_000}"', json.dumps(["A" * 1_000_001] * 8):
        with pytest.raises(ApiError, match="8,000,000 characters of text"):
            read_in_pieces(json.dumps(body).replace('"@"', spelling).encode())


@pytest.mark.parametrize(
    ("shape", "most"),
    [
        ({"messages": user({"audio": "@"})}, 40),
        ({"messages": user({"audio": "data:;base64,@"})}, 26),
        ({"input": user({"file_data": "@"})}, 26),
        ({"audio": "@"}, 26),
        ({"item": {"content": [{"image_url": "data:;base64,@"}]}}, 26),
    ],
)
def test_a_file_is_never_copied_whole(shape, most):
    document = json.dumps(shape).replace("@", "a" * (32 << 20)).encode()
    tracemalloc.start()
    try:
        read_in_pieces(document)
        assert tracemalloc.get_traced_memory()[1] < most << 20
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("piece", [4, 5, 8, 11])
def test_base64_read_in_pieces_is_base64_read_whole(monkeypatch, piece):
    monkeypatch.setattr(sources, "_TEXT_PIECE", piece)
    data = bytes(range(190, 251))
    text = b64(data)
    spellings = text, text.rstrip("="), "\r\n".join(text), text.replace("/", "%2F").replace("=", "%3D")
    for spelling in (*spellings, text.replace("/", "_").replace("+", "-")):
        assert sources.read(f"data:;base64,{spelling}", None, 1000) == data
    assert sources.read("data:," + "%ffa" * 9, None, 1000) == b"\xffa" * 9
