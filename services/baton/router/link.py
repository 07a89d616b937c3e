"""The router's connection to one worker: a single stream that carries every job, and what is known of the worker."""

import asyncio
import logging
import uuid
from collections.abc import AsyncGenerator, Callable
from typing import NamedTuple

import grpc
from google.protobuf.empty_pb2 import Empty

from baton.errors import BatonError
from baton.router.policy import Load, Role
from baton_protos.transport import INTERNAL_OPTIONS, credentials
from baton_protos.v1.inference_pb2 import WorkerStatus
from baton_protos.v1.worker_pb2 import Command, GatewayLoad, Job, Progress, Report, WorkerDescription
from baton_protos.v1.worker_pb2_grpc import WorkerStub
from baton_store.client import Prefix
from baton_workers.engine.prefixes import PrefixIndex

log = logging.getLogger(__name__)

_DESCRIBE_SECONDS = 2
_LOADING_POLL_SECONDS = 0.1
_POLL_SECONDS = 0.5


class WorkerAddress(NamedTuple):
    id: str
    role: Role
    address: str


class WorkerLostError(BatonError):
    def __init__(self, worker: str, reason: str, had_job: bool) -> None:
        super().__init__(grpc.StatusCode.UNAVAILABLE, f"worker {worker} was lost: {reason}")
        self.worker, self.had_job = worker, had_job


class Visit:
    """One job on one worker. Its id is never used again, so once it is closed nothing more is heard of it."""

    def __init__(self, link: "WorkerLink", job_id: str, hear: Callable[[Progress], None]) -> None:
        self.link, self.id, self.hear = link, job_id, hear
        self.received = False
        self.end: asyncio.Future[Progress | WorkerLostError] = asyncio.get_running_loop().create_future()

    async def ended(self) -> Progress:
        """Raises BatonError if it ended badly."""
        end = await asyncio.shield(self.end)
        if isinstance(end, WorkerLostError):
            raise end
        if end.end == Progress.FAILED:
            raise BatonError(grpc.StatusCode.INTERNAL, f"worker {self.link.load.id}: {end.error}")
        return end

    def send(self, command: Command) -> None:
        if not self.end.done():
            self.link.send(command)

    def close(self) -> None:
        self.link.cancel(self)


class WorkerLink:
    """Watches its worker from construction until `close`, and calls `changed` whenever it has news."""

    def __init__(self, worker: WorkerAddress, key: str | None, timeout: float, changed: Callable[[], None]) -> None:
        loop, (id, role, address) = asyncio.get_running_loop(), worker
        self.worker, self.load = worker, Load(id, role)
        self.description = WorkerDescription(status=WorkerStatus(id=id, role=role, state="loading", detail="starting"))
        self.cached = PrefixIndex[int]()  # Lengths.
        self.draining: asyncio.Future[None] = loop.create_future()
        self._credentials, self._timeout, self._changed = credentials(key), timeout, changed
        self._name = uuid.uuid4().hex
        self._others = GatewayLoad()  # What other gateways add to `load`.
        self._channel = grpc.aio.insecure_channel(address, INTERNAL_OPTIONS)
        self._stub = WorkerStub(self._channel)
        self._now, self._heard = loop.time, loop.time()
        self._session: asyncio.Task[None] | None = None
        self._commands: asyncio.Queue[Command] = asyncio.Queue()
        self._visits: dict[str, Visit] = {}
        self._closed = False
        self._watching = asyncio.create_task(self._watch())

    def start(self, job: Job, hear: Callable[[Progress], None]) -> Visit:
        """`hear` is told of all the job's progress as it comes, whether or not the client is reading."""
        visit, job.gateway = Visit(self, job.id, hear), self._name
        if self._session:
            self._visits[job.id] = visit
            self.send(Command(start=job))
        else:
            visit.end.set_result(WorkerLostError(self.load.id, self.description.status.detail, had_job=False))
        return visit

    def send(self, command: Command) -> None:
        self._commands.put_nowait(command)

    def cancel(self, visit: Visit) -> None:
        if self._visits.pop(visit.id, None):
            self.send(Command(cancel=visit.id))

    async def drain(self) -> None:
        """Returns once the worker has no jobs, from any gateway."""
        try:
            await self._stub.Drain(Empty(), timeout=self._timeout, metadata=self._credentials)
            await self.refresh()
        except grpc.aio.AioRpcError:
            raise WorkerLostError(self.load.id, "it does not answer", had_job=False) from None
        while (status := self.description.status).state != "drained":
            if status.state in ("failed", "stalled"):
                raise WorkerLostError(self.load.id, status.detail or "its step loop has stalled", had_job=False)
            await asyncio.sleep(_LOADING_POLL_SECONDS)

    async def refresh(self) -> None:
        if self._closed:
            return
        try:
            seconds = min(_DESCRIBE_SECONDS, self._timeout / 2)
            description = await self._stub.Describe(Empty(), timeout=seconds, metadata=self._credentials)
        except grpc.aio.AioRpcError as error:
            # Importing a framework can hold a loading worker's GIL for a long time.
            busy = self.description.status.state == "loading" or self._now() - self._heard < self._timeout
            if error.code() is grpc.StatusCode.UNAUTHENTICATED:
                self._lose("it has another --cluster-key")
            elif error.code() is not grpc.StatusCode.DEADLINE_EXCEEDED or not busy:
                self._lose("its process has ended, or does not answer")
        except asyncio.CancelledError:
            if not self._closed:  # Closing the channel cancels its calls.
                raise
        else:
            if not self._closed:
                self._take_in(description)

    async def close(self, reason: str) -> None:
        self._closed = True
        self._watching.cancel()
        self.load.ready = False  # So that it is not logged as a loss.
        self._lose(reason)
        await self._channel.close()

    async def _watch(self) -> None:
        while not self._closed:
            await self.refresh()
            is_changing = self.description.status.state in ("loading", "draining")
            await asyncio.sleep(_LOADING_POLL_SECONDS if is_changing else _POLL_SECONDS)

    def _take_in(self, description: WorkerDescription) -> None:
        self.description, self._heard = description, self._now()
        status, load = description.status, self.load
        theirs = [share for gateway, share in description.loads.items() if gateway != self._name]
        others = GatewayLoad(
            requests=sum(share.requests for share in theirs), unread_tokens=sum(share.unread_tokens for share in theirs)
        )
        load.requests += others.requests - self._others.requests
        load.unread_tokens += others.unread_tokens - self._others.unread_tokens
        self._others = others
        load.slots, load.max_context = status.total_slots, status.max_context
        load.free_tokens = (status.total_pages - status.used_pages) * description.page_tokens
        load.tokens_per_second, load.bytes_per_second = (
            status.prefill_tokens_per_second,
            status.transfer_bytes_per_second,
        )
        load.step_seconds, load.step_rows = status.decode_step_seconds, description.timed_batch_size
        load.snapshot_bytes = description.snapshot_fixed_bytes, description.snapshot_bytes_per_token

        if status.state in ("stalled", "failed"):
            self._end_session(status.detail or "its step loop has stalled")
        elif status.state == "ready" and not self._session:
            self._commands, self.draining = asyncio.Queue(), asyncio.get_running_loop().create_future()
            self._session = asyncio.create_task(self._converse(self._commands))
        load.ready = status.state == "ready" and not self.draining.done()
        self._changed()

    async def _converse(self, commands: asyncio.Queue[Command]) -> None:
        async def outgoing() -> AsyncGenerator[Command, None]:
            while True:
                yield await commands.get()

        call = self._stub.Session(outgoing(), metadata=self._credentials)
        try:
            async for report in call:
                self._heard = self._now()
                self._read(report)
        except grpc.aio.AioRpcError:
            pass
        finally:
            call.cancel()
        if self._session is asyncio.current_task():
            self._lose("its connection has closed")

    def _read(self, report: Report) -> None:
        for change in report.cache:
            if change.removed:
                self.cached.discard(change.name)
            else:
                self.cached.add(Prefix(change.anchor, change.name, change.tokens), change.tokens)
        for job_id in report.received:
            if visit := self._visits.get(job_id):
                visit.received = True
        for progress in report.progress:
            if progress.end == Progress.ABANDONED:
                return self._lose(progress.error)
            if visit := self._visits.get(progress.job_id):
                visit.hear(progress)
                if progress.end != Progress.RUNNING:
                    self._visits.pop(progress.job_id).end.set_result(progress)
        if report.draining and not self.draining.done():
            self.load.ready = False
            self.draining.set_result(None)
            self._changed()

    def _lose(self, reason: str) -> None:
        if self.load.ready:
            log.warning("worker %s was lost: %s", self.load.id, reason)
        status = self.description.status
        if status.state != "failed" and not (self._closed and status.state == "drained"):
            status.state, status.detail = "failed", reason
        status.active_requests = status.waiting_requests = status.batch_size = status.unread_tokens = 0
        status.used_slots = status.used_pages = status.cached_prefixes = status.cached_pages = 0
        self._end_session(reason)
        self._changed()

    def _end_session(self, reason: str) -> None:
        self.load.ready, self.cached = False, PrefixIndex[int]()
        if self._session:
            self._session.cancel()
            self._session = None
        visits, self._visits = self._visits, {}
        for visit in visits.values():
            visit.end.set_result(WorkerLostError(self.load.id, reason, visit.received))
