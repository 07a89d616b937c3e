"""Compiles functions ahead of time. A compiled program refuses any other shape, so nothing can compile by surprise."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, as_completed
from functools import cache
from typing import Any

import jax
import numpy as np
from jax.stages import Compiled

from baton_workers.backends.tpu.mesh import Mesh
from baton_workers.host import usable_cores


class Programs:
    """Tracing holds the interpreter's lock, so it happens on the caller's thread. Compiling goes on beside it."""

    def __init__(self, mesh: Mesh, on_demand: bool = False) -> None:
        self.mesh, self._on_demand = mesh, on_demand
        self._compilers = ThreadPoolExecutor(usable_cores(), "compiler")
        self._compiling: list[Future[Compiled]] = []

    def add(self, function: Callable[..., Any], *examples: Any, donates: bool = False) -> Callable[..., Any]:
        shapes = jax.tree.map(
            lambda x: x if isinstance(x, np.ndarray) else jax.ShapeDtypeStruct(x.shape, x.dtype), examples
        )
        compiled: Callable[[], Compiled]
        if self._on_demand:
            compiled = cache(lambda: self.mesh.lower(function, shapes, donates).compile())
        else:
            self._compiling.append(self._compilers.submit(self.mesh.lower(function, shapes, donates).compile))
            compiled = self._compiling[-1].result
        return lambda *arguments: compiled()(*arguments)

    def finish(self, progress: Callable[[float], None]) -> None:
        with self._compilers:
            for count, future in enumerate(as_completed(self._compiling), 1):
                future.result()
                progress(count / len(self._compiling))
