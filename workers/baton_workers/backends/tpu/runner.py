"""Runs plans with JAX, as a few programs that are compiled before the worker is ready.

Every program donates the pools, so one thread makes all the calls, in the order in which they were asked for. Others
wait only for results, which are arrays of their own.
"""

import operator
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple, TypeVar

import jax
import numpy as np

from baton_store.snapshot.schema import DTYPES, Kind, StateSpec, row_bytes
from baton_workers.backends.base import HOST_PREFILL_TOKENS, LOADING_SHARE, XLA_PREFILL_TOKENS, LoadedModel, Progress
from baton_workers.backends.tpu import devices
from baton_workers.backends.tpu.launches import PureSteps, decode_buckets, launches, prefill_buckets
from baton_workers.backends.tpu.mesh import Mesh
from baton_workers.backends.tpu.ops import XlaOps
from baton_workers.backends.tpu.padding import token_padding
from baton_workers.backends.tpu.physical import NarrowRows
from baton_workers.backends.tpu.programs import Programs
from baton_workers.backends.tpu.storage import Storage
from baton_workers.backends.tpu.tiles import Bucket
from baton_workers.config import EngineConfig
from baton_workers.engine.admissions import masked_rows
from baton_workers.engine.outcome import emitted_rows, with_next_drafts, with_prompt_logprobs
from baton_workers.engine.plan import Emitted, Outcome, Place, Plan, Row
from baton_workers.engine.scoring import block_tokens, score_blocks
from baton_workers.engine.step import Sampled, Scored
from baton_workers.engine.warm_up import warm_up
from baton_workers.models.batch import Phase
from baton_workers.models.ops import Logprobs, Ops
from baton_workers.models.rope import ROPE_TABLE
from baton_workers.models.state_shares import StateShares

Result = TypeVar("Result")

_DECODE_ROWS = (1, 8, 32, 64, 128, 256)  # A larger batch takes several launches.
_HOST_DECODE_ROWS = (1, 8)  # On a CPU a padding row costs as much as a real one.
# XLA commits a pool's memory at once, so unless told, a host keeps its pages to this, and its spare slots too.
_HOST_POOL_BYTES = 1 << 30


class Launched(NamedTuple):
    bucket: Bucket
    rows: Sequence[Row]
    sampled: Sampled
    scores: Sequence[Logprobs] = ()

    def emitted(self) -> list[Emitted]:
        """Waits for the device."""
        sampled, width = self.sampled, self.bucket.width
        live: Any = slice(None)
        if self.bucket.phase is Phase.VERIFY:  # The engine expects rows end to end.
            live = [index * width + token for index, row in enumerate(self.rows) for token in range(row.tokens)]
        logprobs = sampled.logprobs
        if any(row.logprobs is not None for row in self.rows):
            logprobs = Logprobs(*(np.asarray(part)[live] for part in logprobs))
        counts = [None if part is None else np.asarray(part) for part in (sampled.kept, sampled.drafted)]
        sampled = Sampled(np.asarray(sampled.tokens)[live], logprobs, *counts)
        if self.bucket.phase is Phase.PREFILL:
            scores = [Logprobs(*map(np.asarray, block)) for block in self.scores]
            return with_prompt_logprobs(self.rows, emitted_rows(Plan(prefills=self.rows), None, sampled), scores)
        return emitted_rows(Plan(decodes=self.rows), sampled, None)


class JaxRunner(LoadedModel):
    asynchronous = True
    compiles_on_demand = False

    def __init__(self, config: EngineConfig, ops: Ops, mesh: Mesh, progress: Progress) -> None:
        def place(device: Any, arrays: list[np.ndarray], dtype: str) -> jax.Array:
            parts = [array.astype(DTYPES[dtype], copy=False) for array in arrays]
            return jax.device_put(np.concatenate(parts) if parts[1:] else parts[0], device).block_until_ready()

        self.mesh, self.ops, on_host = mesh, ops, mesh.platform == "cpu"
        budget = min(devices.budget(config, device) for device in mesh.devices)
        prefill_tokens = HOST_PREFILL_TOKENS if on_host else XLA_PREFILL_TOKENS
        super().__init__(config, budget, prefill_tokens, [partial(place, device) for device in mesh.devices], progress)
        if on_host and not config.memory_bytes:
            self._limit_pools(_HOST_POOL_BYTES // mesh.degree)
        self._shares = StateShares(self.whole_model, mesh.degree, config.dtype)
        self.schema = self._shares.schema
        self.device_name = f"{mesh.degree} × " * (mesh.degree > 1) + str(mesh.devices[0].device_kind)
        self.has_kernels = type(ops) is not XlaOps
        self.compiles_on_demand |= config.probe  # A check runs only a few of the shapes, and serves nobody.
        self._caller = ThreadPoolExecutor(1, "device calls")
        self._last_ended = 0.0

        progress("compiling", LOADING_SHARE)
        self._compile(_HOST_DECODE_ROWS if on_host else _DECODE_ROWS, config.dtype, progress)
        if not self.compiles_on_demand:
            progress("warming up", LOADING_SHARE + 0.25)
            for bucket in self._steps:  # With padding alone. A program's first run loads it and its libraries.
                self._launch(bucket, ()).emitted()
            warm_up(self, [(1, 2)])

    def submit(self, plan: Plan) -> Callable[[], Outcome]:
        submitted, launched = time.perf_counter(), self._queue(partial(self._run, plan))

        def wait() -> Outcome:
            decodes, prefills, drafts = launched.result()
            rows = [row for launch in decodes for row in launch.emitted()]
            # JAX has no device clock, but a step starts when it is submitted or when the one before it ends.
            seconds = time.perf_counter() - max(submitted, self._last_ended)
            rows += [row for launch in prefills for row in launch.emitted()]
            rows = with_next_drafts(plan, rows, drafts)
            self._last_ended = time.perf_counter()
            return Outcome(rows, seconds)

        return wait

    def read(self, spec: StateSpec, place: Place, span: range) -> np.ndarray:
        share = self._shares.own(spec)
        pieces = self._queue(partial(self.storage.read, share, place, span)).result()

        def rows_of(number: int) -> np.ndarray:
            rows = np.concatenate([np.asarray(piece) for piece in self.mesh.own(pieces, number)])[: len(span)]
            return rows.view(DTYPES[spec.dtype]).reshape([size for _, size in share.wire_axes(len(span))])

        return self._shares.join(spec, {number: rows_of(number) for number in self._shares.holders(spec)})

    def write(self, spec: StateSpec, place: Place, span: range, rows: np.ndarray) -> None:
        by_rank = np.stack(self._shares.split(spec, rows))  # A copy, so JAX may read it after the call has returned.
        self._queue(partial(self.storage.write, self._shares.own(spec), place, span, by_rank)).result()

    def read_drafts(self, slot: int) -> list[int]:
        drafts = np.asarray(self._queue(partial(self.storage.drafts, slot)).result())
        return drafts[drafts >= 0].tolist()

    def _combine(self, by_rank: list[dict[str, Any]]) -> dict[str, Any]:
        for weights, device in zip(by_rank, self.mesh.devices, strict=True) if self.model.rope else ():
            weights[ROPE_TABLE] = jax.device_put(NarrowRows.of(np.asarray(weights[ROPE_TABLE])), device)
        return jax.tree.map(self.mesh.combine, *by_rank)

    def _token_padding(self) -> int:
        return token_padding(self.schema)

    def _limit_pools(self, size: int) -> None:
        """But never to less than one whole context."""
        spare_slots = max(size // max(row_bytes(self.schema, Kind.SLOT), 1), 1)
        self.capacity = capacity = replace(self.capacity, spare_slots=min(self.capacity.spare_slots, spare_slots))
        if page_bytes := row_bytes(self.schema, Kind.PAGED) * capacity.page_tokens:
            pages = max(size // page_bytes, capacity.pages_for(capacity.positions))
            self.capacity = replace(capacity, pages=min(capacity.pages, pages))

    def _compile(self, decode_rows: Sequence[int], dtype: str, progress: Progress) -> None:
        """Only for the most drafts, and none if that adapts. A step with fewer runs as one with the most."""
        programs, steps = Programs(self.mesh, self.compiles_on_demand), PureSteps(self.model, self.ops)
        self.storage = Storage(self.model.schema(dtype), self.capacity, self.vocab_size, programs)
        drafts = self.speculation.drafts
        self._prefill_buckets = prefill_buckets(self.capacity)
        self._verify_buckets = self._decode_buckets = decode_buckets(self.capacity, decode_rows, drafts)
        if self.speculation.adaptive:
            self._decode_buckets = decode_buckets(self.capacity, decode_rows, 0)

        def add(function: Callable[..., Any], bucket: Bucket) -> Callable[..., Any]:
            return programs.add(function, self.storage.memory, self.weights, bucket.pack(), donates=True)

        buckets = dict.fromkeys(self._prefill_buckets + self._verify_buckets + self._decode_buckets)
        self._steps = {bucket: add(partial(steps.step, bucket), bucket) for bucket in buckets}
        if drafts:
            self._draft_bucket = Bucket.decode(self._prefill_buckets[-1].rows)
            self._draft_step = add(partial(steps.draft, drafts), self._draft_bucket)
        self._compile_scoring(programs, steps, dtype)
        programs.finish(lambda share: progress("compiling", LOADING_SHARE + 0.25 * share))

    def _compile_scoring(self, programs: Programs, steps: PureSteps, dtype: str) -> None:
        def hidden(tokens: int) -> jax.ShapeDtypeStruct:
            return self.mesh.shaped((tokens, self.model.norm.width), DTYPES[dtype])

        size = block_tokens(self.capacity)
        tokens, block = np.zeros(size, np.int32), np.zeros((len(Scored._fields), size), np.int32)
        self._take_hidden = {
            bucket: programs.add(operator.getitem, hidden(bucket.width), tokens) for bucket in self._prefill_buckets
        }
        self._score_step = programs.add(steps.score, self.storage.memory.table, self.weights, hidden(size), block)

    def _queue(self, call: Callable[[], Result]) -> Future[Result]:
        return self._caller.submit(call)

    def _run(self, plan: Plan) -> tuple[list[Launched], list[Launched], dict[int, jax.Array]]:
        """Also gives the masked rows' next drafts."""
        self.storage.copy(Kind.SLOT, plan.slot_copies)
        self.storage.copy(Kind.PAGED, plan.page_copies)
        for admission in plan.admissions:
            self.storage.admit(admission)
        self.storage.grant(plan.grants)
        self._draft(plan.redrafts)
        masked = masked_rows((*plan.decodes, *plan.prefills))
        for slot, masks in masked.items():
            self.storage.mask(slot, masks)
        buckets = self._verify_buckets if plan.drafts else self._decode_buckets
        decodes = [self._launch(*launch) for launch in launches(plan.decodes, buckets)]
        prefills = [self._launch(*launch) for launch in launches(plan.prefills, self._prefill_buckets)]
        if plan.drafts:
            self._draft([row.slot for row in plan.prefills if row.samples])
        return decodes, prefills, {slot: self.storage.drafts(slot) for slot in masked}

    def _launch(self, bucket: Bucket, rows: Sequence[Row]) -> Launched:
        packed = bucket.pack([row.slot for row in rows], [row.tokens for row in rows])
        self.storage.memory, sampled = self._steps[bucket](self.storage.memory, self.weights, packed)
        scores = self._score(bucket, rows, sampled.hidden) if bucket.phase is Phase.PREFILL else []
        sampled, scores = self.mesh.own((sampled._replace(hidden=None), scores))
        wanted = sampled if any(row.logprobs is not None for row in rows) else sampled._replace(logprobs=None)
        for array in jax.tree.leaves((wanted, scores)):
            array.copy_to_host_async()
        return Launched(bucket, rows, sampled, scores)

    def _score(self, bucket: Bucket, rows: Sequence[Row], hidden: jax.Array) -> list[Logprobs]:
        table, take = self.storage.memory.table, self._take_hidden[bucket]
        blocks = score_blocks(rows, block_tokens(self.capacity), bucket.tile_tokens).astype(np.int32)
        return [self._score_step(table, self.weights, take(hidden, block[0]), block[1:]) for block in blocks]

    def _draft(self, slots: Sequence[int]) -> None:
        if not slots:
            return
        for bucket, rows in launches([Row(slot, 1) for slot in slots], [self._draft_bucket]):
            packed = bucket.pack([row.slot for row in rows], [1] * len(rows))
            self.storage.memory = self._draft_step(self.storage.memory, self.weights, packed)


class InterpretedRunner(JaxRunner):
    compiles_on_demand = True
    _interpreter = threading.Lock()  # Pallas simulates one TPU for the whole process.

    def _queue(self, call: Callable[[], Result]) -> Future[Result]:
        def alone() -> Result:
            with self._interpreter:
                result = call()
                jax.block_until_ready(self.storage.memory)
                jax.effects_barrier()
                return result

        return super()._queue(alone)


def load_jax(config: EngineConfig, progress: Progress) -> JaxRunner:
    return JaxRunner(config, XlaOps(bool(config.saves_states)), devices.default_mesh(config), progress)


def load_tpu(config: EngineConfig, progress: Progress) -> JaxRunner:
    mesh = devices.tpu_mesh(config)
    return JaxRunner(config, _ops(config, interpret=False), mesh, progress)


def load_simulated(config: EngineConfig, progress: Progress) -> JaxRunner:
    mesh = devices.host_mesh(config)
    return InterpretedRunner(config, _ops(config, interpret=True), mesh, progress)


def _ops(config: EngineConfig, interpret: bool) -> Ops:
    if config.plain_operators:
        return XlaOps(bool(config.saves_states))
    # Pallas is experimental, and the `jax` back end should not depend on it.
    from baton_workers.backends.tpu.kernels.ops import PallasOps

    return PallasOps(bool(config.saves_states), interpret)
