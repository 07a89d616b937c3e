"""The gated delta rule a token at a time: decode, verify, replay, and accepting a saved state.

A token makes too few rows for the MXU, and the time goes to moving states. So these multiply on the vector unit, in
exact float32, and move each state at most once each way.
"""

from functools import partial
from typing import Literal

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from baton_workers.backends.tpu.delta_rule import Terms, packed, step
from baton_workers.backends.tpu.kernels.common import Ref, call_options, largest_divisor
from baton_workers.backends.tpu.tiles import valid_kept
from baton_workers.models.batch import PADDING_SLOT, Batch, Layout
from baton_workers.models.ops import DeltaInputs

Result = Literal["out", "state", "saved"]

_BLOCK_BYTES = 1 << 19  # Of states in a grid step: enough for a copy at full speed, and a small part of VMEM.
_SAVED_BYTES = 1 << 21


@partial(jax.jit, static_argnames=("results", "interpret"))
def recur(
    inputs: DeltaInputs,
    states: Array,
    batch: Batch,
    kept: Array | None,
    *,
    results: tuple[Result, ...],
    interpret: bool,
) -> list[Array]:
    """Any of the outputs, the pool advanced past all or `kept` tokens a row, and the state after each token."""
    terms = Terms.of(inputs, batch, kept)
    rows, heads, tokens, _ = terms.v.shape
    # As rows of the state's width: the vector unit spreads a value along one axis at a time.
    gates = (jnp.broadcast_to(gate[..., None], terms.v.shape) for gate in (jnp.exp(terms.log_decay), terms.beta))
    operands = *terms[:3], *gates
    matrix, group = states.shape[2:], _heads_at_once(states, tokens if "saved" in results else 1)

    def row_block(x: Array) -> pl.BlockSpec:
        return pl.BlockSpec((None, group, *x.shape[2:]), lambda head, row, slots: (row, head, 0, 0))

    state_block = pl.BlockSpec((None, group, *matrix), lambda head, row, slots: (slots[row], head, 0, 0))
    saved_block = pl.BlockSpec((tokens, group, *matrix), lambda head, row, slots: (row, head, 0, 0))
    shapes = {"out": terms.v.shape, "state": states.shape, "saved": (rows * tokens, heads, *matrix)}
    blocks = {"out": row_block(terms.v), "state": state_block, "saved": saved_block}
    arrays = pl.pallas_call(
        partial(_recur, results),
        out_shape=[jax.ShapeDtypeStruct(shapes[name], jnp.float32) for name in results],
        grid_spec=pltpu.PrefetchScalarGridSpec(
            num_scalar_prefetch=1,
            grid=(heads // group, rows),
            in_specs=[state_block, *map(row_block, operands)],
            out_specs=[blocks[name] for name in results],
        ),
        input_output_aliases={1: results.index("state")} if "state" in results else {},
        name="delta_recurrent",
        **call_options(interpret, "parallel", "arbitrary"),
    )(batch.layout.slots, states, *operands)
    return [packed(array, inputs.v) if name == "out" else array for name, array in zip(results, arrays, strict=True)]


@partial(jax.jit, static_argnames="interpret")
def accept_state(saved: Array, states: Array, layout: Layout, kept: Array, *, interpret: bool) -> Array:
    """Copies from HBM to HBM, every row at once."""
    kept = valid_kept(layout, kept)
    anywhere = pl.BlockSpec(memory_space=pl.ANY)
    return pl.pallas_call(
        _accept,
        out_shape=jax.ShapeDtypeStruct(states.shape, states.dtype),
        grid_spec=pltpu.PrefetchScalarGridSpec(
            num_scalar_prefetch=2,
            grid=(1,),
            in_specs=[anywhere, anywhere],
            out_specs=anywhere,
            scratch_shapes=[pltpu.SemaphoreType.DMA(())],
        ),
        input_output_aliases={3: 0},
        name="delta_accept",
        **call_options(interpret, "arbitrary"),
    )(jnp.where(kept > 0, layout.slots, PADDING_SLOT), layout.starts + kept - 1, saved, states)


def _heads_at_once(states: Array, saved_each: int) -> int:
    _, heads, keys, values = states.shape
    head_bytes = 4 * keys * max(values, 128)  # VMEM pads a row to 128 lanes.
    return largest_divisor(heads, min(_BLOCK_BYTES, _SAVED_BYTES // saved_each) // head_bytes)


def _recur(results: tuple[Result, ...], slots: Ref, initial: Ref, *blocks: Ref) -> None:
    q, k, v, decay, beta = (block[...] for block in blocks[:5])
    targets = dict(zip(results, blocks[5:], strict=True))
    q, k, state = q.swapaxes(1, 2), k.swapaxes(1, 2), initial[...]
    for token in range(v.shape[1]):
        at = slice(token, token + 1)
        out, state = step(q[:, :, at], k[:, :, at], v[:, at], decay[:, at], beta[:, at], state)
        if "out" in targets:
            targets["out"][:, at, :] = out
        if "saved" in targets:
            targets["saved"][token] = state
    if "state" in targets:
        targets["state"][...] = state


def _accept(slots: Ref, sources: Ref, saved: Ref, _: Ref, states: Ref, arrived: Ref) -> None:
    def each_row(action: str, row: Array) -> None:
        @pl.when(slots[row] != PADDING_SLOT)
        def _() -> None:
            getattr(pltpu.make_async_copy(saved.at[sources[row]], states.at[slots[row]], arrived), action)()

    pl.loop(0, slots.shape[0])(partial(each_row, "start"))
    pl.loop(0, slots.shape[0])(partial(each_row, "wait"))
