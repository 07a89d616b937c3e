"""Keeps the request table up to date on the device, so that the next step need not wait for the host."""

import triton
import triton.language as tl
from torch import Tensor

from baton_workers.backends.cuda.kernels.common import Pointer
from baton_workers.models import batch
from baton_workers.models.batch import Layout, Phase, Table

_DRAFTS = tl.constexpr(triton.next_power_of_2(batch.MAX_DRAFTS + 1))
_ONE_MORE = tl.constexpr(1 << batch.COUNT_SHIFT)
_PADDING_SLOT = tl.constexpr(batch.PADDING_SLOT)


def count_kept(table: Table, layout: Layout, sampled: Tensor) -> Tensor:
    kept = layout.counts.new_empty(len(layout.counts))
    _count_kept[(len(kept),)](
        table, layout.slots, layout.starts, layout.counts, sampled, kept, table.tokens.stride(0), num_warps=1
    )
    return kept


@triton.jit(do_not_specialize=["tokens_stride"])
def _count_kept(
    table: Table, slots: Pointer, starts: Pointer, counts: Pointer, sampled: Pointer, kept: Pointer, tokens_stride: int
) -> None:
    row, each = tl.program_id(0), tl.arange(0, _DRAFTS)
    slot, count = tl.load(slots + row), tl.load(counts + row)
    live = each < tl.minimum(tl.load(table.drafts + slot), count - 1)
    drafts = tl.load(table.tokens + slot * tokens_stride + tl.load(table.known + slot) + each, live, 0)
    right = live & (drafts == tl.load(sampled + tl.load(starts + row) + each, live, 0))
    tl.store(kept + row, tl.minimum(1 + tl.min(tl.where(right, _DRAFTS, each)), count))


def advance(table: Table, layout: Layout, sampled: Tensor, kept: Tensor) -> None:
    _advance[(len(kept),)](
        table, layout.slots, layout.starts, sampled, kept, table.tokens.stride(0), table.marks.shape[1],
        layout.phase is Phase.PREFILL, num_warps=1,
    )  # fmt: skip


@triton.jit(do_not_specialize=["tokens_stride"])
def _advance(
    table: Table, slots: Pointer, starts: Pointer, sampled: Pointer, kept: Pointer, tokens_stride: int,
    VOCAB: tl.constexpr, PREFILL: tl.constexpr,
) -> None:  # fmt: skip
    row, each = tl.program_id(0), tl.arange(0, _DRAFTS)
    slot, taken = tl.load(slots + row), tl.load(kept + row)
    if taken <= 0:
        return
    known, consumed = tl.load(table.known + slot), tl.load(table.consumed + slot) + taken
    new = each < consumed + 1 - known  # None, while more of the prompt follows.
    tokens = tl.maximum(tl.load(sampled + (row if PREFILL else tl.load(starts + row)) + each, new, 0), 0)
    tl.store(table.tokens + slot * tokens_stride + known + each, tokens, new)
    tl.atomic_add(table.marks + slot * VOCAB + tokens, _ONE_MORE, new, sem="relaxed")  # A token may come twice.
    tl.store(table.consumed + slot, consumed)
    tl.store(table.known + slot, tl.maximum(known, consumed + 1))
    tl.store(table.drafts + slot, 0)
    tl.store(table.masked + slot, 0)


def draft_ngrams(table: Table, slots: Tensor, count: int) -> None:
    lengths = batch.NGRAM_LENGTHS
    _draft_ngrams[(len(slots),)](
        table, slots, count, table.tokens.stride(0), lengths[0], lengths[-1], 2048, num_warps=8
    )


@triton.jit(do_not_specialize=["count", "tokens_stride"])
def _draft_ngrams(
    table: Table, slots: Pointer, count: int, tokens_stride: int,
    SHORTEST: tl.constexpr, LONGEST: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    slot = tl.load(slots + tl.program_id(0))
    if slot == _PADDING_SLOT:
        return
    tokens, last = table.tokens + slot * tokens_stride, tl.load(table.known + slot) - 1

    # A match is ranked by its length, then by where it ends: (length << 32) + end.
    best = tl.zeros([BLOCK], tl.int64)
    for first in range(0, last, BLOCK):
        ends = first + tl.arange(0, BLOCK).to(tl.int64)
        matches = ends < last
        for back in tl.static_range(LONGEST):
            matches &= ends >= back
            matches &= tl.load(tokens + ends - back, matches, 0) == tl.load(tokens + tl.maximum(last - back, 0))
            if back + 1 >= SHORTEST:
                best = tl.maximum(best, tl.where(matches, ends + ((back + 1) << 32), 0))
    winner, each = tl.max(best), tl.arange(0, _DRAFTS)
    end, drafted = winner & 0x7FFFFFFF, tl.where(winner > 0, count, 0)
    drafts = tl.load(tokens + end + 1 + each % tl.maximum(last - end, 1), each < drafted)
    tl.store(tokens + last + 1 + each, drafts, each < drafted)
    tl.store(table.drafts + slot, drafted)
