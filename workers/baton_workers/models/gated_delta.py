"""Linear attention by the gated delta rule, behind a short convolution."""

from copy import copy
from typing import Self

from baton_store.snapshot.schema import Kind, StateSpec
from baton_workers.checkpoint.settings import Settings
from baton_workers.models.batch import TILE_TOKENS, Array, Phase
from baton_workers.models.ops import DeltaInputs
from baton_workers.models.parts import Linear, Norm, Pass, Weight, by_head, merge_heads, split_columns
from baton_workers.models.sharding import Cut, Rank

WINDOWS = "delta.conv"
STATES = "delta.recurrent"

_QKV = "in_proj_qkv"


class GatedDelta:
    def __init__(self, module: str, config: Settings, layer: int, eps: float, by_key_head: bool = False) -> None:
        """`layer` counts the layers of this kind. Qwen3-Next stores the input projections `by_key_head`."""
        self.module, self.layer, self.by_key_head = module, layer, by_key_head
        self.key_heads, self.key_dim = config.size("linear_num_key_heads"), config.size("linear_key_head_dim")
        self.value_heads, self.value_dim = config.size("linear_num_value_heads"), config.size("linear_value_head_dim")
        self.taps = config.size("linear_conv_kernel_dim")
        if self.value_heads % self.key_heads:
            config.refuse("linear_num_value_heads", f"must be a multiple of the {self.key_heads} key heads")
        if not 2 <= self.taps <= TILE_TOKENS:
            config.refuse("linear_conv_kernel_dim", f"must be from 2 to {TILE_TOKENS}")

        width, values = config.size("hidden_size"), self.value_heads * self.value_dim
        gates = {"in_proj_z": values, "in_proj_a": self.value_heads, "in_proj_b": self.value_heads}
        self.input = Linear(module, width, {_QKV: sum(self.qkv_widths), **gates})
        self.norm = Norm(f"{module}.norm", self.value_dim, eps)
        self.output = Linear(module, values, {"out_proj": width})
        self._rank = self._key_rank = Rank()

    @property
    def qkv_widths(self) -> tuple[int, int, int]:
        return self.key_heads * self.key_dim, self.key_heads * self.key_dim, self.value_heads * self.value_dim

    def weights(self) -> dict[str, Weight]:
        conv, gates = f"{self.module}.conv1d.weight", [f"{self.module}.{name}" for name in ("A_log", "dt_bias")]
        taps = {conv: (self.input.outputs[_QKV], 1, self.taps)}
        small = {conv: Weight(taps, "float32", cuts={conv: self.input.rows[_QKV]} if self.input.rows else {})}
        for name in gates:
            small[name] = Weight({name: (self.input.outputs["in_proj_a"],)}, "float32").divided(self._rank)
        inputs = {self.input.name: self._regrouped_input()} if self.by_key_head else self.input.weights()
        return inputs | small | self.norm.weights() | self.output.weights()

    def state(self, dtype: str) -> list[StateSpec]:
        matrix = (("head", self.value_heads), ("key", self.key_dim), ("value", self.value_dim))
        return [
            StateSpec(WINDOWS, Kind.SLOT, (("tap", self.taps - 1), ("channel", sum(self.qkv_widths))), dtype),
            StateSpec(STATES, Kind.SLOT, matrix, "float32"),
        ]

    def shard(self, rank: Rank) -> Self:
        own, (keys, _, values) = copy(self), self.qkv_widths
        own.value_heads = rank.divide(self.value_heads, "linear-attention value heads")
        own._rank, own._key_rank = rank, rank.among(self.key_heads, "linear-attention key heads")
        own.key_heads = self.key_heads // own._key_rank.degree
        channels = own._key_rank.run(keys), own._key_rank.run(keys, start=keys), rank.run(values, start=2 * keys)
        own.input, own.output = self.input.by_rows(rank, {_QKV: Cut(0, channels)}), self.output.by_columns(rank)
        return own

    def state_cuts(self) -> dict[str, Cut]:
        return {WINDOWS: self.input.rows[_QKV]._replace(axis=1), STATES: self.input.rows["in_proj_a"]}

    def __call__(self, run: Pass, x: Array) -> Array:
        ops, batch, layer, weights = run.ops, run.batch, self.layer, run.weights
        windows, states = run.pools[WINDOWS], run.pools[STATES]

        qkv, z, a, b = self.input.split(run, x)
        mixed, windows[layer] = ops.conv(qkv, weights[f"{self.module}.conv1d.weight"], windows[layer], batch)
        q, k, v = split_columns(mixed, *self.qkv_widths)
        q, k, v = by_head(q, self.key_heads), by_head(k, self.key_heads), by_head(v, self.value_heads)
        inputs = DeltaInputs(q, k, v, a, b, weights[f"{self.module}.A_log"], weights[f"{self.module}.dt_bias"])
        if batch.layout.phase is Phase.VERIFY:
            out = self._verify(run, qkv, inputs)
        else:
            out, states[layer] = ops.delta_rule(inputs, states[layer], batch)
        out = ops.gated_norm(out, by_head(z, self.value_heads), weights[self.norm.name], self.norm.eps)
        return self.output(run, merge_heads(out))

    def _regrouped_input(self) -> Weight:
        """Each key head has its q, its k, and its value heads' v and z in one tensor, and their b and a in another."""
        key_heads, value_heads = self.key_heads * self._key_rank.degree, self.value_heads * self._rank.degree
        group, keys, values = value_heads // key_heads, self.key_dim, self.value_dim
        stride, own_values = 2 * (keys + group * values), [divmod(head, group) for head in self._rank.run(value_heads)]

        def of_values(stride: int, start: int, size: int) -> list[range]:
            firsts = (key_head * stride + start + member * size for key_head, member in own_values)
            return [range(first, first + size) for first in firsts]

        firsts = [head * stride + start for start in (0, keys) for head in self._key_rank.run(key_heads)]
        qk = [range(first, first + keys) for first in firsts]
        v, z = (of_values(stride, 2 * keys + start, values) for start in (0, group * values))
        b, a = (of_values(2 * group, start, 1) for start in (0, group))
        qkvz, ba, width = f"{self.module}.in_proj_qkvz.weight", f"{self.module}.in_proj_ba.weight", self.input.inputs
        sources = {qkvz: (key_heads * stride, width), ba: (2 * value_heads, width)}
        return Weight(sources, cuts={qkvz: Cut(0, (*qk, *v, *z)), ba: Cut(0, (*a, *b))}, product="dense")

    def _verify(self, run: Pass, conv_input: Array, inputs: DeltaInputs) -> Array:
        """A recurrence cannot be rewound, so this layer's state waits until the accepted tokens are known."""
        ops, batch, layer = run.ops, run.batch, self.layer
        windows, states = run.pools[WINDOWS], run.pools[STATES]
        if ops.saves_states:
            out, saved = ops.verify_with_states(inputs, states[layer], batch)
        else:
            out, states[layer] = ops.delta_rule(inputs, states[layer], batch)

        def commit(kept: Array) -> None:
            windows[layer] = ops.accept_window(conv_input, windows[layer], batch.layout, kept)
            if ops.saves_states:
                states[layer] = ops.accept_state(saved, states[layer], batch.layout, kept)
            else:
                states[layer] = ops.replay(inputs, states[layer], batch, kept)

        run.commits.append(commit)
        return out
