"""Decode steps as CUDA graphs: verify, sample, accept, commit and draft in one launch."""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from baton_workers.backends.reference.storage import Storage
from baton_workers.engine.plan import Row
from baton_workers.engine.step import Sampled, Steps
from baton_workers.models.batch import PackedLayout, Phase, pack_layout


class _Graph:
    """For up to `rows` requests with up to `drafts` drafts each."""

    def __init__(self, steps: Steps, storage: Storage, rows: int, drafts: int, pool: Any) -> None:
        self._storage, self._rows, self._drafts = storage, rows, drafts
        self._loaded: list[tuple[int, int]] = []
        # Captured with padding alone, so no request's state is touched.
        verifying, drafting = self._pack(())
        self._inputs = storage.upload(np.concatenate([verifying.buffer, drafting.buffer]))

        def step() -> Sampled:
            sampled = steps.decode(storage.memory, verifying.on(self._inputs))
            if drafts:
                steps.draft(storage.memory, drafting.on(self._inputs[len(verifying.buffer) :]), drafts)
            return sampled

        step()  # Compiles kernels and picks cuBLAS's, neither of which may happen during capture.
        self._graph = torch.cuda.CUDAGraph()
        self._graph.capture_begin(pool, capture_error_mode="thread_local")
        self._sampled = step()
        self._graph.capture_end()

    def __call__(self, rows: Sequence[Row]) -> Sampled:
        """The result is overwritten by the next replay of any graph."""
        if (layout := [(row.slot, row.tokens) for row in rows]) != self._loaded:
            self._inputs.copy_(self._storage.upload(np.concatenate([packed.buffer for packed in self._pack(rows)])))
            self._loaded = layout
        self._graph.replay()
        return self._sampled

    def _pack(self, rows: Sequence[Row]) -> tuple[PackedLayout, PackedLayout]:
        slots, phase = [row.slot for row in rows], Phase.VERIFY if self._drafts else Phase.DECODE
        return (
            pack_layout(phase, slots, [row.tokens for row in rows], rows=self._rows, width=1 + self._drafts),
            pack_layout(Phase.DECODE, slots, [1] * len(slots), rows=self._rows, width=1),
        )


class DecodeGraphs:
    def __init__(
        self, steps: Steps, storage: Storage, slots: int, draft_counts: Sequence[int], progress: Callable[[float], None]
    ) -> None:
        self._sizes = batch_sizes(slots)
        self._graphs: dict[tuple[int, int], _Graph] = {}
        # They never run at once, so they share their memory. The largest goes first, and the others fit in its blocks.
        pool, stream = torch.cuda.graph_pool_handle(), torch.cuda.Stream()
        shapes = [(rows, drafts) for rows in reversed(self._sizes) for drafts in sorted(draft_counts, reverse=True)]
        torch.cuda.synchronize()
        with torch.cuda.stream(stream):
            for rows, drafts in shapes:
                self._graphs[rows, drafts] = _Graph(steps, storage, rows, drafts, pool)
                progress(len(self._graphs) / len(shapes))
        torch.cuda.synchronize()

    def __call__(self, rows: Sequence[Row], drafts: int) -> Sampled:
        return self._graphs[self._sizes[bisect_left(self._sizes, len(rows))], drafts](rows)


def batch_sizes(slots: int) -> list[int]:
    """Padding rows cost matrix products only, and those cost little more until there are hundreds of rows."""
    return [size for size in (1, 2, 4, 8, 16, 32, 48, *range(64, slots, 32)) if size < slots] + [slots]
