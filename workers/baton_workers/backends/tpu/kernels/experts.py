"""The experts' grouped product, by the Pallas kernel that comes with JAX. It fetches no matrix that has no rows."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental.pallas.ops.tpu.megablox.gmm import gmm

from baton_workers.backends.tpu.kernels.common import call_options

_TILE_ROWS = 128
_TILE_COLUMNS = 1024
_TILE_ROW_BYTES = 2048  # So a tile of a matrix is 2 MiB.


@dataclass(frozen=True)
class GroupedProduct:
    interpret: bool

    def __call__(self, x: Array, matrices: Array, sizes: Array) -> Array:
        _, outputs, inputs = matrices.shape
        rows = min(-(-len(x) // 16) * 16, _TILE_ROWS)
        tiling = rows, min(inputs, _TILE_ROW_BYTES // x.dtype.itemsize), min(outputs, _TILE_COLUMNS)
        padded = jnp.pad(x, ((0, -len(x) % rows), (0, 0)))
        # It launches a grid step for each tile that has rows, and a step of padding alone must have some too.
        sizes = sizes.at[0].add(sizes.sum() == 0)
        with jax.default_matmul_precision("highest" if x.dtype == jnp.float32 else "default"):
            interpret = call_options(self.interpret)["interpret"]
            return gmm(padded, matrices, sizes, x.dtype, tiling, transpose_rhs=True, interpret=interpret)[: len(x)]
