"""The gated delta rule for packed prompts, in chunks of one tile.

With γ the running sum of log-decays in a chunk that starts from S, and D[i,j] = exp(γi − γj) for j ≤ i:

    U = (I + strictly_lower(β K Kᵀ ∘ D))⁻¹ β (V − exp(γ) K S)
    O = exp(γ) Q S + (Q Kᵀ ∘ D) U
    S ← exp(γ_last) S + (exp(γ_last − γ) K)ᵀ U

`_prepare` computes all that does not depend on S, for every chunk at once. `_scan` then carries S through a request's
chunks in registers, so no intermediate state is ever stored. Q and K enter products raw, and their lengths scale the
results: that rounds less than normalising them first.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from baton_workers.backends.cuda.kernels.common import (
    MULTIPROCESSORS,
    TILE,
    Pointer,
    block_for,
    blocks_in,
    delta_gates,
    dot_precision,
    inverse_length,
)
from baton_workers.models.batch import TILE_TOKENS, Layout
from baton_workers.models.ops import DeltaInputs


def chunked(inputs: DeltaInputs, states: Tensor, layout: Layout) -> Tensor:
    q, k, v = inputs[:3]
    tiles, (_, heads, keys, values) = len(layout.tile_rows), states.shape
    # The solve for U stays in float32. Where keys repeat its entries must cancel, and in bfloat16 that errs by 6%.
    solves = states.new_empty(tiles, heads, TILE_TOKENS, TILE_TOKENS)
    mixings = v.new_empty(solves.shape)  # Q Kᵀ ∘ D
    factors = states.new_empty(tiles, heads, 4, TILE_TOKENS)  # Of K S, of Q S, of U in the new S, and of the old S.
    out = v.new_empty(v.shape)
    shape = q.stride(0), heads, heads // k.shape[1], keys, block_for(keys, 16), dot_precision(v.dtype)
    if v.dtype == torch.float32 or keys > 128:  # These tiles take twice the room.
        columns, warps, stages = 16, 8, 1
    else:  # Wide programs read Q and K fewer times, but a few requests need narrow ones to fill the device.
        columns, warps, stages = 64 if len(layout.slots) * heads * values >= 64 * MULTIPROCESSORS else 32, 4, 2
    columns = min(columns, block_for(values, 16))

    _prepare[heads, tiles](
        q, k, *inputs[3:], solves, mixings, factors,
        layout.starts, layout.counts, layout.tile_rows, layout.tile_offsets,
        inputs.a.stride(0), *shape, num_warps=warps,
    )  # fmt: skip
    _scan[blocks_in(values, columns), heads, len(layout.slots)](
        q, k, v, solves, mixings, factors, states, out,
        layout.slots, layout.starts, layout.counts, layout.first_tiles,
        values, columns, *shape, num_warps=warps, num_stages=stages,
    )  # fmt: skip
    return out


@triton.jit
def _prepare(
    q: Pointer, k: Pointer, a: Pointer, b: Pointer, a_log: Pointer, dt_bias: Pointer,
    solves: Pointer, mixings: Pointer, factors: Pointer,
    starts: Pointer, counts: Pointer, tile_rows: Pointer, tile_offsets: Pointer,
    GATE_STRIDE: tl.constexpr, QKV_STRIDE: tl.constexpr, HEADS: tl.constexpr, SHARING: tl.constexpr,
    KEYS: tl.constexpr, KEY_BLOCK: tl.constexpr, PRECISION: tl.constexpr,
) -> None:  # fmt: skip
    head, tile = tl.program_id(0), tl.program_id(1).to(tl.int64)
    row, first = tl.load(tile_rows + tile), tl.load(tile_offsets + tile)
    steps, keys = tl.arange(0, TILE), tl.arange(0, KEY_BLOCK)[None, :]
    tokens, live = tl.load(starts + row) + first + steps, first + steps < tl.load(counts + row)

    key_at = tokens[:, None] * QKV_STRIDE + head // SHARING * KEYS + keys
    key = tl.load(k + key_at, live[:, None] & (keys < KEYS), 0)
    query = tl.load(q + key_at, live[:, None] & (keys < KEYS), 0)
    gate_at = tokens * GATE_STRIDE + head
    log_decay, beta = delta_gates(
        tl.load(a + gate_at, live, 0),
        tl.load(b + gate_at, live, 0),
        tl.load(a_log + head),
        tl.load(dt_bias + head),
        live,
    )
    key_scale, query_scale = inverse_length(key, 1), inverse_length(query, 1) * KEYS**-0.5
    total, last = tl.cumsum(log_decay, 0), tl.sum(log_decay)

    factors += (tile * HEADS + head) * 4 * TILE + steps
    tl.store(factors, tl.exp(total) * key_scale)
    tl.store(factors + TILE, tl.exp(total) * query_scale)
    tl.store(factors + 2 * TILE, tl.exp(tl.minimum(last - total, 0)) * key_scale)
    tl.store(factors + 3 * TILE, tl.exp(last))

    i, j = steps[:, None], steps[None, :]
    square = (tile * HEADS + head) * TILE * TILE + i * TILE + j
    decay = tl.exp(tl.where(i >= j, total[:, None] - total[None, :], -float("inf"))) * key_scale[None, :]
    tl.store(mixings + square, tl.dot(query, key.T, input_precision=PRECISION) * decay * query_scale[:, None])
    lower = tl.where(i > j, tl.dot(key, key.T, input_precision=PRECISION) * decay * (beta * key_scale)[:, None], 0)

    # Block forward substitution. Each round joins pairs of inverted diagonal blocks into blocks of twice the size.
    # No entry exceeds 1, so float16 holds them as exactly as TF32 would, at twice the speed.
    operand: tl.constexpr = tl.float32 if PRECISION == "ieee" else tl.float16
    inverse = tl.where(i == j, 1.0, tl.where((i ^ j) == 1, -lower, 0)).to(operand)
    lower = lower.to(operand)
    size = 2
    while size < TILE:
        joining = tl.where(((i ^ j) >= size) & ((i ^ j) < 2 * size), lower, 0)
        joining = tl.dot(inverse, joining, input_precision=PRECISION).to(operand)
        inverse -= tl.dot(joining, inverse, input_precision=PRECISION).to(operand)
        size *= 2
    tl.store(solves + square, (inverse * beta[None, :]).to(operand))  # Rounded here, as TF32 would only cut it short.


@triton.jit
def _scan(
    q: Pointer, k: Pointer, v: Pointer, solves: Pointer, mixings: Pointer, factors: Pointer,
    states: Pointer, out: Pointer, slots: Pointer, starts: Pointer, counts: Pointer, first_tiles: Pointer,
    VALUES: tl.constexpr, COLUMNS: tl.constexpr, QKV_STRIDE: tl.constexpr, HEADS: tl.constexpr, SHARING: tl.constexpr,
    KEYS: tl.constexpr, KEY_BLOCK: tl.constexpr, PRECISION: tl.constexpr,
) -> None:  # fmt: skip
    """Works on transposes, so that what changes from chunk to chunk is always a left operand and stays in registers."""
    head, row = tl.program_id(1), tl.program_id(2)
    start, count = tl.load(starts + row), tl.load(counts + row).to(tl.int32)
    steps, keys = tl.arange(0, TILE), tl.arange(0, KEY_BLOCK)[None, :]
    values = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)
    cells = states + ((tl.load(slots + row) * HEADS + head) * KEYS + keys) * VALUES + values[:, None]
    cell_live = (keys < KEYS) & (values[:, None] < VALUES)
    state = tl.load(cells, cell_live, 0)  # [value, key]

    key_at = steps[:, None] * QKV_STRIDE + head // SHARING * KEYS + keys
    value_at, square = head * VALUES + values[None, :], steps[:, None] * TILE + steps[None, :]
    first_chunk = tl.load(first_tiles + row) * HEADS + head
    dtype: tl.constexpr = v.dtype.element_ty
    for first in range(0, count, TILE):
        token, chunk = start + first, first_chunk + first // TILE * HEADS
        live = first + steps[:, None] < count
        key = tl.load(k + token * QKV_STRIDE + key_at, live & (keys < KEYS), 0)
        query = tl.load(q + token * QKV_STRIDE + key_at, live & (keys < KEYS), 0)
        value_live = live & (values[None, :] < VALUES)
        value = tl.load(v + token * QKV_STRIDE + steps[:, None] * QKV_STRIDE + value_at, value_live, 0)
        solve = tl.load(solves + chunk * TILE * TILE + square)
        mixing = tl.load(mixings + chunk * TILE * TILE + square)
        factor = factors + chunk * 4 * TILE + steps[None, :]

        rounded = state.to(dtype)
        recalled = tl.dot(rounded, key.T, input_precision=PRECISION) * tl.load(factor)
        result = tl.dot(rounded, query.T, input_precision=PRECISION) * tl.load(factor + TILE)
        updates = tl.dot(value.T.to(tl.float32) - recalled, solve.T, input_precision=PRECISION)
        state *= tl.load(factors + (chunk * 4 + 3) * TILE)
        state = tl.dot((updates * tl.load(factor + 2 * TILE)).to(dtype), key, state, input_precision=PRECISION)
        result = tl.dot(updates.to(dtype), mixing.T, result, input_precision=PRECISION)
        tl.store(
            out + token * HEADS * VALUES + steps[:, None] * HEADS * VALUES + value_at, result.to(dtype).T, value_live
        )
    tl.store(cells, state, cell_live)
