"""A mixture of experts: pairs of a token and an expert are sorted by expert, and go through grouped products."""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
from jax import Array, lax

from baton_workers.backends.tpu.attention import precision_for
from baton_workers.models.batch import PADDING_SLOT, Layout
from baton_workers.models.ops import ExpertWeights, Routing

Grouped = Callable[[Array, Array, Array], Array]
"""Multiplies runs of rows, of these sizes, each by its own matrix, [expert, out, in]. Later rows give anything."""

_TILE_ROWS = 128


def grouped_product(x: Array, matrices: Array, sizes: Array) -> Array:
    """A tile after another. On a CPU or a GPU, `lax.ragged_dot` would multiply every row by every matrix."""
    rows = min(2 * -(-len(x) // len(matrices)), _TILE_ROWS)  # Most runs then take one tile.
    tiles = -(-sizes // rows)
    ends, starts, padded = jnp.cumsum(tiles), jnp.cumsum(sizes) - sizes, jnp.pad(x, ((0, rows), (0, 0)))

    def multiply(tile: Array, out: Array) -> Array:
        """What it writes past the end of its run, the next tile writes again."""
        expert = (ends <= tile).sum()
        first = starts[expert] + (tile - ends[expert] + tiles[expert]) * rows
        part = lax.dynamic_slice_in_dim(padded, first, rows)
        result = jnp.einsum("ri,oi->ro", part, matrices[expert], precision=precision_for(x))
        return lax.dynamic_update_slice_in_dim(out, result, first, 0)

    return lax.fori_loop(0, ends[-1], multiply, jnp.zeros((len(padded), matrices.shape[1]), x.dtype))[: len(x)]


@partial(jax.jit, static_argnames=("routing", "grouped"))
def moe(
    x: Array,
    shared: Array,
    weights: ExpertWeights,
    routing: Routing,
    layout: Layout,
    grouped: Grouped,
) -> Array:
    logits = jnp.einsum("ti,ei->te", x.astype(jnp.float32), weights.router, precision=lax.Precision.HIGHEST)
    experts, shares = _route(logits[:, : routing.experts], weights.bias, routing)
    live = (layout.token_slots != PADDING_SLOT)[:, None]
    experts = jnp.where(live, experts, routing.experts).ravel()  # Padding sorts last, and is left out.
    order, sizes = jnp.argsort(experts), (experts[:, None] == jnp.arange(routing.experts)).sum(0)

    gate_up, down = (each.reshape(routing.experts, -1, each.shape[1]) for each in (weights.gate_up, weights.down))
    gate, up = jnp.split(grouped(x[order // routing.chosen], gate_up, sizes).astype(jnp.float32), 2, axis=1)
    results = grouped((jax.nn.silu(gate) * up).astype(x.dtype), down, sizes)[jnp.argsort(order)]
    routed = (results.reshape(*shares.shape, -1) * shares[..., None]).sum(1)
    if logits.shape[1] > routing.experts:
        shared *= jax.nn.sigmoid(logits[:, -1:])
    return (shared + jnp.where(live, routed, 0)).astype(x.dtype)


def _route(logits: Array, bias: Array | None, routing: Routing) -> tuple[Array, Array]:
    scores = jax.nn.softmax(logits) if bias is None else jax.nn.sigmoid(logits)
    merits = logits if bias is None else scores + bias
    if routing.chosen_groups < routing.groups:
        grouped = merits.reshape(len(merits), routing.groups, -1)
        _, groups = lax.top_k(lax.top_k(grouped, 2)[0].sum(2), routing.chosen_groups)
        allowed = (groups[..., None] == jnp.arange(routing.groups)).any(1)
        merits = jnp.where(allowed[..., None], grouped, -jnp.inf).reshape(merits.shape)
    _, experts = lax.top_k(merits, routing.chosen)
    shares = jnp.take_along_axis(scores, experts, axis=1)
    if routing.normalises:
        shares /= shares.sum(1, keepdims=True) + 1e-20
    return experts, shares * routing.scale
