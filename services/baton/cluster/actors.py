"""The store and the workers as named Ray actors. Ray places and watches them; requests reach them over gRPC."""

import logging
import os
import signal
import socket
import threading
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import ray
from google.protobuf.empty_pb2 import Empty
from ray.util.placement_group import PlacementGroup
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from baton import __version__
from baton.cluster.deployment import BuiltInStore
from baton.cluster.groups import NODE_LABEL, PRIVATE_LABEL, Shape
from baton.cluster.run_dir import note_worker
from baton.cluster.security import Secrets
from baton.cluster.supervisor import DRAIN_SECONDS, Sighting
from baton.cluster.worker_calls import WorkerPort, describe, drain_all
from baton.telemetry import export_worker
from baton_protos.transport import join_address
from baton_protos.v1.inference_pb2 import WorkerStatus
from baton_store.access import StoreAccess
from baton_store.catalog import open_catalog
from baton_store.server import StoreServer
from baton_workers.checkpoint.locate import locate
from baton_workers.config import EngineConfig
from baton_workers.errors import SetupError
from baton_workers.host import usable_memory_bytes
from baton_workers.models.families import build_model
from baton_workers.ranks.follower import Follower
from baton_workers.service import WorkerServer

ON_HEAD = {"node:__internal_head__": 0.001}  # Ray gives its head this resource.

_STORE_SHARE = 0.15  # Of the host's memory.
_LAUNCHES = 4


class Orders(NamedTuple):
    """What every worker of a cluster is told."""

    source: str  # The model's name or folder.
    engine: EngineConfig
    store: StoreAccess
    home: Path | None
    version: str


def show_logs() -> None:
    """Ray keeps what an actor writes, and its dashboard shows it."""
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s")
    for package in ("baton", "baton_workers", "baton_store"):
        logging.getLogger(package).setLevel(logging.INFO)


class StateStore:
    def __init__(self) -> None:
        show_logs()
        self._server: StoreServer | None = None

    def serve(self, store: BuiltInStore, secrets: Secrets, port: int) -> str:
        """Its address. Only the first call starts anything."""
        if not self._server:
            budget = store.memory_bytes or int(usable_memory_bytes() * _STORE_SHARE)
            host = ray.util.get_node_ip_address()
            port = port or _free_port(host)  # The name that it advertises must have the port.
            self._server = StoreServer(
                budget,
                open_catalog(secrets.redis, must_answer=False),
                host,
                port=port,
                advertise=join_address(store.host_name or host, port),
                key=secrets.cluster_key,
                disk=store.disk,
            )
        return self._server.address

    def __repr__(self) -> str:
        return "state-store"


def _free_port(host: str) -> int:
    with socket.create_server((host, 0), family=socket.AF_INET6 if ":" in host else socket.AF_INET) as probe:
        return probe.getsockname()[1]


class Worker:
    def __init__(self, id: str, shape: Shape) -> None:
        show_logs()
        self._id, self._shape = id, shape
        self._server: WorkerServer | None = None

    def serve(self, orders: Orders) -> str:
        """Its address. Only the first call starts anything."""
        self._server = self._server or self._start(orders)
        return self._server.address

    def _start(self, orders: Orders) -> WorkerServer:
        shape, host = self._shape, ray.util.get_node_ip_address()
        # They are this actor's own, so they end with it.
        self._ranks = [
            start(WorkerRank, None, self._id, shape, number, resources=shape.resources, **_in_bundle(self._id, number))
            for number in range(1, shape.processes)
        ]
        calls = [rank.serve.remote(orders) for rank in self._ranks]
        config = _engine_config(orders, shape)
        server = WorkerServer(self._id, shape.role.value, config, orders.store, host, wait(calls), lambda: os._exit(1))
        wait([rank.attach.remote(server.address, orders.store.key) for rank in self._ranks])

        def status() -> WorkerStatus:
            return server.Describe(Empty(), None).status  # type: ignore[arg-type]

        note_worker(self._id, server.address, lambda: status().state == "ready")
        export_worker(status)
        logging.getLogger(__name__).info("%s listens on %s", self._id, server.address)
        _leave_on_sigterm(lambda: server.drain(DRAIN_SECONDS))
        return server

    def __repr__(self) -> str:
        """Ray shows this in its dashboard and before each log line."""
        kind = f"{self._shape.role}-{self._shape.backend}"
        return self._id if self._id.startswith(kind) else f"{self._id} ({kind})"


class WorkerRank:
    """A rank of a tensor-parallel worker, other than the first."""

    def __init__(self, id: str, shape: Shape, number: int) -> None:
        show_logs()
        self._name, self._shape, self._number = f"{id}-rank-{number}", shape, number

    def serve(self, orders: Orders) -> str:
        config, host = _engine_config(orders, self._shape), ray.util.get_node_ip_address()
        self._follower = Follower(config, self._number, orders.store.key, host)
        return self._follower.address

    def attach(self, worker_address: str, key: str | None) -> None:
        """Its node cannot go without the whole worker, so that drains first."""
        note_worker(self._name, worker_address, lambda: self._follower.is_loaded)
        _leave_on_sigterm(lambda: drain_all([worker_address], key, DRAIN_SECONDS))

    def __repr__(self) -> str:
        return self._name


def _engine_config(orders: Orders, shape: Shape) -> EngineConfig:
    """Fetches the model to this node."""
    if orders.version != __version__:
        raise SetupError(f"the cluster runs Baton {orders.version}, and its node has {__version__}")
    if orders.home:
        os.environ["HOME"] = str(orders.home)  # Ray's is temporary, and compiled kernels should outlive it.
    return replace(
        orders.engine,
        folder=locate(orders.source, weights=not orders.engine.random_weights, check=build_model),
        backend=shape.backend,
        device_sharers=shape.device_sharers,
        max_requests=shape.max_requests,
        memory_bytes=shape.memory_bytes,
        tensor_parallel=shape.tensor_parallel,
    )


def _leave_on_sigterm(drain: Callable[[], object]) -> None:
    def leave() -> None:
        try:
            drain()
        finally:
            os._exit(0)

    signal.signal(signal.SIGTERM, lambda *_: threading.Thread(target=leave, daemon=True).start())


def _placement_of(id: str) -> PlacementGroup | None:
    try:
        return ray.util.get_placement_group(id)
    except ValueError:
        return None


def _in_bundle(id: str, number: int) -> dict[str, Any]:
    return {"scheduling_strategy": PlacementGroupSchedulingStrategy(ray.util.get_placement_group(id), number)}


def end_placement(id: str) -> None:
    """Frees the room that was held for a worker's ranks, if it has several."""
    if placement := _placement_of(id):
        ray.util.remove_placement_group(placement)


def start(actor: type, name: str | None, *arguments: object, resources: Mapping[str, float], **options: Any) -> Any:
    """Starts an actor, or finds the one that has this name."""
    custom = dict(resources)
    options |= {
        "num_cpus": custom.pop("CPU", 0),
        "num_gpus": custom.pop("GPU", 0),
        "memory": custom.pop("memory", None),
    }
    return (
        ray.remote(actor).options(name=name, get_if_exists=bool(name), resources=custom, **options).remote(*arguments)
    )


def wait(call: Any, timeout: float | None = None) -> Any:
    """The result of a call to an actor. Its refusals, and its death, become a SetupError."""
    try:
        return ray.get(call, timeout=timeout)
    except ray.exceptions.RayError as error:
        raise SetupError(_reason(error)) from None


def is_done(call: Any, timeout: float = 0) -> bool:
    return bool(ray.wait([call], timeout=timeout)[0])


def _reason(error: ray.exceptions.RayError) -> str:
    if isinstance(error, ray.exceptions.RayTaskError):
        return str(error.cause)
    return f"an actor does not answer: {str(error).strip().splitlines()[-1]}"


class Watched:
    """An actor whose `serve` is called again and again: the first call starts it, and the others show that it lives.

    Ray may ask any node to place an actor, and drops the actor if that node has just left, as a gateway's does in an
    upgrade. So one that ends before it has existed is launched again.
    """

    def __init__(self, launch: Callable[[], Any]) -> None:
        self.address: str | None = None
        self.refusal: str | None = None  # Why it could not start.
        self.ended = False
        self._launch, self._launches = launch, 0
        self._call: Any = None
        self._create()

    @property
    def is_placed(self) -> bool:
        return is_done(self._created)

    def poll(self, *arguments: object) -> None:
        """Never waits."""
        if self._call is not None and is_done(self._call):
            try:
                self.address = ray.get(self._call)
            except ray.exceptions.RayTaskError as error:
                self.refusal = _reason(error)
            except ray.exceptions.ActorUnavailableError:
                pass  # Ray has yet to learn whether it died.
            except ray.exceptions.RayError:
                self.ended = self._launches == _LAUNCHES or self._has_existed()
                if not self.ended:
                    self._create()
            self._call = None
        if self._call is None and not self.ended and not self.refusal:
            self._call = self.handle.serve.remote(*arguments)

    def _create(self) -> None:
        self.handle = self._launch()
        self._created = self.handle.__ray_ready__.remote()
        self._launches += 1

    def _has_existed(self) -> bool:
        with suppress(ray.exceptions.RayError):
            return bool(self.address or ray.get(self._created, timeout=0))
        return False


@dataclass
class _Started:
    actor: Watched
    shape: Shape
    port: WorkerPort | None = None
    answers: bool = False  # On its port, so there is no need to ask Ray whether it lives.


class WorkerActors:
    """The supervisor's processes. Unless `detached`, they end with the process that started them."""

    def __init__(self, orders: Callable[[], Orders], *, detached: bool) -> None:
        self._orders = orders
        self._lifetime = "detached" if detached else None
        self._started: dict[str, _Started] = {}

    def start(self, id: str, shape: Shape) -> None:
        where = self._place(id, shape) if shape.processes > 1 else {"label_selector": dict(shape.labels)}
        launch = partial(start, Worker, id, id, shape, resources=shape.resources, lifetime=self._lifetime, **where)
        self._started[id] = _Started(Watched(launch), shape)
        self._started[id].actor.poll(self._orders())

    def look(self, ids: Sequence[str]) -> dict[str, Sighting]:
        orders, seen, ports = self._orders(), {}, {}
        for id in ids:
            started = self._started[id]
            if not started.answers:
                started.actor.poll(orders)
            if sighting := _without_asking(started):
                seen[id] = sighting
            else:
                ports[id] = started.port = started.port or WorkerPort(str(started.actor.address), orders.store.key)
        for (id, port), found in zip(ports.items(), describe(ports.values()), strict=True):
            seen[id] = Sighting(found.status if found else None, port.address)
            self._started[id].answers = found is not None and found.status.state != "failed"
        return seen

    def drain(self, id: str) -> None:
        if port := self._started[id].port:
            port.ask_to_drain()

    def end(self, id: str) -> None:
        started = self._started.pop(id)
        if started.port:
            started.port.close()
        with suppress(ray.exceptions.RayError):
            ray.kill(started.actor.handle)
        if started.shape.processes > 1:
            end_placement(id)

    def _place(self, id: str, shape: Shape) -> dict[str, Any]:
        """Ray finds room for all the ranks or for none, on as few nodes as it can."""
        if not _placement_of(id):
            bundles = [dict(shape.resources) or {"memory": 1}] * shape.processes  # A bundle must ask for something.
            labels = [dict(shape.labels)] * shape.processes
            ray.util.placement_group(bundles, "PACK", id, self._lifetime, bundle_label_selector=labels)
        return _in_bundle(id, 0)


def _without_asking(started: _Started) -> Sighting | None:
    actor = started.actor
    if actor.ended:
        return Sighting(WorkerStatus(state="failed", detail="its process has ended"), ended=True)
    if actor.refusal:
        return Sighting(WorkerStatus(state="failed", detail=actor.refusal))
    if actor.address:
        return None
    if actor.is_placed:
        return Sighting(WorkerStatus(state="loading", detail="fetching the model"))
    asked = {**started.shape.resources, **started.shape.labels}
    needs = ", ".join(f"{name}: {value}" for name, value in asked.items() if name not in (PRIVATE_LABEL, NODE_LABEL))
    nodes = f"room for {started.shape.processes} ranks, each" if started.shape.processes > 1 else "a Ray node"
    detail = f"waiting for {nodes} with {needs}" if needs else "waiting for Ray to start it"
    return Sighting(WorkerStatus(state="loading", detail=detail), placed=False)
