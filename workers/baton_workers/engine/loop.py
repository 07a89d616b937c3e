"""The step loop. One thread owns the scheduler; every other thread reaches it by posting to its inbox."""

import logging
import queue
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from typing import Any, NamedTuple

from baton_protos.v1.inference_pb2 import WorkerStatus
from baton_protos.v1.snapshot_pb2 import Blob
from baton_protos.v1.worker_pb2 import CacheChange, Job, Progress, WorkerDescription
from baton_store.client import StoreClient
from baton_store.snapshot.schema import Kind, row_bytes
from baton_workers.engine.checkpoints import StateBytes
from baton_workers.engine.couriers import Couriers
from baton_workers.engine.draft_policy import DraftPolicy
from baton_workers.engine.grammar import Constraint, GrammarError, Grammars
from baton_workers.engine.jobs import describe_load, find_fault
from baton_workers.engine.plan import Outcome, Runner
from baton_workers.engine.request import Departure, Request, Stage
from baton_workers.engine.scheduler import Scheduler, Step

log = logging.getLogger(__name__)

STALL_SECONDS = 300  # Far above any step, even a large model's prefill on a few cores.
_IDLE_SECONDS = 1
_GRAMMAR_THREADS = 2


class _Submitted(NamedTuple):
    step: Step
    wait: Callable[[], Outcome]
    time: float


class Engine:
    """Runs from construction until `close`. Its listeners are called on the loop's thread, at most once a step."""

    def __init__(
        self,
        runner: Runner,
        store: StoreClient | None,
        report: Callable[[list[Progress]], None],
        announce: Callable[[list[CacheChange]], None] = lambda changes: None,
    ) -> None:
        self.runner = runner
        self._report, self._announce = report, announce
        sizes = StateBytes(row_bytes(runner.schema, Kind.SLOT), row_bytes(runner.schema, Kind.PAGED))
        self._scheduler = Scheduler(runner.capacity, runner.speculation.drafts, sizes, runner.shares_pages)
        self._policy = DraftPolicy(runner.speculation)
        self._couriers = Couriers(runner, store, self._scheduler, self._beside, self._tell) if store else None
        self._grammars = Grammars(runner.folder, runner.vocab_size)
        self._grammars.warm_up()
        self._grammar_threads = ThreadPoolExecutor(_GRAMMAR_THREADS, "grammar")
        self._inbox: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self._outbox: list[Progress] = []
        self._requests: dict[str, Request] = {}
        self._generated_tokens = self._prefilled_tokens = self._batch_size = 0
        self._failure = ""
        self._closed = False
        self._heartbeat = self._digested = time.monotonic()
        self._thread = threading.Thread(target=self._run, name="step loop", daemon=True)
        self._thread.start()

    def start(self, *jobs: Job) -> None:
        self._inbox.put(partial(self._start, jobs))

    def cancel(self, job_id: str) -> None:
        self._inbox.put(partial(self._end, job_id))

    def export(self, job_id: str, key: str) -> None:
        """Ends a job by publishing its snapshot, after the next token that it samples."""
        self._inbox.put(partial(self._ask_to_leave, job_id, key))

    def feed(self, job_id: str, pages: Sequence[Blob]) -> None:
        self._inbox.put(partial(self._feed, job_id, pages))

    def resume(self, job_id: str, tokens: Sequence[int]) -> None:
        self._inbox.put(partial(self._resume, job_id, tokens))

    def close(self) -> None:
        self._closed = True
        self._inbox.put(lambda: None)
        self._thread.join()
        self._grammar_threads.shutdown(cancel_futures=True)
        if self._couriers:
            self._couriers.close()

    def status(self) -> WorkerStatus:
        return self.describe().status

    def describe(self) -> WorkerDescription:
        scheduler, capacity, speeds = self._scheduler, self.runner.capacity, self._scheduler.speeds
        stalled = time.monotonic() - self._heartbeat > STALL_SECONDS
        status = WorkerStatus(
            state="failed" if self._failure else "stalled" if stalled else "ready",
            detail=self._failure,
            progress=1,
            used_slots=scheduler.used_slots,
            total_slots=capacity.slots,
            used_pages=scheduler.pages.used,
            total_pages=capacity.pages,
            cached_prefixes=len(scheduler.cache),
            cached_pages=scheduler.pages.only_kept,
            max_context=capacity.max_context,
            batch_size=self._batch_size if self._requests else 0,
            generated_tokens=self._generated_tokens,
            prefilled_tokens=self._prefilled_tokens,
            preemptions=scheduler.preemptions,
            prefill_tokens_per_second=speeds.prefill.value,
            decode_step_seconds=speeds.step.value,
            transfer_bytes_per_second=speeds.transfer.value,
        )
        description = describe_load(list(self._requests.values()))
        description.MergeFrom(
            WorkerDescription(status=status, page_tokens=capacity.page_tokens, timed_batch_size=speeds.batch.value)
        )
        return description

    def _run(self) -> None:
        try:
            self._step_until_closed()
        except Exception as error:
            # The device's state is unknown now, so this worker takes no more work.
            log.exception("the step loop failed")
            self._failure = f"the step loop failed: {type(error).__name__}: {error}"
            self._outbox += [Progress(job_id=id, end=Progress.ABANDONED, error=self._failure) for id in self._requests]
            self._requests.clear()
            while not self._closed:
                self._flush()
                self._read_inbox(wait=True)

    def _step_until_closed(self) -> None:
        unfinished: _Submitted | None = None
        idle = True
        while not self._closed:
            self._heartbeat = time.monotonic()
            self._read_inbox(wait=idle)
            self._scheduler.admit()
            if self._couriers:
                self._couriers.dispatch()
            submitted = None
            if step := self._scheduler.plan(self._policy.choose):
                now = time.monotonic()
                submitted = _Submitted(step, self.runner.submit(step.plan), now)
            # The device already has the next step while the host digests the last.
            finished, unfinished = (unfinished, submitted) if self.runner.asynchronous else (submitted, None)
            if finished:
                self._digest(finished)
            self._flush()
            idle = not finished and not unfinished

    def _digest(self, submitted: _Submitted) -> None:
        plan, outcome, now = submitted.step.plan, submitted.wait(), time.monotonic()
        seconds, self._digested = now - max(submitted.time, self._digested), now
        self._policy.observe(plan.drafts, outcome.rows[: len(plan.decodes)], outcome.decode_seconds)
        self._batch_size = len(plan.decodes)
        if prefilled := sum(row.tokens for row in plan.prefills):
            self._prefilled_tokens += prefilled
            self._scheduler.speeds.add_prefill(prefilled, max(seconds - outcome.decode_seconds, seconds / 10))
        elif plan.decodes:
            self._scheduler.speeds.add_decode(len(plan.decodes), seconds)

        for progress in self._scheduler.digest(submitted.step, outcome.rows):
            self._generated_tokens += len(progress.token_ids)
            self._tell(progress)

    def _tell(self, progress: Progress) -> None:
        self._outbox.append(progress)
        if progress.end != Progress.RUNNING:
            self._end(progress.job_id)

    def _read_inbox(self, wait: bool) -> None:
        try:
            self._inbox.get(wait, _IDLE_SECONDS)()
            for _ in range(self._inbox.qsize()):
                self._inbox.get_nowait()()
        except queue.Empty:
            pass

    def _flush(self) -> None:
        # The cache first, so that a client's next request finds what its last one left.
        if changes := self._scheduler.cache.changes:
            self._scheduler.cache.changes = []
            self._announce(changes)
        if self._outbox:
            reports, self._outbox = self._outbox, []
            self._report(reports)

    def _beside(self, pool: ThreadPoolExecutor, work: Callable[[], Any], then: Callable[[Future[Any]], None]) -> None:
        def finish(future: Future[Any]) -> None:
            if not self._failure and not self._closed:
                then(future)

        pool.submit(work).add_done_callback(lambda future: self._inbox.put(partial(finish, future)))

    def _start(self, jobs: tuple[Job, ...]) -> None:
        for job in jobs:
            fault = find_fault(job, self.runner.vocab_size, self.runner.capacity.max_context)
            if (job.import_key or job.export_key or job.caching.root) and not self._couriers:
                fault = "this worker has no state store"
            if self._failure or fault:
                end = Progress.ABANDONED if self._failure else Progress.FAILED
                self._outbox.append(Progress(job_id=job.id, end=end, error=self._failure or fault))
                continue
            self._requests[job.id] = request = Request(job)
            if self._couriers:
                self._couriers.watch(request)
            if job.sampler.grammar:
                compile_grammar = partial(self._grammars.start, job.sampler, job.tokens[job.prompt_length :])
                self._beside(self._grammar_threads, compile_grammar, partial(self._constrain, request))
            else:
                self._scheduler.add(request)

    def _constrain(self, request: Request, future: Future[Constraint]) -> None:
        if request.stage is Stage.ENDED:
            return
        try:
            request.constraint = future.result()
            fault = request.renew_masks()
        except GrammarError as error:
            fault = str(error)
        if fault:
            self._tell(Progress(job_id=request.id, end=Progress.FAILED, error=fault))
        else:
            self._scheduler.add(request)

    def _end(self, job_id: str) -> None:
        if request := self._requests.pop(job_id, None):
            self._scheduler.end(request)

    def _ask_to_leave(self, job_id: str, key: str) -> None:
        if (request := self._requests.get(job_id)) and not request.departure and self._couriers:
            request.departure = Departure(key)
            self._couriers.watch(request)

    def _feed(self, job_id: str, pages: Sequence[Blob]) -> None:
        if (request := self._requests.get(job_id)) and request.arrival:
            request.arrival.feed += pages

    def _resume(self, job_id: str, tokens: Sequence[int]) -> None:
        if not (request := self._requests.get(job_id)) or not request.arrival or not request.arrival.held:
            return
        request.tokens += tokens
        request.arrival.held = False
        if len(request.tokens) >= request.max_length or not all(0 <= t < self.runner.vocab_size for t in tokens):
            error = "the job was resumed with too many tokens, or with one outside the vocabulary"
            self._tell(Progress(job_id=job_id, end=Progress.FAILED, error=error))
