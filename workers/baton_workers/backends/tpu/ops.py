"""Every operator in plain XLA, for layouts from `tiles`. `models.ops` documents them.

The larger ones are jitted by themselves, so that a step traces each once and not once a layer.
"""

import jax
import jax.numpy as jnp
from jax import Array, lax

from baton_workers.backends.tpu import attention, delta_rule, experts, gla, latent, sampling, table
from baton_workers.backends.tpu.physical import put, take_rows
from baton_workers.backends.tpu.tiles import by_tile, valid_kept
from baton_workers.models.batch import Batch, Layout, Phase
from baton_workers.models.ops import ExpertWeights, HeadNorms, Routing, Selection


class XlaOps:
    attend = staticmethod(attention.attend)
    rotate = staticmethod(latent.rotate)
    index_top_k = staticmethod(latent.index_top_k)
    select_pages = staticmethod(latent.select_pages)
    verify_with_states = staticmethod(delta_rule.verify_with_states)
    accept_state = staticmethod(delta_rule.accept_state)
    replay = staticmethod(delta_rule.replay)
    delta_rule = staticmethod(delta_rule.delta_rule)
    replay_gla = staticmethod(gla.replay)
    gla = staticmethod(gla.gla)
    sample = staticmethod(sampling.sample)
    logprobs = staticmethod(sampling.logprobs)
    count_kept = staticmethod(table.count_kept)
    advance = staticmethod(table.advance)
    add_draft = staticmethod(table.add_draft)
    draft_ngrams = staticmethod(table.draft_ngrams)

    def __init__(self, saves_states: bool = False) -> None:
        self.saves_states = saves_states
        self._grouped_product: experts.Grouped = experts.grouped_product
        self._attend_pages: latent.AttendPages = latent.attend_pages

    def embed(self, table: Array, ids: Array) -> Array:
        return table[ids]

    def linear(self, x: Array, weight: Array, bias: Array | None = None) -> Array:
        out = lax.dot_general(x, weight, (((1,), (1,)), ((), ())), attention.precision_for(x))
        return out if bias is None else out + bias

    def head_linear(self, x: Array, weight: Array) -> Array:
        return jnp.einsum("thi,hoi->tho", x, weight, precision=attention.precision_for(x))

    def join(self, left: Array, right: Array) -> Array:
        return jnp.concatenate([left, right], axis=-1)

    def put_rows(self, pool: Array, slots: Array, rows: Array) -> Array:
        return put(pool, (slots,), rows)

    def add_norm(self, x: Array, residual: Array | None, weight: Array, eps: float) -> tuple[Array, Array]:
        total = x if residual is None else x + residual
        return _norm(total, weight, eps).astype(x.dtype), total

    def layer_norm(self, x: Array, weight: Array, bias: Array, eps: float) -> Array:
        return (_norm(x - x.mean(-1, jnp.float32, keepdims=True), weight, eps) + bias).astype(x.dtype)

    def gated_norm(self, x: Array, gate: Array, weight: Array, eps: float) -> Array:
        return (_norm(x, weight, eps) * jax.nn.silu(gate.astype(jnp.float32))).astype(x.dtype)

    def swiglu(self, gate_up: Array) -> Array:
        gate, up = jnp.split(gate_up.astype(jnp.float32), 2, axis=-1)
        return (jax.nn.silu(gate) * up).astype(gate_up.dtype)

    def moe(self, x: Array, shared: Array, weights: ExpertWeights, routing: Routing, layout: Layout) -> Array:
        return experts.moe(x, shared, weights, routing, layout, self._grouped_product)

    def rope_and_cache(
        self, q: Array, k: Array, v: Array, norms: HeadNorms | None, rope: Array, cache: Array, batch: Batch
    ) -> tuple[Array, Array]:
        return _rope_and_cache(q, k, v, norms, rope, cache, batch)

    def latent_attend(
        self,
        q_latent: Array,
        q_rotary: Array,
        rows: Array,
        cache: Array,
        batch: Batch,
        scale: float,
        selection: Selection | None,
    ) -> tuple[Array, Array]:
        return latent.latent_attend(q_latent, q_rotary, rows, cache, batch, scale, selection, self._attend_pages)

    def conv(self, x: Array, weight: Array, windows: Array, batch: Batch) -> tuple[Array, Array]:
        return _conv(x, weight, windows, batch.layout)

    def accept_window(self, x: Array, windows: Array, layout: Layout, kept: Array) -> Array:
        return _accept_window(x, windows, take_rows(windows, layout.slots).view(x.dtype), layout, kept)


@jax.jit
def _norm(x: Array, weight: Array, eps: float) -> Array:
    x = x.astype(jnp.float32)
    return x * lax.rsqrt(jnp.square(x).mean(-1, keepdims=True) + eps) * weight


@jax.jit
def _rope_and_cache(
    q: Array, k: Array, v: Array, norms: HeadNorms | None, rope: Array, cache: Array, batch: Batch
) -> tuple[Array, Array]:
    if norms:
        q, k = _norm(q, norms.q, norms.eps), _norm(k, norms.k, norms.eps)
    cos, sin = jnp.split(rope[batch.positions][:, None], 2, axis=-1)

    def rotate(x: Array) -> Array:
        first, second, unrotated = jnp.split(x.astype(jnp.float32), [cos.shape[-1], 2 * cos.shape[-1]], axis=-1)
        return jnp.concatenate([first * cos - second * sin, second * cos + first * sin, unrotated], -1).astype(v.dtype)

    page_tokens = cache.shape[1]
    pages = batch.pages[batch.layout.token_slots, batch.positions // page_tokens]
    rows = jnp.concatenate([rotate(k), v], axis=1).reshape(len(v), -1)
    return rotate(q), cache.at[pages, batch.positions % page_tokens].set(rows.view(cache.dtype))


@jax.jit
def _conv(x: Array, weight: Array, windows: Array, layout: Layout) -> tuple[Array, Array]:
    tiles, taps = by_tile(x, layout), weight.shape[-1]
    before = rows = take_rows(windows, layout.slots).view(x.dtype)
    if layout.phase is Phase.PREFILL:  # Only a row's first tile follows its window.
        tails = jnp.roll(tiles[:, 1 - taps :], 1, axis=0)
        before = jnp.where(layout.tile_offsets[:, None, None] == 0, rows[layout.tile_rows], tails)
    history = jnp.concatenate([before, tiles], axis=1).astype(jnp.float32)
    out = sum(history[:, tap : tap + tiles.shape[1]] * weight[:, 0, tap] for tap in range(taps))
    if layout.phase is not Phase.VERIFY:
        windows = _accept_window(x, windows, rows, layout, layout.counts)
    return jax.nn.silu(out).reshape(x.shape).astype(x.dtype), windows


@jax.jit
def _accept_window(x: Array, windows: Array, rows: Array, layout: Layout, kept: Array) -> Array:
    """`rows` are the windows of the layout's slots."""
    size = windows.shape[1]
    at = valid_kept(layout, kept)[:, None] + jnp.arange(size)  # In the old window followed by the row's tokens.
    old = rows[jnp.arange(len(rows))[:, None], jnp.minimum(at, size - 1)]
    new = x[layout.starts[:, None] + jnp.maximum(at - size, 0)]
    return put(windows, (layout.slots,), jnp.where(at[..., None] < size, old, new).view(windows.dtype))
