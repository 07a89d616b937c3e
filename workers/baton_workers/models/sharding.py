"""Tensor parallelism as data: which part of each weight and of each state a rank holds.

Each part of a model has a `shard`, which gives that same part with fewer heads or columns. All ranks then run the same
code on arrays of the same shapes, as one compiled program needs, and differ only in their weights.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple, Protocol

import numpy as np

from baton_workers.errors import SetupError
from baton_workers.models.batch import Array

MAX_DEGREE = 64


class Cut(NamedTuple):
    """These runs along one axis, joined in this order. Where they pass the array's end, they hold zeros."""

    axis: int
    runs: tuple[range, ...]

    @property
    def size(self) -> int:
        return sum(map(len, self.runs))

    def shape_of(self, whole: Sequence[int]) -> tuple[int, ...]:
        return *whole[: self.axis], self.size, *whole[self.axis + 1 :]

    def take(self, whole: np.ndarray) -> np.ndarray:
        """A copy. It touches nothing else of `whole`, which may be a mapped file."""
        part = np.zeros(self.shape_of(whole.shape), whole.dtype)
        for start, run in self._placed():
            rows = whole.swapaxes(0, self.axis)[run.start : run.stop]
            part.swapaxes(0, self.axis)[start : start + len(rows)] = rows
        return part

    def put(self, whole: np.ndarray, part: np.ndarray) -> None:
        for start, run in self._placed():
            whole.swapaxes(0, self.axis)[run.start : run.stop] = part.swapaxes(0, self.axis)[start : start + len(run)]

    def _placed(self) -> list[tuple[int, range]]:
        return list(zip(accumulate(map(len, self.runs), initial=0), self.runs, strict=False))


@dataclass(frozen=True)
class Rank:
    number: int = 0
    degree: int = 1

    def divide(self, count: int, what: str) -> int:
        """How many each rank gets."""
        if count % self.degree:
            raise SetupError(f"--tensor-parallel {self.degree} does not divide the model's {count} {what}")
        return count // self.degree

    def among(self, heads: int, what: str) -> "Rank":
        """For key heads, of which there may be fewer than ranks. Then neighbouring ranks hold the same one."""
        if self.degree % heads:
            self.divide(heads, what)
            return self
        return Rank(self.number * heads // self.degree, heads)

    def run(self, size: int, start: int = 0) -> range:
        """Its share of `size` places. If they do not divide, the last ranks' shares pass the end."""
        share = -(-size // self.degree)
        return range(start + self.number * share, start + (self.number + 1) * share)

    def cut(self, size: int, axis: int = 0) -> Cut:
        return Cut(axis, (self.run(size),))


class Collectives(Protocol):
    """The operators that span a worker's ranks. Every rank gets the very same result."""

    def sum(self, x: Array) -> Array:
        """It may overwrite x."""

    def join(self, x: Array, columns: int) -> Array:
        """The ranks' matrices side by side, as far as that many columns."""

    def embed(self, table: Array, ids: Array) -> Array:
        """Each id's row, from whichever rank has it. The ranks' tables are runs of equal length."""
