"""The indexer of sparse attention: a cheap score for every earlier token, of which attention then sees the best."""

from dataclasses import dataclass

from baton_store.snapshot.schema import Kind, StateSpec
from baton_workers.models.batch import Array, Phase
from baton_workers.models.ops import Selection
from baton_workers.models.parts import Linear, Pass, Weight, by_head, merge_heads
from baton_workers.models.rope import ROPE_TABLE

_EPS = 1e-6


@dataclass(frozen=True)
class Indexer:
    module: str
    width: int
    query_rank: int
    heads: int
    dim: int
    top_k: int
    adjacent: bool  # Whether RoPE pairs adjacent dimensions.
    pool: str
    layer: int  # Among those of `pool`.

    @property
    def query(self) -> Linear:
        return Linear(self.module, self.query_rank, {"wq_b": self.heads * self.dim})

    @property
    def input(self) -> Linear:
        return Linear(self.module, self.width, {"wk": self.dim, "weights_proj": self.heads})

    @property
    def norm(self) -> list[str]:
        return [f"{self.module}.k_norm.{part}" for part in ("weight", "bias")]

    def weights(self) -> dict[str, Weight]:
        norm = {name: Weight({name: (self.dim,)}, "float32") for name in self.norm}
        return self.query.weights() | self.input.weights() | norm

    def state(self, dtype: str) -> list[StateSpec]:
        return [StateSpec(self.pool, Kind.PAGED, (("dim", self.dim),), dtype)]

    def __call__(self, run: Pass, x: Array, low_rank_query: Array) -> Selection:
        ops, batch, caches, rope = run.ops, run.batch, run.pools[self.pool], run.weights[ROPE_TABLE]
        key, head_weights = self.input.split(run, x)
        weight, bias = (run.weights[name] for name in self.norm)
        key = ops.rotate(by_head(ops.layer_norm(key, weight, bias, _EPS), 1), rope, batch, self.adjacent)
        q = ops.rotate(by_head(self.query(run, low_rank_query), self.heads), rope, batch, self.adjacent)
        positions, caches[self.layer] = ops.index_top_k(
            q, head_weights, merge_heads(key), caches[self.layer], batch, self.top_k
        )
        if run.page_budget and batch.layout.phase is not Phase.PREFILL:
            return ops.select_pages(positions, caches[self.layer], batch, run.page_budget)
        return Selection(positions)
