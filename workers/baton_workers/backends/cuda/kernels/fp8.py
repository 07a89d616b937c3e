"""Products with FP8 matrices. Activations keep their dtype, so answers are those of the widened weights.

A few tokens' time goes to reading the matrix, so a kernel multiplies by it as it lies. Many tokens' goes to arithmetic,
so it is widened first, and cuBLAS multiplies.
"""

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from baton_workers.backends.cuda.kernels.common import Pointer, blocks_in, dot_precision
from baton_workers.models.ops import MOST_WIDENED, Fp8Weight

_FEW_TOKENS = 256


def linear(x: Tensor, weight: Fp8Weight, bias: Tensor | None) -> Tensor:
    (tokens, inputs), outputs, rest = x.shape, len(weight.codes), weight.rest
    out = x.new_empty(tokens, outputs + (0 if rest is None else len(rest)))
    if tokens <= _FEW_TOKENS:
        rows, columns = (16, 32) if tokens <= 16 else (64, 64)
        _multiply[blocks_in(tokens, rows), blocks_in(outputs, columns)](
            x, weight.codes, weight.scales, out, tokens, x.stride(0), out.stride(0), inputs, outputs, weight.group,
            rows, columns, min(weight.group, 256 // x.element_size()), dot_precision(x.dtype), num_stages=4,
        )  # fmt: skip
    else:
        for first in range(0, outputs, step := max(MOST_WIDENED // inputs, 1)):
            codes, scales = weight.codes[first : first + step], weight.scales[first : first + step]
            widened = x.new_empty(codes.shape)
            _widen[len(codes), blocks_in(inputs, 1024)](codes, scales, widened, inputs, weight.group, 1024)
            torch.mm(x, widened.T, out=out[:, first : first + len(codes)])
    if rest is not None:
        out[:, outputs:] = F.linear(x, rest)
    return out if bias is None else out.add_(bias)


@triton.jit
def tile_product(
    x: tl.tensor, total: tl.tensor, matrix: Pointer, scales: Pointer, rows: tl.tensor, live: tl.tensor, first: int,
    INPUTS: tl.constexpr, GROUP: tl.constexpr, DEPTH: tl.constexpr, PRECISION: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Adds x, [token, DEPTH], times a tile of the matrix: `rows`, [1, row], from column `first`. It is FP8 if it has
    `scales`, and then the tile lies within one group.
    """
    inputs = first + tl.arange(0, DEPTH)[:, None]
    tile = tl.load(matrix + rows * INPUTS + inputs, live & (inputs < INPUTS), 0)
    if scales is None:
        total = tl.dot(x, tile, total, input_precision=PRECISION)
    else:
        factors = tl.load(scales + rows * tl.cdiv(INPUTS, GROUP) + first // GROUP, live, 0)
        total += tl.dot(x, tile.to(tl.float8e4nv, bitcast=True).to(x.dtype), input_precision=PRECISION) * factors
    return total


@triton.jit(do_not_specialize=["tokens"])
def _multiply(
    source: Pointer, codes: Pointer, scales: Pointer, out: Pointer, tokens: int,
    SOURCE_STRIDE: tl.constexpr, OUT_STRIDE: tl.constexpr, INPUTS: tl.constexpr, OUTPUTS: tl.constexpr,
    GROUP: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr, PRECISION: tl.constexpr,
) -> None:  # fmt: skip
    places = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    columns = tl.program_id(1).to(tl.int64) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    total = tl.zeros([ROWS, COLUMNS], tl.float32)
    for first in range(0, INPUTS, DEPTH):
        inputs = first + tl.arange(0, DEPTH)[None, :]
        x = tl.load(source + places * SOURCE_STRIDE + inputs, (places < tokens) & (inputs < INPUTS), 0)
        total = tile_product(
            x, total, codes, scales, columns, columns < OUTPUTS, first, INPUTS, GROUP, DEPTH, PRECISION
        )
    tl.store(out + places * OUT_STRIDE + columns, total, (places < tokens) & (columns < OUTPUTS))


@triton.jit
def _widen(
    codes: Pointer, scales: Pointer, out: Pointer, INPUTS: tl.constexpr, GROUP: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    row, inputs = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    values = tl.load(codes + row * INPUTS + inputs, inputs < INPUTS, 0).to(tl.float8e4nv, bitcast=True).to(tl.float32)
    factors = tl.load(scales + row * tl.cdiv(INPUTS, GROUP) + inputs // GROUP, inputs < INPUTS, 0)
    tl.store(out + row * INPUTS + inputs, values * factors, inputs < INPUTS)
