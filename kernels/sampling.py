"""Sampling with penalties, temperature, top-k and top-p, in transformers' order and with no sort.

    token = argmax over the allowed ids of score + Gumbel noise

The noise is a hash of the row's key, a salt and the id, so a draw depends on nothing else in the batch. The top-k floor
is found by bisection. For top-p, a winner with too much mass above it is rejected along with all below it; the noise
stays the same, so the last winner is the exact argmax over the nucleus.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
import torch
import triton
import triton.language as tl
from numpy.typing import NDArray
from torch import Tensor

from runtime.kernels import hardware
from runtime.kernels.hardware import await_inputs

Floats = NDArray[np.floating]


class SamplingParams(NamedTuple):
    """One row of the settings table."""

    temperature: float = 0.0  # 0 is greedy
    top_k: int = 0  # 0 keeps all
    top_p: float = 1.0
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0


class SamplingBatch(NamedTuple):
    """The rows of one sampling call."""

    settings: Tensor  # float32 [slots, len(Settings)]
    marks: Tensor | None  # int32 [slots, vocab]: the flags below, plus DRAWN for each time that an id was drawn
    slots: Tensor  # int32 [rows]
    keys: Tensor  # int32 [rows]: a hash of the request's seed and the draw's number
    may_end: Tensor  # int32 [rows]: 0 bars the ids marked ENDING


BARRED, ENDING, PROMPTED, DRAWN = 1, 2, 4, 8
_BARRED, _ENDING, _PROMPTED, _DRAWN = (tl.constexpr(flag) for flag in (BARRED, ENDING, PROMPTED, DRAWN))
_FIELDS = tl.constexpr(len(SamplingParams._fields))

# The most ids that one program scores. A larger vocabulary is scored by a launch of its own.
BLOCK = 4096


def _mix(bits: NDArray[np.uint32]) -> NDArray[np.uint32]:
    """MurmurHash3's finaliser."""
    bits = (bits ^ bits >> 16) * np.uint32(0x85EBCA6B)
    bits = (bits ^ bits >> 13) * np.uint32(0xC2B2AE35)
    return np.asarray(bits ^ bits >> 16, np.uint32)


def _draw(scores: Floats, settings: Floats, keys: NDArray[np.uint32]) -> NDArray[np.intp]:
    """In NumPy, which has the unsigned arithmetic that the hash needs. Greedy rows get no noise."""
    temperature, top_k, top_p = settings.T[:3, :, None]
    rows, place = np.arange(len(scores))[:, None], np.arange(scores.shape[1])
    ids = (-scores).argsort(1, kind="stable")
    scores = scores[rows, ids] / np.where(temperature > 0, temperature, 1)
    allowed = scores >= scores[rows, np.minimum(top_k.astype(int), len(place)) - 1]
    if top_p.min() < 1:
        mass = np.exp(scores - scores[:, :1]) * allowed
        through = mass.cumsum(1)
        last = np.where(through - mass < top_p * through[:, -1:], place, 0).max(1, keepdims=True)
        allowed &= (scores >= scores[rows, last]) | (top_p >= 1)
    key = _mix(keys[:, None])
    uniform = ((_mix(_mix(ids.astype(np.uint32) ^ key) + key) >> 9).astype(np.float32) + 0.5) / 2**23
    noisy = np.where(allowed, scores - np.log(-np.log(uniform)) * (temperature > 0), -np.inf)
    return np.asarray(ids[rows[:, 0], noisy.argmax(1)])


def reference(
    logits: Tensor, sampling_batch: SamplingBatch, out: Tensor, salt: int = 0, table: Tensor | None = None
) -> Tensor | None:
    """Writes an id for each row of float32 `logits` to `out`, and returns those rows of `table`, if one is given."""
    scores, settings = logits, sampling_batch.settings.index_select(0, sampling_batch.slots)
    if sampling_batch.marks is not None:
        repetition, presence, frequency = settings.T[3:, :, None]
        marks = sampling_batch.marks.index_select(0, sampling_batch.slots)
        drawn = marks // DRAWN
        repeated = torch.where(scores < 0, scores * repetition, scores / repetition)
        scores = torch.where(marks < PROMPTED, scores, repeated) - presence * (drawn > 0) - frequency * drawn
        scores.masked_fill_(marks & (BARRED + ENDING * (1 - sampling_batch.may_end[:, None])) != 0, float("-inf"))
    on_host = settings.numpy(force=True)
    if on_host[:, 0].any():
        keys = sampling_batch.keys.numpy(force=True).view(np.uint32) + np.uint32(salt * 0x3C6EF372 % 2**32)
        out.copy_(torch.from_numpy(_draw(scores.numpy(force=True), on_host, keys)))
    else:
        out.copy_(scores.argmax(1))
    if sampling_batch.marks is not None:
        sampling_batch.marks[sampling_batch.slots, out] += DRAWN
    return None if table is None else table.index_select(0, out)


@triton.jit
def _mixed(bits):
    bits = (bits ^ bits >> 16) * 0x85EBCA6B
    bits = (bits ^ bits >> 13) * 0xC2B2AE35
    return bits ^ bits >> 16


@triton.jit
def _score(logits, settings, marks, slots, keys, may_end, salt, row, ids, VOCAB: tl.constexpr):
    """Scores of `ids`, without and with their noise."""
    slot = tl.load(slots + row)
    setting = settings + slot * _FIELDS
    scores = tl.load(logits + row * VOCAB + ids, ids < VOCAB, float("-inf"))
    if marks is not None:
        mark = tl.load(marks + slot * VOCAB + ids, ids < VOCAB, 0)
        repetition, drawn = tl.load(setting + 3), mark // _DRAWN
        scores = tl.where(mark < _PROMPTED, scores, tl.where(scores < 0, scores * repetition, scores / repetition))
        scores -= tl.where(drawn > 0, tl.load(setting + 4), 0.0) + tl.load(setting + 5) * drawn
        scores = tl.where(mark & (_BARRED + _ENDING * (1 - tl.load(may_end + row))) != 0, float("-inf"), scores)
    temperature = tl.load(setting)
    scores /= tl.where(temperature > 0, temperature, 1.0)
    # Anything that is not a number loses, so that the winner is always a valid id.
    scores = tl.where(scores > -1e30, tl.minimum(scores, 1e30), -1e30)
    key = _mixed(tl.load(keys + row).to(tl.uint32) + tl.cast(salt, tl.uint32) * 0x3C6EF372)
    uniform = ((_mixed(_mixed(ids.to(tl.uint32) ^ key) + key) >> 9).to(tl.float32) + 0.5) / 8388608
    return scores, scores - tl.where(temperature > 0, tl.log(-tl.log(uniform)), 0.0)


@triton.jit(do_not_specialize=["salt"])
def score_kernel(
    logits, settings, marks, slots, keys, may_end, salt, scored, peaks, leaders,
    VOCAB: tl.constexpr, BLOCKS: tl.constexpr, BLOCK: tl.constexpr, CHAINED: tl.constexpr,
):  # fmt: skip
    row, block = tl.program_id(0), tl.program_id(1)
    ids = block * BLOCK + tl.arange(0, BLOCK)
    await_inputs(CHAINED)
    scores, noisy = _score(logits, settings, marks, slots, keys, may_end, salt, row, ids, VOCAB)
    tl.store(scored + 2 * row * BLOCKS * BLOCK + ids, scores)
    tl.store(scored + (2 * row + 1) * BLOCKS * BLOCK + ids, noisy)
    best, leader = tl.max(noisy, 0, return_indices=True)
    tl.store(peaks + 2 * row * BLOCKS + block, tl.max(scores))
    tl.store(peaks + (2 * row + 1) * BLOCKS + block, best)
    tl.store(leaders + row * BLOCKS + block, block * BLOCK + leader)


@triton.jit
def _above(scores, floor, top, COUNT: tl.constexpr, BLOCKS: tl.constexpr, BLOCK: tl.constexpr):
    """The count or the mass of scores over `floor`. `scores` holds one block, or points to several."""
    total = tl.zeros((BLOCK,), tl.float32)
    for block in tl.range(BLOCKS, loop_unroll_factor=4):
        some = scores if BLOCKS == 1 else tl.load(scores + block * BLOCK)
        total += tl.where(some > floor, 1.0 if COUNT else tl.exp(some - top), 0.0)
    return tl.sum(total)


@triton.jit
def _winner(scores, noisy, floor, BLOCKS: tl.constexpr, BLOCK: tl.constexpr):
    """The id with the best noisy score among those that score over `floor`, and its score."""
    lane = tl.arange(0, BLOCK)
    best, plain, ids = tl.full((BLOCK,), float("-inf"), tl.float32), tl.zeros((BLOCK,), tl.float32), lane
    for block in range(BLOCKS):
        some = scores if BLOCKS == 1 else tl.load(scores + block * BLOCK)
        rival = noisy if BLOCKS == 1 else tl.load(noisy + block * BLOCK)
        better = (some > floor) & (rival > best)
        best, plain = tl.where(better, rival, best), tl.where(better, some, plain)
        ids = tl.where(better, block * BLOCK + lane, ids)
    leading = best == tl.max(best)
    winner = tl.min(tl.where(leading, ids, BLOCKS * BLOCK))
    return winner, tl.sum(tl.where(ids == winner, plain, 0.0))


@triton.jit(do_not_specialize=["salt", "out_stride"], do_not_specialize_on_alignment=["out"])
def sample_kernel(
    logits, settings, marks, slots, keys, may_end, salt, scored, peaks, leaders, out, out_stride, table, embedded,
    VOCAB: tl.constexpr, WIDTH: tl.constexpr, BLOCKS: tl.constexpr, BLOCK: tl.constexpr, CHAINED: tl.constexpr,
):  # fmt: skip
    row, lane = tl.program_id(0), tl.arange(0, BLOCK)
    slot = tl.load(slots + row)
    await_inputs(CHAINED)
    setting = settings + slot * _FIELDS
    temperature, top_k, top_p = tl.load(setting), tl.load(setting + 1), tl.load(setting + 2)
    if BLOCKS == 1:
        scores, noisy = _score(logits, settings, marks, slots, keys, may_end, salt, row, lane, VOCAB)
        top, token = tl.max(scores), tl.argmax(noisy, 0)
    else:
        scores = scored + 2 * row * BLOCKS * BLOCK + lane
        noisy = scores + BLOCKS * BLOCK
        block = tl.arange(0, triton.next_power_of_2(BLOCKS))
        top = tl.max(tl.load(peaks + 2 * row * BLOCKS + block, block < BLOCKS, float("-inf")))
        leading = tl.argmax(tl.load(peaks + (2 * row + 1) * BLOCKS + block, block < BLOCKS, float("-inf")), 0)
        token = tl.load(leaders + row * BLOCKS + leading)

    if (temperature > 0) & ((top_k > 0) | (top_p < 1)):
        # The noise spans less than 20, so nothing further below the top can win.
        floor, ceiling = top - tl.maximum(32.0, tl.abs(top) * 1e-6), top
        middle = 0.5 * (floor + ceiling)
        searching = top_k > 0
        while searching:
            count = _above(scores, middle, top, True, BLOCKS, BLOCK)
            floor, ceiling = tl.where(count >= top_k, middle, floor), tl.where(count >= top_k, ceiling, middle)
            middle = 0.5 * (floor + ceiling)
            searching = (count != top_k) & (floor < middle) & (middle < ceiling)
        token, score = _winner(scores, noisy, floor, BLOCKS, BLOCK)
        if top_p < 1:
            nucleus = top_p * _above(scores, floor, top, False, BLOCKS, BLOCK)
            while (score < top) & (_above(scores, score, top, False, BLOCKS, BLOCK) >= nucleus):
                token, score = _winner(scores, noisy, score, BLOCKS, BLOCK)

    token = tl.minimum(token, VOCAB - 1)
    tl.store(out + row * out_stride, token)
    if marks is not None:
        tl.atomic_add(marks + slot * VOCAB + token, _DRAWN, sem="relaxed")
    if table is not None:
        i = tl.arange(0, triton.next_power_of_2(WIDTH))
        tl.store(embedded + row * WIDTH + i, tl.load(table + token * WIDTH + i, i < WIDTH, 0.0), i < WIDTH)


def launch(
    logits: Tensor, sampling_batch: SamplingBatch, out: Tensor, salt: int = 0, table: Tensor | None = None
) -> Tensor | None:
    rows, vocab = logits.shape
    block = min(BLOCK, triton.next_power_of_2(vocab))
    blocks, chained = triton.cdiv(vocab, block), hardware.chained(hardware.device_info(logits.device))
    work: tuple[Tensor | None, ...] = (None, None, None)
    if blocks > 1:
        work = (
            logits.new_empty((rows, 2, blocks * block)),
            logits.new_empty((rows, 2, blocks)),
            out.new_empty((rows, blocks)),
        )
        score_kernel[rows, blocks](logits, *sampling_batch, salt, *work, vocab, blocks, block, num_warps=16, **chained)
    embedded = None if table is None else table.new_empty((rows, table.shape[1]))
    sample_kernel[rows,](
        logits, *sampling_batch, salt, *work, out, out.stride(0), table, embedded,
        vocab, 0 if table is None else table.shape[1], blocks, block, num_warps=16 if blocks > 1 else 8, **chained,
    )  # fmt: skip
    return embedded
