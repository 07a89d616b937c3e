"""What the device does in a step, written once for every back end.

No function here branches on a device value or reads one back, so a back end can compile or capture each of them whole.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple, cast

from baton_workers.models.batch import Array, Batch, Layout, Phase, Pools, Table
from baton_workers.models.decoder import Model
from baton_workers.models.mtp import MTP_HIDDEN
from baton_workers.models.ops import Logprobs, Ops
from baton_workers.models.parts import Pass
from baton_workers.models.sharding import Collectives


@dataclass
class Memory:
    """All that lasts from step to step. Between steps it holds committed state only."""

    table: Table
    pools: Pools


class Sampled(NamedTuple):
    tokens: Array  # One for each prefilled row, or for each decoded token.
    logprobs: Logprobs
    kept: Array | None = None  # [row]: how many of a verified row's tokens count.
    drafted: Array | None = None  # [row]: how many drafts it had.
    hidden: Array | None = None  # [token, width], after a prefill: what `score` reads. It stays on the device.


class Scored(NamedTuple):
    """A block of a prefill's tokens, each to be scored against the known token that follows it. All are [token]."""

    slots: Array
    distances: Array  # How many of its chunk's tokens come after it.
    alternatives: Array  # -1 for padding.
    indices: Array  # 0, 1, 2 and so on.


@dataclass(frozen=True)
class Steps:
    model: Model
    ops: Ops
    weights: Mapping[str, Array]
    collectives: Collectives | None = None

    def prefill(self, memory: Memory, layout: Layout) -> Sampled:
        run, hidden = self._forward(memory, layout)
        last = layout.starts + layout.counts - 1
        sampled = self._sample(run, memory.table, hidden[last], layout.slots, run.batch.positions[last])
        self._commit(run, memory, hidden, sampled.tokens, layout.counts)
        return sampled._replace(hidden=hidden)

    def score(self, table: Table, hidden: Array, block: Scored) -> Logprobs:
        """After the prefill that gave these hidden states, and before those requests' next step."""
        run = self._pass(Memory(table, {}), cast(Batch, None))  # Logits depend on no state and no position.
        following = table.tokens[block.slots, table.consumed[block.slots] - block.distances]
        by_token = table._replace(logprobs=block.alternatives)
        return self.ops.logprobs(self.model.logits(run, hidden), by_token, block.indices, following)

    def decode(self, memory: Memory, layout: Layout) -> Sampled:
        """Verify, sample, accept, commit. A draft is accepted if it is the very token that was sampled in its place."""
        run, hidden = self._forward(memory, layout)
        sampled = self._sample(run, memory.table, hidden, layout.token_slots, run.batch.positions)
        kept = layout.counts
        if layout.phase is Phase.VERIFY:
            kept = self.ops.count_kept(memory.table, layout, sampled.tokens)
            sampled = sampled._replace(kept=kept, drafted=memory.table.drafts[layout.slots])
        self._commit(run, memory, hidden, sampled.tokens, kept)
        return sampled

    def draft(self, memory: Memory, layout: Layout, count: int) -> None:
        """Guesses the tokens after each row's pending one. The layout has one token a row."""
        head, slots = self.model.head, layout.slots
        if head is None:
            memory.table = self.ops.draft_ngrams(memory.table, slots, count)
            return
        hidden = memory.pools[MTP_HIDDEN][0][slots]
        for index in range(count):
            run = self._pass(memory, Batch.of(layout, memory.table, shift=index - 1))
            if index:
                hidden = head(run, self._next_embeddings(run, memory.table), hidden)
            # With the noise that the model will use at this position, so that good guesses survive sampling.
            tokens = self.ops.sample(self.model.logits(run, hidden), memory.table, slots, run.batch.positions + 2)
            memory.table = self.ops.add_draft(memory.table, slots, index, tokens)

    def _pass(self, memory: Memory, batch: Batch) -> Pass:
        return Pass(self.ops, self.weights, memory.pools, batch, collectives=self.collectives)

    def _forward(self, memory: Memory, layout: Layout) -> tuple[Pass, Array]:
        run = self._pass(memory, Batch.of(layout, memory.table))
        return run, self.model(run, memory.table.tokens[layout.token_slots, run.batch.positions])

    def _sample(self, run: Pass, table: Table, hidden: Array, slots: Array, positions: Array) -> Sampled:
        logits = self.model.logits(run, hidden)
        tokens = self.ops.sample(logits, table, slots, positions + 1)
        return Sampled(tokens, self.ops.logprobs(logits, table, slots, tokens))

    def _commit(self, run: Pass, memory: Memory, hidden: Array, tokens: Array, kept: Array) -> None:
        layout = run.batch.layout
        for commit in run.commits:
            commit(kept)
        memory.table = self.ops.advance(memory.table, layout, tokens, kept)
        if head := self.model.head:
            # Its rows past the kept ones are wrong, but nothing attends to them before they are written again.
            hidden = head(run, self._next_embeddings(run, memory.table), hidden)
            pool = memory.pools[MTP_HIDDEN]
            pool[0] = self.ops.put_rows(pool[0], layout.slots, hidden[layout.starts + kept - 1])

    def _next_embeddings(self, run: Pass, table: Table) -> Array:
        return self.model.embed(run, table.tokens[run.batch.layout.token_slots, run.batch.positions + 1])
