"""The operators as Triton kernels. Unquantised matrix products, lookups and copies stay with PyTorch."""

from torch import Tensor

from baton_workers.backends.cuda.kernels import (
    attention,
    conv,
    delta_chunked,
    delta_recurrent,
    elementwise,
    experts,
    fp8,
    gla,
    indexer,
    latent,
    sampling,
)
from baton_workers.backends.cuda.kernels import rope as rotary
from baton_workers.backends.cuda.kernels import table as request_table
from baton_workers.backends.reference.ops import ReferenceOps
from baton_workers.models.batch import Batch, Layout, Phase, Table
from baton_workers.models.ops import DeltaInputs, Fp8Weight, GlaInputs, GlaRule, HeadNorms, Selection


class TritonOps(ReferenceOps):
    add_norm = staticmethod(elementwise.add_norm)
    gated_norm = staticmethod(elementwise.gated_norm)
    swiglu = staticmethod(elementwise.swiglu)
    moe = staticmethod(experts.moe)
    attend = staticmethod(attention.attend)
    rotate = staticmethod(latent.rotate)
    select_pages = staticmethod(indexer.select_pages)
    sample = staticmethod(sampling.sample)
    logprobs = staticmethod(sampling.logprobs)
    count_kept = staticmethod(request_table.count_kept)

    def __init__(self, saves_states: bool = False, keeps_fp8: bool = True) -> None:
        super().__init__(saves_states)
        self.keeps_fp8 = keeps_fp8

    def linear(self, x: Tensor, weight: Tensor | Fp8Weight, bias: Tensor | None = None) -> Tensor:
        return fp8.linear(x, weight, bias) if isinstance(weight, Fp8Weight) else super().linear(x, weight, bias)

    def rope_and_cache(
        self, q: Tensor, k: Tensor, v: Tensor, norms: HeadNorms | None, rope: Tensor, cache: Tensor, batch: Batch
    ) -> tuple[Tensor, Tensor]:
        return rotary.rope_and_cache(q, k, v, norms, rope, cache, batch), cache

    def index_top_k(
        self, q: Tensor, head_weights: Tensor, keys: Tensor, cache: Tensor, batch: Batch, count: int
    ) -> tuple[Tensor, Tensor]:
        latent.write(keys, cache, batch)
        return indexer.top_k(q, head_weights, cache, batch, count), cache

    def latent_attend(
        self,
        q_latent: Tensor,
        q_rotary: Tensor,
        rows: Tensor,
        cache: Tensor,
        batch: Batch,
        scale: float,
        selection: Selection | None,
    ) -> tuple[Tensor, Tensor]:
        latent.write(rows, cache, batch)  # By a launch of its own, since a prompt's tokens read each other's rows.
        return latent.attend(q_latent, q_rotary, cache, batch, scale, selection), cache

    def conv(self, x: Tensor, weight: Tensor, windows: Tensor, batch: Batch) -> tuple[Tensor, Tensor]:
        return conv.conv(x, weight, windows, batch.layout), windows

    def accept_window(self, x: Tensor, windows: Tensor, layout: Layout, kept: Tensor) -> Tensor:
        conv.accept_window(x, windows, layout, kept)
        return windows

    def delta_rule(self, inputs: DeltaInputs, states: Tensor, batch: Batch) -> tuple[Tensor, Tensor]:
        if batch.layout.phase is Phase.PREFILL:
            return delta_chunked.chunked(inputs, states, batch.layout), states
        out = inputs.v.new_empty(inputs.v.shape)
        delta_recurrent.recur(inputs, states, batch, advance=batch.layout.phase is Phase.DECODE, out=out)
        return out, states

    def verify_with_states(self, inputs: DeltaInputs, states: Tensor, batch: Batch) -> tuple[Tensor, Tensor]:
        out, saved = inputs.v.new_empty(inputs.v.shape), states.new_empty(len(inputs.v), *states.shape[1:])
        delta_recurrent.recur(inputs, states, batch, advance=False, out=out, saved=saved)
        return out, saved

    def accept_state(self, saved: Tensor, states: Tensor, layout: Layout, kept: Tensor) -> Tensor:
        delta_recurrent.accept_state(saved, states, layout, kept)
        return states

    def replay(self, inputs: DeltaInputs, states: Tensor, batch: Batch, kept: Tensor) -> Tensor:
        delta_recurrent.recur(inputs, states, batch, advance=True, steps=kept)
        return states

    def gla(self, inputs: GlaInputs, rule: GlaRule, states: Tensor, batch: Batch) -> tuple[Tensor, Tensor]:
        if batch.layout.phase is Phase.PREFILL:
            return gla.chunked(inputs, rule, states, batch.layout), states
        out = inputs.v.new_empty(*inputs.q.shape[:2], states.shape[-1])
        gla.recur(inputs, rule, states, batch, advance=batch.layout.phase is Phase.DECODE, out=out)
        return out, states

    def replay_gla(self, inputs: GlaInputs, rule: GlaRule, states: Tensor, batch: Batch, kept: Tensor) -> Tensor:
        gla.recur(inputs, rule, states, batch, advance=True, steps=kept)
        return states

    def advance(self, table: Table, layout: Layout, sampled: Tensor, kept: Tensor) -> Table:
        request_table.advance(table, layout, sampled, kept)
        return table

    def draft_ngrams(self, table: Table, slots: Tensor, count: int) -> Table:
        request_table.draft_ngrams(table, slots, count)
        return table
