"""Latent attention over the paged cache, dense or sparse, with an online softmax.

All heads share their keys, so a program takes one token and many of its heads, and reads each row once for them. It
walks a table of pages, which is the request's own or the token's selection, or else it gathers the selected rows. When
there are too few tokens to fill the device, each one's rows are split among programs.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from baton_workers.backends.cuda.kernels.attention import combine, splits_for
from baton_workers.backends.cuda.kernels.common import MULTIPROCESSORS, Pointer, block_for, blocks_in, dot_precision
from baton_workers.models.batch import Batch, Phase
from baton_workers.models.ops import Selection


def rotate(x: Tensor, rope: Tensor, batch: Batch, adjacent: bool) -> Tensor:
    (tokens, heads, dim), out = x.shape, x.new_empty(x.shape)
    head_block = min(max(1024 // block_for(dim), 1), block_for(heads))
    _rotate[tokens, blocks_in(heads, head_block)](
        x, rope, batch.positions, out, *x.stride()[:2], heads, dim, rope.shape[1], adjacent, head_block, block_for(dim)
    )
    return out


@triton.jit
def _rotate(
    x: Pointer, rope: Pointer, positions: Pointer, out: Pointer, STRIDE: tl.constexpr, HEAD_STRIDE: tl.constexpr,
    HEADS: tl.constexpr, DIM: tl.constexpr, ROTARY: tl.constexpr, ADJACENT: tl.constexpr,
    HEAD_BLOCK: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    token, heads = tl.program_id(0).to(tl.int64), tl.program_id(1) * HEAD_BLOCK + tl.arange(0, HEAD_BLOCK)[:, None]
    dims, half = tl.arange(0, BLOCK)[None, :], ROTARY // 2
    live, rotates, pairs, members = (heads < HEADS) & (dims < DIM), dims < ROTARY, dims % half, dims // half
    if ADJACENT:
        own, partners = tl.where(rotates, 2 * pairs + members, dims), 2 * pairs + 1 - members
    else:
        own, partners = dims, pairs + (1 - members) * half
    x += token * STRIDE + heads * HEAD_STRIDE
    angles = rope + tl.load(positions + token) * ROTARY + pairs
    cos, sin = tl.load(angles, rotates, 1), tl.load(angles + half, rotates, 0)
    result = tl.load(x + own, live, 0).to(tl.float32) * cos
    result += tl.load(x + partners, live & rotates, 0).to(tl.float32) * tl.where(members == 0, -sin, sin)
    tl.store(out + (token * HEADS + heads) * DIM + dims, result, live)


def write(rows: Tensor, cache: Tensor, batch: Batch) -> None:
    _, page, dim = cache.shape
    _write[(len(rows),)](
        rows, cache, batch.layout.token_slots, batch.positions, batch.pages, batch.pages.stride(0),
        page, dim, block_for(dim),
    )  # fmt: skip


@triton.jit
def cells_of(pages: Pointer, positions: tl.tensor, live: tl.tensor, PAGE: tl.constexpr) -> tl.tensor:
    """Where a request's positions lie among all the rows of a cache."""
    return tl.load(pages + positions // PAGE, live, 0).to(tl.int64) * PAGE + positions % PAGE


@triton.jit(do_not_specialize=["pages_stride"])
def _write(
    rows: Pointer, cache: Pointer, token_slots: Pointer, positions: Pointer, pages: Pointer, pages_stride: int,
    PAGE: tl.constexpr, DIM: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    token, dims = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    position = tl.load(positions + token)
    page = tl.load(pages + tl.load(token_slots + token) * pages_stride + position // PAGE).to(tl.int64)
    row = tl.load(rows + token * DIM + dims, dims < DIM)
    tl.store(cache + (page * PAGE + position % PAGE) * DIM + dims, row, dims < DIM)


def attend(
    q_latent: Tensor, q_rotary: Tensor, cache: Tensor, batch: Batch, scale: float, selection: Selection | None
) -> Tensor:
    (tokens, heads, rank), rotary, page = q_latent.shape, q_rotary.shape[2], cache.shape[1]
    chosen, lists, lengths = selection or (None, None, None)
    if q_latent.dtype == torch.float32:
        head_block, keys, warps, stages = 16, 16, 8, 1
    elif batch.layout.phase is Phase.PREFILL or tokens * heads >= 64 * MULTIPROCESSORS:
        head_block, keys, warps, stages = min(block_for(heads, 16), 64), 32, 8, 2
    else:
        head_block, keys, warps, stages = 16, 32, 4, 2
    programs = tokens * blocks_in(heads, head_block)
    splits = splits_for(programs, batch.layout, q_latent)

    out = q_latent.new_empty(q_latent.shape)
    parts = out.new_empty(tokens, heads, splits, rank, dtype=torch.float32) if splits > 1 else None
    log_sums = out.new_empty(tokens, heads, splits, dtype=torch.float32) if splits > 1 else None
    _latent_attend[programs, splits](
        q_latent, q_rotary, cache, out, parts, log_sums, chosen, lists, lengths,
        batch.layout.token_slots, batch.positions, batch.pages, batch.pages.stride(0), scale * math.log2(math.e),
        0 if chosen is None else chosen.shape[1], 0 if lists is None else lists.shape[1], heads, rank, rotary, page,
        head_block, block_for(rank, 16), block_for(rotary, 16), min(keys, page), dot_precision(out.dtype),
        num_warps=warps, num_stages=stages,
    )  # fmt: skip
    if parts is not None and log_sums is not None:
        combine(parts, log_sums, None, out)
    return out


@triton.jit(do_not_specialize=["pages_stride"])
def _latent_attend(
    q_latent: Pointer, q_rotary: Pointer, cache: Pointer, out: Pointer, parts: Pointer, log_sums: Pointer,
    chosen: Pointer, lists: Pointer, lengths: Pointer,
    token_slots: Pointer, positions: Pointer, pages: Pointer, pages_stride: int, scale: float,
    TOP_K: tl.constexpr, BUDGET: tl.constexpr, HEADS: tl.constexpr, RANK: tl.constexpr, ROTARY: tl.constexpr,
    PAGE: tl.constexpr, HEAD_BLOCK: tl.constexpr, RANK_BLOCK: tl.constexpr, ROTARY_BLOCK: tl.constexpr,
    KEY_BLOCK: tl.constexpr, PRECISION: tl.constexpr,
) -> None:  # fmt: skip
    token = (tl.program_id(0) // tl.cdiv(HEADS, HEAD_BLOCK)).to(tl.int64)
    heads = tl.program_id(0) % tl.cdiv(HEADS, HEAD_BLOCK) * HEAD_BLOCK + tl.arange(0, HEAD_BLOCK)[:, None]
    ranks, rotaries = tl.arange(0, RANK_BLOCK)[None, :], tl.arange(0, ROTARY_BLOCK)[None, :]
    at, live = token * HEADS + heads, (heads < HEADS) & (ranks < RANK)
    query = tl.load(q_latent + at * RANK + ranks, live, 0)
    turned = tl.load(q_rotary + at * ROTARY + rotaries, (heads < HEADS) & (rotaries < ROTARY), 0)
    pages += tl.load(token_slots + token) * pages_stride
    seen = tl.load(positions + token).to(tl.int32) + 1

    split, splits, keys = tl.program_id(1), tl.num_programs(1), tl.arange(0, KEY_BLOCK)
    peak = tl.full([HEAD_BLOCK, 1], -1e30, tl.float32)  # Finite, for a split that has no rows.
    total, result = tl.zeros([HEAD_BLOCK, 1], tl.float32), tl.zeros([HEAD_BLOCK, RANK_BLOCK], tl.float32)
    gathered = tl.minimum(seen, TOP_K)
    if chosen is None or lists is not None:
        table, length = pages, seen
        if lists is not None:
            table, length = lists + token * BUDGET, tl.load(lengths + token)
            gathered = tl.where(length > 0, 0, gathered)
        share = tl.cdiv(length, splits * KEY_BLOCK) * KEY_BLOCK
        for first in range(split * share, tl.minimum((split + 1) * share, length), KEY_BLOCK):
            cells = tl.load(table + first // PAGE).to(tl.int64) * PAGE + first % PAGE + keys
            peak, total, result = _extend(
                query, turned, cache, cells, first + keys < length, scale, peak, total, result,
                ranks, rotaries, RANK, ROTARY, PRECISION,
            )  # fmt: skip
    if chosen is not None:
        share = tl.cdiv(gathered, splits * KEY_BLOCK) * KEY_BLOCK
        for first in range(split * share, tl.minimum((split + 1) * share, gathered), KEY_BLOCK):
            selected = tl.load(chosen + token * TOP_K + first + keys, first + keys < gathered, -1)
            peak, total, result = _extend(
                query, turned, cache, cells_of(pages, selected, selected >= 0, PAGE), selected >= 0, scale,
                peak, total, result, ranks, rotaries, RANK, ROTARY, PRECISION,
            )  # fmt: skip

    total = tl.maximum(total, 1e-30)
    if parts is not None:
        tl.store(parts + (at * splits + split) * RANK + ranks, result / total, live)
        tl.store(log_sums + at * splits + split, peak + tl.log2(total), heads < HEADS)
    else:
        tl.store(out + at * RANK + ranks, result / total, live)


@triton.jit
def _extend(
    query: tl.tensor, turned: tl.tensor, cache: Pointer, cells: tl.tensor, written: tl.tensor, scale: float,
    peak: tl.tensor, total: tl.tensor, result: tl.tensor, ranks: tl.tensor, rotaries: tl.tensor,
    RANK: tl.constexpr, ROTARY: tl.constexpr, PRECISION: tl.constexpr,
) -> tuple:  # fmt: skip
    rows = cache + cells[:, None] * (RANK + ROTARY)
    latents = tl.load(rows + ranks, written[:, None] & (ranks < RANK), 0)
    keys = tl.load(rows + RANK + rotaries, written[:, None] & (rotaries < ROTARY), 0)
    scores = tl.dot(turned, keys.T, tl.dot(query, latents.T, input_precision=PRECISION), input_precision=PRECISION)
    scores = tl.where(written[None, :], scores * scale, -float("inf"))
    new_peak = tl.maximum(peak, tl.max(scores, 1, keep_dims=True))
    weights, fade = tl.exp2(scores - new_peak), tl.exp2(peak - new_peak)
    result = tl.dot(weights.to(latents.dtype), latents, result * fade, input_precision=PRECISION)
    return new_peak, total * fade + tl.sum(weights, 1, keep_dims=True), result
