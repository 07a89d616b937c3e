"""Gated linear attention in MLX's own operators, in float32. States are [row, head, value, key]."""

import mlx.core as mx

from baton_workers.models.batch import MAX_DRAFTS, TILE_TOKENS
from baton_workers.models.ops import MOST_FORGOTTEN, GlaInputs, GlaRule


def run(inputs: GlaInputs, rule: GlaRule, states: mx.array, mask: mx.array | None) -> tuple[mx.array, mx.array]:
    """Outputs and final states. A token that is false in `mask`, [row, token], leaves the state alone."""
    terms = [mx.unflatten(term, 0, (len(states), -1)).swapaxes(1, 2) for term in _terms(inputs, rule)]
    if mask is not None:
        terms = [mx.where(mask[:, None, :, None], term, 0) for term in terms]
    tokens, outputs = terms[0].shape[2], []
    advance, size = (_chunk, TILE_TOKENS) if tokens > 1 + MAX_DRAFTS else (_step, 1)
    for start in range(0, tokens, size):
        q, k, v, log_decay = (term[:, :, start : start + size] for term in terms)
        out, states = advance(q, k, v, log_decay, states)
        outputs.append(out)
    return mx.concatenate(outputs, axis=2).swapaxes(1, 2).flatten(0, 1).astype(inputs.v.dtype), states


def _terms(inputs: GlaInputs, rule: GlaRule) -> list[mx.array]:
    q, v, forget = (x.astype(mx.float32) for x in (inputs.q, inputs.v, inputs.forget))
    if inputs.k is None:
        q, k = q * mx.sigmoid(q), mx.sigmoid(-forget) * (1 if inputs.lower_bound is None else 1 - inputs.lower_bound)
        log_decay = mx.log1p(-mx.minimum(k, MOST_FORGOTTEN))
    else:
        k = inputs.k.astype(mx.float32)
        log_decay = mx.maximum(-mx.logaddexp(-forget, 0) / rule.softness, rule.min_log_decay)
    return [q * rule.scale, *(mx.repeat(x, q.shape[1] // k.shape[1], axis=1) for x in (k, v, log_decay))]


def _step(q: mx.array, k: mx.array, v: mx.array, log_decay: mx.array, state: mx.array) -> tuple[mx.array, mx.array]:
    state = state * mx.exp(log_decay) + v.swapaxes(-1, -2) * k
    return q @ state.swapaxes(-1, -2), state


def _chunk(q: mx.array, k: mx.array, v: mx.array, log_decay: mx.array, state: mx.array) -> tuple[mx.array, mx.array]:
    """Each level decays a block's later queries and earlier keys to its middle, so that no factor is above 1."""
    size = q.shape[2]
    i, j = mx.arange(size)[:, None], mx.arange(size)

    def decay_over(spans: mx.array) -> mx.array:
        return mx.exp(spans.astype(mx.float32) @ log_decay)

    mixing = mx.eye(size) * (q * k).sum(-1, keepdims=True)
    for level in range((size - 1).bit_length()):
        second_half, apart = (i >> level) % 2 == 1, (i ^ j) >> level
        decay = decay_over((apart == 0) & (second_half == (j <= i)))
        mixing = mx.where((apart == 1) & second_half, (q * decay) @ (k * decay).swapaxes(-1, -2), mixing)
    out = (q * decay_over(j <= i)) @ state.swapaxes(-1, -2) + mixing @ v
    return out, state * mx.exp(log_decay.sum(2, keepdims=True)) + v.swapaxes(-1, -2) @ (k * decay_over(j > i))
