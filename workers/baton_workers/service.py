"""A worker as a gRPC server. It answers from the start, so that a gateway can watch it load."""

import logging
import os
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress

import grpc
from google.protobuf.empty_pb2 import Empty

from baton_protos.transport import internal_server
from baton_protos.v1 import worker_pb2_grpc
from baton_protos.v1.inference_pb2 import WorkerStatus
from baton_protos.v1.worker_pb2 import Command, Report, WorkerDescription
from baton_store.access import StoreAccess
from baton_store.client import StoreClient
from baton_store.snapshot.codec import size_bound
from baton_workers.backends.self_check import load_checked
from baton_workers.config import EngineConfig
from baton_workers.engine.loop import Engine
from baton_workers.engine.transfer import STREAMS
from baton_workers.errors import SetupError, describe_failure
from baton_workers.ranks.leader import Followers
from baton_workers.sessions import Outbox, Sessions

log = logging.getLogger(__name__)

_THREADS = 128  # Each gateway's session holds one.
_SWITCH_SECONDS = 0.0005  # By default a busy gRPC thread could keep the step loop from the GIL for 5 ms.


class WorkerServer(worker_pb2_grpc.WorkerServicer):
    def __init__(
        self,
        id: str,
        role: str,
        config: EngineConfig,
        store: StoreAccess,
        host: str = "127.0.0.1",
        followers: Sequence[str] = (),
        on_broken: Callable[[], None] = lambda: None,
    ) -> None:
        """`followers` are the addresses of its other ranks. If it loses one while it serves, it is broken for good."""
        sys.setswitchinterval(_SWITCH_SECONDS)
        self._identity = WorkerStatus(id=id, role=role, backend=config.backend, pid=os.getpid())
        self._loading = WorkerStatus(state="loading", detail="starting")
        self._engine: Engine | None = None
        self._store = StoreClient(store, STREAMS)
        self._sessions = Sessions()
        self._server, self.address = internal_server(host, _THREADS, store.key)
        worker_pb2_grpc.add_WorkerServicer_to_server(self, self._server)
        self._server.start()
        self._on_broken = on_broken
        self._followers = Followers(followers, store.key, self._lose_rank)
        threading.Thread(target=self._load, args=[config, host], name="loader", daemon=True).start()

    def close(self) -> None:
        self._server.stop(grace=None).wait()
        if self._engine:
            self._engine.close()
        self._followers.close()
        self._store.close()

    def drain(self, timeout: float | None = None) -> bool:
        """Asks the gateways to move their jobs elsewhere. Returns whether they had all gone in time."""
        self._sessions.drain()
        return self._sessions.wait_until_empty(timeout)

    def Describe(self, request: Empty, context: grpc.ServicerContext) -> WorkerDescription:
        engine = self._engine
        description = engine.describe() if engine else WorkerDescription(status=self._loading)
        status = description.status
        status.MergeFrom(self._identity)
        if self._sessions.draining and status.state in ("loading", "ready"):
            status.state = "drained" if self._sessions.wait_until_empty(0) else "draining"
        if engine:
            lasting = [spec for spec in engine.runner.schema if not spec.speculative]
            description.state_layout = repr((engine.runner.vocab_size, lasting))
            description.snapshot_fixed_bytes, description.snapshot_bytes_per_token = size_bound(engine.runner.schema)
            description.fingerprint = engine.runner.fingerprint
        return description

    def Drain(self, request: Empty, context: grpc.ServicerContext) -> Empty:
        self._sessions.drain()
        return Empty()

    def Session(self, request_iterator: Iterator[Command], context: grpc.ServicerContext) -> Iterator[Report]:
        if not self._engine:
            context.abort(grpc.StatusCode.UNAVAILABLE, "the worker has not loaded its model")
        outbox = self._sessions.open()
        threading.Thread(target=self._obey, args=[self._engine, request_iterator, outbox], daemon=True).start()
        while (report := outbox.get()) is not None:
            # If the gateway has fallen behind, several steps go in one message.
            for _ in range(outbox.qsize()):
                if (more := outbox.get()) is None:
                    return
                report.MergeFrom(more)
            yield report

    def _load(self, config: EngineConfig, host: str) -> None:
        def show(activity: str, share: float) -> None:
            if self._loading.state == "loading":
                self._loading = WorkerStatus(state="loading", detail=activity, progress=share)

        try:
            followers = self._followers
            runner, verdict = followers.load(config, host, show) if followers.links else load_checked(config, show)
            self._identity.device = runner.device_name
            self._identity.kernels, self._identity.warning = verdict.kernels, verdict.warning
            self._engine = Engine(runner, self._store, self._sessions.deliver, self._sessions.announce)
        except Exception as error:
            if not isinstance(error, SetupError):
                log.exception("loading failed")
            self._fail(describe_failure(error))
        else:
            if self._loading.state == "failed":  # A rank went while the engine was starting.
                self._lose_rank(self._loading.detail)

    def _fail(self, cause: str) -> None:
        if self._loading.state != "failed":
            self._loading = WorkerStatus(state="failed", detail=cause)

    def _lose_rank(self, cause: str) -> None:
        self._fail(cause)
        if self._engine:
            log.error("%s, so this worker ends", cause)
            self._server.stop(grace=None)  # Its gateways then move its requests, as they would if it had died.
            self._on_broken()

    def _obey(self, engine: Engine, commands: Iterator[Command], outbox: Outbox) -> None:
        with suppress(grpc.RpcError):  # The gateway has gone.
            for command in commands:
                match command.WhichOneof("action"):
                    case "start":
                        if self._sessions.claim(command.start.id, outbox):
                            engine.start(command.start)
                    case "cancel":
                        self._sessions.disown(command.cancel)
                        engine.cancel(command.cancel)
                    case "export":
                        engine.export(command.export.job_id, command.export.key)
                    case "feed":
                        engine.feed(command.feed.job_id, command.feed.pages)
                    case "resume":
                        engine.resume(command.resume.job_id, command.resume.tokens)
        for job_id in self._sessions.close(outbox):
            engine.cancel(job_id)
