"""Sampling with penalties, temperature, top-k, top-p and min-p, in transformers' order and with no sort.

    token = argmax over the allowed ids of score + Gumbel noise

The noise is a hash of the row's key, a salt and the id, so a sample depends on nothing else in the batch. The top-k
floor is found by bisection. For top-p, a winner with too much mass above it is rejected along with all below it; the
noise stays the same, so the last winner is the exact argmax over the nucleus.

A large vocabulary is cut into groups of ids. The top k ids all lie in the k groups with the highest peaks, so a small
top-k is searched for in a shortlist of groups that fits in registers.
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
    """One row of the table of sampling parameters."""

    temperature: float = 0.0  # 0 is greedy
    top_k: int = 0  # 0 keeps all
    top_p: float = 1.0
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    min_p: float = 0.0


class SamplingBatch(NamedTuple):
    """The rows of one sampling call."""

    params: Tensor  # float32 [slots, len(SamplingParams._fields)]
    marks: Tensor | None  # int32 [slots, vocab]: the flags below, plus DRAWN for each time that an id was sampled
    slots: Tensor  # int32 [rows]
    keys: Tensor  # int32 [rows]: a hash of the request's seed and the sample's number
    may_end: Tensor  # int32 [rows]: 0 bars the ids marked ENDING
    masks: Tensor | None = None  # int32 [any, vocab / 32]: a bit for each id that may be drawn, lowest first
    mask_numbers: Tensor | None = None  # int32 [rows]: each row's mask, counted from 1; 0 is none

    @property
    def pointers(self) -> dict[str, Tensor | None]:
        return {f"{name}_ptr": tensor for name, tensor in self._asdict().items()}


BARRED, ENDING, PROMPTED, DRAWN = 1, 2, 4, 8
_BARRED, _ENDING, _PROMPTED, _DRAWN = (tl.constexpr(flag) for flag in (BARRED, ENDING, PROMPTED, DRAWN))
_FIELDS = tl.constexpr(len(SamplingParams._fields))

# The most ids that one program scores. A larger vocabulary is scored by a launch of its own.
BLOCK = 4096
_GROUP = tl.constexpr(64)  # ids; a shortlist is one block of them


def _mix(bits: NDArray[np.uint32]) -> NDArray[np.uint32]:
    """MurmurHash3's finaliser."""
    bits = (bits ^ bits >> 16) * np.uint32(0x85EBCA6B)
    bits = (bits ^ bits >> 13) * np.uint32(0xC2B2AE35)
    return np.asarray(bits ^ bits >> 16, np.uint32)


def _sample(scores: Floats, params: Floats, keys: NDArray[np.uint32]) -> NDArray[np.intp]:
    """In NumPy, which has the unsigned arithmetic that the hash needs. Greedy rows get no noise."""
    temperature, top_k, top_p = params.T[:3, :, None]
    rows, place = np.arange(len(scores))[:, None], np.arange(scores.shape[1])
    ids = (-scores).argsort(1, kind="stable")
    scores = scores[rows, ids] / np.where(temperature > 0, temperature, 1)
    allowed = scores >= scores[rows, np.minimum(top_k.astype(int), len(place)) - 1]
    if top_p.min() < 1:
        mass = np.where(allowed, np.exp(scores - scores[:, :1]), 0)
        through = mass.cumsum(1)
        last = np.where(through - mass < top_p * through[:, -1:], place, 0).max(1, keepdims=True)
        allowed &= (scores >= scores[rows, last]) | (top_p >= 1)
    allowed &= np.exp(scores - scores[:, :1]) >= params[:, 6:7]  # min-p
    key = _mix(keys[:, None])
    uniform = ((_mix(_mix(ids.astype(np.uint32) ^ key) + key) >> 9).astype(np.float32) + 0.5) / 2**23
    noise = np.where(temperature > 0, -np.log(-np.log(uniform)), 0)
    noisy = np.where(allowed, scores + noise, -np.inf)
    return np.asarray(ids[rows[:, 0], noisy.argmax(1)])


def reference(
    logits: Tensor, batch: SamplingBatch, out: Tensor, salt: int = 0, table: Tensor | None = None
) -> Tensor | None:
    """Writes an id for each row of float32 `logits` to `out`, and returns those rows of `table`, if one is given."""
    scores, params = logits, batch.params.index_select(0, batch.slots)
    if batch.marks is not None:
        repetition, presence, frequency = params.T[3:6, :, None]
        marks = batch.marks.index_select(0, batch.slots)
        sampled = marks // DRAWN
        repeated = torch.where(scores < 0, scores * repetition, scores / repetition)
        scores = (
            torch.where(marks < PROMPTED, scores, repeated)
            - torch.where(sampled > 0, presence, 0)
            - frequency * sampled
        )
        barring = torch.where(batch.may_end[:, None] == 0, BARRED | ENDING, BARRED)
        scores.masked_fill_(marks & barring != 0, float("-inf"))
    if batch.masks is not None and batch.mask_numbers is not None and batch.mask_numbers.any():
        words = batch.masks.index_select(0, (batch.mask_numbers - 1).clamp(min=0))
        bits = (words[:, :, None] >> torch.arange(32, device=words.device) & 1).flatten(1)[:, : scores.shape[1]]
        scores = scores.masked_fill((bits == 0) & (batch.mask_numbers[:, None] > 0), float("-inf"))
    on_host = params.numpy(force=True)
    if on_host[:, 0].any():
        keys = batch.keys.numpy(force=True).view(np.uint32) + np.uint32(salt * 0x3C6EF372 % 2**32)
        out.copy_(torch.from_numpy(_sample(scores.numpy(force=True), on_host, keys)))
    else:
        out.copy_(scores.argmax(1))
    if batch.marks is not None:
        batch.marks[batch.slots, out] += DRAWN
    return None if table is None else table.index_select(0, out)


@triton.jit
def _mixed(bits):
    bits = (bits ^ bits >> 16) * 0x85EBCA6B
    bits = (bits ^ bits >> 13) * 0xC2B2AE35
    return bits ^ bits >> 16


@triton.jit
def _score(
    logits_ptr, params_ptr, marks_ptr, slots_ptr, keys_ptr, may_end_ptr, masks_ptr, mask_numbers_ptr, salt, row, ids,
    VOCAB: tl.constexpr,
):  # fmt: skip
    """Scores of `ids`, without and with their noise."""
    slot = tl.load(slots_ptr + row)
    row_params_ptr = params_ptr + slot * _FIELDS
    scores = tl.load(logits_ptr + row * VOCAB + ids, mask=ids < VOCAB, other=float("-inf"))
    if marks_ptr is not None:
        mark = tl.load(marks_ptr + slot * VOCAB + ids, mask=ids < VOCAB, other=0)
        repetition, sampled = tl.load(row_params_ptr + 3), mark // _DRAWN
        scores = tl.where(mark < _PROMPTED, scores, tl.where(scores < 0, scores * repetition, scores / repetition))
        scores -= tl.where(sampled > 0, tl.load(row_params_ptr + 4), 0.0) + tl.load(row_params_ptr + 5) * sampled
        scores = tl.where(
            mark & tl.where(tl.load(may_end_ptr + row) == 0, _BARRED | _ENDING, _BARRED) != 0, float("-inf"), scores
        )
    if masks_ptr is not None:
        number = tl.load(mask_numbers_ptr + row)
        word_ptrs = masks_ptr + (number - 1) * tl.cdiv(VOCAB, 32) + ids // 32
        words = tl.load(word_ptrs, mask=(number > 0) & (ids < VOCAB), other=-1)
        scores = tl.where(words >> ids % 32 & 1 != 0, scores, float("-inf"))
    temperature = tl.load(row_params_ptr)
    scores /= tl.where(temperature > 0, temperature, 1.0)
    # Anything that is not a number loses, so that the winner is always a valid id.
    scores = tl.where(scores > -1e30, tl.minimum(scores, 1e30), -1e30)
    key = _mixed(tl.load(keys_ptr + row).to(tl.uint32) + tl.cast(salt, tl.uint32) * 0x3C6EF372)
    uniform = ((_mixed(_mixed(ids.to(tl.uint32) ^ key) + key) >> 9).to(tl.float32) + 0.5) / 8388608
    return scores, scores - tl.where(temperature > 0, tl.log(-tl.log(uniform)), 0.0)


@triton.jit(do_not_specialize=["salt"])
def score_kernel(
    logits_ptr, params_ptr, marks_ptr, slots_ptr, keys_ptr, may_end_ptr, masks_ptr, mask_numbers_ptr, salt, scored_ptr,
    peaks_ptr, bests_ptr, leaders_ptr, VOCAB: tl.constexpr, BLOCKS: tl.constexpr, BLOCK: tl.constexpr,
    CHAINED: tl.constexpr,
):  # fmt: skip
    row, block = tl.program_id(0), tl.program_id(1)
    ids = block * BLOCK + tl.arange(0, BLOCK)
    await_inputs(CHAINED)
    scores, noisy = _score(
        logits_ptr, params_ptr, marks_ptr, slots_ptr, keys_ptr, may_end_ptr, masks_ptr, mask_numbers_ptr, salt, row,
        ids, VOCAB,
    )  # fmt: skip
    tl.store(scored_ptr + 2 * row * BLOCKS * BLOCK + ids, scores)
    tl.store(scored_ptr + (2 * row + 1) * BLOCKS * BLOCK + ids, noisy)
    best, leader = tl.max(noisy, 0, return_indices=True)
    group = (row * BLOCKS + block) * (BLOCK // _GROUP) + tl.arange(0, BLOCK // _GROUP)
    tl.store(peaks_ptr + group, tl.max(tl.reshape(scores, (BLOCK // _GROUP, _GROUP)), 1))
    tl.store(bests_ptr + row * BLOCKS + block, best)
    tl.store(leaders_ptr + row * BLOCKS + block, block * BLOCK + leader)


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


@triton.jit
def _floor(scores, top, least, most, BLOCKS: tl.constexpr, BLOCK: tl.constexpr):
    """A floor with `least` to `most` scores above it, or as few more as ties allow. With `least` 0, a low one."""
    # The noise spans less than 20, so nothing further below the top can win.
    floor, ceiling = top - tl.maximum(32.0, tl.abs(top) * 1e-6), top
    middle = 0.5 * (floor + ceiling)
    searching = least > 0
    while searching:
        count = _above(scores, middle, top, True, BLOCKS, BLOCK)
        floor, ceiling = tl.where(count >= least, middle, floor), tl.where(count >= least, ceiling, middle)
        middle = 0.5 * (floor + ceiling)
        searching = ((count < least) | (count > most)) & (floor < middle) & (middle < ceiling)
    return floor


@triton.jit
def _search(scores, noisy, top, top_k, top_p, min_p, BLOCKS: tl.constexpr, BLOCK: tl.constexpr):
    """The winner's place among the scores."""
    floor = _floor(scores, top, top_k, top_k, BLOCKS, BLOCK)
    # Min-p comes last, so it narrows the draw and leaves top-p's mass alone. A score that equals its cut stays.
    cut = top + tl.log(tl.maximum(min_p, 1e-30))
    place, score = _winner(scores, noisy, tl.maximum(floor, cut - tl.maximum(tl.abs(cut), 1.0) * 2e-7), BLOCKS, BLOCK)
    if top_p < 1:
        nucleus = top_p * _above(scores, floor, top, False, BLOCKS, BLOCK)
        while (score < top) & (_above(scores, score, top, False, BLOCKS, BLOCK) >= nucleus):
            place, score = _winner(scores, noisy, score, BLOCKS, BLOCK)
    return place


@triton.jit
def _search_large(scored_ptr, peaks_ptr, shortlist_ptr, top_k, top_p, min_p, BLOCKS: tl.constexpr, BLOCK: tl.constexpr):
    """The winner in a vocabulary of several blocks."""
    ROOM: tl.constexpr = BLOCK // _GROUP
    group, lane = tl.arange(0, triton.next_power_of_2(BLOCKS * ROOM)), tl.arange(0, BLOCK)
    peaks = tl.load(peaks_ptr + group, mask=group < BLOCKS * ROOM, other=float("-inf"))
    top = tl.max(peaks)
    listed = peaks > _floor(peaks, top, tl.where(top_k <= ROOM, top_k, 0.0), ROOM, 1, group.shape[0])
    count = tl.sum(listed.to(tl.int32))
    if count <= ROOM:
        tl.store(shortlist_ptr + tl.cumsum(listed.to(tl.int32), 0) - 1, group, mask=listed)
        tl.debug_barrier()
        real = lane // _GROUP < count
        ids = tl.load(shortlist_ptr + lane // _GROUP, mask=real, other=0) * _GROUP + lane % _GROUP
        scores = tl.load(scored_ptr + ids, mask=real, other=float("-inf"))
        noisy = tl.load(scored_ptr + BLOCKS * BLOCK + ids, mask=real, other=float("-inf"))
        token = tl.sum(tl.where(lane == _search(scores, noisy, top, top_k, top_p, min_p, 1, BLOCK), ids, 0))
    else:
        token = _search(scored_ptr + lane, scored_ptr + BLOCKS * BLOCK + lane, top, top_k, top_p, min_p, BLOCKS, BLOCK)
    return token


@triton.jit(do_not_specialize=["salt", "out_stride"], do_not_specialize_on_alignment=["out_ptr"])
def sample_kernel(
    logits_ptr, params_ptr, marks_ptr, slots_ptr, keys_ptr, may_end_ptr, masks_ptr, mask_numbers_ptr, salt, scored_ptr,
    peaks_ptr, bests_ptr, leaders_ptr, shortlist_ptr, out_ptr, out_stride, table_ptr, embedded_ptr, VOCAB: tl.constexpr,
    HIDDEN_SIZE: tl.constexpr, BLOCKS: tl.constexpr, BLOCK: tl.constexpr, CHAINED: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0)
    slot = tl.load(slots_ptr + row)
    await_inputs(CHAINED)
    row_params_ptr = params_ptr + slot * _FIELDS
    temperature, top_k, top_p = tl.load(row_params_ptr), tl.load(row_params_ptr + 1), tl.load(row_params_ptr + 2)
    min_p = tl.load(row_params_ptr + 6)
    truncated = (temperature > 0) & ((top_k > 0) | (top_p < 1) | (min_p > 0))
    if BLOCKS == 1:
        scores, noisy = _score(
            logits_ptr, params_ptr, marks_ptr, slots_ptr, keys_ptr, may_end_ptr, masks_ptr, mask_numbers_ptr, salt, row,
            tl.arange(0, BLOCK), VOCAB,
        )  # fmt: skip
        if truncated:
            token = _search(scores, noisy, tl.max(scores), top_k, top_p, min_p, 1, BLOCK)
        else:
            token = tl.argmax(noisy, 0)
    elif truncated:
        ROOM: tl.constexpr = BLOCK // _GROUP
        token = _search_large(
            scored_ptr + 2 * row * BLOCKS * BLOCK, peaks_ptr + row * BLOCKS * ROOM, shortlist_ptr + row * ROOM, top_k,
            top_p, min_p, BLOCKS, BLOCK,
        )  # fmt: skip
    else:
        block = tl.arange(0, triton.next_power_of_2(BLOCKS))
        bests = tl.load(bests_ptr + row * BLOCKS + block, mask=block < BLOCKS, other=float("-inf"))
        token = tl.load(leaders_ptr + row * BLOCKS + tl.argmax(bests, 0))

    token = tl.minimum(token, VOCAB - 1)
    tl.store(out_ptr + row * out_stride, token)
    if marks_ptr is not None:
        tl.atomic_add(marks_ptr + slot * VOCAB + token, _DRAWN, sem="relaxed")
    if table_ptr is not None:
        i = tl.arange(0, triton.next_power_of_2(HIDDEN_SIZE))
        row_ptrs = embedded_ptr + row * HIDDEN_SIZE + i
        embedding = tl.load(table_ptr + token * HIDDEN_SIZE + i, mask=i < HIDDEN_SIZE, other=0.0)
        tl.store(row_ptrs, embedding, mask=i < HIDDEN_SIZE)


def launch(
    logits: Tensor, batch: SamplingBatch, out: Tensor, salt: int = 0, table: Tensor | None = None
) -> Tensor | None:
    rows, vocab = logits.shape
    block = min(BLOCK, triton.next_power_of_2(vocab))
    blocks = triton.cdiv(vocab, block)
    chained = hardware.chained(hardware.device_info(logits.device))
    scratch: dict[str, Tensor | None] = dict.fromkeys(("scored_ptr", "peaks_ptr", "bests_ptr", "leaders_ptr"))
    shortlist = None
    if blocks > 1:
        scratch = {
            "scored_ptr": logits.new_empty((rows, 2, blocks * block)),
            "peaks_ptr": logits.new_empty((rows, blocks * block // _GROUP.value)),
            "bests_ptr": logits.new_empty((rows, blocks)),
            "leaders_ptr": out.new_empty((rows, blocks)),
        }
        shortlist = out.new_empty((rows, block // _GROUP.value))
        score_kernel[rows, blocks](
            logits_ptr=logits, **batch.pointers, salt=salt, **scratch, VOCAB=vocab, BLOCKS=blocks, BLOCK=block,
            num_warps=16, **chained,
        )  # fmt: skip
    embedded = None if table is None else table.new_empty((rows, table.shape[1]))
    sample_kernel[rows,](
        logits_ptr=logits, **batch.pointers, salt=salt, **scratch, shortlist_ptr=shortlist,
        out_ptr=out, out_stride=out.stride(0), table_ptr=table, embedded_ptr=embedded, VOCAB=vocab,
        HIDDEN_SIZE=0 if table is None else table.shape[1], BLOCKS=blocks, BLOCK=block,
        num_warps=16 if blocks > 1 else 8, **chained,
    )  # fmt: skip
    return embedded
