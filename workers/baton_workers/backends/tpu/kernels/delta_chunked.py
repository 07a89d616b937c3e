"""The gated delta rule for prompts, a tile at a time on the MXU."""

from functools import partial

import jax
from jax import Array

from baton_workers.backends.tpu.delta_rule import Chunk, Terms, packed
from baton_workers.backends.tpu.kernels.tile_scan import scan_tiles
from baton_workers.models.batch import Batch
from baton_workers.models.ops import DeltaInputs


@partial(jax.jit, static_argnames="interpret")
def chunked(inputs: DeltaInputs, states: Array, batch: Batch, *, interpret: bool) -> tuple[Array, Array]:
    terms = Terms.of(inputs, batch)
    operands = *terms[:3], terms.log_decay[:, :, None], terms.beta[:, :, None]
    out, states = scan_tiles("delta_chunked", _advance, operands, states, batch.layout, interpret)
    return packed(out, inputs.v), states


def _advance(q: Array, k: Array, v: Array, log_decay: Array, beta: Array, state: Array) -> tuple[Array, Array]:
    return Chunk.of(q, k, v, log_decay, beta).run(state)
