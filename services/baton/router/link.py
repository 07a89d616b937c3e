"""The router's connection to one worker: a single stream that carries every job."""

import asyncio
import logging
from collections.abc import AsyncGenerator

import grpc
from google.protobuf.empty_pb2 import Empty

from baton.errors import BatonError
from baton.router.policy import Load, Role
from baton_protos.transport import INTERNAL_OPTIONS, credentials
from baton_protos.v1.inference_pb2 import WorkerStatus
from baton_protos.v1.worker_pb2 import Command, Job, Progress, WorkerDescription
from baton_protos.v1.worker_pb2_grpc import WorkerStub

log = logging.getLogger(__name__)

_DESCRIBE_SECONDS = 2
_SILENT_SECONDS = 30  # A worker that has not answered for this long is taken for dead.


class WorkerLostError(BatonError):
    def __init__(self, worker: str, reason: str) -> None:
        super().__init__(grpc.StatusCode.UNAVAILABLE, f"worker {worker} was lost: {reason}")


class _Mailbox:
    """A job's unread progress, merged into one message: a slow reader costs a few bytes a token."""

    def __init__(self) -> None:
        self.progress: Progress | None = None
        self.failure: BatonError | None = None
        self.changed = asyncio.Event()

    def put(self, progress: Progress) -> None:
        if self.progress is None:
            self.progress = Progress()
        drafted, accepted = self.progress.drafted, self.progress.accepted
        self.progress.MergeFrom(progress)
        if drafted:
            self.progress.drafted, self.progress.accepted = drafted + progress.drafted, accepted + progress.accepted
        self.changed.set()

    async def take(self) -> Progress:
        while self.progress is None:
            if self.failure:
                raise self.failure
            self.changed.clear()
            await self.changed.wait()
        progress, self.progress = self.progress, None
        return progress


class WorkerLink:
    def __init__(self, id: str, role: Role, address: str, key: str | None) -> None:
        self._credentials = credentials(key)
        self.load = Load(id, role)
        self.description = WorkerDescription(status=WorkerStatus(id=id, role=role, state="loading", detail="starting"))
        self._channel = grpc.aio.insecure_channel(address, INTERNAL_OPTIONS)
        self._stub = WorkerStub(self._channel)
        self._heard = asyncio.get_running_loop().time()
        self._session: asyncio.Task[None] | None = None
        self._commands: asyncio.Queue[Command] = asyncio.Queue()
        self._mailboxes: dict[str, _Mailbox] = {}

    async def refresh(self) -> None:
        now = asyncio.get_running_loop().time
        try:
            self.description = await self._stub.Describe(Empty(), timeout=_DESCRIBE_SECONDS, metadata=self._credentials)
            self._heard = now()
        except grpc.aio.AioRpcError as error:
            # Importing a framework can hold a loading worker's GIL for a long time.
            busy = self.description.status.state == "loading" or now() - self._heard < _SILENT_SECONDS
            if error.code() is not grpc.StatusCode.DEADLINE_EXCEEDED or not busy:
                self._lose("its process has ended, or does not answer")
            return
        status = self.description.status
        self.load.ready, self.load.slots = status.state == "ready", status.total_slots
        if status.state == "stalled":
            self._end_session("its step loop has stalled")
        elif self.load.ready and not self._session:
            self._commands = asyncio.Queue()
            self._session = asyncio.create_task(self._converse(self._commands))

    async def run(self, job: Job) -> AsyncGenerator[Progress, None]:
        """The job's progress, up to its end. Closing the generator earlier cancels the job."""
        if not self._session:
            raise WorkerLostError(self.load.id, self.description.status.detail)
        self._mailboxes[job.id] = mailbox = _Mailbox()
        commands, ended = self._commands, False
        commands.put_nowait(Command(start=job))
        try:
            while not ended:
                progress = await mailbox.take()
                ended = progress.end != Progress.RUNNING
                if progress.end == Progress.FAILED:
                    raise BatonError(grpc.StatusCode.INTERNAL, f"worker {self.load.id}: {progress.error}")
                yield progress
        finally:
            del self._mailboxes[job.id]
            if not ended:
                commands.put_nowait(Command(cancel=job.id))

    async def close(self, reason: str) -> None:
        self._end_session(reason)
        await self._channel.close()

    async def _converse(self, commands: asyncio.Queue[Command]) -> None:
        async def outgoing() -> AsyncGenerator[Command, None]:
            while True:
                yield await commands.get()

        call = self._stub.Session(outgoing(), metadata=self._credentials)
        try:
            async for report in call:
                for progress in report.progress:
                    if mailbox := self._mailboxes.get(progress.job_id):
                        mailbox.put(progress)
        except grpc.aio.AioRpcError:
            pass
        finally:
            call.cancel()
        self._lose("its connection has closed")

    def _lose(self, reason: str) -> None:
        if self.load.ready:
            log.warning("worker %s was lost: %s", self.load.id, reason)
        status = self.description.status
        if status.state != "failed":
            status.state, status.detail, status.active_requests = "failed", reason, 0
        self._end_session(reason)

    def _end_session(self, reason: str) -> None:
        self.load.ready = False
        if self._session:
            self._session.cancel()
            self._session = None
        for mailbox in self._mailboxes.values():
            mailbox.failure = WorkerLostError(self.load.id, reason)
            mailbox.changed.set()
