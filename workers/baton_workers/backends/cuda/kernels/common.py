"""Small pieces that several kernels share."""

from typing import TypeAlias

import torch
import triton
import triton.language as tl

from baton_workers.models.batch import TILE_TOKENS

Pointer: TypeAlias = tl.tensor
Scalar: TypeAlias = tl.tensor

MULTIPROCESSORS = 132  # Of an H100. A launch needs at least as many programs to fill it.
TILE = tl.constexpr(TILE_TOKENS)


def block_for(size: int, least: int = 1) -> int:
    """The power of two that covers `size`. A matrix product needs at least 16 along each axis."""
    return max(1 << (size - 1).bit_length(), least)


def blocks_in(size: int, block: int) -> int:
    return -(-size // block)


def dot_precision(dtype: torch.dtype) -> str:
    """For products of float32 operands: a float32 model gets all 24 bits."""
    return "ieee" if dtype == torch.float32 else "tf32"


@triton.jit
def silu(x: tl.tensor) -> tl.tensor:
    return x * tl.sigmoid(x)


@triton.jit
def log1p(x: tl.tensor) -> tl.tensor:
    """For small x, 1 + x would round away most of it."""
    series = x * (1 - x * (1 / 2 - x * (1 / 3 - x * (1 / 4 - x / 5))))
    return tl.where(tl.abs(x) < 1 / 32, series, tl.log(1 + x))


@triton.jit
def delta_gates(a: tl.tensor, b: tl.tensor, a_log: Scalar, dt_bias: Scalar, live: tl.tensor) -> tuple:
    """Log-decay and β. Both are 0 where not `live`, which leaves the state as it is."""
    x = a.to(tl.float32) + dt_bias
    softplus = tl.maximum(x, 0) + log1p(tl.exp(-tl.abs(x)))
    return tl.where(live, -tl.exp(a_log) * softplus, 0), tl.where(live, tl.sigmoid(b.to(tl.float32)), 0)


@triton.jit
def inverse_length(x: tl.tensor, axis: tl.constexpr) -> tl.tensor:
    x = x.to(tl.float32)
    return tl.rsqrt(tl.sum(x * x, axis) + 1e-6)
