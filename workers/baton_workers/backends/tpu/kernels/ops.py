"""The sequence operators as Pallas kernels. The rest stay with XLA, which fuses them into its matrix products."""

from jax import Array

from baton_workers.backends.tpu.kernels import attention, delta_chunked, delta_recurrent, experts, gla, latent
from baton_workers.backends.tpu.ops import XlaOps
from baton_workers.models.batch import Batch, Layout, Phase
from baton_workers.models.ops import DeltaInputs, GlaInputs, GlaRule


class PallasOps(XlaOps):
    def __init__(self, saves_states: bool = False, interpret: bool = False) -> None:
        super().__init__(saves_states)
        self._interpret = interpret
        self._grouped_product = experts.GroupedProduct(interpret)
        self._attend_pages = latent.AttendPages(interpret)

    def attend(self, q: Array, gate: Array | None, cache: Array, batch: Batch) -> Array:
        return attention.attend(q, gate, cache, batch, interpret=self._interpret)

    def delta_rule(self, inputs: DeltaInputs, states: Array, batch: Batch) -> tuple[Array, Array]:
        if batch.layout.phase is Phase.PREFILL:
            return delta_chunked.chunked(inputs, states, batch, interpret=self._interpret)
        if batch.layout.phase is Phase.VERIFY:
            return self._recur(inputs, states, batch, "out")[0], states
        out, states = self._recur(inputs, states, batch, "out", "state")
        return out, states

    def verify_with_states(self, inputs: DeltaInputs, states: Array, batch: Batch) -> tuple[Array, Array]:
        out, saved = self._recur(inputs, states, batch, "out", "saved")
        return out, saved

    def accept_state(self, saved: Array, states: Array, layout: Layout, kept: Array) -> Array:
        return delta_recurrent.accept_state(saved, states, layout, kept, interpret=self._interpret)

    def replay(self, inputs: DeltaInputs, states: Array, batch: Batch, kept: Array) -> Array:
        return self._recur(inputs, states, batch, "state", kept=kept)[0]

    def gla(self, inputs: GlaInputs, rule: GlaRule, states: Array, batch: Batch) -> tuple[Array, Array]:
        return gla.gla(inputs, rule, states, batch, None, interpret=self._interpret)

    def replay_gla(self, inputs: GlaInputs, rule: GlaRule, states: Array, batch: Batch, kept: Array) -> Array:
        return gla.gla(inputs, rule, states, batch, kept, interpret=self._interpret)[1]

    def _recur(
        self,
        inputs: DeltaInputs,
        states: Array,
        batch: Batch,
        *results: delta_recurrent.Result,
        kept: Array | None = None,
    ) -> list[Array]:
        return delta_recurrent.recur(inputs, states, batch, kept, results=results, interpret=self._interpret)
