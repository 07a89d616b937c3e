"""Head norms, rotary embedding and the write to the paged cache, in one pass over q, k and v."""

import triton
import triton.language as tl
from torch import Tensor

from baton_workers.backends.cuda.kernels.common import Pointer, block_for, blocks_in
from baton_workers.models.batch import Batch
from baton_workers.models.ops import HeadNorms


def rope_and_cache(
    q: Tensor, k: Tensor, v: Tensor, norms: HeadNorms | None, rope: Tensor, cache: Tensor, batch: Batch
) -> Tensor:
    (tokens, heads, dim), out = q.shape, q.new_empty(q.shape)
    block = block_for(dim)
    head_block = max(1024 // block, 1)
    query_programs = blocks_in(heads, head_block)
    _rope_and_cache[tokens, query_programs + blocks_in(k.shape[1], head_block)](
        q, k, v, *(norms or (None, None, 0.0)), rope, cache, out,
        batch.layout.token_slots, batch.positions, batch.pages, batch.pages.stride(0),
        q.stride(0), q.stride(1), heads, k.shape[1], dim, rope.shape[1], cache.shape[1],
        query_programs, head_block, block,
    )  # fmt: skip
    return out


@triton.jit(do_not_specialize=["pages_stride"])
def _rope_and_cache(
    q: Pointer, k: Pointer, v: Pointer, q_norm: Pointer, k_norm: Pointer, eps: float, rope: Pointer,
    cache: Pointer, out: Pointer, token_slots: Pointer, positions: Pointer, pages: Pointer, pages_stride: int,
    STRIDE: tl.constexpr, QUERY_HEAD_STRIDE: tl.constexpr, HEADS: tl.constexpr, KV_HEADS: tl.constexpr,
    DIM: tl.constexpr, ROTARY: tl.constexpr, PAGE: tl.constexpr,
    QUERY_PROGRAMS: tl.constexpr, HEAD_BLOCK: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    token, dims = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)[None, :]
    position = tl.load(positions + token)
    angles = rope + position * ROTARY
    if tl.program_id(1) < QUERY_PROGRAMS:
        heads = tl.program_id(1) * HEAD_BLOCK + tl.arange(0, HEAD_BLOCK)[:, None]
        live = (heads < HEADS) & (dims < DIM)
        query = _norm_and_rotate(
            q + token * STRIDE + heads * QUERY_HEAD_STRIDE, q_norm, eps, angles, dims, live, DIM, ROTARY
        )
        tl.store(out + (token * HEADS + heads) * DIM + dims, query, live)
    else:
        heads = (tl.program_id(1) - QUERY_PROGRAMS) * HEAD_BLOCK + tl.arange(0, HEAD_BLOCK)[:, None]
        live = (heads < KV_HEADS) & (dims < DIM)
        page = tl.load(pages + tl.load(token_slots + token) * pages_stride + position // PAGE).to(tl.int64)
        place = cache + (page * PAGE + position % PAGE) * 2 * KV_HEADS * DIM + heads * DIM + dims
        tl.store(
            place,
            _norm_and_rotate(k + token * STRIDE + heads * DIM, k_norm, eps, angles, dims, live, DIM, ROTARY),
            live,
        )
        tl.store(place + KV_HEADS * DIM, tl.load(v + token * STRIDE + heads * DIM + dims, live), live)


@triton.jit
def _norm_and_rotate(
    heads: Pointer, norm: Pointer, eps: float, angles: Pointer, dims: tl.tensor, live: tl.tensor,
    DIM: tl.constexpr, ROTARY: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    half, rotates = ROTARY // 2, dims < ROTARY
    partners = tl.where(dims < half, dims + half, dims - half)
    x = tl.load(heads + dims, live, 0).to(tl.float32)
    partner = tl.load(heads + partners, live & rotates, 0).to(tl.float32)
    if norm is not None:
        scale = tl.rsqrt(tl.sum(x * x, 1, keep_dims=True) / DIM + eps)
        x *= scale * tl.load(norm + dims, dims < DIM, 0)
        partner *= scale * tl.load(norm + partners, rotates, 0)
    cos, sin = tl.load(angles + dims % half, rotates, 1), tl.load(angles + half + dims % half, rotates, 0)
    return x * cos + partner * tl.where(dims < half, -sin, sin)
