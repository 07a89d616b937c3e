"""Grouped-query softmax attention over a paged cache."""

from copy import copy
from dataclasses import dataclass
from typing import Self

from baton_store.snapshot.schema import Kind, StateSpec
from baton_workers.checkpoint.settings import Settings
from baton_workers.models.batch import Array
from baton_workers.models.ops import HeadNorms
from baton_workers.models.parts import Linear, Norm, Pass, Weight, by_head, merge_heads
from baton_workers.models.rope import ROPE_TABLE
from baton_workers.models.sharding import Cut, Rank


@dataclass(frozen=True)
class Heads:
    query: int
    key_value: int
    dim: int

    @classmethod
    def read(cls, config: Settings) -> "Heads":
        query = config.size("num_attention_heads")
        key_value = config.size("num_key_value_heads", query)
        if query % key_value:
            config.refuse("num_key_value_heads", f"must divide the {query} attention heads")
        return cls(query, key_value, config.size("head_dim", config.size("hidden_size") // query))


class Attention:
    def __init__(
        self,
        module: str,
        width: int,
        heads: Heads,
        layer: int,
        *,
        pool: str = "attention.kv",
        norms_like: Norm | None = None,
        gated: bool = False,
        qkv_bias: bool = False,
        output_bias: bool = False,
    ) -> None:
        """`layer` counts the layers of `pool`. If `gated`, each head of q_proj is its query, then its gate."""
        self.heads, self.layer, self.pool, self.gated = heads, layer, pool, gated
        self.norms = [norms_like.named(f"{module}.{name}_norm", heads.dim) for name in "qk"] if norms_like else []
        queries, keys = heads.query * heads.dim, heads.key_value * heads.dim
        self.qkv = Linear(module, width, {"q_proj": queries * (1 + gated), "k_proj": keys, "v_proj": keys}, qkv_bias)
        self.output = Linear(module, queries, {"o_proj": width}, output_bias)
        self._state_cuts: dict[str, Cut] = {}

    def weights(self) -> dict[str, Weight]:
        weights = self.qkv.weights() | self.output.weights()
        for norm in self.norms:
            weights |= norm.weights()
        return weights

    def state(self, dtype: str) -> list[StateSpec]:
        axes = (("key_value", 2), ("head", self.heads.key_value), ("dim", self.heads.dim))
        return [StateSpec(self.pool, Kind.PAGED, axes, dtype)]

    def shard(self, rank: Rank) -> Self:
        heads, own = self.heads, copy(self)
        queries, keys = rank.divide(heads.query, "attention heads"), rank.among(heads.key_value, "key-value heads")
        own.heads = Heads(queries, heads.key_value // keys.degree, heads.dim)
        own.qkv, own.output = self.qkv.by_rows(rank, {"k_proj": keys, "v_proj": keys}), self.output.by_columns(rank)
        own._state_cuts = {self.pool: keys.cut(heads.key_value, axis=1)}
        return own

    def state_cuts(self) -> dict[str, Cut]:
        return self._state_cuts

    def __call__(self, run: Pass, x: Array) -> Array:
        q, k, v = self.qkv.split(run, x)
        q, k, v = by_head(q, self.heads.query), by_head(k, self.heads.key_value), by_head(v, self.heads.key_value)
        q, gate = (q[..., : self.heads.dim], q[..., self.heads.dim :]) if self.gated else (q, None)
        norms = None
        if self.norms:
            q_norm, k_norm = self.norms
            norms = HeadNorms(run.weights[q_norm.name], run.weights[k_norm.name], q_norm.eps)

        caches, rope = run.pools[self.pool], run.weights[ROPE_TABLE]
        q, caches[self.layer] = run.ops.rope_and_cache(q, k, v, norms, rope, caches[self.layer], run.batch)
        return self.output(run, merge_heads(run.ops.attend(q, gate, caches[self.layer], run.batch)))
