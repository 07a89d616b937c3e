"""Carries each request's recurrent state through its tiles, whatever the recurrence.

A row's tiles are consecutive grid steps with the same state block. So its state is fetched once, stays in VMEM from
tile to tile, and is written back once.
"""

from collections.abc import Callable, Sequence
from functools import partial

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from baton_workers.backends.tpu.kernels.common import Ref, call_options, largest_divisor
from baton_workers.backends.tpu.tiles import tile_counts, tile_slots
from baton_workers.models.batch import Layout

Advance = Callable[..., tuple[Array, Array]]
"""From one tile's terms and the state before it, [head, ...], to its outputs and the state after it."""

_HEADS_AT_ONCE = 4  # One head's products each wait for the last; those of several keep the MXU fed.
_STATE_BYTES = 1 << 19  # At once. VMEM holds several copies.


def scan_tiles(
    name: str,
    advance: Advance,
    terms: Sequence[Array],
    states: Array,
    layout: Layout,
    interpret: bool,
    writes: bool = True,
) -> tuple[Array, Array]:
    """Terms and outputs are [tile, head, token, ...]. Unless it `writes`, the pool stays as it is."""
    (tiles, heads, tokens, _), matrix = terms[0].shape, states.shape[2:]
    group = largest_divisor(heads, min(_HEADS_AT_ONCE, _STATE_BYTES // (4 * matrix[0] * matrix[1])))
    out = jax.ShapeDtypeStruct((tiles, heads, tokens, matrix[1]), jnp.float32)

    def tile_block(x: Array | jax.ShapeDtypeStruct) -> pl.BlockSpec:
        return pl.BlockSpec((None, group, *x.shape[2:]), lambda head, tile, *_: (tile, head, 0, 0))

    state_block = pl.BlockSpec((None, group, *matrix), lambda head, tile, slots, *_: (slots[tile], head, 0, 0))
    results = pl.pallas_call(
        partial(_kernel, advance),
        out_shape=[out, jax.ShapeDtypeStruct(states.shape, states.dtype)] if writes else [out],
        grid_spec=pltpu.PrefetchScalarGridSpec(
            num_scalar_prefetch=3,
            grid=(heads // group, tiles),
            in_specs=[state_block, *map(tile_block, terms)],
            out_specs=[tile_block(out), state_block] if writes else [tile_block(out)],
            scratch_shapes=[] if writes else [pltpu.VMEM((group, *matrix), states.dtype)],
        ),
        input_output_aliases={3: 1} if writes else {},
        name=name,
        **call_options(interpret, "parallel", "arbitrary"),
    )(tile_slots(layout), layout.tile_offsets, tile_counts(layout), states, *terms)
    return results[0], results[1] if writes else states


def _kernel(advance: Advance, slots: Ref, offsets: Ref, counts: Ref, initial: Ref, *blocks: Ref) -> None:
    *terms, out, state = blocks
    tile = pl.program_id(1)
    live = counts[tile] > 0

    @pl.when(offsets[tile] == 0)
    def _() -> None:
        state[...] = initial[...]

    @pl.when(live)
    def _() -> None:
        out[...], state[...] = advance(*(term[...] for term in terms), state[...])

    @pl.when(~live)
    def _() -> None:
        out[...] = jnp.zeros(out.shape, out.dtype)
