"""Every operator in MLX. `models.ops` documents them.

They work on a `storage.Group`: slot i of the table and of each pool is row i of the batch, and every row has
`layout.width` tokens. So an operator reshapes where others would index, and returns new state where others would
scatter it.
"""

from functools import partial

import mlx.core as mx

from baton_workers.backends.mlx import experts, gla, latent, sampling
from baton_workers.backends.mlx.arrays import Matrix, QuantisedMatrix, project
from baton_workers.backends.mlx.attention import Cache, Placement
from baton_workers.backends.mlx.delta_rule import PlainRecurrence, Terms
from baton_workers.models.batch import COUNT_SHIFT, NGRAM_LENGTHS, Batch, Layout, Phase, Table
from baton_workers.models.ops import (
    DeltaInputs,
    ExpertWeights,
    GlaInputs,
    GlaRule,
    HeadNorms,
    Logprobs,
    Routing,
    Selection,
)


class MlxOps:
    """Made anew for each step."""

    rotate = staticmethod(latent.rotate)
    index_top_k = staticmethod(latent.index_top_k)
    latent_attend = staticmethod(latent.latent_attend)

    def __init__(self, recurrence: PlainRecurrence, saves_states: bool, needs: sampling.Needs) -> None:
        self.saves_states = saves_states
        self._recurrence = recurrence
        self._needs = needs
        self._placement: Placement | None = None

    def embed(self, table: mx.array | QuantisedMatrix, ids: mx.array) -> mx.array:
        return table.rows(ids) if isinstance(table, QuantisedMatrix) else table[ids]

    def linear(self, x: mx.array, weight: Matrix, bias: mx.array | None = None) -> mx.array:
        return project(x, weight) if bias is None else project(x, weight) + bias

    def head_linear(self, x: mx.array, weight: mx.array) -> mx.array:
        return (x.swapaxes(0, 1) @ weight.swapaxes(1, 2)).swapaxes(0, 1)

    def join(self, left: mx.array, right: mx.array) -> mx.array:
        return mx.concatenate([left, right], axis=-1)

    def put_rows(self, pool: mx.array, slots: mx.array, rows: mx.array) -> mx.array:
        return rows

    def add_norm(
        self, x: mx.array, residual: mx.array | None, weight: mx.array, eps: float
    ) -> tuple[mx.array, mx.array]:
        total = x if residual is None else x + residual
        return mx.fast.rms_norm(total, weight, eps).astype(x.dtype), total

    def layer_norm(self, x: mx.array, weight: mx.array, bias: mx.array, eps: float) -> mx.array:
        return mx.fast.layer_norm(x, weight, bias, eps).astype(x.dtype)

    def gated_norm(self, x: mx.array, gate: mx.array, weight: mx.array, eps: float) -> mx.array:
        return _times_silu(mx.fast.rms_norm(x, weight, eps), gate)

    def swiglu(self, gate_up: mx.array) -> mx.array:
        gate, up = mx.split(gate_up, 2, axis=-1)
        return _times_silu(up, gate)

    def moe(self, x: mx.array, shared: mx.array, weights: ExpertWeights, routing: Routing, layout: Layout) -> mx.array:
        return experts.moe(x, shared, weights, routing)

    def rope_and_cache(
        self,
        q: mx.array,
        k: mx.array,
        v: mx.array,
        norms: HeadNorms | None,
        rope: mx.array,
        cache: list[Cache],
        batch: Batch,
    ) -> tuple[mx.array, list[Cache]]:
        if self._placement is None or self._placement.batch is not batch:
            self._placement = Placement(batch, rope, q.shape[-1], cache)
        if norms:
            q, k = mx.fast.rms_norm(q, norms.q, norms.eps), mx.fast.rms_norm(k, norms.k, norms.eps)
        self._placement.write(self._placement.rotate(k).astype(v.dtype), v, cache)
        return self._placement.rotate(q).astype(v.dtype), cache

    def attend(self, q: mx.array, gate: mx.array | None, cache: list[Cache], batch: Batch) -> mx.array:
        assert self._placement and self._placement.batch is batch, "rope_and_cache comes first"
        out = self._placement.attend(q, cache)
        return out if gate is None else _times_sigmoid(out, gate)

    def select_pages(self, positions: mx.array, cache: list[Cache], batch: Batch, budget: int) -> Selection:
        raise NotImplementedError("there are no pages here, so `EngineConfig.open` refuses a page budget")

    def conv(self, x: mx.array, weight: mx.array, windows: mx.array, batch: Batch) -> tuple[mx.array, mx.array]:
        history = _history(x, windows)
        mixed = mx.conv1d(history.astype(mx.float32), weight.swapaxes(1, 2), groups=len(weight))
        if batch.layout.phase is not Phase.VERIFY:
            windows = mx.contiguous(history[:, batch.layout.width :])
        return _silu(mixed).astype(x.dtype).reshape(x.shape), windows

    def accept_window(self, x: mx.array, windows: mx.array, layout: Layout, kept: mx.array) -> mx.array:
        taps = _within_row(kept, layout)[:, None] + mx.arange(windows.shape[1])
        return _history(x, windows)[layout.slots[:, None], taps]

    def delta_rule(self, inputs: DeltaInputs, states: mx.array, batch: Batch) -> tuple[mx.array, mx.array]:
        out, advanced = self._recurrence.run(Terms.of(inputs, len(states)), states, _mask(batch))
        return _like(out, inputs.v), states if batch.layout.phase is Phase.VERIFY else advanced

    def verify_with_states(self, inputs: DeltaInputs, states: mx.array, batch: Batch) -> tuple[mx.array, mx.array]:
        out, saved = self._recurrence.run_and_save(Terms.of(inputs, len(states)), states, _mask(batch))
        return _like(out, inputs.v), saved

    def accept_state(self, saved: mx.array, states: mx.array, layout: Layout, kept: mx.array) -> mx.array:
        return self._recurrence.accept(saved, states, kept)

    def replay(self, inputs: DeltaInputs, states: mx.array, batch: Batch, kept: mx.array) -> mx.array:
        return self._recurrence.run(Terms.of(inputs, len(states)), states, _replayed(batch, kept))[1]

    def gla(self, inputs: GlaInputs, rule: GlaRule, states: mx.array, batch: Batch) -> tuple[mx.array, mx.array]:
        out, advanced = gla.run(inputs, rule, states, _mask(batch))
        return out, states if batch.layout.phase is Phase.VERIFY else advanced

    def replay_gla(self, inputs: GlaInputs, rule: GlaRule, states: mx.array, batch: Batch, kept: mx.array) -> mx.array:
        return gla.run(inputs, rule, states, _replayed(batch, kept))[1]

    def sample(self, logits: mx.array, table: Table, slots: mx.array, positions: mx.array) -> mx.array:
        return sampling.sample(logits, table, slots, positions, self._needs)

    def logprobs(self, logits: mx.array, table: Table, slots: mx.array, sampled: mx.array) -> Logprobs:
        return sampling.logprobs(logits, sampled) if self._needs.logprobs else Logprobs(None, None)

    def count_kept(self, table: Table, layout: Layout, sampled: mx.array) -> mx.array:
        offsets = mx.arange(layout.width)
        drafts = mx.take_along_axis(table.tokens, table.known[:, None] + offsets, axis=1)
        agrees = (drafts == sampled.reshape(drafts.shape)) & (offsets < table.drafts[:, None])
        return 1 + mx.where(agrees, layout.width - 1, offsets).min(axis=1)

    def advance(self, table: Table, layout: Layout, sampled: mx.array, kept: mx.array) -> Table:
        new = mx.maximum(sampled, 0).reshape(len(kept), -1)
        offsets, consumed = mx.arange(new.shape[1]), table.consumed + kept
        known = mx.maximum(table.known, consumed + 1)  # It stays as it is while more of the prompt follows.
        marks = table.marks
        if self._needs.adjustment:
            counts = (offsets < (known - table.known)[:, None]).astype(mx.int32)
            marks = marks.at[layout.slots[:, None], new].add(counts << COUNT_SHIFT)
        tokens = _append(table, offsets, new)  # Those past `known` mean nothing.
        return table._replace(tokens=tokens, marks=marks, consumed=consumed, known=known, drafts=mx.zeros_like(kept))

    def add_draft(self, table: Table, slots: mx.array, index: int, tokens: mx.array) -> Table:
        tokens = _append(table, index, mx.maximum(tokens, 0)[:, None])
        return table._replace(tokens=tokens, drafts=mx.full(len(slots), index + 1, mx.int32))

    def draft_ngrams(self, table: Table, slots: mx.array, count: int) -> Table:
        tokens, last = table.tokens, table.known[:, None] - 1
        size = tokens.shape[1]
        ends = mx.arange(size)
        # For each position: whether what ends there still matches the suffix, and the longest match, if any.
        matches, longest = ends < last, mx.zeros_like(tokens)
        for back in range(max(NGRAM_LENGTHS)):
            wanted = mx.take_along_axis(tokens, mx.maximum(last - back, 0), axis=1)
            matches = matches & (ends >= back) & (mx.roll(tokens, back, axis=1) == wanted)
            if back + 1 in NGRAM_LENGTHS:
                longest = mx.where(matches, back + 1, longest)
        best = mx.where(longest > 0, longest * size + ends, 0).max(axis=1, keepdims=True)
        end, offsets = best % size, mx.arange(count)
        # If the drafts reach the end, the text is a loop, and goes round again.
        drafts = mx.take_along_axis(tokens, end + 1 + offsets % mx.maximum(last - end, 1), axis=1)
        return table._replace(tokens=_append(table, offsets, drafts), drafts=mx.where(best[:, 0] > 0, count, 0))


@partial(mx.compile, shapeless=True)
def _silu(x: mx.array) -> mx.array:
    return x * mx.sigmoid(x)


@partial(mx.compile, shapeless=True)
def _times_silu(x: mx.array, gate: mx.array) -> mx.array:
    wide = gate.astype(mx.float32)
    return (wide * mx.sigmoid(wide) * x).astype(gate.dtype)


@partial(mx.compile, shapeless=True)
def _times_sigmoid(x: mx.array, gate: mx.array) -> mx.array:
    return (x * mx.sigmoid(gate.astype(mx.float32))).astype(x.dtype)


def _history(x: mx.array, windows: mx.array) -> mx.array:
    return mx.concatenate([windows, x.reshape(len(windows), -1, x.shape[-1])], axis=1)


def _mask(batch: Batch) -> mx.array | None:
    return None if batch.mask is None else batch.mask.reshape(-1, batch.layout.width)


def _replayed(batch: Batch, kept: mx.array) -> mx.array:
    replayed, mask = mx.arange(batch.layout.width) < _within_row(kept, batch.layout)[:, None], _mask(batch)
    return replayed if mask is None else replayed & mask


def _within_row(kept: mx.array, layout: Layout) -> mx.array:
    return mx.where((kept > 0) & (kept <= layout.width), kept, 0)


def _like(x: mx.array, other: mx.array) -> mx.array:
    return x.astype(other.dtype).reshape(other.shape)


def _append(table: Table, offsets: mx.array | int, new: mx.array) -> mx.array:
    """The table's tokens, with `new` at these offsets past each row's known ones."""
    return mx.put_along_axis(table.tokens, table.known[:, None] + offsets, new, axis=1)
