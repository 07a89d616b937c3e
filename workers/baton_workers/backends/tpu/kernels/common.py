"""What the kernels share."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

Ref = Any
"""A block in VMEM, a table in SMEM, or a whole array in HBM."""


def largest_divisor(count: int, limit: int) -> int:
    return max(size for size in range(1, max(min(count, limit), 1) + 1) if count % size == 0)


def call_options(interpret: bool, *dimension_semantics: Any) -> dict[str, Any]:
    return {
        "compiler_params": pltpu.CompilerParams(dimension_semantics=dimension_semantics),
        "interpret": pltpu.InterpretParams() if interpret else False,
    }


class PageFetcher(NamedTuple):
    """Copies the pages that hold a sequence's rows, a block at a time, to each of two buffers in turn."""

    cache: Ref
    page_at: Callable[[Array], Array]  # From an index in the sequence's table.
    length: Array  # In rows.
    buffers: Ref
    arrived: Ref

    @staticmethod
    def scratch(cache: Array, block_pages: int) -> list[Any]:
        return [pltpu.VMEM((2, block_pages, *cache.shape[1:]), cache.dtype), pltpu.SemaphoreType.DMA((2,))]

    def start(self, block: Array | int) -> None:
        self._each_page("start", block)

    def wait(self, block: Array | int) -> None:
        self._each_page("wait", block)

    def _each_page(self, action: str, block: Array | int) -> None:
        _, block_pages, page_tokens, _ = self.buffers.shape
        first, side = block * block_pages, block % 2

        @pl.loop(0, jnp.clip(pl.cdiv(self.length, page_tokens) - first, 0, block_pages))
        def copy_page(index: Array) -> None:
            page = self.cache.at[self.page_at(first + index)]
            getattr(pltpu.make_async_copy(page, self.buffers.at[side, index], self.arrived.at[side]), action)()
