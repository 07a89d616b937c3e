"""Ragged paged latent attention, for dense layers in every phase and for sparse ones that go by whole pages.

A grid step is one token, whose heads are the rows of each product. Its table of pages comes to SMEM as a block, which
is fetched again only when the table changes.
"""

from dataclasses import dataclass
from functools import partial

import jax
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from baton_workers.backends.tpu.attention import Softmax
from baton_workers.backends.tpu.kernels.common import PageFetcher, Ref, call_options
from baton_workers.backends.tpu.latent import Walk

_BLOCK_TOKENS = 512


@dataclass(frozen=True)
class AttendPages:
    interpret: bool

    def __call__(self, q: Array, cache: Array, walk: Walk, rank: int, scale: float) -> Array:
        (tokens, heads, columns), page_tokens = q.shape, cache.shape[1]
        table = (None, 1, walk.tables.shape[1])
        return pl.pallas_call(
            partial(_kernel, scale),
            out_shape=jax.ShapeDtypeStruct((tokens, heads, rank), q.dtype),
            grid_spec=pltpu.PrefetchScalarGridSpec(
                num_scalar_prefetch=2,
                grid=(tokens,),
                in_specs=[
                    pl.BlockSpec(table, lambda token, owners, _: (owners[token], 0, 0), memory_space=pltpu.SMEM),
                    pl.BlockSpec((None, heads, columns), lambda token, *_: (token, 0, 0)),
                    pl.BlockSpec(memory_space=pl.ANY),
                ],
                out_specs=pl.BlockSpec((None, heads, rank), lambda token, *_: (token, 0, 0)),
                scratch_shapes=PageFetcher.scratch(cache, max(_BLOCK_TOKENS // page_tokens, 1)),
            ),
            name="latent_attention",
            **call_options(self.interpret, "parallel"),
        )(walk.owners, walk.lengths, walk.tables[:, None], q, cache)


def _kernel(
    scale: float, owners: Ref, lengths: Ref, pages: Ref, q: Ref, cache: Ref, out: Ref, buffers: Ref, arrived: Ref
) -> None:
    _, block_pages, page_tokens, columns = buffers.shape
    block_tokens, length = block_pages * page_tokens, lengths[pl.program_id(0)]
    fetcher = PageFetcher(cache, lambda index: pages[0, index], length, buffers, arrived)

    def extend(block: Array, softmax: Softmax) -> Softmax:
        fetcher.start(block + 1)
        fetcher.wait(block)
        rows = buffers[block % 2].reshape(block_tokens, columns).view(q.dtype)
        return softmax.extend(q[...], rows, rows[:, : out.shape[1]], block * block_tokens, length, length, scale)

    fetcher.start(0)
    softmax = lax.fori_loop(0, pl.cdiv(length, block_tokens), extend, Softmax.start(out.shape))
    out[...] = softmax.result().astype(out.dtype)
