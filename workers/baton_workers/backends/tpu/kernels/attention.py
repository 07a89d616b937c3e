"""Ragged paged attention, for every phase.

A grid step is one tile of queries. It fetches just the pages that the tile can see, a block at a time, into one of two
buffers while it works on the other.
"""

from functools import partial

import jax
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from baton_workers.backends.tpu.attention import QueryTiles, Softmax, packed
from baton_workers.backends.tpu.kernels.common import PageFetcher, Ref, call_options, largest_divisor
from baton_workers.models.batch import Batch

_BLOCK_TOKENS = 256
_BLOCK_BYTES = 1 << 20
_TABLE_ENTRIES = 1 << 16  # A quarter of SMEM. Tiles whose page tables need more take several calls.


@partial(jax.jit, static_argnames="interpret")
def attend(q: Array, gate: Array | None, cache: Array, batch: Batch, *, interpret: bool) -> Array:
    tiles = QueryTiles.of(q, cache, batch)
    count, table_width = tiles.pages.shape
    group = largest_divisor(count, _TABLE_ENTRIES // table_width)
    if group == count:
        return packed(_attend(cache, interpret, tiles), q, gate)
    groups = jax.tree.map(lambda x: x.reshape(-1, group, *x.shape[1:]), tiles)
    return packed(lax.map(partial(_attend, cache, interpret), groups).reshape(tiles.q.shape), q, gate)


def _attend(cache: Array, interpret: bool, tiles: QueryTiles) -> Array:
    _, page_tokens, columns = cache.shape
    block_pages = max(min(_BLOCK_TOKENS, _BLOCK_BYTES // (columns * cache.dtype.itemsize)) // page_tokens, 1)

    def tile_block(x: Array) -> pl.BlockSpec:
        return pl.BlockSpec((None, *x.shape[1:]), lambda tile, *_: (tile, *[0] * (x.ndim - 1)))

    return pl.pallas_call(
        partial(_kernel, tiles.pages.shape[1]),
        out_shape=jax.ShapeDtypeStruct(tiles.q.shape, tiles.q.dtype),
        grid_spec=pltpu.PrefetchScalarGridSpec(
            num_scalar_prefetch=2,
            grid=(len(tiles.q),),
            in_specs=[tile_block(tiles.q), tile_block(tiles.positions), pl.BlockSpec(memory_space=pl.ANY)],
            out_specs=tile_block(tiles.q),
            scratch_shapes=PageFetcher.scratch(cache, block_pages),
        ),
        name="paged_attention",
        **call_options(interpret, "parallel"),
    )(tiles.lengths, tiles.pages.ravel(), tiles.q, tiles.positions, cache)  # SMEM would pad a matrix.


def _kernel(
    table_width: int, lengths: Ref, pages: Ref, q: Ref, positions: Ref, cache: Ref, out: Ref, buffers: Ref, arrived: Ref
) -> None:
    _, block_pages, page_tokens, _ = buffers.shape
    (kv_heads, queries, dim), block_tokens = q.shape, block_pages * page_tokens
    tile = pl.program_id(0)
    length = lengths[tile]
    fetcher = PageFetcher(cache, lambda index: pages[tile * table_width + index], length, buffers, arrived)

    def extend(block: Array, heads: list[Softmax]) -> list[Softmax]:
        fetcher.start(block + 1)
        fetcher.wait(block)

        def columns(head: int) -> Array:
            return buffers[block % 2, :, :, head * dim : (head + 1) * dim].reshape(block_tokens, dim).view(q.dtype)

        seen = block * block_tokens, positions[...], length
        return [
            softmax.extend(q[head], columns(head), columns(kv_heads + head), *seen)
            for head, softmax in enumerate(heads)
        ]

    fetcher.start(0)
    heads = lax.fori_loop(0, pl.cdiv(length, block_tokens), extend, [Softmax.start((queries, dim))] * kv_heads)
    for head, softmax in enumerate(heads):
        out[head] = softmax.result().astype(out.dtype)
