"""Sampling with no sort. Each row branches on its own settings, so one captured graph serves every mix of requests.

`_find_floor` turns top-k, top-p and min-p into the lowest score that may be drawn. `_draw` finds the best noisy score
in each block of the vocabulary, and `_pick` the best block.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from baton_workers.backends.cuda.kernels.common import Pointer, Scalar, block_for, blocks_in, log1p
from baton_workers.models import batch
from baton_workers.models.batch import Table
from baton_workers.models.ops import Logprobs

_BLOCK = 4096
_INF = tl.constexpr(float("inf"))
_IN_PROMPT, _STOPS, _COUNT_SHIFT = map(tl.constexpr, (batch.IN_PROMPT, batch.STOPS, batch.COUNT_SHIFT))
_MASKS, _MASK_BITS = tl.constexpr(1 + batch.MAX_DRAFTS), tl.constexpr(batch.MASK_BITS)
_TOP = tl.constexpr(batch.MAX_TOP_LOGPROBS)


def sample(logits: Tensor, table: Table, slots: Tensor, positions: Tensor) -> Tensor:
    rows, vocab = logits.shape
    block = min(_BLOCK, block_for(vocab))
    blocks = blocks_in(vocab, block)
    scratch, floors = table.bias.new_empty(rows, max(vocab, block)), table.bias.new_empty(rows)
    best, best_ids = table.bias.new_empty(rows, blocks), table.tokens.new_empty(rows, blocks)
    tokens = table.tokens.new_empty(rows)
    common = logits, table, slots, positions, floors, table.tokens.stride(0), vocab, block
    # Both kernels must compute the same scores to the last bit, so neither may fuse a product into a sum.
    _find_floor[(rows,)](scratch, *common, num_warps=16, enable_fp_fusion=False)
    _draw[blocks, rows](best, best_ids, *common, num_warps=8, enable_fp_fusion=False)
    _pick[(rows,)](best, best_ids, tokens, blocks, block_for(blocks), num_warps=1)
    return tokens


@triton.jit
def _scores(
    logits: Pointer,
    ids: tl.tensor,
    table: Table,
    slot: Scalar,
    position: Scalar,
    tokens_stride: int,
    VOCAB: tl.constexpr,
) -> tl.tensor:
    """Logits after bias, penalties, mask and temperature. NaN becomes +inf, which `_pick` reports as a failure."""
    live = ids < VOCAB
    scores = tl.load(logits + ids, live, -_INF).to(tl.float32)
    if tl.load(table.adjusted + slot) != 0:
        marks = tl.load(table.marks + slot * VOCAB + ids, live, 0)
        generated = marks >> _COUNT_SHIFT
        for draft in range(tl.load(table.known + slot), position):
            generated += (ids == tl.load(table.tokens + slot * tokens_stride + draft)).to(tl.int32)
        scores += tl.load(table.bias + slot * VOCAB + ids, live, 0)
        penalty = tl.load(table.repetition_penalty + slot)
        repeated = (generated > 0) | (marks & _IN_PROMPT != 0)
        scores = tl.where(repeated, tl.where(scores > 0, scores / penalty, scores * penalty), scores)
        scores -= tl.load(table.frequency_penalty + slot) * generated
        scores -= tl.where(generated > 0, tl.load(table.presence_penalty + slot), 0)
        if position < tl.load(table.min_length + slot):
            scores = tl.where(marks & _STOPS != 0, -_INF, scores)
    if tl.load(table.masked + slot) != 0:
        mask = slot * _MASKS + position - tl.load(table.known + slot)
        words = tl.load(table.masks + mask * ((VOCAB + _MASK_BITS - 1) // _MASK_BITS) + ids // _MASK_BITS, live, 0)
        scores = tl.where((words >> (ids % _MASK_BITS)) & 1 != 0, scores, -_INF)
    temperature = tl.load(table.temperature + slot)
    if temperature > 0:
        scores /= temperature
    return tl.where(scores == scores, scores, _INF)


@triton.jit(do_not_specialize=["tokens_stride"])
def _find_floor(
    scratch: Pointer, logits: Pointer, table: Table, slots: Pointer, positions: Pointer, floors: Pointer,
    tokens_stride: int, VOCAB: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    row, lanes = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    slot, position = tl.load(slots + row), tl.load(positions + row)
    top_k, top_p, min_p = tl.load(table.top_k + slot), tl.load(table.top_p + slot), tl.load(table.min_p + slot)
    by_rank = (top_k > 0) & (top_k < VOCAB)
    if (tl.load(table.temperature + slot) == 0) | ~(by_rank | (top_p < 1) | (min_p > 0)):
        tl.store(floors + row, -_INF)
        return
    logits += row * VOCAB
    scratch += row * max(VOCAB, BLOCK)

    lane_peaks, lane_mass = tl.full([BLOCK], -3e38, tl.float32), tl.zeros([BLOCK], tl.float32)
    for first in range(0, VOCAB, BLOCK):
        scores = _scores(logits, first + lanes, table, slot, position, tokens_stride, VOCAB)
        new_peaks = tl.maximum(lane_peaks, scores)
        lane_peaks, lane_mass = new_peaks, lane_mass * tl.exp(lane_peaks - new_peaks) + tl.exp(scores - new_peaks)
    peak = tl.max(lane_peaks)
    mass = tl.sum(lane_mass * tl.exp(lane_peaks - peak))

    floor = tl.full([], -_INF, tl.float32)
    if by_rank | (top_p < 1):
        # A cheap bound first, which few tokens pass. The exact search then reads only those.
        if not by_rank:
            floor = peak + tl.log((1 - top_p) * mass / VOCAB)  # All below it together weigh less than 1 − top_p.
        elif top_k <= BLOCK:
            tl.store(scratch + lanes, lane_peaks)  # At least k tokens reach the k-th highest of these.
            tl.debug_barrier()
            floor = _highest_floor(scratch, BLOCK, top_k.to(tl.float32), None, BLOCK)
            tl.debug_barrier()
        found = 0
        for first in range(0, VOCAB, BLOCK):
            scores = _scores(logits, first + lanes, table, slot, position, tokens_stride, VOCAB)
            passes = ((scores >= floor) & (first + lanes < VOCAB)).to(tl.int32)
            tl.store(scratch + found + tl.cumsum(passes, 0) - 1, scores, passes != 0)
            found += tl.sum(passes)
        tl.debug_barrier()
        if by_rank:
            floor = _highest_floor(scratch, found, top_k.to(tl.float32), None, BLOCK)
            mass = _weight_from(floor, scratch, found, peak, BLOCK)
        if top_p < 1:
            floor = tl.maximum(floor, _highest_floor(scratch, found, top_p * mass, peak, BLOCK))
    if min_p > 0:
        floor = tl.maximum(floor, peak + tl.log(min_p))
    tl.store(floors + row, tl.where(floor < peak, floor, peak))


@triton.jit
def _highest_floor(scores: Pointer, size: Scalar, goal: Scalar, peak: Scalar, BLOCK: tl.constexpr) -> Scalar:
    """The highest value at or above which the scores weigh `goal`, by bisection over the floats in their order."""
    low, high = tl.full([], -0x7F800000, tl.int64), tl.full([], 0x7F800000, tl.int64)  # −inf and +inf.
    for _ in range(32):
        middle = (low + high + 1) >> 1
        enough = _weight_from(_nth_float(middle), scores, size, peak, BLOCK) >= goal
        low, high = tl.where(enough, middle, low), tl.where(enough, high, tl.maximum(middle - 1, low))
    return _nth_float(low)


@triton.jit
def _nth_float(rank: Scalar) -> Scalar:
    magnitude = tl.abs(rank).to(tl.int32).to(tl.float32, bitcast=True)
    return tl.where(rank < 0, -magnitude, magnitude)


@triton.jit
def _weight_from(floor: Scalar, scores: Pointer, size: Scalar, peak: Scalar, BLOCK: tl.constexpr) -> Scalar:
    """The number of scores at or above `floor`; or, given the `peak`, their probability mass."""
    total = tl.zeros([BLOCK], tl.float32)
    for first in range(0, size, BLOCK):
        at = first + tl.arange(0, BLOCK)
        values = tl.load(scores + at, at < size, -_INF)
        total += tl.where((at < size) & (values >= floor), 1.0 if peak is None else tl.exp(values - peak), 0)
    return tl.sum(total)


@triton.jit(do_not_specialize=["tokens_stride"])
def _draw(
    best: Pointer, best_ids: Pointer, logits: Pointer, table: Table, slots: Pointer, positions: Pointer,
    floors: Pointer, tokens_stride: int, VOCAB: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    row, ids = tl.program_id(1).to(tl.int64), tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    slot, position = tl.load(slots + row), tl.load(positions + row)
    scores = _scores(logits + row * VOCAB, ids, table, slot, position, tokens_stride, VOCAB)
    if tl.load(table.temperature + slot) > 0:
        noise = _gumbel_noise(tl.load(table.seed + slot), position, ids)
        scores = tl.where(scores >= tl.load(floors + row), scores + noise, -_INF)
    peak, at = tl.max(scores), row * tl.num_programs(0) + tl.program_id(0)
    tl.store(best + at, peak)
    tl.store(best_ids + at, tl.min(tl.where(scores == peak, ids, VOCAB)))


@triton.jit
def _gumbel_noise(seed: Scalar, position: Scalar, ids: tl.tensor) -> tl.tensor:
    first = _mix(_mix(position.to(tl.uint32)) ^ seed.to(tl.uint32))
    second = _mix(first ^ (seed >> 32).to(tl.uint32))
    bits = _mix(tl.add(_mix(ids.to(tl.uint32) ^ first), second, sanitize_overflow=False))
    uniform = tl.minimum(((bits >> 1).to(tl.float32) + 0.5) * 2.0**-31, 1 - 2.0**-24)
    return -tl.log(-log1p(-uniform))


@triton.jit
def _mix(x: tl.tensor) -> tl.tensor:
    x = tl.mul(x ^ (x >> 16), 0x85EBCA6B, sanitize_overflow=False)
    x = tl.mul(x ^ (x >> 13), 0xC2B2AE35, sanitize_overflow=False)
    return x ^ (x >> 16)


@triton.jit
def _pick(best: Pointer, best_ids: Pointer, tokens: Pointer, BLOCKS: tl.constexpr, BLOCK: tl.constexpr) -> None:
    row, blocks = tl.program_id(0), tl.arange(0, BLOCK)
    scores = tl.load(best + row * BLOCKS + blocks, blocks < BLOCKS, -_INF)
    ids = tl.load(best_ids + row * BLOCKS + blocks, blocks < BLOCKS, 0)
    peak = tl.max(scores)
    tl.store(tokens + row, tl.where(tl.abs(peak) < _INF, tl.min(tl.where(scores == peak, ids, 2**31 - 1)), -1))


def logprobs(logits: Tensor, table: Table, slots: Tensor, sampled: Tensor) -> Logprobs:
    rows, vocab = logits.shape
    values = logits.new_empty(rows, 1 + batch.MAX_TOP_LOGPROBS, dtype=torch.float32)
    top_ids = sampled.new_empty(rows, batch.MAX_TOP_LOGPROBS)
    block = min(2 * _BLOCK, block_for(vocab))
    _logprobs[(rows,)](logits, table.logprobs, slots, sampled, values, top_ids, vocab, block, num_warps=16)
    return Logprobs(values, top_ids)


@triton.jit
def _logprobs(
    logits: Pointer, wanted: Pointer, slots: Pointer, sampled: Pointer, values: Pointer, top_ids: Pointer,
    VOCAB: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    row, lanes = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    alternatives = tl.load(wanted + tl.load(slots + row))
    if alternatives < 0:
        return
    logits += row * VOCAB
    peaks, mass = tl.full([BLOCK], -3e38, tl.float32), tl.zeros([BLOCK], tl.float32)
    for first in range(0, VOCAB, BLOCK):
        scores = tl.load(logits + first + lanes, first + lanes < VOCAB, -_INF).to(tl.float32)
        new_peaks = tl.maximum(peaks, scores)
        peaks, mass = new_peaks, mass * tl.exp(peaks - new_peaks) + tl.exp(scores - new_peaks)
    peak = tl.max(peaks)
    log_total = peak + tl.log(tl.sum(mass * tl.exp(peaks - peak)))
    own = tl.load(logits + tl.maximum(tl.load(sampled + row), 0)).to(tl.float32)
    tl.store(values + row * (1 + _TOP), own - log_total)

    # One pass for each alternative: the best of what ranks after the last one found.
    last, last_id = tl.full([], _INF, tl.float32), tl.full([], -1, tl.int32)
    for rank in range(alternatives):
        best, best_ids = tl.full([BLOCK], -_INF, tl.float32), lanes
        for first in range(0, VOCAB, BLOCK):
            ids = first + lanes
            scores = tl.load(logits + ids, ids < VOCAB, -_INF).to(tl.float32)
            better = (scores > best) & ((scores < last) | ((scores == last) & (ids > last_id)))
            best, best_ids = tl.where(better, scores, best), tl.where(better, ids, best_ids)
        last = tl.max(best)
        last_id = tl.min(tl.where(best == last, best_ids, VOCAB))
        tl.store(values + row * (1 + _TOP) + 1 + rank, last - log_total)
        tl.store(top_ids + row * _TOP + rank, last_id)
