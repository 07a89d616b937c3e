"""Gated linear attention: prompts on the MXU, and the few tokens of any other step on the vector unit."""

from functools import partial

import jax
from jax import Array

from baton_workers.backends.tpu.gla import chunk, packed, stepwise, terms_of
from baton_workers.backends.tpu.kernels.tile_scan import scan_tiles
from baton_workers.models.batch import Batch, Phase
from baton_workers.models.ops import GlaInputs, GlaRule


@partial(jax.jit, static_argnames=("rule", "interpret"))
def gla(
    inputs: GlaInputs, rule: GlaRule, states: Array, batch: Batch, kept: Array | None, *, interpret: bool
) -> tuple[Array, Array]:
    """With `kept`, it replays that many tokens of each verified row."""
    layout, terms = batch.layout, terms_of(inputs, rule, batch, kept)
    name, advance = ("gla_chunked", chunk) if layout.phase is Phase.PREFILL else ("gla_recurrent", stepwise)
    writes = kept is not None or layout.phase is not Phase.VERIFY
    out, states = scan_tiles(name, advance, terms, states, layout, interpret, writes)
    return packed(out, inputs), states
