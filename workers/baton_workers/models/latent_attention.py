"""Multi-head latent attention, absorbed: all heads attend to one cached latent and rotary key for each token.

A head's key projection is applied to its query instead, and its value projection to its result.
"""

from copy import copy
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from baton_store.snapshot.schema import Kind, StateSpec
from baton_workers.checkpoint.settings import Settings
from baton_workers.models.batch import Array
from baton_workers.models.indexer import Indexer
from baton_workers.models.parts import Derived, Linear, Norm, Pass, Weight, by_head, merge_heads, split_columns
from baton_workers.models.rope import ROPE_TABLE
from baton_workers.models.sharding import Cut, Rank

_EPS = 1e-6  # Of the two low-rank norms, whatever the config says of the others.


@dataclass(frozen=True)
class LatentHeads:
    count: int
    query_rank: int  # 0 if queries come straight from the input.
    rank: int
    plain: int  # The dimensions of a query or key that do not rotate.
    rotary: int
    value: int
    adjacent: bool  # Whether RoPE pairs adjacent dimensions.

    @classmethod
    def read(cls, config: Settings) -> "LatentHeads":
        query_rank = config.size("q_lora_rank") if "q_lora_rank" in config else 0
        sizes = map(config.size, ("kv_lora_rank", "qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim"))
        rank, plain, rotary, value = sizes
        adjacent = config.flag("rope_interleave", True)
        return cls(config.size("num_attention_heads"), query_rank, rank, plain, rotary, value, adjacent)


class LatentAttention:
    def __init__(
        self, module: str, width: int, heads: LatentHeads, scale: float, pool: str, layer: int, indexer: Indexer | None
    ) -> None:
        """With no indexer, it attends to what an earlier layer's indexer selected in this pass, or else to all."""
        self.module, self.heads, self.scale = module, heads, scale
        self.pool, self.layer, self.indexer = pool, layer, indexer
        queries = heads.count * (heads.plain + heads.rotary)
        query_input = {"q_a_proj": heads.query_rank} if heads.query_rank else {"q_proj": queries}
        self.input = Linear(module, width, query_input | {"kv_a_proj_with_mqa": heads.rank + heads.rotary})
        self.query_norm = Norm(f"{module}.q_a_layernorm", heads.query_rank, _EPS)
        self.query = Linear(module, heads.query_rank, {"q_b_proj": queries})
        self.norm = Norm(f"{module}.kv_a_layernorm", heads.rank, _EPS)
        self.output = Linear(module, heads.count * heads.value, {"o_proj": width})
        self._rank = Rank()

    def weights(self) -> dict[str, Weight]:
        weights = self.input.weights() | self.norm.weights() | self._absorbed() | self.output.weights()
        if self.heads.query_rank:
            weights |= self.query_norm.weights() | self.query.weights()
        return weights | (self.indexer.weights() if self.indexer else {})

    def state(self, dtype: str) -> list[StateSpec]:
        """A row is the latent, then the first member of each rotary pair, then the second."""
        latents = StateSpec(self.pool, Kind.PAGED, (("dim", self.heads.rank + self.heads.rotary),), dtype)
        return [latents, *(self.indexer.state(dtype) if self.indexer else [])]

    def shard(self, rank: Rank) -> Self:
        own = copy(self)
        own.heads, own._rank = replace(self.heads, count=rank.divide(self.heads.count, "attention heads")), rank
        own.query, own.output = self.query.by_rows(rank), self.output.by_columns(rank)
        if not self.heads.query_rank:
            own.input = self.input.by_rows(rank, {"kv_a_proj_with_mqa": Rank()})
        return own

    def state_cuts(self) -> dict[str, Cut]:
        """Every head reads the same latents and the same selection, so every rank computes and keeps them all."""
        return {}

    def __call__(self, run: Pass, x: Array) -> Array:
        ops, batch, heads, caches, rope = run.ops, run.batch, self.heads, run.pools[self.pool], run.weights[ROPE_TABLE]
        q, kv = self.input.split(run, x)
        if heads.query_rank:
            q, _ = self.query_norm(run, q)
            if self.indexer:
                run.selections[self.pool] = self.indexer(run, x, q)
            q = self.query(run, q)
        q = by_head(q, heads.count)
        q_latent = ops.head_linear(q[..., : heads.plain], run.weights[f"{self.module}.keys"])
        q_rotary = ops.rotate(q[..., heads.plain :], rope, batch, heads.adjacent)

        latent, key = split_columns(kv, heads.rank, heads.rotary)
        key = ops.rotate(by_head(key, 1), rope, batch, heads.adjacent)
        rows = ops.join(self.norm(run, latent)[0], merge_heads(key))
        out, caches[self.layer] = ops.latent_attend(
            q_latent, q_rotary, rows, caches[self.layer], batch, self.scale, run.selections.get(self.pool)
        )
        return self.output(run, merge_heads(ops.head_linear(out, run.weights[f"{self.module}.values"])))

    def _absorbed(self) -> dict[str, Weight]:
        """Each head's rows of kv_b_proj are its key projection, then its value projection."""
        count, rank, plain, value = self.heads.count, self.heads.rank, self.heads.plain, self.heads.value

        def keys(matrix: np.ndarray) -> np.ndarray:
            return matrix.reshape(count, -1, rank)[:, :plain].swapaxes(1, 2)

        def values(matrix: np.ndarray) -> np.ndarray:
            return matrix.reshape(count, -1, rank)[:, plain:]

        rows = self._rank.degree * count * (plain + value)
        stored = Weight({f"{self.module}.kv_b_proj.weight": (rows, rank)}).divided(self._rank)
        return {
            f"{self.module}.keys": replace(stored, derived=Derived((count, rank, plain), keys), outputs=count * rank),
            f"{self.module}.values": replace(stored, derived=Derived((count, value, rank), values)),
        }
