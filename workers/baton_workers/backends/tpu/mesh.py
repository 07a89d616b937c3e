"""A worker's devices. With several, each program runs under `shard_map`, and every device has its own of every array.

So an array of the worker is its ranks' arrays joined along their first axis, even where those are all the same.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.sharding import NamedSharding, PartitionSpec, SingleDeviceSharding
from jax.stages import Lowered

_AXIS = "rank"


class MeshCollectives:
    def sum(self, x: Array) -> Array:
        return lax.psum(x, _AXIS)

    def join(self, x: Array, columns: int) -> Array:
        return lax.all_gather(x, _AXIS, axis=1, tiled=True)[:, :columns]

    def embed(self, table: Array, ids: Array) -> Array:
        here = ids // len(table) == lax.axis_index(_AXIS)
        return self.sum(jnp.where(here[:, None], table[ids % len(table)], 0))


class Mesh:
    def __init__(self, devices: Sequence[Any]) -> None:
        self.devices, self.degree, self.platform = devices, len(devices), devices[0].platform
        self._mesh = jax.sharding.Mesh(np.array(devices), (_AXIS,))

    def shaped(self, shape: Sequence[int], dtype: Any) -> jax.ShapeDtypeStruct:
        """Of the array of which each rank has one in that shape."""
        return jax.ShapeDtypeStruct((self.degree * shape[0], *shape[1:]), dtype)

    def combine(self, *arrays: Array) -> Array:
        """One from each device, in order. Nothing is copied."""
        if self.degree == 1:
            return arrays[0]
        shape = self.shaped(arrays[0].shape, arrays[0].dtype).shape
        return jax.make_array_from_single_device_arrays(shape, self._sharding(True), list(arrays))

    def own(self, arrays: Any, number: int = 0) -> Any:
        """One rank's part of each."""
        return arrays if self.degree == 1 else jax.tree.map(lambda x: x.addressable_data(number), arrays)

    def lower(self, function: Callable[..., Any], examples: Any, donates: bool) -> Lowered:
        """For arguments like `examples`, of which NumPy's go whole to every rank.

        If it `donates`, the first one's memory is used for its results.
        """
        shardings = jax.tree.map(lambda x: self._sharding(not isinstance(x, np.ndarray)), examples)
        shapes = jax.tree.map(lambda x, on: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=on), examples, shardings)
        if self.degree > 1:
            specs, apart = jax.tree.map(lambda on: on.spec, tuple(shardings)), PartitionSpec(_AXIS)
            function = jax.shard_map(function, mesh=self._mesh, in_specs=specs, out_specs=apart, check_vma=False)
        return jax.jit(function, donate_argnums=(0,) if donates else (), out_shardings=self._sharding(True)).lower(
            *shapes
        )

    def _sharding(self, apart: bool) -> Any:
        if self.degree == 1:
            return SingleDeviceSharding(self.devices[0])
        return NamedSharding(self._mesh, PartitionSpec(_AXIS) if apart else PartitionSpec())
