"""Compiles functions ahead of time. A compiled program refuses any other shape, so nothing can compile by surprise."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, as_completed
from functools import cache
from typing import Any

import jax
from jax.sharding import SingleDeviceSharding
from jax.stages import Compiled, Lowered

from baton_workers.host import usable_cores


def lower(function: Callable[..., Any], examples: Any, device: Any, donates: bool) -> Lowered:
    """For arguments shaped like `examples`. If it `donates`, the first one's memory is used for its results."""
    sharding = SingleDeviceSharding(device)
    shapes = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding), examples)
    return jax.jit(function, donate_argnums=(0,) if donates else (), out_shardings=sharding).lower(*shapes)


class Programs:
    """Tracing holds the interpreter's lock, so it happens on the caller's thread. Compiling goes on beside it."""

    def __init__(self, device: Any, on_demand: bool = False) -> None:
        self.device, self._on_demand = device, on_demand
        self._compilers = ThreadPoolExecutor(usable_cores(), "compiler")
        self._compiling: list[Future[Compiled]] = []

    def add(self, function: Callable[..., Any], *examples: Any, donates: bool = False) -> Callable[..., Any]:
        shapes = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), examples)
        compiled: Callable[[], Compiled]
        if self._on_demand:
            compiled = cache(lambda: lower(function, shapes, self.device, donates).compile())
        else:
            self._compiling.append(self._compilers.submit(lower(function, shapes, self.device, donates).compile))
            compiled = self._compiling[-1].result
        return lambda *arguments: compiled()(*arguments)

    def finish(self, progress: Callable[[float], None]) -> None:
        with self._compilers:
            for count, future in enumerate(as_completed(self._compiling), 1):
                future.result()
                progress(count / len(self._compiling))
