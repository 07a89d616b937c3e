"""Layouts of a fixed shape, in which every row starts a tile of its own.

The token axis then reshapes to [tile, token] with no gather, and each tile is one request's. A prefill tile has
TILE_TOKENS tokens; in the other phases a tile is a whole row. Integers are 32-bit, as JAX's are by default.
"""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from baton_workers.models.batch import PADDING_SLOT, TILE_TOKENS, Batch, Layout, Phase

jax.tree_util.register_dataclass(
    Layout,
    data_fields=["slots", "counts", "starts", "first_tiles", "token_slots", "offsets", "tile_rows", "tile_offsets"],
    meta_fields=["phase", "width"],
)
jax.tree_util.register_dataclass(Batch, data_fields=["layout", "positions", "pages", "mask"], meta_fields=[])


class Bucket(NamedTuple):
    """The shape that a step is compiled for."""

    phase: Phase
    rows: int
    tiles: int
    tile_tokens: int

    @classmethod
    def prefill(cls, rows: int, tiles: int) -> "Bucket":
        return cls(Phase.PREFILL, rows, tiles, TILE_TOKENS)

    @classmethod
    def decode(cls, rows: int, drafts: int = 0) -> "Bucket":
        return cls(Phase.VERIFY if drafts else Phase.DECODE, rows, rows, 1 + drafts)

    @property
    def width(self) -> int:
        return self.tile_tokens * (self.tiles if self.phase is Phase.PREFILL else 1)

    def holds(self, counts: Sequence[int]) -> bool:
        tiles = sum(-(-count // self.tile_tokens) for count in counts)
        return len(counts) <= self.rows and tiles <= self.tiles and max(counts, default=0) <= self.width

    def pack(self, slots: Sequence[int] = (), counts: Sequence[int] = ()) -> np.ndarray:
        """[2, row]: all that a step needs from the host."""
        if not self.holds(counts):
            raise ValueError(f"rows of {list(counts)} tokens do not fit {self}")
        packed = np.zeros((2, self.rows), np.int32)
        packed[0] = PADDING_SLOT
        packed[:, : len(slots)] = slots, counts
        return packed

    def layout(self, packed: Array) -> Layout:
        """Worked out on the device. Spare prefill tiles continue the last row, past its end."""
        slots, counts = packed
        tiles, size = jnp.arange(self.tiles), self.tile_tokens
        first_tiles = tile_rows = tiles
        if self.phase is Phase.PREFILL:
            taken = -(-counts // size)
            first_tiles = jnp.where(counts > 0, jnp.cumsum(taken) - taken, 0)
            tile_rows = ((counts[1:] > 0) & (first_tiles[1:] <= tiles[:, None])).sum(1)
        tile_offsets = (tiles - first_tiles[tile_rows]) * size
        offsets = tile_offsets[:, None] + jnp.arange(size)
        live = offsets < counts[tile_rows, None]
        token_slots = jnp.where(live, slots[tile_rows, None], PADDING_SLOT).ravel()
        tokens = token_slots, jnp.where(live, offsets, 0).ravel()
        return Layout(
            self.phase, self.width, slots, counts, first_tiles * size, first_tiles, *tokens, tile_rows, tile_offsets
        )


def by_tile(x: Array, layout: Layout) -> Array:
    """[token, ...] as [tile, token, ...]"""
    return x.reshape(len(layout.tile_rows), -1, *x.shape[1:])


def tile_slots(layout: Layout) -> Array:
    return layout.slots[layout.tile_rows]


def tile_counts(layout: Layout) -> Array:
    """How many of each tile's tokens are not padding."""
    size = len(layout.offsets) // len(layout.tile_rows)
    return jnp.clip(layout.counts[layout.tile_rows] - layout.tile_offsets, 0, size)


def valid_kept(layout: Layout, kept: Array) -> Array:
    """0 for a row that has no such count."""
    return jnp.where((kept > 0) & (kept <= layout.counts), kept, 0)
