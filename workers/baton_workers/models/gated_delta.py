"""Linear attention by the gated delta rule, behind a short convolution."""

import numpy as np

from baton_store.snapshot.schema import Kind, StateSpec
from baton_workers.checkpoint.settings import Settings
from baton_workers.models.batch import TILE_TOKENS, Array, Phase
from baton_workers.models.ops import DeltaInputs
from baton_workers.models.parts import Derived, Linear, Norm, Pass, Weight, by_head, merge_heads, split_columns

WINDOWS = "delta.conv"
STATES = "delta.recurrent"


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

        width, keys, values = (
            config.size("hidden_size"),
            self.key_heads * self.key_dim,
            self.value_heads * self.value_dim,
        )
        self.qkv_widths = keys, keys, values
        self.channels = sum(self.qkv_widths)
        gates = {"in_proj_z": values, "in_proj_a": self.value_heads, "in_proj_b": self.value_heads}
        self.input = Linear(module, width, {"in_proj_qkv": self.channels, **gates})
        self.norm = Norm(f"{module}.norm", self.value_dim, eps)
        self.output = Linear(module, values, {"out_proj": width})

    def weights(self) -> dict[str, Weight]:
        shapes = {
            "conv1d.weight": (self.channels, 1, self.taps),
            "A_log": (self.value_heads,),
            "dt_bias": (self.value_heads,),
        }
        small = {
            f"{self.module}.{name}": Weight({f"{self.module}.{name}": shape}, "float32")
            for name, shape in shapes.items()
        }
        return self._input_weights() | small | self.norm.weights() | self.output.weights()

    def state(self, dtype: str) -> list[StateSpec]:
        matrix = (("head", self.value_heads), ("key", self.key_dim), ("value", self.value_dim))
        return [
            StateSpec(WINDOWS, Kind.SLOT, (("tap", self.taps - 1), ("channel", self.channels)), dtype),
            StateSpec(STATES, Kind.SLOT, matrix, "float32"),
        ]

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

    def _input_weights(self) -> dict[str, Weight]:
        if not self.by_key_head:
            return self.input.weights()
        rows = {"qkvz": self.channels + self.value_heads * self.value_dim, "ba": 2 * self.value_heads}

        def regroup(matrix: np.ndarray) -> np.ndarray:
            qkvz, ba = (part.reshape(self.key_heads, -1, matrix.shape[1]) for part in np.split(matrix, [rows["qkvz"]]))
            b, a = np.split(ba, 2, axis=1)
            parts = *np.split(qkvz, np.cumsum(self.qkv_widths) // self.key_heads, axis=1), a, b
            return np.concatenate([part.reshape(-1, matrix.shape[1]) for part in parts])

        sources = {f"{self.module}.in_proj_{name}.weight": (size, self.input.inputs) for name, size in rows.items()}
        return {self.input.name: Weight(sources, derived=Derived((sum(rows.values()), self.input.inputs), regroup))}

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
