"""A mixture of experts: a router picks a few small feed-forward layers for each token, beside one that all share."""

from dataclasses import dataclass, field, replace
from typing import Self

from baton_workers.checkpoint.settings import Settings
from baton_workers.models.batch import Array
from baton_workers.models.ops import ExpertWeights, Routing
from baton_workers.models.parts import Pass, SwiGlu, Weight
from baton_workers.models.sharding import Rank


def read_routing(config: Settings, experts_key: str) -> Routing:
    experts, chosen = config.size(experts_key), config.size("num_experts_per_tok")
    if chosen > experts:
        config.refuse("num_experts_per_tok", f"is more than the {experts} experts")
    return Routing(experts, chosen, config.flag("norm_topk_prob", True))


@dataclass(frozen=True)
class Experts:
    module: str
    width: int
    inner: int
    routing: Routing
    shared: SwiGlu
    biased: bool = False  # As DeepSeek's router is.
    gates_shared: bool = False  # As Qwen's does.
    rank: Rank = field(default_factory=Rank)

    def weights(self) -> dict[str, Weight]:
        module, width, inner, (experts, chosen) = self.module, self.width, self.inner, self.routing[:2]
        each = [f"{module}.experts.{expert}" for expert in range(experts)]
        gate_up = {f"{expert}.{name}_proj.weight": (inner, width) for expert in each for name in ("gate", "up")}
        down = {f"{expert}.down_proj.weight": (width, inner) for expert in each}
        router = {f"{module}.gate.weight": (experts, width)}
        if self.gates_shared:
            router[f"{module}.shared_expert_gate.weight"] = (1, width)
        own_inner = inner // self.rank.degree
        weights = {
            f"{module}.router": Weight(router, "float32"),
            f"{module}.gate_up": Weight(gate_up, outputs=chosen * 2 * own_inner, product="experts").divided(self.rank),
            f"{module}.down": Weight(down, outputs=chosen * width, product="experts").divided(self.rank, axis=1),
        }
        if self.biased:
            weights[f"{module}.bias"] = Weight({f"{module}.gate.e_score_correction_bias": (experts,)}, "float32")
        return weights | self.shared.weights()

    def shard(self, rank: Rank) -> Self:
        """Every rank has a slice of every expert, so all have the same work whichever experts are chosen."""
        rank.divide(self.inner, "channels of an expert")
        return replace(self, shared=self.shared.shard(rank, sums=False), rank=rank)

    def __call__(self, run: Pass, x: Array) -> Array:
        weights = ExpertWeights(*(run.weights.get(f"{self.module}.{name}") for name in ExpertWeights._fields))
        out = run.ops.moe(x, self.shared(run, x), weights, self.routing, run.batch.layout)
        return run.ranks.sum(out) if self.rank.degree > 1 else out
