"""Latent attention and its indexer, over caches that each request has to itself."""

import math
from collections.abc import Iterator

import mlx.core as mx

from baton_workers.backends.mlx.attention import Cache
from baton_workers.backends.mlx.experts import best
from baton_workers.models.batch import Batch
from baton_workers.models.ops import MOST_SCORES, Selection


def rotate(x: mx.array, rope: mx.array, batch: Batch, adjacent: bool) -> mx.array:
    cos, sin = mx.split(rope[batch.positions][:, None], 2, axis=-1)
    turning, still = x[..., : rope.shape[1]], x[..., rope.shape[1] :]
    first, second = (turning[..., 0::2], turning[..., 1::2]) if adjacent else mx.split(turning, 2, axis=-1)
    return mx.concatenate([first * cos - second * sin, second * cos + first * sin, still], axis=-1).astype(x.dtype)


def index_top_k(
    q: mx.array, head_weights: mx.array, keys: mx.array, caches: list[Cache], batch: Batch, count: int
) -> tuple[mx.array, list[Cache]]:
    chosen = []
    for tokens, history in _written(keys, caches, batch):
        for part in _parts(tokens, q.shape[1] * len(history)):
            products = q[part].astype(mx.float32) @ history.astype(mx.float32).T
            scores, positions = (head_weights[part, None] @ mx.maximum(products, 0))[:, 0], batch.positions[part, None]
            scores = mx.where(mx.arange(len(history)) <= positions, scores, -math.inf)
            ranked = mx.sort(best(scores, count).astype(mx.int32), axis=1)
            ranked = mx.where(ranked <= positions, ranked, -1)
            chosen.append(mx.pad(ranked, [(0, 0), (0, count - ranked.shape[1])], constant_values=-1))
    return mx.concatenate(chosen), caches


def latent_attend(
    q_latent: mx.array,
    q_rotary: mx.array,
    rows: mx.array,
    caches: list[Cache],
    batch: Batch,
    scale: float,
    selection: Selection | None,
) -> tuple[mx.array, list[Cache]]:
    q, outputs = mx.concatenate([q_latent, q_rotary], axis=-1), []
    for tokens, history in _written(rows, caches, batch):
        gathered = min(selection.positions.shape[1], len(history)) if selection else 0
        for part in _parts(tokens, gathered * history.shape[1] or q.shape[1] * len(history)):
            if selection:
                chosen = selection.positions[part, :gathered]
                seen, visible = history[mx.maximum(chosen, 0)], chosen >= 0
            else:
                seen, visible = history, mx.arange(len(history)) <= batch.positions[part, None]
            scores = q[part].astype(mx.float32) @ seen.astype(mx.float32).swapaxes(-1, -2)
            weights = mx.softmax(mx.where(visible[:, None], scores * scale, -math.inf), axis=-1)
            outputs.append(weights.astype(q.dtype) @ seen[..., : q_latent.shape[2]])
    return mx.concatenate(outputs), caches


def _written(rows: mx.array, caches: list[Cache], batch: Batch) -> Iterator[tuple[range, mx.array]]:
    """Writes each request's new rows. Gives its tokens, and then all its rows, [position, dim]."""
    width = batch.layout.width
    for cache, first in zip(caches, range(0, len(rows), width), strict=True):
        cache.write([rows[None, None, first : first + width]], batch.positions[first : first + 1])
        yield range(first, first + width), cache.parts[0][0, 0]


def _parts(tokens: range, values_a_token: int) -> list[slice]:
    size = max(MOST_SCORES // values_a_token, 1)
    return [slice(first, min(first + size, tokens.stop)) for first in tokens[::size]]
