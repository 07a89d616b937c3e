"""Block-scaled FP8: a weight is an e4m3 number times the scale of its block of 128 rows and 128 columns."""

import math
from collections.abc import Callable
from typing import NamedTuple

import ml_dtypes
import numpy as np

from baton_workers.models.sharding import Cut

FP8_BLOCK = 128

_VALUES = np.arange(256, dtype=np.uint8).view(ml_dtypes.float8_e4m3fn).astype(np.float32)
_LARGEST = 448


def scale_group(cut: Cut | None) -> int:
    """How many columns share a scale. It is less than a block where the ranks' shares begin inside blocks."""
    return math.gcd(FP8_BLOCK, cut.size) if cut and cut.axis else FP8_BLOCK


class Fp8(NamedTuple):
    """Each row has its own copy of its scales. That takes 3% more room, and lets any rows of any matrices be joined."""

    codes: np.ndarray  # uint8 [row, column]
    scales: np.ndarray  # float32 [row, ⌈column / group⌉]
    group: int

    @classmethod
    def from_blocks(cls, codes: np.ndarray, block_scales: np.ndarray, cut: Cut) -> "Fp8":
        scales, group = block_scales.astype(np.float32).repeat(FP8_BLOCK, axis=0)[: len(codes)], scale_group(cut)
        if not cut.axis:
            return cls(cut.take(codes), cut.take(scales), group)
        [columns] = cut.runs
        return cls(cut.take(codes), scales.take(np.array(columns[::group]) // FP8_BLOCK, axis=1), group)

    @classmethod
    def rounded(cls, read: Callable[[Cut], np.ndarray], cut: Cut) -> "Fp8":
        """It reads whole blocks, so that a weight's value does not depend on how the matrix is cut."""
        parts = []
        for run in cut.runs:
            first = run.start - run.start % FP8_BLOCK
            blocks = read(Cut(cut.axis, (range(first, run.stop + -run.stop % FP8_BLOCK),)))
            parts.append(cls.from_blocks(*_round(blocks), Cut(cut.axis, (range(run.start - first, run.stop - first),))))
        codes, scales, groups = zip(*parts, strict=True)
        return cls(np.concatenate(codes), np.concatenate(scales), groups[0])

    def dequantise(self) -> np.ndarray:
        values = _VALUES[self.codes]
        for first in range(0, len(values), FP8_BLOCK):
            rows = slice(first, first + FP8_BLOCK)
            values[rows] *= self.scales[rows].repeat(self.group, axis=1)[:, : values.shape[1]]
        return values


def _round(matrix: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The codes, and each block's scale, which takes its largest weight to the largest code."""
    codes, scales, columns = np.empty(matrix.shape, ml_dtypes.float8_e4m3fn), [], matrix.shape[1]
    for first in range(0, len(matrix), FP8_BLOCK):
        rows = matrix[first : first + FP8_BLOCK].astype(np.float32)
        largest = np.maximum.reduceat(np.abs(rows).max(0), np.arange(0, columns, FP8_BLOCK))
        scales.append(np.maximum(largest / _LARGEST, np.finfo(np.float32).tiny))
        codes[first : first + FP8_BLOCK] = rows / scales[-1].repeat(FP8_BLOCK)[:columns]
    return codes.view(np.uint8), np.stack(scales)
