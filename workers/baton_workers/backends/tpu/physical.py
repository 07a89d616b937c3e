"""How arrays lie on the device, where the obvious way would make XLA copy a whole one to reach a few of its rows."""

from dataclasses import dataclass, field

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from baton_workers.backends.tpu.padding import LANES


def pool_dtype(dtype: str, platform: str) -> str:
    """To index bfloat16, XLA's CPU compiler converts the whole array to float32. So there, a pool holds its bits.

    Operators `view` what they take from a pool or put in it, which costs nothing where the dtypes are the same.
    """
    return "uint16" if (dtype, platform) == ("bfloat16", "cpu") else dtype


def take_rows(pool: Array, slots: Array) -> Array:
    """A copy of the rows. Were the lookup fused into its readers, XLA could not update the pool in place after it.

    The CPU compiler drops the barrier, but fuses only a lookup of one row.
    """
    return jax.lax.optimization_barrier(pool[slots if len(slots) > 1 else jnp.append(slots, 0)])[: len(slots)]


def put(pool: Array, at: tuple[Array, ...], rows: Array) -> Array:
    """XLA would turn a scatter of one row into a loop fused with its readers, and copy the pool to keep them apart."""
    if len(rows) == 1:
        at = (jnp.append(at[0], len(pool)), *(jnp.tile(index, 2) for index in at[1:]))
        rows = jnp.concatenate([rows, rows])
    return pool.at[at].set(rows, mode="drop")


def fold(values: np.ndarray, width: int = LANES) -> np.ndarray:
    """As rows of `width`, with zeros at the end. A TPU gathers a very wide row only by cutting up its whole array."""
    return np.pad(values.ravel(), (0, -values.size % width)).reshape(-1, width)


def unfold(rows: Array, size: int) -> Array:
    """[row, size], from rows that were each folded."""
    return rows.reshape(len(rows), -1)[:, :size]


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class NarrowRows:
    """A table with several rows to a vector. A TPU would store it transposed, and turn all of it for every lookup."""

    folded: Array | np.ndarray
    width: int = field(metadata={"static": True})

    @classmethod
    def of(cls, table: np.ndarray) -> "NarrowRows":
        width = table.shape[1]
        return cls(fold(table, width * max(LANES // width, 1)), width)

    def __getitem__(self, indices: Array) -> Array:
        together = self.folded.shape[1] // self.width
        rows = self.folded[indices // together].reshape(len(indices), together, self.width)
        return jnp.where((indices % together)[:, None, None] == jnp.arange(together)[:, None], rows, 0).sum(1)
