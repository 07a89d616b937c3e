"""Latent attention and its indexer in plain XLA. A cache is [page, token, column], with zeros to a whole vector."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from baton_workers.backends.tpu.attention import Softmax, precision_for
from baton_workers.backends.tpu.physical import put
from baton_workers.backends.tpu.tiles import by_tile, tile_counts, tile_slots
from baton_workers.models.batch import PADDING_SLOT, Batch
from baton_workers.models.ops import MOST_SCORES, Selection

_BLOCK_TOKENS = 512  # Of rows, in each turn of attention's loop.
_SCORED_TOKENS = 2048  # The same for the indexer's.


class Walk(NamedTuple):
    """The rows that each token attends to: the first of those in a table's pages."""

    tables: Array  # [table, index]
    owners: Array  # [token]: its table.
    lengths: Array  # [token]; 0 for a token that attends to none this way.


AttendPages = Callable[[Array, Array, Walk, int, float], Array]
"""Takes queries as wide as the cache, the cache, a walk, the width of a latent, and the scale of scores."""


@partial(jax.jit, static_argnames="adjacent")
def rotate(x: Array, rope: Array, batch: Batch, adjacent: bool) -> Array:
    cos, sin = jnp.split(rope[batch.positions][:, None], 2, axis=-1)
    turning, still = jnp.split(x.astype(jnp.float32), [2 * cos.shape[-1]], axis=-1)
    first, second = (turning[..., 0::2], turning[..., 1::2]) if adjacent else jnp.split(turning, 2, axis=-1)
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin, still], -1).astype(x.dtype)


@partial(jax.jit, static_argnames="count")
def index_top_k(
    q: Array, head_weights: Array, keys: Array, cache: Array, batch: Batch, count: int
) -> tuple[Array, Array]:
    """Merges a block of keys after another into the best so far. `top_k` is stable, so earlier ones win ties."""
    layout, cache, page_tokens = batch.layout, _write(keys, cache, batch), cache.shape[1]
    block_pages = min(max(_SCORED_TOKENS // page_tokens, 1), batch.pages.shape[1])
    block_tokens, heads = block_pages * page_tokens, q.shape[1]

    def choose(q: Array, weights: Array, positions: Array, length: Array, pages: Array) -> Array:
        def merge(block: Array, best: tuple[Array, Array]) -> tuple[Array, Array]:
            keys = _block(cache, pages, block, block_pages).view(q.dtype)
            products = jnp.einsum("thd,sd->ths", q, keys, precision=precision_for(q), preferred_element_type="float32")
            scores = (jnp.maximum(products, 0) * weights[..., None]).sum(1)
            at = jnp.broadcast_to(block * block_tokens + jnp.arange(block_tokens), scores.shape)
            scores = jnp.where(at <= positions[:, None], jnp.where(scores == 0, 0, scores), -jnp.inf)  # −0 is 0.
            scores, places = lax.top_k(jnp.concatenate([best[0], scores], axis=1), count)
            return scores, jnp.take_along_axis(jnp.concatenate([best[1], at], axis=1), places, axis=1)

        unfilled = jnp.full((len(q), count), -jnp.inf, jnp.float32), jnp.full((len(q), count), 2**31 - 1, jnp.int32)
        chosen = jnp.sort(lax.fori_loop(0, -(-length // block_tokens), merge, unfilled)[1])
        return jnp.where(chosen <= positions[:, None], chosen, -1)

    q, head_weights, positions = (by_tile(x, layout) for x in (_widen(q, cache), head_weights, batch.positions))
    lengths = jnp.where(tile_counts(layout) > 0, positions[:, 0] + tile_counts(layout), 0)
    tiles = q, head_weights, positions, lengths, batch.pages[tile_slots(layout)]
    return _each(choose, tiles, q.shape[1] * heads * block_tokens).reshape(-1, count), cache


@partial(jax.jit, static_argnames="budget")
def select_pages(chosen: Array, cache: Array, batch: Batch, budget: int) -> Selection:
    page_tokens, tokens = cache.shape[1], jnp.arange(len(chosen))
    indices, current = chosen // page_tokens, batch.positions // page_tokens
    opens = (chosen >= 0) & (indices != current[:, None]) & (jnp.diff(indices, prepend=-1) != 0)
    earlier, places = opens.sum(1), jnp.where(opens, jnp.cumsum(opens, axis=1) - 1, budget)
    listed = jnp.repeat(current[:, None], budget, axis=1).at[tokens[:, None], places].set(indices, mode="drop")
    lengths = jnp.where(earlier < budget, earlier * page_tokens + batch.positions % page_tokens + 1, 0)
    return Selection(chosen, batch.pages[batch.layout.token_slots[:, None], listed], lengths)


def attend_pages(q: Array, cache: Array, walk: Walk, rank: int, scale: float) -> Array:
    block_pages = min(max(_BLOCK_TOKENS // cache.shape[1], 1), walk.tables.shape[1])
    block_tokens = block_pages * cache.shape[1]

    def attend_token(q: Array, owner: Array, length: Array) -> Array:
        pages = walk.tables[owner]

        def extend(block: Array, softmax: Softmax) -> Softmax:
            rows = _block(cache, pages, block, block_pages).view(q.dtype)
            return softmax.extend(q, rows, rows[:, :rank], block * block_tokens, length, length, scale)

        return lax.fori_loop(0, -(-length // block_tokens), extend, Softmax.start((len(q), rank))).result()

    return _each(attend_token, (q, walk.owners, walk.lengths), block_tokens * cache.shape[2]).astype(q.dtype)


@partial(jax.jit, static_argnames=("scale", "by_pages"))
def latent_attend(
    q_latent: Array,
    q_rotary: Array,
    rows: Array,
    cache: Array,
    batch: Batch,
    scale: float,
    selection: Selection | None,
    by_pages: AttendPages,
) -> tuple[Array, Array]:
    layout, cache, rank = batch.layout, _write(rows, cache, batch), q_latent.shape[2]
    q, live = _widen(jnp.concatenate([q_latent, q_rotary], axis=-1), cache), layout.token_slots != PADDING_SLOT
    if selection is None:
        owners = jnp.repeat(layout.tile_rows, len(q) // len(layout.tile_rows))
        walk = Walk(batch.pages[layout.slots], owners, jnp.where(live, batch.positions + 1, 0))
        return by_pages(q, cache, walk, rank, scale), cache

    def attend_token(q: Array, slot: Array, chosen: Array) -> Array:
        length, (indices, offsets) = (chosen >= 0).sum(), jnp.divmod(jnp.maximum(chosen, 0), cache.shape[1])
        rows = cache[batch.pages[slot, indices], offsets].view(q.dtype)
        softmax = Softmax.start((len(q), rank)).extend(q, rows, rows[:, :rank], jnp.int32(0), length, length, scale)
        return softmax.result().astype(q.dtype)

    tokens = q, layout.token_slots, selection.positions
    by_tokens = partial(_each, attend_token, tokens, selection.positions.shape[1] * cache.shape[2])
    if selection.pages is None or selection.lengths is None:
        return by_tokens(), cache
    walk = Walk(selection.pages, jnp.arange(len(q)), jnp.where(live, selection.lengths, 0))
    out, over_budget = by_pages(q, cache, walk, rank, scale), (live & (selection.lengths == 0))[:, None, None]
    return lax.cond(over_budget.any(), lambda: jnp.where(over_budget, by_tokens(), out), lambda: out), cache


def _widen(x: Array, cache: Array) -> Array:
    return jnp.pad(x, [(0, 0)] * (x.ndim - 1) + [(0, cache.shape[2] - x.shape[-1])])


def _write(rows: Array, cache: Array, batch: Batch) -> Array:
    indices, offsets = jnp.divmod(batch.positions, cache.shape[1])
    return put(cache, (batch.pages[batch.layout.token_slots, indices], offsets), _widen(rows, cache).view(cache.dtype))


def _block(cache: Array, pages: Array, block: Array, block_pages: int) -> Array:
    listed = pages.at[block * block_pages + jnp.arange(block_pages)].get(mode="clip")
    return cache[listed].reshape(-1, cache.shape[2])


def _each(function: Callable[..., Array], arguments: tuple[Any, ...], values_each: int) -> Array:
    """Maps over first axes, taking as many at once as the workspace holds."""
    at_once = max(MOST_SCORES // values_each, 1)
    if len(arguments[0]) <= at_once:
        return jax.vmap(function)(*arguments)
    return lax.map(lambda each: function(*each), arguments, batch_size=1 << at_once.bit_length() - 1)
