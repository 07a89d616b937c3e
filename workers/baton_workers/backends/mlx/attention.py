"""Attention over a cache that each request has to itself, read where it lies and only as far as it goes."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import mlx.core as mx

from baton_workers.models.batch import Batch

_MOST_SCORES = 1 << 26  # At a time. MLX holds them all for head widths that its fused kernel does not cover.


@dataclass(slots=True)
class Cache:
    """One layer of one request. Positions past the request's last are finite, and masked."""

    parts: tuple[mx.array, ...]  # Each [1, head, position, dim]: keys and values, or rows that serve as both.

    def write(self, rows: Sequence[mx.array], start: mx.array) -> None:
        pairs = zip(self.parts, rows, strict=True)
        self.parts = tuple(mx.slice_update(part, new, start, axes=(2,)) for part, new in pairs)


class Placement:
    """What follows from a batch's positions. All the layers of a pass share it."""

    def __init__(self, batch: Batch, rope: mx.array, head_dim: int, caches: list[Cache]) -> None:
        self.batch = batch
        positions = _by_row(batch.positions, len(caches))
        self._starts = [row[:1] for row in positions]
        self._visible = [
            mx.arange(cache.parts[0].shape[2]) <= row[:, None] for cache, row in zip(caches, positions, strict=True)
        ]

        # Rotation is x·cosines + x[partners]·sines, with factors of 1 and 0 for the dimensions that do not rotate.
        dims = rope.shape[1]
        cos, sin = mx.split(rope[batch.positions][:, None], 2, axis=-1)
        still = (len(cos), 1, head_dim - dims)
        self._cosines = mx.concatenate([cos, cos, mx.ones(still)], axis=-1)
        self._sines = mx.concatenate([-sin, sin, mx.zeros(still)], axis=-1)
        self._partners = mx.array([*range(dims // 2, dims), *range(dims // 2), *range(dims, head_dim)])

    def rotate(self, x: mx.array) -> mx.array:
        return _rotate(x, mx.take(x, self._partners, axis=-1), self._cosines, self._sines)

    def write(self, k: mx.array, v: mx.array, caches: list[Cache]) -> None:
        rows = zip(caches, self._starts, _by_head(k, len(caches)), _by_head(v, len(caches)), strict=True)
        for cache, start, keys, values in rows:
            cache.write([keys, values], start)

    def attend(self, q: mx.array, caches: list[Cache]) -> mx.array:
        rows = zip(_by_head(q, len(caches)), caches, self._visible, strict=True)
        return mx.concatenate([_attend(*row) for row in rows]).swapaxes(1, 2).reshape(q.shape)


def _attend(q: mx.array, cache: Cache, visible: mx.array) -> mx.array:
    _, heads, tokens, dim = q.shape
    if tokens > 1 and heads * visible.size > _MOST_SCORES:
        halves = slice(tokens // 2), slice(tokens // 2, tokens)
        return mx.concatenate([_attend(q[:, :, half], cache, visible[half]) for half in halves], axis=2)
    keys, values = cache.parts
    return mx.fast.scaled_dot_product_attention(q, keys, values, scale=dim**-0.5, mask=visible)


@partial(mx.compile, shapeless=True)
def _rotate(x: mx.array, partners: mx.array, cosines: mx.array, sines: mx.array) -> mx.array:
    return (x * cosines + partners * sines).astype(x.dtype)


def _by_row(x: mx.array, rows: int) -> list[mx.array]:
    return list(mx.split(x, rows)) if rows > 1 else [x]


def _by_head(x: mx.array, rows: int) -> list[mx.array]:
    """From [token, head, dim] to each row's [1, head, token, dim]."""
    return _by_row(x.reshape(rows, -1, *x.shape[1:]).swapaxes(1, 2), rows)
