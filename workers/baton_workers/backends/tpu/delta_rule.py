"""The gated delta rule in float32: its arithmetic, which the Pallas kernels run too, and its plain XLA operators.

`backends/reference/delta_rule.py` states both forms. The arithmetic here keeps to what Pallas can lower for a TPU.
"""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from baton_workers.backends.tpu.physical import take_rows
from baton_workers.backends.tpu.tiles import by_tile, tile_counts, valid_kept
from baton_workers.models.batch import Batch, Layout, Phase
from baton_workers.models.ops import DeltaInputs

# By default a TPU rounds the operands of a float32 product to bfloat16, and a GPU to TF32.
product = partial(jnp.einsum, precision=lax.Precision.HIGHEST, preferred_element_type=jnp.float32)


class Terms(NamedTuple):
    """[tile, value head, token, ...]. All zero for a token that must leave the state alone."""

    q: Array
    k: Array
    v: Array
    log_decay: Array
    beta: Array

    @classmethod
    def of(cls, inputs: DeltaInputs, batch: Batch, kept: Array | None = None) -> "Terms":
        q, k, v, a, b = (x.astype(jnp.float32) for x in inputs[:5])
        q, k = (jnp.repeat(_unit(x), v.shape[1] // x.shape[1], axis=1) for x in (q, k))
        log_decay = -jnp.exp(inputs.a_log) * jax.nn.softplus(a + inputs.dt_bias)
        return cls(*live_by_head([q * q.shape[-1] ** -0.5, k, v, log_decay, jax.nn.sigmoid(b)], batch, kept))


def live_by_head(terms: list[Array], batch: Batch, kept: Array | None) -> list[Array]:
    """From [token, head, ...] to [tile, head, token, ...], with zeros for padding, masked tokens and those not kept."""
    layout = batch.layout
    terms = [by_tile(x, layout) for x in terms]
    counts = tile_counts(layout) if kept is None else valid_kept(layout, kept)
    live = jnp.arange(terms[0].shape[1]) < counts[:, None]
    if batch.mask is not None:
        live &= by_tile(batch.mask, layout)
    return [jnp.where(jnp.expand_dims(live, tuple(range(2, x.ndim))), x, 0).swapaxes(1, 2) for x in terms]


def packed(out: Array, like: Array) -> Array:
    """[tile, head, token, value] as the model wants it."""
    return out.swapaxes(1, 2).reshape(like.shape).astype(like.dtype)


def step(q: Array, k: Array, v: Array, decay: Array, beta: Array, state: Array) -> tuple[Array, Array]:
    """One token. q and k are columns, [..., key, 1]; the others and the output are rows, [..., 1, value]."""
    state = state * decay
    state += k * (beta * (v - (k * state).sum(-2, keepdims=True)))
    return (q * state).sum(-2, keepdims=True), state


class Chunk(NamedTuple):
    """What a chunk's result needs besides the state that it starts from, [head, ...]."""

    solve: Array  # (I + strictly_lower(β K Kᵀ ∘ D))⁻¹ β
    mixing: Array  # Q Kᵀ ∘ D
    q: Array  # exp(γ) Q
    k: Array  # exp(γ) K
    v: Array
    fading_k: Array  # exp(γ_last − γ) K
    decay: Array  # exp(γ_last), [head, 1, value]

    @classmethod
    def of(cls, q: Array, k: Array, v: Array, log_decay: Array, beta: Array) -> "Chunk":
        """The gates are rows, [head, 1, token]. Masked sums stand in for running sums and transposes of them."""
        heads, size, _ = k.shape
        i, j = (lax.broadcasted_iota(jnp.int32, (heads, size, size), axis) for axis in (1, 2))
        total = jnp.where(j <= i, log_decay, 0).sum(2, keepdims=True)
        remaining = jnp.where(j > i, log_decay, 0).sum(2, keepdims=True)
        total_row = jnp.where(j == i, total, 0).sum(1, keepdims=True)
        beta_column = jnp.where(j == i, beta, 0).sum(2, keepdims=True)
        decay = jnp.exp(jnp.where(j <= i, total - total_row, -jnp.inf))
        lower = jnp.where(j < i, beta_column * product("hik,hjk->hij", k, k) * decay, 0)

        # Block forward substitution. Each round joins pairs of inverted diagonal blocks into blocks of twice the size.
        def join(level: Array, inverse: Array) -> Array:
            joining = jnp.where((i ^ j) >> level == 1, lower, 0)
            return inverse - product("hij,hjk->hik", product("hij,hjk->hik", inverse, joining), inverse)

        pairs = jnp.where(j == i, 1, jnp.where(i ^ j == 1, -lower, 0))
        inverse = lax.fori_loop(1, (size - 1).bit_length(), join, pairs)
        last = jnp.broadcast_to(total, v.shape)[:, size - 1 :]
        mixing, grown = product("hik,hjk->hij", q, k) * decay, jnp.exp(total)
        return cls(inverse * beta, mixing, grown * q, grown * k, v, jnp.exp(remaining) * k, jnp.exp(last))

    def run(self, state: Array) -> tuple[Array, Array]:
        updates = product("hij,hjv->hiv", self.solve, self.v - product("hik,hkv->hiv", self.k, state))
        out = product("hik,hkv->hiv", self.q, state) + product("hij,hjv->hiv", self.mixing, updates)
        return out, self.decay * state + product("hki,hiv->hkv", self.fading_k.swapaxes(1, 2), updates)


@jax.jit
def delta_rule(inputs: DeltaInputs, states: Array, batch: Batch) -> tuple[Array, Array]:
    layout, terms = batch.layout, Terms.of(inputs, batch)
    rows = take_rows(states, layout.slots)
    if layout.phase is Phase.PREFILL:
        out, rows = _chunked(terms, rows, layout)
    else:
        out, (*_, rows) = _recurrent(terms, rows)
    return packed(out, inputs.v), states if layout.phase is Phase.VERIFY else states.at[layout.slots].set(rows)


@jax.jit
def verify_with_states(inputs: DeltaInputs, states: Array, batch: Batch) -> tuple[Array, Array]:
    out, saved = _recurrent(Terms.of(inputs, batch), take_rows(states, batch.layout.slots))
    return packed(out, inputs.v), jnp.stack(saved, axis=1).reshape(-1, *states.shape[1:])


@jax.jit
def accept_state(saved: Array, states: Array, layout: Layout, kept: Array) -> Array:
    slots = jnp.where(valid_kept(layout, kept) > 0, layout.slots, len(states))
    return states.at[slots].set(saved[layout.starts + kept - 1], mode="drop")


@jax.jit
def replay(inputs: DeltaInputs, states: Array, batch: Batch, kept: Array) -> Array:
    slots = batch.layout.slots
    _, saved = _recurrent(Terms.of(inputs, batch, kept), take_rows(states, slots))
    return states.at[slots].set(saved[-1])


def _recurrent(terms: Terms, state: Array) -> tuple[Array, list[Array]]:
    """Unrolled, as a row has only a few tokens. Also gives the state after each."""
    outputs, saved = [], []
    for token in range(terms.q.shape[2]):
        q, k, v, log_decay, beta = (term[:, :, token] for term in terms)
        gates = jnp.exp(log_decay)[..., None, None], beta[..., None, None]
        out, state = step(q[..., None], k[..., None], v[..., None, :], *gates, state)
        outputs.append(out)
        saved.append(state)
    return jnp.concatenate(outputs, axis=2), saved


def _chunked(terms: Terms, rows: Array, layout: Layout) -> tuple[Array, Array]:
    def advance(rows: Array, tile: tuple[Array, Chunk]) -> tuple[Array, Array]:
        row, chunk = tile
        out, state = chunk.run(rows[row])
        return rows.at[row].set(state), out

    chunks = jax.vmap(Chunk.of)(terms.q, terms.k, terms.v, terms.log_decay[:, :, None], terms.beta[:, :, None])
    rows, out = lax.scan(advance, rows, (layout.tile_rows, chunks))
    return out, rows


def _unit(x: Array) -> Array:
    return x * lax.rsqrt(jnp.square(x).sum(-1, keepdims=True) + 1e-6)
