"""The gated delta rule in MLX's own operators. Everything here is float32, and every row has the same number of tokens.

States are [row, head, value, key], the transpose of the wire layout: a kernel's lanes then read adjacent keys.
"""

from functools import partial
from typing import NamedTuple

import mlx.core as mx

from baton_workers.models.batch import MAX_DRAFTS
from baton_workers.models.ops import DeltaInputs

_CHUNK_TOKENS = 32


class Terms(NamedTuple):
    q: mx.array  # [row, token, key head, key], normalised and scaled.
    k: mx.array  # [row, token, key head, key], normalised.
    v: mx.array  # [row, token, value head, value]
    log_decay: mx.array  # [row, token, value head]
    beta: mx.array  # [row, token, value head]

    @classmethod
    def of(cls, inputs: DeltaInputs, rows: int) -> "Terms":
        width = inputs.k.shape[-1]
        # x / √(sum(x²) + ε) is the RMS norm with ε / width, over √width.
        q, k = (mx.fast.rms_norm(x.astype(mx.float32), None, 1e-6 / width) for x in (inputs.q, inputs.k))
        gates = _gates(inputs.a, inputs.b, inputs.a_log, inputs.dt_bias)
        terms = q / width, k * width**-0.5, inputs.v.astype(mx.float32), *gates
        return cls(*(mx.unflatten(term, 0, (rows, -1)) for term in terms))


class PlainRecurrence:
    """A mask is bool [row, token]. A false token leaves the state alone and outputs zero."""

    def run(self, terms: Terms, states: mx.array, mask: mx.array | None) -> tuple[mx.array, mx.array]:
        """Outputs, [row, token, value head, value], and the final states."""
        if terms.q.shape[1] > 1 + MAX_DRAFTS:
            return _chunked(_by_value_head(terms, mask), states)
        outputs, saved = _stepwise(_by_value_head(terms, mask), states)
        return outputs, saved[-1]

    def run_and_save(self, terms: Terms, states: mx.array, mask: mx.array | None) -> tuple[mx.array, mx.array]:
        """Outputs, and the state after each token: [row, token, head, value, key]."""
        outputs, saved = _stepwise(_by_value_head(terms, mask), states)
        return outputs, mx.stack(saved, axis=1)

    def accept(self, saved: mx.array, states: mx.array, kept: mx.array) -> mx.array:
        rows, tokens = saved.shape[:2]
        chosen = saved[mx.arange(rows), mx.clip(kept - 1, 0, tokens - 1)]
        return mx.where(((kept > 0) & (kept <= tokens))[:, None, None, None], chosen, states)


@partial(mx.compile, shapeless=True)
def _gates(a: mx.array, b: mx.array, a_log: mx.array, dt_bias: mx.array) -> tuple[mx.array, mx.array]:
    return -mx.exp(a_log) * mx.logaddexp(a.astype(mx.float32) + dt_bias, 0), mx.sigmoid(b.astype(mx.float32))


def _by_value_head(terms: Terms, mask: mx.array | None) -> Terms:
    """With a query and key for each value head, and every term of a masked token zero."""
    sharing = terms.v.shape[2] // terms.k.shape[2]
    terms = terms._replace(q=mx.repeat(terms.q, sharing, axis=2), k=mx.repeat(terms.k, sharing, axis=2))
    if mask is None:
        return terms
    return Terms(*(mx.where(mask.reshape(*mask.shape, *[1] * (term.ndim - 2)), term, 0) for term in terms))


def _stepwise(terms: Terms, state: mx.array) -> tuple[mx.array, list[mx.array]]:
    outputs, saved = [], []
    for token in range(terms.q.shape[1]):
        q, k, v, log_decay, beta = (term[:, token, ..., None] for term in terms)
        state = state * mx.exp(log_decay)[..., None]
        update = beta[..., None] * (v - state @ k)
        state = state + update * k.swapaxes(-1, -2)
        outputs.append((state @ q)[..., 0])
        saved.append(state)
    return mx.stack(outputs, axis=1), saved


def _chunked(terms: Terms, state: mx.array) -> tuple[mx.array, mx.array]:
    """Each chunk's updates come from one triangular system."""
    outputs = []
    for start in range(0, terms.q.shape[1], _CHUNK_TOKENS):
        q, k, v, log_decay, beta = (term[:, start : start + _CHUNK_TOKENS].swapaxes(1, 2) for term in terms)
        total = mx.cumsum(log_decay, axis=-1)[..., None]  # [row, head, token, 1]: log-decay since the chunk began.
        decay = mx.tril(mx.exp(mx.tril(total - total.swapaxes(-1, -2))))  # From token j to token i ≥ j.
        keys, before = k.swapaxes(-1, -2), state.swapaxes(-1, -2)
        residual = beta[..., None] * (v - mx.exp(total) * (k @ before))
        updates = _invert_unit_lower(beta[..., None] * (k @ keys) * decay) @ residual
        outputs.append(mx.exp(total) * (q @ before) + ((q @ keys) * decay) @ updates)
        last = total[:, :, -1:]
        state = mx.exp(last) * state + updates.swapaxes(-1, -2) @ (mx.exp(last - total) * k)
    return mx.concatenate(outputs, axis=2).swapaxes(1, 2), state


def _invert_unit_lower(system: mx.array) -> mx.array:
    """(I + the part of `system` below its diagonal)⁻¹. MLX's own solver does not run on Metal.

    Each round joins pairs of inverted diagonal blocks. A power series would be shorter, but loses all its digits when
    keys repeat.
    """
    size = system.shape[-1]
    index, inverse = mx.arange(size), mx.eye(size)
    for level in range((size - 1).bit_length()):
        block = index >> level
        corners = (block[:, None] == block + 1) & (block % 2 == 0)
        inverse = inverse - inverse @ mx.where(corners, system, 0) @ inverse
    return inverse
