"""Runs plans with MLX. One thread builds and queues every operation; the others only wait for arrays that it queued."""

import os
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from functools import lru_cache
from typing import NamedTuple

import mlx.core as mx
import numpy as np

from baton_store.snapshot.schema import StateSpec
from baton_workers.backends.base import HOST_PREFILL_TOKENS, LOADING_SHARE, LoadedModel, Progress, host_budget
from baton_workers.backends.mlx import arrays
from baton_workers.backends.mlx.delta_rule import PlainRecurrence
from baton_workers.backends.mlx.exchange import Claims, Departure, Settled
from baton_workers.backends.mlx.kernels import MetalRecurrence
from baton_workers.backends.mlx.ops import MlxOps
from baton_workers.backends.mlx.sampling import Needs
from baton_workers.backends.mlx.storage import Group, Storage, Tenant
from baton_workers.backends.mlx.thread import StreamThread
from baton_workers.config import EngineConfig
from baton_workers.engine.admissions import masked_rows
from baton_workers.engine.outcome import emitted_rows, with_next_drafts, with_prompt_logprobs
from baton_workers.engine.plan import Emitted, Outcome, Place, Plan, Row
from baton_workers.engine.scoring import block_tokens, score_blocks
from baton_workers.engine.step import Sampled, Scored, Steps
from baton_workers.engine.warm_up import warm_up
from baton_workers.models.batch import MAX_DRAFTS, Array, Layout, Phase, mask_words, pack_layout
from baton_workers.models.ops import Logprobs

_WORKING_SET_SHARE = 0.9  # Of what Metal says that the GPU can hold.
_CACHE_SHARE = 1 / 16  # Of the budget, for freed buffers that MLX keeps. Growing caches leave them in every size.


class _Queued(NamedTuple):
    sampled: Sampled
    tenants: list[Tenant]
    started: float
    drafts: dict[int, mx.array]  # Of the masked rows, by slot.
    scores: Sequence[Logprobs] = ()


class MlxRunner(LoadedModel):
    asynchronous = True
    shares_pages = False

    def __init__(self, config: EngineConfig, recurrence: PlainRecurrence, budget: int, progress: Progress) -> None:
        spare = int(budget * _CACHE_SHARE)
        mx.set_cache_limit(spare)
        super().__init__(
            config,
            budget - spare,
            HOST_PREFILL_TOKENS,
            [arrays.place],
            progress,
            place_quantised=arrays.place_quantised,
        )
        self.device_name = str(mx.device_info()["device_name"]) if mx.metal.is_available() else "CPU"
        self.has_kernels = isinstance(recurrence, MetalRecurrence)
        self._recurrence, self._saves_states = recurrence, bool(config.saves_states)
        self._storage = Storage(self.schema, self.capacity, self.vocab_size)
        self._claims = Claims(self.capacity.page_tokens)
        self._departures: dict[int, Future[Departure]] = {}  # By slot, until a step uses it again.
        self._departures_lock = threading.Lock()
        self._layout = lru_cache(maxsize=64)(_dense_layout)
        self._thread = StreamThread()
        self._last_finish = 0.0

    def submit(self, plan: Plan) -> Callable[[], Outcome]:
        settled = self._claims.settle(plan)
        changed = [copy.target for copy in plan.slot_copies] + [row.slot for row in (*plan.decodes, *plan.prefills)]
        with self._departures_lock:  # Until all is queued, or a reader could keep a view of the state before it.
            for slot in (*settled.ended, *settled.early, *changed):
                self._departures.pop(slot, None)
            prepared = self._thread.submit(self._prepare, plan, settled)
            decoded = self._thread.submit(self._decode, plan.decodes, plan.drafts) if plan.decodes else None
            prefilled = [self._thread.submit(self._prefill, row, plan.drafts) for row in plan.prefills]

        def wait() -> Outcome:
            prepared.result()
            rows, seconds = self._collect(plan.decodes, decoded.result()) if decoded else ([], 0.0)
            for row, queued in zip(plan.prefills, prefilled, strict=True):
                rows += _collect_chunk(row, queued.result())
            self._last_finish = time.perf_counter()
            return Outcome(rows, seconds)

        return wait

    def read(self, spec: StateSpec, place: Place, span: range) -> np.ndarray:
        return self._departure(place.slot).read(spec, span)

    def write(self, spec: StateSpec, place: Place, span: range, rows: np.ndarray) -> None:
        self._claims.write(spec, place, span, rows)

    def read_drafts(self, slot: int) -> list[int]:
        return self._departure(slot).drafts()

    def _departure(self, slot: int) -> Departure:
        with self._departures_lock:
            if slot not in self._departures:
                self._departures[slot] = self._thread.submit(lambda: Departure(self._storage.alone(slot)))
            departure = self._departures[slot]
        return departure.result()

    def _collect(self, rows: Sequence[Row], queued: _Queued) -> tuple[list[Emitted], float]:
        """Waits for a decode step. Gives its rows, and the seconds for which it had the device."""
        width = len(queued.sampled.tokens) // len(rows)
        unpadded = [index * width + offset for index, row in enumerate(rows) for offset in range(row.tokens)]
        plan = Plan(decodes=rows)
        emitted = emitted_rows(plan, _on_host(queued.sampled, unpadded), None)
        emitted = with_next_drafts(plan, emitted, queued.drafts)
        for tenant, row, result in zip(queued.tenants, rows, emitted, strict=True):
            tenant.rejected += row.tokens - len(result.tokens)
        return emitted, time.perf_counter() - max(queued.started, self._last_finish)

    # The rest runs on the runner's thread.

    def _prepare(self, plan: Plan, settled: Settled) -> None:
        while settled.early:
            slot, (tokens, imported) = settled.early.popitem()
            self._storage.load(slot, tokens, imported)
        for copy in plan.slot_copies:  # First, since a source may be among those that have ended.
            self._storage.copy(copy)
        self._storage.evict(settled.ended)
        for admission in plan.admissions:
            self._storage.admit(admission, settled.imports.pop(0))
        for slot in plan.redrafts:
            group = self._storage.alone(slot)
            self._storage.make_room(group, plan.drafts)
            self._draft(group, plan.drafts)

    def _decode(self, rows: Sequence[Row], drafts: int) -> _Queued:
        started = time.perf_counter()
        group, counts = self._storage.batch([row.slot for row in rows]), [row.tokens for row in rows]
        if drafts:  # A shorter row is padded with tokens that are not its drafts, so they are masked and never kept.
            group.table = group.table._replace(drafts=mx.minimum(group.table.drafts, mx.array(counts) - 1))
        layout = self._layout(Phase.VERIFY if drafts else Phase.DECODE, len(rows), max(counts))
        sampled = self._step(Steps.decode, group, layout, rows, drafts)
        return _Queued(sampled, group.tenants, started, _next_drafts(group, rows))

    def _prefill(self, row: Row, drafts: int) -> _Queued:
        """A pass for each prompt, so that none is padded to another's length."""
        started = time.perf_counter()
        group, layout = self._storage.alone(row.slot), self._layout(Phase.PREFILL, 1, row.tokens)
        sampled = self._step(Steps.prefill, group, layout, [row], drafts if row.samples else 0)
        scores = list(self._score(group, row, sampled.hidden))
        return _Queued(sampled._replace(hidden=None), group.tenants, started, _next_drafts(group, [row]), scores)

    def _score(self, group: Group, row: Row, hidden: Array) -> Iterator[Logprobs]:
        steps = self._steps(Needs(logprobs=True))
        for block in score_blocks([row._replace(slot=0)], block_tokens(self.capacity)):
            tokens, *scored = mx.array(block.astype(np.int32))
            # Waits for each block, or MLX would allocate the logits of many at once.
            yield Logprobs(*map(np.array, steps.score(group.table, hidden[tokens], Scored(*scored))))

    def _step(
        self, step: Callable[..., Sampled], group: Group, layout: Layout, rows: Sequence[Row], drafts: int
    ) -> Sampled:
        self._storage.make_room(group, layout.width + drafts)
        for tenant, row in zip(group.tenants, rows, strict=True):
            tenant.fed += row.tokens
        memory, masked = group.memory(), masked_rows(rows)
        if masked:
            width = 1 if layout.phase is Phase.PREFILL else layout.width
            masks = np.full((len(rows), width, mask_words(self.vocab_size)), -1, np.int32)
            for row, padded in zip(rows, masks, strict=True):
                if row.slot in masked:
                    padded[: len(masked[row.slot])] = masked[row.slot]
            memory.table = memory.table._replace(masks=mx.array(masks))
        sampled = step(self._steps(group.needs._replace(masks=bool(masked))), memory, layout)
        group.table = memory.table._replace(masks=group.table.masks)
        del memory  # An array that Python still names cannot be updated in place.
        self._draft(group, drafts)
        # State is evaluated too, or what no token depends on would pile up as a graph.
        mx.async_eval(sampled, list(group.arrays()))
        return sampled

    def _draft(self, group: Group, count: int) -> None:
        if count:
            memory = group.memory()
            self._steps(group.needs).draft(memory, self._layout(Phase.DECODE, len(group.tenants), 1), count)
            group.table = memory.table

    def _steps(self, needs: Needs) -> Steps:
        return Steps(self.model, MlxOps(self._recurrence, self._saves_states, needs), self.weights)


def _next_drafts(group: Group, rows: Sequence[Row]) -> dict[int, mx.array]:
    if all(row.masks is None for row in rows):
        return {}
    table, index = group.table, mx.arange(MAX_DRAFTS)
    places = mx.minimum(table.known[:, None] + index, table.tokens.shape[1] - 1)
    drafts = mx.where(index < table.drafts[:, None], mx.take_along_axis(table.tokens, places, axis=1), -1)
    by_slot = {row.slot: drafts[place] for place, row in enumerate(rows) if row.masks is not None}
    mx.async_eval(by_slot)
    return by_slot


def _collect_chunk(row: Row, queued: _Queued) -> list[Emitted]:
    plan = Plan(prefills=[row])
    emitted = emitted_rows(plan, None, _on_host(queued.sampled, slice(None)))
    return with_next_drafts(plan, with_prompt_logprobs([row], emitted, queued.scores), queued.drafts)


def _dense_layout(phase: Phase, rows: int, width: int) -> Layout:
    packed = pack_layout(phase, range(rows), [width] * rows)
    return packed.on(mx.array(packed.buffer.astype(np.int32)))


def _on_host(sampled: Sampled, tokens: list[int] | slice) -> Sampled:
    """Waits for it, and keeps only these of its tokens."""
    mx.eval(sampled)

    def fetch(array: mx.array | None, index: list[int] | slice = slice(None)) -> np.ndarray | None:
        return None if array is None else np.array(array)[index]

    logprobs = Logprobs(*(fetch(array, tokens) for array in sampled.logprobs))
    return Sampled(fetch(sampled.tokens, tokens), logprobs, fetch(sampled.kept), fetch(sampled.drafted))


def load_mlx(config: EngineConfig, progress: Progress) -> MlxRunner:
    # Recent Apple GPUs would otherwise multiply float32 matrices with a 10-bit mantissa.
    os.environ.setdefault("MLX_ENABLE_TF32", "0")
    budget, recurrence = host_budget(config), PlainRecurrence()
    if mx.metal.is_available():
        working_set = int(mx.device_info()["max_recommended_working_set_size"])
        budget = config.memory_bytes or min(budget, int(working_set * _WORKING_SET_SHARE / config.device_sharers))
        mx.set_wired_limit(min(budget, working_set))  # Or macOS pages a large model out between steps.
        if not config.plain_operators:
            recurrence = MetalRecurrence()
    runner = MlxRunner(config, recurrence, budget, progress)
    progress("warming up", LOADING_SHARE)
    # MLX builds a kernel when it first meets a layout of operands: one row or more, and one token or more.
    warm_up(runner, [(1, 1), (2, 9)])
    return runner
