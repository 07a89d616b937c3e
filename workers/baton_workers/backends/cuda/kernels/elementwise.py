"""Norms and gates, each fused with its neighbours so that an activation is read once and written once."""

import triton
import triton.language as tl
from torch import Tensor

from baton_workers.backends.cuda.kernels.common import Pointer, block_for, blocks_in, silu


def add_norm(x: Tensor, residual: Tensor | None, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    (tokens, width), x = x.shape, x.contiguous()
    out, total = x.new_empty(x.shape), x if residual is None else x.new_empty(x.shape)
    block = block_for(width)
    _add_norm[(tokens,)](x, residual, weight, out, total, eps, width, block, num_warps=min(max(block // 256, 1), 8))
    return out, total


@triton.jit
def _add_norm(
    x: Pointer, residual: Pointer, weight: Pointer, out: Pointer, total: Pointer, eps: float,
    WIDTH: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    columns = tl.arange(0, BLOCK)
    live = columns < WIDTH
    at = tl.program_id(0).to(tl.int64) * WIDTH + columns
    scale = tl.load(weight + columns, live)
    values = tl.load(x + at, live, 0)
    if residual is not None:
        values = (values.to(tl.float32) + tl.load(residual + at, live, 0).to(tl.float32)).to(values.dtype)
        tl.store(total + at, values, live)
    values = values.to(tl.float32)
    tl.store(out + at, values * tl.rsqrt(tl.sum(values * values) / WIDTH + eps) * scale, live)


def gated_norm(x: Tensor, gate: Tensor, weight: Tensor, eps: float) -> Tensor:
    tokens, heads, dim = x.shape
    out, block = x.new_empty(x.shape), block_for(dim)
    head_block = max(1024 // block, 1)
    grid = tokens, blocks_in(heads, head_block)
    _gated_norm[grid](x, gate, weight, out, eps, gate.stride(0), heads, dim, head_block, block)
    return out


@triton.jit
def _gated_norm(
    x: Pointer, gate: Pointer, weight: Pointer, out: Pointer, eps: float, GATE_STRIDE: tl.constexpr,
    HEADS: tl.constexpr, DIM: tl.constexpr, HEAD_BLOCK: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    token = tl.program_id(0).to(tl.int64)
    heads = tl.program_id(1) * HEAD_BLOCK + tl.arange(0, HEAD_BLOCK)[:, None]
    dims = tl.arange(0, BLOCK)[None, :]
    at, live = heads * DIM + dims, (heads < HEADS) & (dims < DIM)
    values = tl.load(x + token * HEADS * DIM + at, live, 0).to(tl.float32)
    gates = tl.load(gate + token * GATE_STRIDE + at, live, 0).to(tl.float32)
    scale = tl.load(weight + dims, dims < DIM)
    values *= tl.rsqrt(tl.sum(values * values, 1, keep_dims=True) / DIM + eps)
    tl.store(out + token * HEADS * DIM + at, values * scale * silu(gates), live)


def swiglu(gate_up: Tensor) -> Tensor:
    tokens, width, block = len(gate_up), gate_up.shape[1] // 2, 1024
    out = gate_up.new_empty(tokens, width)
    _swiglu[(tokens * blocks_in(width, block),)](gate_up, out, width, block)
    return out


@triton.jit
def _swiglu(gate_up: Pointer, out: Pointer, WIDTH: tl.constexpr, BLOCK: tl.constexpr) -> None:
    blocks = tl.cdiv(WIDTH, BLOCK)
    token = (tl.program_id(0) // blocks).to(tl.int64)
    columns = tl.program_id(0) % blocks * BLOCK + tl.arange(0, BLOCK)
    live = columns < WIDTH
    gate = tl.load(gate_up + token * 2 * WIDTH + columns, live, 0).to(tl.float32)
    up = tl.load(gate_up + token * 2 * WIDTH + WIDTH + columns, live, 0).to(tl.float32)
    tl.store(out + token * WIDTH + columns, silu(gate) * up, live)
