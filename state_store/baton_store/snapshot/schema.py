"""State declared as data. Pool sizes, snapshot sizes, export and import all derive from these declarations."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from enum import Enum

import ml_dtypes
import numpy as np

DTYPES: dict[str, np.dtype] = {"float32": np.dtype("<f4"), "bfloat16": np.dtype(ml_dtypes.bfloat16)}

# Tokens in a blob of paged state, whatever page size a worker uses inside.
WIRE_PAGE_TOKENS = 64

Axes = tuple[tuple[str, int], ...]


class Kind(Enum):
    PAGED = "paged"  # A row for each token.
    SLOT = "slot"  # One row for the whole request.


@dataclass(frozen=True)
class StateSpec:
    name: str
    kind: Kind
    axes: Axes  # Of one row in one layer.
    dtype: str
    layers: int = 1
    # Only drafts depend on it, so a snapshot is whole without it and a worker that does not draft passes it over.
    speculative: bool = False

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(size for _, size in self.axes)

    @property
    def row_bytes(self) -> int:
        """Of one token (paged) or one request (slot), over all layers."""
        return self.layers * math.prod(self.shape) * DTYPES[self.dtype].itemsize

    def wire_axes(self, rows: int) -> Axes:
        """The axes of a blob that holds this many tokens (paged) or layers (slot)."""
        if self.kind is Kind.PAGED:
            return (("token", rows), ("layer", self.layers), *self.axes)
        return (("layer", rows), *self.axes)

    def wire_spans(self, tokens: int) -> Iterator[range]:
        """How the state of this many tokens divides into blobs, along their first axis."""
        extent, step = (tokens, WIRE_PAGE_TOKENS) if self.kind is Kind.PAGED else (self.layers, 1)
        return (range(start, min(start + step, extent)) for start in range(0, extent, step))


Schema = Sequence[StateSpec]


def row_bytes(schema: Schema, kind: Kind) -> int:
    return sum(spec.row_bytes for spec in schema if spec.kind is kind)
