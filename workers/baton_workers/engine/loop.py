"""The step loop. One thread owns the scheduler; every other thread reaches it by posting to its inbox."""

import logging
import queue
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial

from baton_protos.v1.inference_pb2 import WorkerStatus
from baton_protos.v1.worker_pb2 import Import, Job, Progress
from baton_store.client import StoreClient
from baton_store.errors import StoreError
from baton_workers.engine.draft_policy import DraftPolicy
from baton_workers.engine.jobs import find_fault
from baton_workers.engine.plan import Outcome, Runner
from baton_workers.engine.request import Request, Stage
from baton_workers.engine.scheduler import Scheduler, Step
from baton_workers.engine.transfer import Imported, Transfers

log = logging.getLogger(__name__)

STALL_SECONDS = 300  # Far above any step, even a large model's prefill on a few cores.
_IDLE_SECONDS = 1
_CONCURRENT_TRANSFERS = 4


class Engine:
    """Runs from construction until `close`. `report` is called on the loop's thread, at most once a step."""

    def __init__(self, runner: Runner, store: StoreClient | None, report: Callable[[list[Progress]], None]) -> None:
        self.runner = runner
        self._report = report
        self._scheduler = Scheduler(runner.capacity, runner.speculation.drafts)
        self._policy = DraftPolicy(runner.speculation)
        self._transfers = Transfers(runner, store) if store else None
        self._transfer_threads = ThreadPoolExecutor(_CONCURRENT_TRANSFERS, "transfer")
        self._inbox: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self._outbox: list[Progress] = []
        self._requests: dict[str, Request] = {}
        self._generated_tokens = 0
        self._failure = ""
        self._closed = False
        self._heartbeat = time.monotonic()
        self._thread = threading.Thread(target=self._run, name="step loop", daemon=True)
        self._thread.start()

    def start(self, *jobs: Job) -> None:
        self._inbox.put(partial(self._start, jobs))

    def cancel(self, job_id: str) -> None:
        self._inbox.put(partial(self._cancel, job_id))

    def export(self, job_id: str, key: str) -> None:
        """Ends a job by publishing its snapshot, after the next token that it samples."""
        self._inbox.put(partial(self._ask_to_leave, job_id, key))

    def close(self) -> None:
        self._closed = True
        self._inbox.put(lambda: None)
        self._thread.join()
        self._transfer_threads.shutdown(cancel_futures=True)
        if self._transfers:
            self._transfers.close()

    def status(self) -> WorkerStatus:
        capacity, stalled = self.runner.capacity, time.monotonic() - self._heartbeat > STALL_SECONDS
        return WorkerStatus(
            state="failed" if self._failure else "stalled" if stalled else "ready",
            detail=self._failure,
            progress=1,
            active_requests=len(self._requests),
            used_slots=self._scheduler.used_slots,
            total_slots=capacity.slots,
            used_pages=self._scheduler.used_pages,
            total_pages=capacity.pages,
            max_context=capacity.max_context,
            generated_tokens=self._generated_tokens,
            preemptions=self._scheduler.preemptions,
        )

    def _run(self) -> None:
        try:
            self._step_until_closed()
        except Exception as error:
            # The device's state is unknown now, so this worker takes no more work.
            log.exception("the step loop failed")
            self._failure = f"the step loop failed: {type(error).__name__}: {error}"
            self._outbox += [Progress(job_id=id, end=Progress.FAILED, error=self._failure) for id in self._requests]
            self._requests.clear()
            while not self._closed:
                self._flush()
                self._read_inbox(wait=True)

    def _step_until_closed(self) -> None:
        unfinished: tuple[Step, Callable[[], Outcome]] | None = None
        idle = True
        while not self._closed:
            self._heartbeat = time.monotonic()
            self._read_inbox(wait=idle)
            self._start_transfers()
            step = self._scheduler.plan(self._policy.choose)
            submitted = (step, self.runner.submit(step.plan)) if step else None
            # The device already has the next step while the host digests the last.
            finished, unfinished = (unfinished, submitted) if self.runner.asynchronous else (submitted, None)
            if finished:
                self._digest(*finished)
            self._flush()
            idle = not finished and not unfinished

    def _digest(self, step: Step, wait: Callable[[], Outcome]) -> None:
        outcome = wait()
        self._policy.observe(step.plan.drafts, outcome.rows[: len(step.plan.decodes)], outcome.decode_seconds)
        for progress in self._scheduler.digest(step, outcome.rows):
            self._generated_tokens += len(progress.token_ids)
            self._outbox.append(progress)
            if progress.end != Progress.RUNNING:
                del self._requests[progress.job_id]

    def _read_inbox(self, wait: bool) -> None:
        try:
            self._inbox.get(wait, _IDLE_SECONDS)()
            for _ in range(self._inbox.qsize()):
                self._inbox.get_nowait()()
        except queue.Empty:
            pass

    def _flush(self) -> None:
        if self._outbox:
            reports, self._outbox = self._outbox, []
            self._report(reports)

    def _start(self, jobs: tuple[Job, ...]) -> None:
        for job in jobs:
            fault = self._failure or find_fault(job, self.runner.vocab_size, self.runner.capacity.max_context)
            if (job.import_key or job.export_key) and not self._transfers:
                fault = "this worker has no state store"
            if fault:
                self._outbox.append(Progress(job_id=job.id, end=Progress.FAILED, error=fault))
            else:
                self._requests[job.id] = request = Request(job)
                self._scheduler.add(request)

    def _cancel(self, job_id: str) -> None:
        if request := self._requests.pop(job_id, None):
            self._scheduler.end(request)

    def _ask_to_leave(self, job_id: str, key: str) -> None:
        if (request := self._requests.get(job_id)) and not request.export_key:
            request.export_key = key

    def _start_transfers(self) -> None:
        imports = self._scheduler.admit()
        if not self._transfers:
            return
        for request in imports:
            self._beside_loop(self._transfers.restore, self._imported, request)
        for request in self._scheduler.departures():
            self._beside_loop(self._transfers.export, self._exported, request)

    def _beside_loop(
        self, work: Callable[[Request], object], then: Callable[[Request, Future], None], request: Request
    ) -> None:
        future = self._transfer_threads.submit(work, request)
        future.add_done_callback(lambda done: self._inbox.put(partial(then, request, done)))

    def _imported(self, request: Request, future: Future[Imported]) -> None:
        if self._failure or self._closed:
            return
        try:
            imported = future.result()
        except StoreError as error:
            imported = Imported(0, (), {})
            if request.stage is not Stage.ENDED:
                log.warning("job %s: computing its state again, as its snapshot cannot be used: %s", request.id, error)
        self._scheduler.imported(request, imported.consumed, imported.drafts)
        if request.stage is not Stage.ENDED:
            self._outbox.append(Progress(job_id=request.id, imported=Import(bytes_by_state=imported.bytes_by_state)))

    def _exported(self, request: Request, future: Future[None]) -> None:
        if self._failure or self._closed:
            return
        progress = Progress(job_id=request.id, end=Progress.EXPORTED)
        try:
            future.result()
        except StoreError as error:
            progress.error = f"cannot publish the snapshot: {error}"
        if self._requests.pop(request.id, None):
            self._outbox.append(progress)
        self._scheduler.end(request)
        self._scheduler.release(request)
