"""What every part of a model is made of: declared weights, and a pass to run in."""

import math
from collections.abc import Callable, Mapping
from copy import copy
from dataclasses import dataclass, field, replace
from typing import Literal, NamedTuple, Protocol, Self

import numpy as np

from baton_store.snapshot.schema import DTYPES, StateSpec
from baton_workers.models.batch import Array, Batch, Commit, Pools
from baton_workers.models.ops import ModelOps, Selection
from baton_workers.models.sharding import Collectives, Cut, Rank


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
    cuts: Mapping[str, Cut] = field(default_factory=dict)  # Of those sources that are not taken whole.
    product: Literal["dense", "experts"] | None = None  # If `linear` or `moe` multiplies by it, and nothing else does.

    @property
    def shape(self) -> tuple[int, ...]:
        if self.derived:
            return self.derived.shape
        shapes = list(map(self.part_shape, self.sources))
        return sum(shape[0] for shape in shapes), *shapes[0][1:]

    def part_shape(self, source: str) -> tuple[int, ...]:
        return self.cuts[source].shape_of(self.sources[source]) if source in self.cuts else self.sources[source]

    def divided(self, rank: Rank, axis: int = 0) -> "Weight":
        """With the rank's share of each source."""
        if rank.degree == 1:
            return self
        return replace(self, cuts={name: rank.cut(shape[axis], axis) for name, shape in self.sources.items()})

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
    collectives: Collectives | None = None  # For a sharded model.

    @property
    def ranks(self) -> Collectives:
        assert self.collectives, "a sharded model needs its back end's collectives"
        return self.collectives


class Mixer(Protocol):
    def weights(self) -> dict[str, Weight]: ...

    def state(self, dtype: str) -> list[StateSpec]:
        """Of this layer alone. Layers that declare the same name share a pool."""

    def shard(self, rank: Rank) -> Self: ...

    def state_cuts(self) -> dict[str, Cut]:
        """What a shard holds of one row of each state. It holds all of those that are not named."""

    def __call__(self, run: Pass, x: Array) -> Array: ...


class FeedForward(Protocol):
    def weights(self) -> dict[str, Weight]: ...

    def shard(self, rank: Rank) -> Self: ...

    def __call__(self, run: Pass, x: Array) -> Array: ...


@dataclass(frozen=True)
class Linear:
    """One matrix product for several of the checkpoint's projections, which all read the same input."""

    module: str
    inputs: int
    outputs: Mapping[str, int]  # By projection.
    bias: bool = False
    rows: Mapping[str, Cut] = field(default_factory=dict)  # Of each projection that a rank computes only a part of.
    columns: Rank | None = None  # If it multiplies by only this rank's share of the inputs.
    sums: bool = False  # Whether it then adds up the ranks' results.

    @property
    def name(self) -> str:
        return f"{self.module}.{'+'.join(self.outputs)}"

    def weights(self) -> dict[str, Weight]:
        rows = {f"{self.module}.{projection}": size for projection, size in self.outputs.items()}

        def joined(kind: str, *columns: int) -> Weight:
            cuts = {f"{self.module}.{projection}.{kind}": cut for projection, cut in self.rows.items()}
            return Weight({f"{name}.{kind}": (size, *columns) for name, size in rows.items()}, cuts=cuts)

        matrix = replace(joined("weight", self.inputs), product="dense")
        weights = {self.name: matrix.divided(self.columns, axis=1) if self.columns else matrix}
        return weights | ({f"{self.name}.bias": joined("bias")} if self.bias else {})

    def by_rows(self, rank: Rank, but: Mapping[str, Rank | Cut] | None = None) -> "Linear":
        """Each rank computes its share of each projection, unless that has another rank or a cut of its own."""
        shares = dict.fromkeys(self.outputs, rank) | dict(but or {})
        rows = {name: by.cut(self.outputs[name]) if isinstance(by, Rank) else by for name, by in shares.items()}
        return replace(self, rows=rows)

    def by_columns(self, rank: Rank, sums: bool = True) -> "Linear":
        return replace(self, columns=rank, sums=sums)

    def __call__(self, run: Pass, x: Array) -> Array:
        name = self.name
        weight, bias = run.weights[name], run.weights[f"{name}.bias"] if self.bias else None
        if not self.sums:
            return run.ops.linear(x, weight, bias)
        total = run.ranks.sum(run.ops.linear(x, weight))
        return total if bias is None else total + bias

    def split(self, run: Pass, x: Array) -> list[Array]:
        """Each projection's result, as a view."""
        widths = (self.rows[name].size if name in self.rows else size for name, size in self.outputs.items())
        return split_columns(self(run, x), *widths)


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

    def shard(self, rank: Rank, sums: bool = True) -> Self:
        rank.divide(self.down.inputs, "feed-forward channels")
        own = copy(self)
        own.gate_up, own.down = self.gate_up.by_rows(rank), self.down.by_columns(rank, sums)
        return own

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
