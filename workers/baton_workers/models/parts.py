"""What every part of a model is made of: declared weights, and a pass to run in."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple, Protocol

import numpy as np

from baton_store.snapshot.schema import DTYPES, StateSpec
from baton_workers.models.batch import Array, Batch, Commit, Pools
from baton_workers.models.ops import ModelOps, Selection


class Derived(NamedTuple):
    """For a weight that operators want in another form than the checkpoint has."""

    shape: tuple[int, ...]
    compute: Callable[[np.ndarray], np.ndarray]  # From the joined tensors, as they load. Its result is reshaped.


@dataclass(frozen=True)
class Weight:
    """An array on the device, made by joining checkpoint tensors along their first axis."""

    sources: Mapping[str, tuple[int, ...]]
    dtype: str | None = None  # The model's, unless given.
    offset: float = 0  # Added as it loads.
    derived: Derived | None = None
    outputs: int | None = None  # How many values using it makes for a token. One for each row, unless given.

    @property
    def shape(self) -> tuple[int, ...]:
        if self.derived:
            return self.derived.shape
        shapes = list(self.sources.values())
        return sum(shape[0] for shape in shapes), *shapes[0][1:]

    @property
    def may_stay_quantised(self) -> bool:
        return not (self.dtype or self.derived)

    def size_bytes(self, model_dtype: str) -> int:
        return math.prod(self.shape) * DTYPES[self.dtype or model_dtype].itemsize


@dataclass(frozen=True)
class Pass:
    """One forward pass."""

    ops: ModelOps
    weights: Mapping[str, Array]
    pools: Pools
    batch: Batch
    commits: list[Commit] = field(default_factory=list)  # Filled while verifying.
    selections: dict[str, Selection] = field(default_factory=dict)  # The latest for the layers of each pool.
    page_budget: int | None = None  # If given, sparse attention decodes by whole pages, at most this many.


class Mixer(Protocol):
    def weights(self) -> dict[str, Weight]: ...

    def state(self, dtype: str) -> list[StateSpec]:
        """Of this layer alone. Layers that declare the same name share a pool."""

    def __call__(self, run: Pass, x: Array) -> Array: ...


class FeedForward(Protocol):
    def weights(self) -> dict[str, Weight]: ...

    def __call__(self, run: Pass, x: Array) -> Array: ...


@dataclass(frozen=True)
class Linear:
    """One matrix product for several of the checkpoint's projections, which all read the same input."""

    module: str
    inputs: int
    outputs: Mapping[str, int]  # By projection.
    bias: bool = False

    @property
    def name(self) -> str:
        return f"{self.module}.{'+'.join(self.outputs)}"

    def weights(self) -> dict[str, Weight]:
        rows = {f"{self.module}.{projection}": size for projection, size in self.outputs.items()}
        weights = {self.name: Weight({f"{name}.weight": (size, self.inputs) for name, size in rows.items()})}
        if self.bias:
            weights[f"{self.name}.bias"] = Weight({f"{name}.bias": (size,) for name, size in rows.items()})
        return weights

    def __call__(self, run: Pass, x: Array) -> Array:
        name = self.name
        return run.ops.linear(x, run.weights[name], run.weights[f"{name}.bias"] if self.bias else None)

    def split(self, run: Pass, x: Array) -> list[Array]:
        """Each projection's result, as a view."""
        return split_columns(self(run, x), *self.outputs.values())


@dataclass(frozen=True)
class Norm:
    """rms(x)·(offset + w)"""

    name: str
    width: int
    eps: float
    offset: float = 0

    def named(self, name: str, width: int | None = None) -> "Norm":
        """Another norm of the same kind."""
        return replace(self, name=name, width=width or self.width)

    def weights(self) -> dict[str, Weight]:
        return {self.name: Weight({f"{self.name}.weight": (self.width,)}, "float32", self.offset)}

    def __call__(self, run: Pass, x: Array, residual: Array | None = None) -> tuple[Array, Array]:
        return run.ops.add_norm(x, residual, run.weights[self.name], self.eps)


class SwiGlu:
    def __init__(self, module: str, width: int, inner: int, bias: bool = False) -> None:
        self.gate_up = Linear(module, width, {"gate_proj": inner, "up_proj": inner}, bias)
        self.down = Linear(module, inner, {"down_proj": width}, bias)

    def weights(self) -> dict[str, Weight]:
        return self.gate_up.weights() | self.down.weights()

    def __call__(self, run: Pass, x: Array) -> Array:
        return self.down(run, run.ops.swiglu(self.gate_up(run, x)))


def split_columns(x: Array, *widths: int) -> list[Array]:
    parts, start = [], 0
    for width in widths:
        parts.append(x[:, start : start + width])
        start += width
    return parts


def by_head(x: Array, heads: int) -> Array:
    return x.reshape(x.shape[0], heads, -1)


def merge_heads(x: Array) -> Array:
    return x.reshape(x.shape[0], -1)
