"""Gated linear attention, in place on the slot pool: a token at a time, and for prompts in chunks of one tile.

With γ the running sum of log-decays in a chunk that starts from S, and A[i,j] = Σ qi ∘ kj ∘ exp(γi − γj) for j ≤ i:

    O = (exp(γ) ∘ Q) S + A V
    S ← diag(exp(γ_last)) S + (exp(γ_last − γ) ∘ K)ᵀ V

exp(−γj) would overflow, so A is built by halving. In a block of tokens, the second half's queries and the first half's
keys are both decayed to the block's middle, which takes no factor above 1, and their product is one corner of A.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from baton_workers.backends.cuda.kernels.common import (
    TILE,
    Pointer,
    Scalar,
    block_for,
    blocks_in,
    dot_precision,
    log1p,
    silu,
)
from baton_workers.models.batch import TILE_TOKENS, Batch, Layout
from baton_workers.models.ops import MOST_FORGOTTEN, GlaInputs, GlaRule

_MOST_FORGOTTEN = tl.constexpr(MOST_FORGOTTEN)


def _shape(inputs: GlaInputs) -> tuple[int, ...]:
    """q, k and v are columns of one matrix."""
    _, heads, keys = inputs.q.shape
    return inputs.q.stride(0), inputs.forget.stride(0), heads, heads // inputs.v.shape[1], keys


@triton.jit
def _terms(
    q: Pointer, k: Pointer, forget: Pointer, lower_bound: Pointer, scale: float, softness: float, min_log_decay: float,
    tokens: tl.tensor, head: Scalar, keys: tl.tensor, live: tl.tensor,
    STRIDE: tl.constexpr, FORGET_STRIDE: tl.constexpr, SHARING: tl.constexpr, KEYS: tl.constexpr,
) -> tuple:  # fmt: skip
    """Query, key and log-decay. All are 0 where not `live`, which leaves the state as it is."""
    channels = head // SHARING * KEYS + keys
    query = tl.load(q + tokens * STRIDE + head * KEYS + keys, live, 0).to(tl.float32)
    gate = tl.load(forget + tokens * FORGET_STRIDE + channels, live, 0).to(tl.float32)
    if k is None:
        query, key = silu(query), tl.where(live, tl.sigmoid(-gate), 0)
        if lower_bound is not None:
            key *= 1 - tl.load(lower_bound + channels, keys < KEYS, 0)
        log_decay = log1p(-tl.minimum(key, _MOST_FORGOTTEN))
    else:
        key = tl.load(k + tokens * STRIDE + channels, live, 0).to(tl.float32)
        log_decay = tl.maximum((tl.minimum(gate, 0) - log1p(tl.exp(-tl.abs(gate)))) / softness, min_log_decay)
    return query * scale, key, tl.where(live, log_decay, 0)


def recur(
    inputs: GlaInputs,
    rule: GlaRule,
    states: Tensor,
    batch: Batch,
    *,
    advance: bool,
    steps: Tensor | None = None,
    out: Tensor | None = None,
) -> None:
    """Runs each row's first `steps` tokens (all, unless given), and fills `out` if that is given."""
    layout, (_, heads, keys, values) = batch.layout, states.shape
    columns = min(16, block_for(values))
    _gla_recur[blocks_in(values, columns), heads, len(layout.slots)](
        *inputs, *map(float, rule), states, out, batch.mask,
        layout.slots, layout.starts, layout.counts, layout.counts if steps is None else steps,
        *_shape(inputs), values, block_for(keys), columns, advance, num_warps=block_for(blocks_in(keys, 128)),
    )  # fmt: skip


@triton.jit
def _gla_recur(
    q: Pointer, k: Pointer, v: Pointer, forget: Pointer, lower_bound: Pointer,
    scale: float, softness: float, min_log_decay: float, states: Pointer, out: Pointer, mask: Pointer,
    slots: Pointer, starts: Pointer, counts: Pointer, steps: Pointer,
    STRIDE: tl.constexpr, FORGET_STRIDE: tl.constexpr, HEADS: tl.constexpr, SHARING: tl.constexpr, KEYS: tl.constexpr,
    VALUES: tl.constexpr, KEY_BLOCK: tl.constexpr, COLUMNS: tl.constexpr, ADVANCE: tl.constexpr,
) -> None:  # fmt: skip
    head, row = tl.program_id(1), tl.program_id(2)
    start, taken = tl.load(starts + row), tl.load(steps + row)
    if (taken <= 0) | (taken > tl.load(counts + row)):
        return
    keys, values = tl.arange(0, KEY_BLOCK)[:, None], tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    cells = states + ((tl.load(slots + row) * HEADS + head) * KEYS + keys) * VALUES + values
    state = tl.load(cells, (keys < KEYS) & (values < VALUES), 0)
    for step in range(taken.to(tl.int32)):
        token = start + step
        live = 1 if mask is None else tl.load(mask + token).to(tl.int32)  # As a width, which is 0 for a masked token.
        query, key, log_decay = _terms(
            q, k, forget, lower_bound, scale, softness, min_log_decay, token, head, keys, keys < live * KEYS,
            STRIDE, FORGET_STRIDE, SHARING, KEYS,
        )  # fmt: skip
        value = tl.load(v + token * STRIDE + head // SHARING * VALUES + values, values < live * VALUES, 0)
        state = state * tl.exp(log_decay) + key * value.to(tl.float32)
        if out is not None:
            result = tl.sum(state * query, 0, keep_dims=True)
            tl.store(out + (token * HEADS + head) * VALUES + values, result, values < VALUES)
    if ADVANCE:
        tl.store(cells, state, (keys < KEYS) & (values < VALUES))


def chunked(inputs: GlaInputs, rule: GlaRule, states: Tensor, layout: Layout) -> Tensor:
    """`_gla_prepare` does all that needs no state, for every chunk at once. `_gla_scan` carries S in registers."""
    q, k, v, forget, lower_bound = inputs
    tiles, (_, heads, keys, values) = len(layout.tile_rows), states.shape
    key_block, precision = block_for(keys, 16), dot_precision(v.dtype)
    decayed = v.new_empty(tiles, heads, 2, TILE_TOKENS, key_block)  # exp(γ) ∘ Q and exp(γ_last − γ) ∘ K
    mixings = v.new_empty(tiles, heads, TILE_TOKENS, TILE_TOKENS)  # A
    decays = states.new_empty(tiles, heads, key_block)  # exp(γ_last)
    out = v.new_empty(len(v), heads, values)
    # Float32 tiles, and those of very wide keys, take twice the room.
    columns, warps, stages = (16, 8, 1) if v.dtype == torch.float32 or keys > 128 else (32, 4, 3)
    columns = min(columns, block_for(values, 16))

    _gla_prepare[heads, tiles](
        q, k, forget, lower_bound, *map(float, rule), decayed, mixings, decays,
        layout.starts, layout.counts, layout.tile_rows, layout.tile_offsets,
        *_shape(inputs), key_block, min(key_block, 32), precision, num_warps=warps, num_stages=1,
    )  # fmt: skip
    _gla_scan[blocks_in(values, columns), heads, len(layout.slots)](
        v, decayed, mixings, decays, states, out, layout.slots, layout.starts, layout.counts, layout.first_tiles,
        v.stride(0), heads, heads // v.shape[1], keys, values, key_block, columns, precision,
        num_warps=warps, num_stages=stages,
    )  # fmt: skip
    return out


@triton.jit
def _gla_prepare(
    q: Pointer, k: Pointer, forget: Pointer, lower_bound: Pointer, scale: float, softness: float, min_log_decay: float,
    decayed: Pointer, mixings: Pointer, decays: Pointer,
    starts: Pointer, counts: Pointer, tile_rows: Pointer, tile_offsets: Pointer,
    STRIDE: tl.constexpr, FORGET_STRIDE: tl.constexpr, HEADS: tl.constexpr, SHARING: tl.constexpr, KEYS: tl.constexpr,
    KEY_BLOCK: tl.constexpr, KEYS_AT_ONCE: tl.constexpr, PRECISION: tl.constexpr,
) -> None:  # fmt: skip
    head, tile = tl.program_id(0), tl.program_id(1).to(tl.int64)
    row, first, chunk = tl.load(tile_rows + tile), tl.load(tile_offsets + tile), tile * HEADS + head
    i, j = tl.arange(0, TILE)[:, None], tl.arange(0, TILE)[None, :]
    tokens, live = tl.load(starts + row) + first + i, first + i < tl.load(counts + row)
    dtype: tl.constexpr = decayed.dtype.element_ty

    mixing = tl.zeros([TILE, TILE], tl.float32)
    for first_key in range(0, KEY_BLOCK, KEYS_AT_ONCE):
        keys = first_key + tl.arange(0, KEYS_AT_ONCE)[None, :]
        query, key, log_decay = _terms(
            q, k, forget, lower_bound, scale, softness, min_log_decay, tokens, head, keys, live & (keys < KEYS),
            STRIDE, FORGET_STRIDE, SHARING, KEYS,
        )  # fmt: skip
        # Each span is summed by itself: as a difference of two sums, a weak decay would be lost behind a strong one.
        before = tl.dot(tl.where(j <= i, 1.0, 0.0), log_decay, input_precision=PRECISION)
        after = tl.dot(tl.where(j > i, 1.0, 0.0), log_decay, input_precision=PRECISION)
        target = decayed + (chunk * 2 * TILE + i) * KEY_BLOCK + keys
        tl.store(target, query * tl.exp(before))
        tl.store(target + TILE * KEY_BLOCK, key * tl.exp(after))
        tl.store(decays + chunk * KEY_BLOCK + keys, tl.exp(tl.sum(log_decay, 0, keep_dims=True)))

        mixing += tl.where(i == j, tl.sum(query * key, 1, keep_dims=True), 0)
        half = 1
        while half < TILE:
            to_middle = ((i ^ j) < half) & (((i & half) != 0) == (j <= i))
            decay = tl.exp(tl.dot(tl.where(to_middle, 1.0, 0.0), log_decay, input_precision=PRECISION))
            products = tl.dot((query * decay).to(dtype), (key * decay).to(dtype).T, input_precision=PRECISION)
            mixing += tl.where((i > j) & ((i ^ j) >= half) & ((i ^ j) < 2 * half), products, 0)
            half *= 2
    tl.store(mixings + (chunk * TILE + i) * TILE + j, mixing)


@triton.jit
def _gla_scan(
    v: Pointer, decayed: Pointer, mixings: Pointer, decays: Pointer, states: Pointer, out: Pointer,
    slots: Pointer, starts: Pointer, counts: Pointer, first_tiles: Pointer,
    STRIDE: tl.constexpr, HEADS: tl.constexpr, SHARING: tl.constexpr, KEYS: tl.constexpr, VALUES: tl.constexpr,
    KEY_BLOCK: tl.constexpr, COLUMNS: tl.constexpr, PRECISION: tl.constexpr,
) -> None:  # fmt: skip
    """Works on transposes, so that the state is always a left operand and stays in registers."""
    head, row = tl.program_id(1), tl.program_id(2)
    start, count = tl.load(starts + row), tl.load(counts + row).to(tl.int32)
    steps, keys = tl.arange(0, TILE)[:, None], tl.arange(0, KEY_BLOCK)[None, :]
    values = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)
    cells = states + ((tl.load(slots + row) * HEADS + head) * KEYS + keys) * VALUES + values[:, None]
    state = tl.load(cells, (keys < KEYS) & (values[:, None] < VALUES), 0)  # [value, key]

    first_chunk = tl.load(first_tiles + row) * HEADS + head
    for first in range(0, count, TILE):
        tokens, chunk = start + first + steps, first_chunk + first // TILE * HEADS
        live = (first + steps < count) & (values[None, :] < VALUES)
        value = tl.load(v + tokens * STRIDE + head // SHARING * VALUES + values[None, :], live, 0).T
        source = decayed + (chunk * 2 * TILE + steps) * KEY_BLOCK + keys
        mixing = tl.load(mixings + (chunk * TILE + steps) * TILE + tl.arange(0, TILE)[None, :])
        result = tl.dot(state.to(value.dtype), tl.load(source).T, input_precision=PRECISION)
        result = tl.dot(value, mixing.T, result, input_precision=PRECISION)
        tl.store(out + (tokens * HEADS + head) * VALUES + values[None, :], result.to(value.dtype).T, live)
        state *= tl.load(decays + chunk * KEY_BLOCK + keys)
        state = tl.dot(value, tl.load(source + TILE * KEY_BLOCK), state, input_precision=PRECISION)
    tl.store(cells, state, (keys < KEYS) & (values[:, None] < VALUES))
