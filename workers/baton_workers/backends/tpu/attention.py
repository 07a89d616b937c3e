"""Paged attention: the arithmetic that the Pallas kernel runs too, and the plain XLA operator.

A cache is [page, token, column]. Its columns are every head's key and then every head's value, so that a page is one
dense matrix whatever the number of heads.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from baton_workers.backends.tpu.tiles import by_tile, tile_counts, tile_slots
from baton_workers.models.batch import Batch

_BLOCK_TOKENS = 512  # Of keys, in each turn of the loop. A GPU asks the host before every turn.
_TILES_AT_ONCE = 8  # These turn together, until the longest is done.
_HIDDEN = -1e30  # Finite, so that a query that sees nothing yields no NaN.


def precision_for(x: Array) -> lax.Precision:
    return lax.Precision.HIGHEST if x.dtype == jnp.float32 else lax.Precision.DEFAULT


class Softmax(NamedTuple):
    """One key-value head's attention over the keys so far, [query, ...], in float32."""

    peak: Array
    mass: Array
    total: Array

    @classmethod
    def start(cls, shape: tuple[int, ...]) -> "Softmax":
        column = (*shape[:-1], 1)
        return cls(jnp.full(column, _HIDDEN, jnp.float32), jnp.zeros(column), jnp.zeros(shape))

    def extend(
        self,
        q: Array,
        keys: Array,
        values: Array,
        first: Array,
        position: Array,
        length: Array,
        scale: float | None = None,
    ) -> "Softmax":
        """Keys begin at `first`, and queries are at `position`, [query, 1]. Nothing is written from `length` on."""
        options = {"precision": precision_for(q), "preferred_element_type": jnp.float32}
        scores = lax.dot_general(q, keys, (((1,), (1,)), ((), ())), **options) * (scale or q.shape[1] ** -0.5)
        at = first + lax.broadcasted_iota(jnp.int32, scores.shape, 1)
        scores = jnp.where((at <= position) & (at < length), scores, _HIDDEN)
        # A weight of zero would not silence a NaN that an earlier owner left in the page.
        values = jnp.where(first + lax.broadcasted_iota(jnp.int32, values.shape, 0) < length, values, 0)
        peak = jnp.maximum(self.peak, scores.max(1, keepdims=True))
        weights, fading = jnp.exp(scores - peak), jnp.exp(self.peak - peak)
        total = fading * self.total + lax.dot(weights.astype(values.dtype), values, **options)
        return Softmax(peak, fading * self.mass + weights.sum(1, keepdims=True), total)

    def result(self) -> Array:
        return self.total / jnp.maximum(self.mass, 1)  # The mass is at least 1, but for a tile of padding.


class QueryTiles(NamedTuple):
    q: Array  # [tile, key-value head, query, dim]. A query is a token and one of the heads that share its keys.
    positions: Array  # [tile, query, 1]
    lengths: Array  # [tile]: how many keys its last token sees; 0 for padding.
    pages: Array  # [tile, index]

    @classmethod
    def of(cls, q: Array, cache: Array, batch: Batch) -> "QueryTiles":
        layout, (_, heads, dim) = batch.layout, q.shape
        positions, counts, kv_heads = by_tile(batch.positions, layout), tile_counts(layout), cache.shape[2] // (2 * dim)
        q = q.reshape(*positions.shape, kv_heads, -1, dim).swapaxes(1, 2).reshape(len(counts), kv_heads, -1, dim)
        lengths = jnp.where(counts > 0, positions[:, 0] + counts, 0)
        positions = jnp.repeat(positions, heads // kv_heads, axis=1)[..., None]
        return cls(q, positions, lengths, batch.pages[tile_slots(layout)])


def packed(out: Array, q: Array, gate: Array | None) -> Array:
    """Results in the shape of `QueryTiles.q`, as the model wants them."""
    tiles, kv_heads, _, dim = out.shape
    out = out.reshape(tiles, kv_heads, len(q) // tiles, -1, dim).swapaxes(1, 2).reshape(q.shape)
    return (out if gate is None else out * jax.nn.sigmoid(gate.astype(jnp.float32))).astype(q.dtype)


@jax.jit
def attend(q: Array, gate: Array | None, cache: Array, batch: Batch) -> Array:
    page_tokens = cache.shape[1]
    block_pages = min(max(_BLOCK_TOKENS // page_tokens, 1), batch.pages.shape[1])
    block_tokens = block_pages * page_tokens

    def attend_tile(tile: QueryTiles) -> Array:
        kv_heads, _, dim = tile.q.shape

        def extend(block: Array, softmax: Softmax) -> Softmax:
            pages = tile.pages.at[block * block_pages + jnp.arange(block_pages)].get(mode="clip")
            keys, values = cache[pages].view(q.dtype).reshape(block_tokens, 2, kv_heads, dim).swapaxes(0, 1)
            each_head = jax.vmap(Softmax.extend, (0, 0, 1, 1, None, None, None))
            return each_head(softmax, tile.q, keys, values, block * block_tokens, tile.positions, tile.lengths)

        return lax.fori_loop(0, -(-tile.lengths // block_tokens), extend, Softmax.start(tile.q.shape)).result()

    tiles = QueryTiles.of(q, cache, batch)
    if len(tiles.q) <= _TILES_AT_ONCE:
        return packed(jax.vmap(attend_tile)(tiles), q, gate)
    return packed(lax.map(attend_tile, tiles, batch_size=_TILES_AT_ONCE), q, gate)
