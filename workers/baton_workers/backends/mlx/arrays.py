"""Between NumPy's arrays and MLX's, and weights that stay quantised on the device."""

from dataclasses import dataclass
from itertools import groupby

import mlx.core as mx
import numpy as np

from baton_store.snapshot.schema import DTYPES
from baton_workers.checkpoint.quantised import Packing, Quantised

MLX_DTYPES = {"float32": mx.float32, "bfloat16": mx.bfloat16}


def from_numpy(array: np.ndarray) -> mx.array:
    array = np.ascontiguousarray(array)
    if array.dtype == DTYPES["bfloat16"]:
        return mx.array(array.view(np.uint16)).view(mx.bfloat16)
    return mx.array(array)


def place(arrays: list[np.ndarray], dtype: str) -> mx.array:
    joined = mx.concatenate([from_numpy(array).astype(MLX_DTYPES[dtype]) for array in arrays])
    mx.eval(joined)  # Only an evaluated array may pass to another thread.
    return joined


@dataclass(frozen=True)
class QuantisedMatrix:
    words: mx.array
    scales: mx.array
    biases: mx.array
    packing: Packing

    def rows(self, ids: mx.array) -> mx.array:
        bits, group_size = self.packing
        return mx.dequantize(self.words[ids], self.scales[ids], self.biases[ids], group_size=group_size, bits=bits)

    def project(self, x: mx.array) -> mx.array:
        bits, group_size = self.packing
        return mx.quantized_matmul(x, self.words, self.scales, self.biases, group_size=group_size, bits=bits)


Matrix = mx.array | QuantisedMatrix | list["Matrix"]
"""A list holds the row blocks of projections that read the same input but are quantised differently."""


def place_quantised(parts: list[np.ndarray | Quantised], dtype: str) -> Matrix:
    blocks: list[Matrix] = []
    for packing, group in groupby(parts, lambda part: part.packing if isinstance(part, Quantised) else None):
        alike = list(group)
        if packing:
            words, scales, biases, _ = map(list, zip(*alike, strict=True))
            joined = from_numpy(np.concatenate(words))
            blocks.append(QuantisedMatrix(joined, place(scales, dtype), place(biases, dtype), packing))
        else:
            blocks.append(place([np.asarray(part) for part in alike], dtype))
    return blocks if len(blocks) > 1 else blocks[0]


def project(x: mx.array, matrix: Matrix) -> mx.array:
    if isinstance(matrix, mx.array):
        return x @ matrix.T
    if isinstance(matrix, QuantisedMatrix):
        return matrix.project(x)
    return mx.concatenate([project(x, block) for block in matrix], axis=-1)


def widen(array: mx.array, size: int, axis: int) -> mx.array:
    """With zeros at the end of an axis, if that is shorter than `size`."""
    if array.shape[axis] >= size:
        return array
    shape = list(array.shape)
    shape[axis] = size - shape[axis]
    zeros = mx.zeros(shape, array.dtype)
    return mx.concatenate([array, zeros], axis) if array.size else zeros
