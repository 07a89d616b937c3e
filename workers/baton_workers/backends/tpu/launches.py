"""Steps as pure functions of (memory, weights, rows), the few shapes they are compiled for, and how rows fill those."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from jax import Array

from baton_workers.backends.tpu.mesh import MeshCollectives
from baton_workers.backends.tpu.tiles import Bucket
from baton_workers.engine.capacity import Capacity
from baton_workers.engine.plan import Row
from baton_workers.engine.step import Memory, Sampled, Scored, Steps
from baton_workers.models.batch import TILE_TOKENS, Phase, Table
from baton_workers.models.decoder import Model
from baton_workers.models.ops import Logprobs, Ops

_PREFILL_GROWTH = 4  # From one bucket's tokens to the next one's.
_PREFILL_BUCKETS = 3


@dataclass(frozen=True)
class PureSteps:
    model: Model
    ops: Ops

    def step(self, bucket: Bucket, memory: Memory, weights: Mapping[str, Array], rows: Array) -> tuple[Memory, Sampled]:
        """A verify step goes on to draft. After a prefill that is left to `draft`, as only some rows need it."""
        steps = self._with(weights)
        sampled = (steps.prefill if bucket.phase is Phase.PREFILL else steps.decode)(memory, bucket.layout(rows))
        if bucket.phase is Phase.VERIFY:
            memory = self.draft(bucket.width - 1, memory, weights, rows.at[1].min(1))
        return memory, sampled

    def draft(self, count: int, memory: Memory, weights: Mapping[str, Array], rows: Array) -> Memory:
        self._with(weights).draft(memory, Bucket.decode(rows.shape[1]).layout(rows), count)
        return memory

    def score(self, table: Table, weights: Mapping[str, Array], hidden: Array, block: Array) -> Logprobs:
        return self._with(weights).score(table, hidden, Scored(*block))

    def _with(self, weights: Mapping[str, Array]) -> Steps:
        return Steps(self.model, self.ops, weights, MeshCollectives())


def prefill_buckets(capacity: Capacity) -> list[Bucket]:
    """Smallest first. The largest holds any one chunk."""
    most = -(-min(capacity.prefill_tokens, capacity.max_context) // TILE_TOKENS)
    sizes = {most // _PREFILL_GROWTH**level for level in range(_PREFILL_BUCKETS)} - {0}
    return [Bucket.prefill(min(tiles, capacity.slots), tiles) for tiles in sorted(sizes)]


def decode_buckets(capacity: Capacity, sizes: Sequence[int], drafts: int) -> list[Bucket]:
    return [Bucket.decode(rows, drafts) for rows in sorted({min(size, capacity.slots) for size in sizes})]


def launches(rows: Sequence[Row], buckets: Sequence[Bucket]) -> Iterator[tuple[Bucket, Sequence[Row]]]:
    """Rows in order, as many at a time as the largest bucket holds, each run in the smallest one that holds it."""
    largest, first = buckets[-1], 0
    while first < len(rows):
        end, tiles = first, 0
        for row in rows[first : first + largest.rows]:
            tiles += -(-row.tokens // largest.tile_tokens)
            if tiles > largest.tiles and end > first:
                break
            end += 1
        counts = [row.tokens for row in rows[first:end]]
        yield next((bucket for bucket in buckets if bucket.holds(counts)), largest), rows[first:end]
        first = end
