"""Between a blob's rows, which are the same at every degree of tensor parallelism, and the ranks' shares of them."""

from collections.abc import Mapping

import numpy as np

from baton_store.snapshot.schema import Schema, StateSpec
from baton_workers.models.decoder import Model
from baton_workers.models.sharding import Cut, Rank


class StateShares:
    def __init__(self, model: Model, degree: int, dtype: str) -> None:
        shards = [model.shard(Rank(number, degree)) for number in range(degree)]
        self.schema: Schema = model.schema(dtype)
        self._own = {spec.name: spec for spec in shards[0].schema(dtype)}
        self._cuts = [shard.state_cuts() for shard in shards]

    def own(self, spec: StateSpec) -> StateSpec:
        """As each rank holds it."""
        return self._own[spec.name]

    def holders(self, spec: StateSpec) -> list[int]:
        """Rank 0, and every other whose share is not a copy of an earlier one's."""
        cuts = self._wire_cuts(spec)
        return [number for number, cut in enumerate(cuts) if cut not in cuts[:number]]

    def split(self, spec: StateSpec, rows: np.ndarray) -> list[np.ndarray]:
        return [cut.take(rows) if cut else rows for cut in self._wire_cuts(spec)]

    def join(self, spec: StateSpec, parts: Mapping[int, np.ndarray]) -> np.ndarray:
        """From the shares of its `holders`, by rank."""
        if len(parts) == 1:
            return parts[0]
        rows = np.empty([size for _, size in spec.wire_axes(len(parts[0]))], parts[0].dtype)
        for number, cut in enumerate(self._wire_cuts(spec)):
            if cut and number in parts:
                cut.put(rows, parts[number])
        return rows

    def _wire_cuts(self, spec: StateSpec) -> list[Cut | None]:
        leading = len(spec.wire_axes(1)) - len(spec.axes)
        cuts = (by_state.get(spec.name) if self.own(spec) != spec else None for by_state in self._cuts)
        return [cut and cut._replace(axis=leading + cut.axis) for cut in cuts]
