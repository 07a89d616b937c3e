"""Gated linear attention in float32: its arithmetic, which the Pallas kernel runs too, and its plain XLA operators.

`backends/reference/gla.py` states both forms. The arithmetic here keeps to what Pallas can lower for a TPU.
"""

from functools import partial

import jax
import jax.numpy as jnp
from jax import Array, lax

from baton_workers.backends.tpu.delta_rule import live_by_head, product
from baton_workers.backends.tpu.physical import put, take_rows
from baton_workers.models.batch import Batch, Phase
from baton_workers.models.ops import MOST_FORGOTTEN, GlaInputs, GlaRule


def terms_of(
    inputs: GlaInputs, rule: GlaRule, batch: Batch, kept: Array | None = None
) -> tuple[Array, Array, Array, Array]:
    """q, k, v and log-decay, [tile, head, token, ...]. All zero for a token that must leave the state alone."""
    q, v, forget = (x.astype(jnp.float32) for x in (inputs.q, inputs.v, inputs.forget))
    if inputs.k is None:
        q, k = jax.nn.silu(q), jax.nn.sigmoid(-forget) * (1 if inputs.lower_bound is None else 1 - inputs.lower_bound)
        log_decay = jnp.log1p(-jnp.minimum(k, MOST_FORGOTTEN))
    else:
        k = inputs.k.astype(jnp.float32)
        log_decay = jnp.maximum(jax.nn.log_sigmoid(forget) / rule.softness, rule.min_log_decay)
    shared = (jnp.repeat(x, q.shape[1] // k.shape[1], axis=1) for x in (k, v, log_decay))
    q, k, v, log_decay = live_by_head([q * rule.scale, *shared], batch, kept)
    return q, k, v, log_decay


def packed(out: Array, inputs: GlaInputs) -> Array:
    return out.swapaxes(1, 2).reshape(*inputs.q.shape[:2], -1).astype(inputs.v.dtype)


def stepwise(q: Array, k: Array, v: Array, log_decay: Array, state: Array) -> tuple[Array, Array]:
    """One tile's outputs and the state after it, [head, ...]. Unrolled, as there are only a few tokens."""
    q, k, decay = (x.swapaxes(1, 2) for x in (q, k, jnp.exp(log_decay)))
    out, tokens = jnp.zeros_like(v), lax.broadcasted_iota(jnp.int32, v.shape, 1)
    for token in range(v.shape[1]):
        at = slice(token, token + 1)
        state = state * decay[:, :, at] + k[:, :, at] * v[:, at]
        out = jnp.where(tokens == token, (q[:, :, at] * state).sum(1, keepdims=True), out)
    return out, state


def chunk(q: Array, k: Array, v: Array, log_decay: Array, state: Array) -> tuple[Array, Array]:
    """The same by matrix products, with no factor above 1, so that no decay is too strong.

    In a block of tokens, the second half's queries and the first half's keys are both decayed to the block's middle.
    Their product is one corner of the mixing matrix, and blocks of every size make up the whole of it.
    """
    heads, size, _ = k.shape
    i, j = (lax.broadcasted_iota(jnp.int32, (heads, size, size), axis) for axis in (1, 2))

    def decay_over(spans: Array) -> Array:
        return jnp.exp(product("hij,hjk->hik", jnp.where(spans, 1.0, 0.0), log_decay))

    def add_corners(level: Array, mixing: Array) -> Array:
        second_half, apart = (i >> level) & 1 == 1, (i ^ j) >> level
        decay = decay_over((apart == 0) & ((second_half & (j <= i)) | (~second_half & (j > i))))
        return jnp.where((apart == 1) & second_half, product("hik,hjk->hij", q * decay, k * decay), mixing)

    diagonal = jnp.where(i == j, (q * k).sum(2, keepdims=True), 0)
    mixing = lax.fori_loop(0, (size - 1).bit_length(), add_corners, diagonal)
    out = product("hik,hkv->hiv", q * decay_over(j <= i), state) + product("hij,hjv->hiv", mixing, v)
    added = product("hki,hiv->hkv", (k * decay_over(j > i)).swapaxes(1, 2), v)
    return out, jnp.exp(log_decay.swapaxes(1, 2).sum(2, keepdims=True)) * state + added


@partial(jax.jit, static_argnames="rule")
def gla(inputs: GlaInputs, rule: GlaRule, states: Array, batch: Batch) -> tuple[Array, Array]:
    layout, terms = batch.layout, terms_of(inputs, rule, batch)
    rows = take_rows(states, layout.slots)

    def advance(rows: Array, tile: list[Array]) -> tuple[Array, Array]:
        row, q, k, v, log_decay = tile
        out, state = chunk(q, k, v, log_decay, rows[row])
        return rows.at[row].set(state), out

    if layout.phase is Phase.PREFILL:
        rows, out = lax.scan(advance, rows, [layout.tile_rows, *terms])
    else:
        out, rows = jax.vmap(stepwise)(*terms, rows)
    return packed(out, inputs), states if layout.phase is Phase.VERIFY else put(states, (layout.slots,), rows)


@partial(jax.jit, static_argnames="rule")
def replay(inputs: GlaInputs, rule: GlaRule, states: Array, batch: Batch, kept: Array) -> Array:
    slots = batch.layout.slots
    _, rows = jax.vmap(stepwise)(*terms_of(inputs, rule, batch, kept), take_rows(states, slots))
    return put(states, (slots,), rows)
