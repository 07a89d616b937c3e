"""The actor that owns the set of workers, and decides whether a joining machine's may be among them."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import grpc
import ray
from google.protobuf.empty_pb2 import Empty

from baton import __version__
from baton.router.router import WorkerAddress
from baton_protos.transport import INTERNAL_OPTIONS
from baton_protos.v1.inference_pb2 import WorkerStatus
from baton_protos.v1.worker_pb2 import WorkerDescription
from baton_protos.v1.worker_pb2_grpc import WorkerStub
from baton_workers.config import EngineConfig
from baton_workers.errors import SetupError

CONTROLLER = "controller"

_DESCRIBE_SECONDS = 5


class Terms(NamedTuple):
    """What a joining machine's workers must be."""

    model: str
    engine: EngineConfig
    store_address: str


class Controller:
    def __init__(self) -> None:
        self._numbers: Counter[str] = Counter()
        self._terms: Terms | None = None
        self._founders: Sequence[WorkerAddress] = ()
        self._joined: list[WorkerAddress] = []
        self._standard: WorkerDescription | None = None

    def found(self, model: str, engine: EngineConfig, store_address: str, workers: Sequence[WorkerAddress]) -> None:
        self._terms, self._founders = Terms(model, engine, store_address), workers

    def new_id(self, kind: str) -> str:
        """Never one that has been used, so a replacement is not mistaken for the worker before it."""
        self._numbers[kind] += 1
        return f"{kind}-{self._numbers[kind] - 1}"

    def roster(self) -> list[WorkerAddress]:
        """The server's own workers stay listed when they fail. Those of a machine that has left do not."""
        if self._joined:
            alive = ray.util.list_named_actors()
            self._joined = [worker for worker in self._joined if worker.id in alive]
        return [*self._founders, *self._joined]

    def terms(self, version: str) -> Terms:
        if version != __version__:
            raise SetupError(f"the cluster runs Baton {__version__}, and this machine has {version}")
        if not self._standard:
            founders = [describe(worker) for worker in self._founders]
            ready = [found for found in founders if found.status.state == "ready"]
            if ready and all(found.status.state != "loading" for found in founders):
                self._standard = min(ready, key=lambda description: description.status.max_context)
        if not self._terms or not self._standard:
            raise SetupError("the cluster has not loaded its model; join when it says that it is ready")
        return self._terms._replace(engine=replace(self._terms.engine, max_context=self._standard.status.max_context))

    def enrol(self, workers: Sequence[WorkerAddress]) -> None:
        assert self._terms and self._standard, "a machine asks for the terms first"
        for worker in workers:
            found = describe(worker)
            if found.status.state != "ready":
                raise SetupError(f"the server cannot reach worker {worker.id} at {worker.address}")
            if found.fingerprint != self._standard.fingerprint and not self._terms.engine.mixed_weights:
                raise SetupError(
                    f"this machine's weights differ from those of the cluster's {self._terms.model}; if that is "
                    "intended, as with a quantised copy, start the server with --allow-mixed-weights"
                )
            if found.state_layout != self._standard.state_layout:
                raise SetupError(f"this machine's model has other dimensions than the cluster's {self._terms.model}")
        self._joined += workers


def describe(worker: WorkerAddress) -> WorkerDescription:
    with grpc.insecure_channel(worker.address, INTERNAL_OPTIONS) as channel:
        try:
            return WorkerStub(channel).Describe(Empty(), timeout=_DESCRIBE_SECONDS)
        except grpc.RpcError as error:
            # Importing a framework can hold a loading worker's GIL for a long time.
            state = "loading" if error.code() is grpc.StatusCode.DEADLINE_EXCEEDED else "failed"
            return WorkerDescription(status=WorkerStatus(id=worker.id, state=state, detail="it does not answer"))
