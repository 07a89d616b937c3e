"""The indexer: scores for every earlier token, an exact top k of them, and the pages that those lie in.

Buffers are as wide as the longest context, so that no shape depends on the data, but the work is only as long as each
token's own. A token with no more than k to choose from scores nothing.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from baton_workers.backends.cuda.kernels.common import MULTIPROCESSORS, Pointer, block_for, blocks_in, dot_precision
from baton_workers.backends.cuda.kernels.latent import cells_of
from baton_workers.models.batch import Batch
from baton_workers.models.ops import MOST_SCORES, Selection

_SIGN = tl.constexpr(-(2**31))
_SCORED_KEYS, _SELECTED_SCORES = 128, 4096  # In each turn of a loop.


def top_k(q: Tensor, head_weights: Tensor, cache: Tensor, batch: Batch, count: int) -> Tensor:
    (tokens, heads, dim), page = q.shape, cache.shape[1]
    context = batch.pages.shape[1] * page
    at_once = min(max(MOST_SCORES // context, 1), tokens)
    scores, chosen = q.new_empty(at_once, context, dtype=torch.int32), q.new_empty(tokens, count, dtype=torch.int32)
    splits = blocks_in(4 * MULTIPROCESSORS, at_once) if q.is_cuda else 2  # The interpreter runs one after another.
    for first in range(0, tokens, at_once):
        part = min(at_once, tokens - first)
        _index_scores[part, splits](
            q, head_weights, cache, scores, batch.layout.token_slots, batch.positions, batch.pages,
            batch.pages.stride(0), first, context, head_weights.stride(0), count, heads, dim, page,
            block_for(heads, 16), block_for(dim, 16), _SCORED_KEYS, dot_precision(q.dtype),
            num_stages=1 if q.dtype == torch.float32 else 2,
        )  # fmt: skip
        _select[(part,)](
            scores, chosen, batch.positions, first, context, count, block_for(count), _SELECTED_SCORES, num_warps=16
        )
    return chosen


@triton.jit(do_not_specialize=["pages_stride", "first_token"])
def _index_scores(
    q: Pointer, head_weights: Pointer, cache: Pointer, scores: Pointer, token_slots: Pointer, positions: Pointer,
    pages: Pointer, pages_stride: int, first_token: int, context: int,
    WEIGHTS_STRIDE: tl.constexpr, TOP_K: tl.constexpr, HEADS: tl.constexpr, DIM: tl.constexpr, PAGE: tl.constexpr,
    HEAD_BLOCK: tl.constexpr, BLOCK: tl.constexpr, KEY_BLOCK: tl.constexpr, PRECISION: tl.constexpr,
) -> None:  # fmt: skip
    """Stores each score as an integer that ranks as it does."""
    row = tl.program_id(0).to(tl.int64)
    token = first_token + row
    length = tl.load(positions + token).to(tl.int32) + 1
    if length <= TOP_K:
        return
    heads, dims = tl.arange(0, HEAD_BLOCK), tl.arange(0, BLOCK)[None, :]
    query = tl.load(q + (token * HEADS + heads[:, None]) * DIM + dims, (heads[:, None] < HEADS) & (dims < DIM), 0)
    weights = tl.load(head_weights + token * WEIGHTS_STRIDE + heads, heads < HEADS, 0).to(tl.float32)
    pages += tl.load(token_slots + token) * pages_stride
    for first in range(tl.program_id(1) * KEY_BLOCK, length, tl.num_programs(1) * KEY_BLOCK):
        earlier = first + tl.arange(0, KEY_BLOCK)
        live = earlier < length
        rows = cache + cells_of(pages, earlier, live, PAGE)[:, None] * DIM
        products = tl.dot(tl.load(rows + dims, live[:, None] & (dims < DIM), 0), query.T, input_precision=PRECISION)
        bits = tl.sum(tl.maximum(products, 0) * weights[None, :], 1).to(tl.int32, bitcast=True)
        tl.store(scores + row * context + earlier, tl.where(bits < 0, -(bits & 0x7FFFFFFF), bits), live)  # −0 is 0.


@triton.jit(do_not_specialize=["first_token"])
def _select(
    scores: Pointer, chosen: Pointer, positions: Pointer, first_token: int, context: int,
    TOP_K: tl.constexpr, TOP_BLOCK: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """Finds the k-th score a byte at a time, by counting. Then takes all above it, and the first that equal it."""
    row = tl.program_id(0).to(tl.int64)
    length = tl.load(positions + first_token + row).to(tl.int32) + 1
    scores += row * context
    chosen += (first_token + row) * TOP_K
    if length <= TOP_K:
        places = tl.arange(0, TOP_BLOCK)
        tl.store(chosen + places, tl.where(places < length, places, -1), places < TOP_K)
        return

    each, bins = tl.arange(0, BLOCK), tl.arange(0, 256)
    floor, wanted = tl.full([], _SIGN, tl.int32), tl.full([], TOP_K, tl.int32)
    for shift in tl.static_range(24, -8, -8):
        counts = tl.zeros([256], tl.int32)
        for first in range(0, length, BLOCK):
            live = first + each < length
            # Above `shift`, the bytes of those that still tie with the floor are zero.
            rest = (tl.load(scores + first + each, live, 0) ^ floor) >> shift
            if shift < 24:
                live &= (rest >> 8) == 0
            counts += tl.histogram(rest & 255, 256, live)
        byte = tl.max(tl.where(tl.cumsum(counts, 0, reverse=True) >= wanted, bins, 0))
        wanted -= tl.sum(tl.where(bins > byte, counts, 0))
        floor ^= byte << shift

    taken = tl.full([], 0, tl.int32)
    for first in range(0, length, BLOCK):
        live = first + each < length
        score = tl.load(scores + first + each, live, 0)
        ties = (live & (score == floor)).to(tl.int32)
        takes = live & ((score > floor) | ((ties > 0) & (tl.cumsum(ties, 0) <= wanted)))
        tl.store(chosen + taken + tl.cumsum(takes.to(tl.int32), 0) - 1, first + each, takes)
        taken += tl.sum(takes.to(tl.int32))
        wanted -= tl.sum(ties)


def select_pages(positions: Tensor, cache: Tensor, batch: Batch, budget: int) -> Selection:
    (tokens, count), page = positions.shape, cache.shape[1]
    lists, lengths = positions.new_empty(tokens, budget), positions.new_empty(tokens)
    _select_pages[(tokens,)](
        positions, lists, lengths, batch.layout.token_slots, batch.positions, batch.pages, batch.pages.stride(0),
        count, budget, page, block_for(count),
    )  # fmt: skip
    return Selection(positions, lists, lengths)


@triton.jit(do_not_specialize=["pages_stride"])
def _select_pages(
    chosen: Pointer, lists: Pointer, lengths: Pointer, token_slots: Pointer, positions: Pointer,
    pages: Pointer, pages_stride: int,
    TOP_K: tl.constexpr, BUDGET: tl.constexpr, PAGE: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    token, places = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    position = tl.load(positions + token).to(tl.int32)
    pages += tl.load(token_slots + token) * pages_stride
    selected = tl.load(chosen + token * TOP_K + places, places < TOP_K, -1)
    previous = tl.load(chosen + token * TOP_K + places - 1, (places > 0) & (places < TOP_K), 0)
    opens = (places == 0) | (selected // PAGE != previous // PAGE)
    opens &= (selected >= 0) & (selected // PAGE != position // PAGE)
    earlier = tl.sum(opens.to(tl.int32))
    if earlier < BUDGET:
        listed = tl.load(pages + selected // PAGE, opens, 0)
        tl.store(lists + token * BUDGET + tl.cumsum(opens.to(tl.int32), 0) - 1, listed, opens)
        tl.store(lists + token * BUDGET + earlier, tl.load(pages + position // PAGE))
    tl.store(lengths + token, tl.where(earlier < BUDGET, earlier * PAGE + position % PAGE + 1, 0))
