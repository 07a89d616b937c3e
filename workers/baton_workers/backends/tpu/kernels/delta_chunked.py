"""The gated delta rule for prompts, a tile at a time on the MXU.

A row's tiles are consecutive grid steps with the same state block. So its state is fetched once, stays in VMEM from
chunk to chunk, and is written back once.
"""

from functools import partial

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from baton_workers.backends.tpu.delta_rule import Chunk, Terms, packed
from baton_workers.backends.tpu.kernels.common import Ref, call_options, largest_divisor
from baton_workers.backends.tpu.tiles import tile_counts, tile_slots
from baton_workers.models.batch import Batch
from baton_workers.models.ops import DeltaInputs

_HEADS_AT_ONCE = 4  # One head's products each wait for the last; those of several keep the MXU fed.


@partial(jax.jit, static_argnames="interpret")
def chunked(inputs: DeltaInputs, states: Array, batch: Batch, *, interpret: bool) -> tuple[Array, Array]:
    layout, terms = batch.layout, Terms.of(inputs, batch)
    operands = *terms[:3], terms.log_decay[:, :, None], terms.beta[:, :, None]
    tiles, heads = terms.v.shape[:2]
    group = largest_divisor(heads, _HEADS_AT_ONCE)

    def tile_block(x: Array) -> pl.BlockSpec:
        return pl.BlockSpec((None, group, *x.shape[2:]), lambda head, tile, *_: (tile, head, 0, 0))

    state_block = pl.BlockSpec(
        (None, group, *states.shape[2:]), lambda head, tile, slots, *_: (slots[tile], head, 0, 0)
    )
    out, states = pl.pallas_call(
        _kernel,
        out_shape=[jax.ShapeDtypeStruct(x.shape, x.dtype) for x in (terms.v, states)],
        grid_spec=pltpu.PrefetchScalarGridSpec(
            num_scalar_prefetch=3,
            grid=(heads // group, tiles),
            in_specs=[state_block, *map(tile_block, operands)],
            out_specs=[tile_block(terms.v), state_block],
        ),
        input_output_aliases={3: 1},
        name="delta_chunked",
        **call_options(interpret, "parallel", "arbitrary"),
    )(tile_slots(layout), layout.tile_offsets, tile_counts(layout), states, *operands)
    return packed(out, inputs.v), states


def _kernel(slots: Ref, offsets: Ref, counts: Ref, initial: Ref, *blocks: Ref) -> None:
    *terms, out, state = blocks
    tile = pl.program_id(1)
    live = counts[tile] > 0

    @pl.when(offsets[tile] == 0)
    def _() -> None:
        state[...] = initial[...]

    @pl.when(live)
    def _() -> None:
        out[...], state[...] = Chunk.of(*(term[...] for term in terms)).run(state[...])

    @pl.when(~live)
    def _() -> None:
        out[...] = jnp.zeros(out.shape, out.dtype)
