"""Causal attention over the paged cache, with an online softmax.

A program takes one tile of a request's tokens and several query heads that share their keys, so keys are read once for
all of them. When a decode step has too few requests to fill the device, each one's keys are split among programs, and
`_combine` joins the parts.
"""

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from baton_workers.backends.cuda.kernels.common import MULTIPROCESSORS, Pointer, block_for, blocks_in, dot_precision
from baton_workers.models.batch import TILE_TOKENS, Batch, Layout, Phase

_LOG2_E = tl.constexpr(math.log2(math.e))
_MAX_SPLITS = 32
_DECODE_KEYS, _DECODE_WARPS, _DECODE_STAGES = 32, 2, 3


class _Tiling(NamedTuple):
    tokens: int
    heads: int
    keys: int
    warps: int
    stages: int


def _tiling(layout: Layout, group: int, dim: int, dtype: torch.dtype) -> _Tiling:
    narrow = dtype != torch.float32 and dim <= 256
    if layout.phase is Phase.PREFILL:
        if not narrow:
            return _Tiling(TILE_TOKENS, 1, 16, 8, 1)
        return _Tiling(TILE_TOKENS, 1, 64, 4, 2) if group % 2 else _Tiling(TILE_TOKENS, 2, 64, 8, 2)
    tokens = block_for(layout.width)
    heads = max(min(block_for(group), 32 // tokens), 16 // tokens)
    if not narrow:
        return _Tiling(tokens, heads, 16, 4, 1)
    return _Tiling(tokens, heads, _DECODE_KEYS, _DECODE_WARPS, _DECODE_STAGES)


def attend(q: Tensor, gate: Tensor | None, cache: Tensor, batch: Batch) -> Tensor:
    layout, (tokens, heads, dim), (_, page, _, kv_heads, _) = batch.layout, q.shape, cache.shape
    tiling = _tiling(layout, heads // kv_heads, dim, q.dtype)
    programs = kv_heads * blocks_in(heads // kv_heads, tiling.heads), len(layout.tile_rows)
    splits = splits_for(math.prod(programs), layout, q)

    out = q.new_empty(q.shape)
    parts = q.new_empty(tokens, heads, splits, dim, dtype=torch.float32) if splits > 1 else None
    log_sums = q.new_empty(tokens, heads, splits, dtype=torch.float32) if splits > 1 else None
    _attend[(*programs, splits)](
        q, gate, cache, out, parts, log_sums, layout.slots, layout.starts, layout.counts, layout.tile_rows,
        layout.tile_offsets, batch.positions, batch.pages, batch.pages.stride(0), *_shape(gate, out), kv_heads, page,
        tiling.tokens, tiling.heads, min(tiling.keys, page), dot_precision(q.dtype),
        num_warps=tiling.warps, num_stages=tiling.stages,
    )  # fmt: skip
    if parts is not None and log_sums is not None:
        combine(parts, log_sums, gate, out)
    return out


def splits_for(programs: int, layout: Layout, q: Tensor) -> int:
    splits = 1 if layout.phase is Phase.PREFILL else min(blocks_in(2 * MULTIPROCESSORS, programs), _MAX_SPLITS)
    return splits if q.is_cuda else min(splits, 2)  # The interpreter runs one program after another.


def combine(parts: Tensor, log_sums: Tensor, gate: Tensor | None, out: Tensor) -> None:
    tokens, heads, splits = log_sums.shape
    _combine[tokens, heads](parts, log_sums, gate, out, splits, *_shape(gate, out), _MAX_SPLITS)


def _shape(gate: Tensor | None, out: Tensor) -> tuple[int, ...]:
    _, heads, dim = out.shape
    return *((0, 0) if gate is None else gate.stride()[:2]), heads, dim, block_for(dim, 16)


@triton.jit(do_not_specialize=["pages_stride"])
def _attend(
    q: Pointer, gate: Pointer, cache: Pointer, out: Pointer, parts: Pointer, log_sums: Pointer,
    slots: Pointer, starts: Pointer, counts: Pointer, tile_rows: Pointer, tile_offsets: Pointer,
    positions: Pointer, pages: Pointer, pages_stride: int,
    GATE_STRIDE: tl.constexpr, GATE_HEAD_STRIDE: tl.constexpr, HEADS: tl.constexpr, DIM: tl.constexpr,
    BLOCK: tl.constexpr, KV_HEADS: tl.constexpr, PAGE: tl.constexpr,
    TOKEN_BLOCK: tl.constexpr, HEAD_BLOCK: tl.constexpr, KEY_BLOCK: tl.constexpr, PRECISION: tl.constexpr,
) -> None:  # fmt: skip
    tile = tl.num_programs(1) - 1 - tl.program_id(1)  # A prompt's last tiles have the most keys, so they go first.
    row, first = tl.load(tile_rows + tile), tl.load(tile_offsets + tile)
    count = tl.minimum(tl.load(counts + row) - first, TOKEN_BLOCK).to(tl.int32)
    if count <= 0:
        return
    start = tl.load(starts + row) + first
    position = tl.load(positions + start).to(tl.int32)
    pages += tl.load(slots + row) * pages_stride

    kv_head, lanes = tl.program_id(0) % KV_HEADS, tl.arange(0, TOKEN_BLOCK * HEAD_BLOCK)
    members, steps = tl.program_id(0) // KV_HEADS * HEAD_BLOCK + lanes % HEAD_BLOCK, lanes // HEAD_BLOCK
    tokens, heads = start + steps, kv_head * (HEADS // KV_HEADS) + members
    lane_live, dims = (steps < count) & (members < HEADS // KV_HEADS), tl.arange(0, BLOCK)[None, :]
    live, at = lane_live[:, None] & (dims < DIM), tokens * HEADS + heads
    query = tl.load(q + at[:, None] * DIM + dims, live, 0)

    split, splits, length = tl.program_id(2), tl.num_programs(2), position + count
    share = tl.cdiv(length, splits * KEY_BLOCK) * KEY_BLOCK
    row_stride, keys = 2 * KV_HEADS * DIM, tl.arange(0, KEY_BLOCK)
    key_at = keys[:, None] * row_stride + kv_head * DIM + dims
    peak = tl.full([TOKEN_BLOCK * HEAD_BLOCK], -1e30, tl.float32)  # Finite, for lanes that see none of these keys.
    total = tl.zeros([TOKEN_BLOCK * HEAD_BLOCK], tl.float32)
    result = tl.zeros([TOKEN_BLOCK * HEAD_BLOCK, BLOCK], tl.float32)
    for key_start in range(split * share, tl.minimum((split + 1) * share, length), KEY_BLOCK):
        block = cache + (tl.load(pages + key_start // PAGE).to(tl.int64) * PAGE + key_start % PAGE) * row_stride
        written = (key_start + keys[:, None] < length) & (dims < DIM)  # The rest of a page may hold anything.
        key, value = tl.load(block + key_at, written, 0), tl.load(block + KV_HEADS * DIM + key_at, written, 0)
        scores = tl.dot(query, key.T, input_precision=PRECISION) * (DIM**-0.5 * _LOG2_E)
        scores = tl.where(key_start + keys[None, :] <= position + steps[:, None], scores, -float("inf"))
        new_peak = tl.maximum(peak, tl.max(scores, 1))
        weights, fade = tl.exp2(scores - new_peak[:, None]), tl.exp2(peak - new_peak)
        result = tl.dot(weights.to(value.dtype), value, result * fade[:, None], input_precision=PRECISION)
        peak, total = new_peak, total * fade + tl.sum(weights, 1)

    total = tl.maximum(total, 1e-30)
    result /= total[:, None]
    if parts is not None:
        tl.store(parts + (at * splits + split)[:, None] * DIM + dims, result, live)
        tl.store(log_sums + at * splits + split, peak + tl.log2(total), lane_live)
    else:
        if gate is not None:
            gates = tl.load(gate + (tokens * GATE_STRIDE + heads * GATE_HEAD_STRIDE)[:, None] + dims, live, 0)
            result *= tl.sigmoid(gates.to(tl.float32))
        tl.store(out + at[:, None] * DIM + dims, result, live)


@triton.jit(do_not_specialize=["splits"])
def _combine(
    parts: Pointer, log_sums: Pointer, gate: Pointer, out: Pointer, splits: int,
    GATE_STRIDE: tl.constexpr, GATE_HEAD_STRIDE: tl.constexpr, HEADS: tl.constexpr, DIM: tl.constexpr,
    BLOCK: tl.constexpr, MAX_SPLITS: tl.constexpr,
) -> None:  # fmt: skip
    token, head = tl.program_id(0).to(tl.int64), tl.program_id(1)
    at, each, dims = token * HEADS + head, tl.arange(0, MAX_SPLITS)[:, None], tl.arange(0, BLOCK)[None, :]
    sums = tl.load(log_sums + at * splits + each, each < splits, -float("inf"))
    results = tl.load(parts + (at * splits + each) * DIM + dims, (each < splits) & (dims < DIM), 0)
    weights = tl.exp2(sums - tl.max(sums))
    result = tl.sum(results * weights, 0, keep_dims=True) / tl.sum(weights)
    if gate is not None:
        result *= tl.sigmoid(
            tl.load(gate + token * GATE_STRIDE + head * GATE_HEAD_STRIDE + dims, dims < DIM, 0).to(tl.float32)
        )
    tl.store(out + at * DIM + dims, result, dims < DIM)
