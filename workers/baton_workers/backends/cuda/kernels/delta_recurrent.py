"""The gated delta rule a token at a time, in place on the slot pool: decoding, verifying and replaying.

One kernel does all three, so a replay repeats the very arithmetic that was verified. A program holds some value
columns of one head's state in registers, so the state is read once and written at most once.
"""

import triton
import triton.language as tl
from torch import Tensor

from baton_workers.backends.cuda.kernels.common import Pointer, block_for, blocks_in, delta_gates, inverse_length
from baton_workers.models.batch import Batch, Layout
from baton_workers.models.ops import DeltaInputs

_COLUMNS, _WARPS = 16, 1  # With one warp, the sums over keys need no shared memory.


def recur(
    inputs: DeltaInputs,
    states: Tensor,
    batch: Batch,
    *,
    advance: bool,
    steps: Tensor | None = None,
    out: Tensor | None = None,
    saved: Tensor | None = None,
) -> None:
    """Runs each row's first `steps` tokens (all, unless given), and fills whichever of `out` and `saved` is given."""
    layout, (_, heads, keys, values) = batch.layout, states.shape
    columns = min(_COLUMNS, block_for(values))
    _recur[blocks_in(values, columns), heads, len(layout.slots)](
        *inputs, states, out, saved, batch.mask,
        layout.slots, layout.starts, layout.counts, layout.counts if steps is None else steps,
        inputs.q.stride(0), inputs.a.stride(0), heads, heads // inputs.k.shape[1], keys, values,
        block_for(keys), columns, advance, num_warps=_WARPS,
    )  # fmt: skip


@triton.jit
def _recur(
    q: Pointer, k: Pointer, v: Pointer, a: Pointer, b: Pointer, a_log: Pointer, dt_bias: Pointer,
    states: Pointer, out: Pointer, saved: Pointer, mask: Pointer,
    slots: Pointer, starts: Pointer, counts: Pointer, steps: Pointer,
    QKV_STRIDE: tl.constexpr, GATE_STRIDE: tl.constexpr, HEADS: tl.constexpr, SHARING: tl.constexpr,
    KEYS: tl.constexpr, VALUES: tl.constexpr, KEY_BLOCK: tl.constexpr, COLUMNS: tl.constexpr, ADVANCE: tl.constexpr,
) -> None:  # fmt: skip
    head, row = tl.program_id(1), tl.program_id(2)
    slot, start, taken = tl.load(slots + row), tl.load(starts + row), tl.load(steps + row)
    if (taken <= 0) | (taken > tl.load(counts + row)):
        return
    keys, values = tl.arange(0, KEY_BLOCK), tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)
    cells = (head * KEYS + keys[:, None]) * VALUES + values[None, :]
    cell_live = (keys[:, None] < KEYS) & (values[None, :] < VALUES)
    state = tl.load(states + slot * HEADS * KEYS * VALUES + cells, cell_live, 0)
    head_a_log, head_dt_bias = tl.load(a_log + head), tl.load(dt_bias + head)

    for step in range(taken.to(tl.int32)):
        token = start + step
        live = True if mask is None else tl.load(mask + token)
        key_at, gate_at = token * QKV_STRIDE + head // SHARING * KEYS + keys, token * GATE_STRIDE + head
        key = tl.where(live, tl.load(k + key_at, keys < KEYS, 0).to(tl.float32), 0)
        value = tl.load(v + token * QKV_STRIDE + head * VALUES + values, values < VALUES, 0).to(tl.float32)
        value = tl.where(live, value, 0)
        if out is not None:
            query = tl.where(live, tl.load(q + key_at, keys < KEYS, 0).to(tl.float32), 0)
        log_decay, beta = delta_gates(tl.load(a + gate_at), tl.load(b + gate_at), head_a_log, head_dt_bias, live)

        # The unit key and query are never formed: their lengths scale the much shorter results instead.
        decay, key_scale = tl.exp(log_decay), inverse_length(key, None)
        recalled = tl.sum(state * key[:, None], 0) * (decay * key_scale)
        state = state * decay + key[:, None] * ((value - recalled) * (beta * key_scale))[None, :]
        if out is not None:
            result = tl.sum(state * query[:, None], 0) * (inverse_length(query, None) * KEYS**-0.5)
            tl.store(out + (token * HEADS + head) * VALUES + values, result, values < VALUES)
        if saved is not None:
            tl.store(saved + token * HEADS * KEYS * VALUES + cells, state, cell_live)
    if ADVANCE:
        tl.store(states + slot * HEADS * KEYS * VALUES + cells, state, cell_live)


def accept_state(saved: Tensor, states: Tensor, layout: Layout, kept: Tensor) -> None:
    size, block = states.stride(0), 2048
    _accept_state[blocks_in(size, block), len(kept)](
        saved, states, layout.slots, layout.starts, layout.counts, kept, size, block
    )


@triton.jit
def _accept_state(
    saved: Pointer, states: Pointer, slots: Pointer, starts: Pointer, counts: Pointer, kept: Pointer,
    SIZE: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    row, cells = tl.program_id(1), tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    taken = tl.load(kept + row)
    if (taken > 0) & (taken <= tl.load(counts + row)):
        state = tl.load(saved + (tl.load(starts + row) + taken - 1) * SIZE + cells, cells < SIZE)
        tl.store(states + tl.load(slots + row) * SIZE + cells, state, cells < SIZE)
