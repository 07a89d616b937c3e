"""Linear attention with a forget gate for each key channel: S ← diag(f)·S + k vᵀ. GLA and HGRN2 feed it differently."""

from copy import copy
from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np

from baton_store.snapshot.schema import Kind, StateSpec
from baton_workers.models.batch import Array, Phase
from baton_workers.models.ops import GlaInputs, GlaRule
from baton_workers.models.parts import Derived, Linear, Norm, Pass, Weight, by_head, merge_heads
from baton_workers.models.sharding import Cut, Rank

STATES = "gla.recurrent"

_GATE_RANK = 16
_LOWER_BOUNDS = "model.lower_bounds"


@dataclass(frozen=True)
class Recurrence:
    layer: int
    heads: int
    key_dim: int
    value_dim: int
    rule: GlaRule
    rank: Rank = field(default_factory=Rank)

    def state(self, dtype: str) -> list[StateSpec]:
        matrix = (("head", self.heads), ("key", self.key_dim), ("value", self.value_dim))
        return [StateSpec(STATES, Kind.SLOT, matrix, "float32")]

    def shard(self, rank: Rank) -> Self:
        return replace(self, heads=rank.divide(self.heads, "heads"), rank=rank)

    def state_cuts(self) -> dict[str, Cut]:
        return {STATES: self.rank.cut(self.heads * self.rank.degree)}

    def __call__(self, run: Pass, inputs: GlaInputs) -> Array:
        states, layer = run.pools[STATES], self.layer
        out, states[layer] = run.ops.gla(inputs, self.rule, states[layer], run.batch)

        def commit(kept: Array) -> None:
            states[layer] = run.ops.replay_gla(inputs, self.rule, states[layer], run.batch, kept)

        if run.batch.layout.phase is Phase.VERIFY:
            run.commits.append(commit)
        return out


class _Recurrent:
    recurrence: Recurrence

    def state(self, dtype: str) -> list[StateSpec]:
        return self.recurrence.state(dtype)

    def state_cuts(self) -> dict[str, Cut]:
        return self.recurrence.state_cuts()


class Gla(_Recurrent):
    def __init__(self, module: str, width: int, recurrence: Recurrence, kv_heads: int, norm: Norm, gated: bool) -> None:
        """`norm` is each head's. If `gated`, a projection of the input gates the output."""
        self.recurrence, self.kv_heads, self.norm = recurrence, kv_heads, norm
        heads, keys, values = recurrence.heads, recurrence.key_dim, recurrence.value_dim
        outputs = {"q_proj": heads * keys, "k_proj": kv_heads * keys, "v_proj": kv_heads * values}
        self.input = Linear(module, width, outputs | ({"g_proj": heads * values} if gated else {}))
        self.forget_down = Linear(module, width, {"gk_proj.0": _GATE_RANK})
        self.forget_up = Linear(module, _GATE_RANK, {"gk_proj.1": kv_heads * keys}, bias=True)
        self.output = Linear(module, heads * values, {"o_proj": width})

    def weights(self) -> dict[str, Weight]:
        forget = self.forget_down.weights() | self.forget_up.weights()
        return self.input.weights() | forget | self.norm.weights() | self.output.weights()

    def shard(self, rank: Rank) -> Self:
        own = copy(self)
        own.recurrence, keys = self.recurrence.shard(rank), rank.among(self.kv_heads, "key-value heads")
        own.kv_heads, own.forget_up = self.kv_heads // keys.degree, self.forget_up.by_rows(keys)
        own.input, own.output = self.input.by_rows(rank, {"k_proj": keys, "v_proj": keys}), self.output.by_columns(rank)
        return own

    def __call__(self, run: Pass, x: Array) -> Array:
        heads, norm = self.recurrence.heads, self.norm
        q, k, v, *gate = self.input.split(run, x)
        forget = self.forget_up(run, self.forget_down(run, x))
        out = self.recurrence(run, GlaInputs(by_head(q, heads), *(by_head(y, self.kv_heads) for y in (k, v, forget))))
        if gate:
            out = run.ops.gated_norm(out, by_head(gate[0], heads), run.weights[norm.name], norm.eps)
        else:
            out, _ = norm(run, out.reshape(-1, norm.width))
        return self.output(run, out.reshape(len(x), -1))


class Hgrn2(_Recurrent):
    def __init__(self, module: str, recurrence: Recurrence, like: Norm, bounded_layers: int) -> None:
        """`bounded_layers` is how many layers share the lower bounds of forget gates, or 0 if there are none."""
        self.recurrence, self.bounded_layers, self.bound = recurrence, bounded_layers, f"{module}.lower_bound"
        self.input = Linear(module, like.width, dict.fromkeys(["q_proj", "i_proj", "f_proj"], like.width))
        self.norm = like.named(f"{module}.g_norm")
        self.output = Linear(module, like.width, {"o_proj": like.width})

    def weights(self) -> dict[str, Weight]:
        weights = self.input.weights() | self.norm.weights() | self.output.weights()
        if self.bounded_layers:
            derived = Derived((self.recurrence.heads, self.recurrence.key_dim), self._lower_bound)
            sources = {_LOWER_BOUNDS: (self.bounded_layers, self.norm.width)}
            weights[self.bound] = Weight(sources, "float32", derived=derived).divided(self.recurrence.rank, axis=1)
        return weights

    def shard(self, rank: Rank) -> Self:
        """Its norm spans all heads, so the ranks join those first, and each then computes the whole output."""
        own = copy(self)
        own.recurrence, own.input = self.recurrence.shard(rank), self.input.by_rows(rank)
        return own

    def __call__(self, run: Pass, x: Array) -> Array:
        q, v, forget = (by_head(part, self.recurrence.heads) for part in self.input.split(run, x))
        out = merge_heads(self.recurrence(run, GlaInputs(q, None, v, forget, run.weights.get(self.bound))))
        if self.recurrence.rank.degree > 1:
            out = run.ranks.join(out, self.norm.width)
        return self.output(run, self.norm(run, out)[0])

    def _lower_bound(self, logits: np.ndarray) -> np.ndarray:
        """A softmax over layers shares out each channel's bound, which is 0 in the first layer and grows with depth."""
        logits = logits.astype(np.float64)
        shares = np.exp(logits - logits.max(0))
        return (shares[1 : self.recurrence.layer + 1].sum(0) / shares.sum(0)).astype(np.float32)
