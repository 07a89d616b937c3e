"""The detached actor that owns the set of workers and the built-in store.

It runs on Ray's head, and Ray restarts it. What it must not forget goes into Ray's key-value store, which outlives the
head under GCS fault tolerance. It stores no secret: after a restart it waits for a gateway to bring them again.
"""

import logging
import pickle
import threading
import time
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import ray
from ray.experimental import internal_kv

from baton import __version__
from baton.cluster.actors import ON_HEAD, Orders, StateStore, Watched, WorkerActors, end_placement, show_logs, start
from baton.cluster.config import Address
from baton.cluster.deployment import BuiltInStore, Deployment
from baton.cluster.security import Secrets
from baton.cluster.supervisor import Backoff, Member, Supervisor
from baton.cluster.worker_calls import describe, opened
from baton.router.router import WorkerAddress
from baton_protos.v1.inference_pb2 import WorkerStatus
from baton_protos.v1.worker_pb2 import WorkerDescription
from baton_store.access import StoreAccess
from baton_workers.errors import SetupError

log = logging.getLogger(__name__)

CONTROLLER = "controller"
STORE = "state-store"
TICK_SECONDS = 0.5

_MEMORY_KEY = b"baton-controller"
_REPORT_SECONDS = 5  # For how long a gateway's queue counts.


class View(NamedTuple):
    """What a gateway needs to know."""

    workers: Sequence[WorkerAddress] = ()
    statuses: Sequence[WorkerStatus] = ()  # Of the controller's own workers, with or without an address.
    store: StoreAccess | None = None
    has_served: bool = False  # All the workers asked for have been ready at once.
    trouble: str | None = None  # Why the built-in store cannot start.


class Terms(NamedTuple):
    """What a joining machine's workers must be."""

    model: str
    orders: Orders


@dataclass
class _Memory:
    deployment: Deployment
    numbers: Counter[str] = field(default_factory=Counter)
    members: Sequence[tuple[Any, ...]] = ()
    joined: dict[str, WorkerAddress] = field(default_factory=dict)
    standard: WorkerDescription | None = None  # Of the first workers, the one with the least context.
    store_address: Address | None = None


class Controller:
    def __init__(self, deployment: Deployment) -> None:
        show_logs()
        self._generation = str(ray.get_runtime_context().get_actor_id())  # The same after a restart.
        self._saved = internal_kv._internal_kv_get(_MEMORY_KEY) or b""
        generation, _, saved = self._saved.partition(b" ")
        if generation.decode() == self._generation:
            self._memory: _Memory = pickle.loads(saved)
        else:
            end_actors(but=CONTROLLER)  # Those of the deployment that this one replaces.
            self._memory = _Memory(deployment)
        self._lock = threading.RLock()  # Over the memory, which calls and the loop both change.
        self._secrets: Secrets | None = None
        self._queues: dict[str, tuple[float, int]] = {}
        self._store: Watched | None = None
        self._store_backoff, self._store_started = Backoff(), 0.0
        self._trouble: str | None = None
        members = [Member(*member) for member in self._memory.members]
        self._supervisor = Supervisor(WorkerActors(self._orders, detached=True), self.new_id, members)
        threading.Thread(target=self._run, name="supervisor", daemon=True).start()

    def __repr__(self) -> str:
        return CONTROLLER

    def identify(self) -> tuple[tuple[Any, ...], bool]:
        """The fields of its `Identity`, and whether it has served. Every release must keep this call as it is."""
        return tuple(self._memory.deployment.identity), self._memory.standard is not None

    def update(self, asked: Deployment) -> None:
        with self._lock:
            running = self._memory.deployment
            if asked.identity.revision >= running.identity.revision:
                log.info("applying revision %d", asked.identity.revision)
                changes: dict[str, Any] = {name: getattr(asked, name) for name in ("identity", "pools", "targets")}
                self._memory.deployment = replace(running, **changes)
                self._save()

    def sync(self, gateway: str, queued: int, secrets: Secrets) -> View:
        with self._lock:
            self._secrets, self._queues[gateway] = secrets, (time.monotonic(), queued)
            workers = [*self._supervisor.roster(), *self._memory.joined.values()]
            has_served = self._memory.standard is not None
            return View(workers, self._supervisor.statuses(), self._access(), has_served, self._trouble)

    def new_id(self, group: str) -> str:
        """Never one that has been used."""
        with self._lock:
            self._memory.numbers[group] += 1
            return f"{group}-{self._memory.numbers[group] - 1}"

    def terms(self, version: str) -> Terms:
        if version != __version__:
            raise SetupError(f"the cluster runs Baton {__version__}, and this machine has {version}")
        if not self._memory.standard or not self._secrets:
            raise SetupError("the cluster has not loaded its model; join when it says that it is ready")
        return Terms(self._memory.deployment.model, self._orders())

    def enrol(self, workers: Sequence[WorkerAddress]) -> None:
        """Admits a joining machine's workers, or new addresses for them."""
        model, orders = self.terms(__version__)
        standard = self._memory.standard
        assert standard
        with opened((worker.address for worker in workers), orders.store.key) as ports:
            descriptions = describe(ports)
        for worker, found in zip(workers, descriptions, strict=True):
            if not found or found.status.state != "ready":
                raise SetupError(f"the server cannot reach worker {worker.id} at {worker.address}")
            if found.fingerprint != standard.fingerprint and not orders.engine.mixed_weights:
                raise SetupError(
                    f"this machine's weights differ from those of the cluster's {model}; if that is "
                    "intended, as with a quantised copy, start the server with --allow-mixed-weights"
                )
            if found.state_layout != standard.state_layout:
                raise SetupError(f"this machine's model has other dimensions than the cluster's {model}")
        with self._lock:
            self._memory.joined |= {worker.id: worker for worker in workers}
            self._save()

    def _access(self) -> StoreAccess | None:
        deployment, built_in = self._memory.deployment, self._memory.store_address
        shards = (str(built_in),) if built_in else deployment.store
        if not self._secrets or isinstance(shards, BuiltInStore):
            return None
        return StoreAccess(shards, deployment.store_replicas, self._secrets.cluster_key, deployment.shared_memory)

    def _orders(self) -> Orders:
        deployment, standard, access = self._memory.deployment, self._memory.standard, self._access()
        assert access, "workers start after the store"
        engine = replace(deployment.engine, max_context=standard.status.max_context) if standard else deployment.engine
        return Orders(deployment.source, engine, access, deployment.home, __version__)

    def _run(self) -> None:
        while True:
            try:
                if self._secrets:
                    self._tick(time.monotonic(), self._secrets)
            except Exception:
                log.exception("the controller's round failed")
            time.sleep(TICK_SECONDS if self._memory.standard else TICK_SECONDS / 5)

    def _tick(self, now: float, secrets: Secrets) -> None:
        memory, deployment = self._memory, self._memory.deployment
        if isinstance(deployment.store, BuiltInStore):
            self._keep_store(now, deployment.store, secrets)
        if self._access():
            with self._lock:
                self._queues = {id: report for id, report in self._queues.items() if now - report[0] < _REPORT_SECONDS}
                queued = sum(queued for _, queued in self._queues.values())
            self._supervisor.tick(now, deployment.pools, deployment.targets, queued)

        members = self._supervisor.members
        if not memory.standard and members and all(member.status.state == "ready" for member in members):
            least = min(members, key=lambda member: member.status.max_context)
            with opened([str(least.address)], secrets.cluster_key) as ports:
                [found] = describe(ports)
            memory.standard = found if found and found.status.state == "ready" else None
        enrolled = set(memory.joined)
        gone = enrolled - set(ray.util.list_named_actors()) if enrolled else set()
        with self._lock:
            memory.joined = {id: worker for id, worker in memory.joined.items() if id not in gone}
            memory.members = [(m.id, m.pool, m.shape, m.address, m.leaving) for m in members]
            self._save()

    def _keep_store(self, now: float, store: BuiltInStore, secrets: Secrets) -> None:
        """It comes back on the port that it had, since every worker and gateway holds its address."""
        if not self._store and now >= self._store_backoff.not_before:
            self._store = Watched(lambda: start(StateStore, STORE, resources=ON_HEAD, lifetime="detached"))
            self._store_started = now
        if not self._store:
            return
        self._store.poll(store, secrets, self._memory.store_address.port if self._memory.store_address else 0)
        if self._store.ended or self._store.refusal:
            self._trouble = self._store.refusal or "its process has ended"
            self._store_backoff.healthy_for(now - self._store_started)
            log.warning("the state store starts again in %d s: %s", self._store_backoff.failed(now), self._trouble)
            ray.kill(self._store.handle)
            self._store = None
        elif self._store.address:
            self._memory.store_address, self._trouble = Address.parse("the store", self._store.address), None

    def _save(self) -> None:
        if (saved := self._generation.encode() + b" " + pickle.dumps(self._memory)) != self._saved:
            internal_kv._internal_kv_put(_MEMORY_KEY, saved)
            self._saved = saved


def end_actors(but: str | None = None) -> list[str]:
    """Ends the actors of Baton's namespace, the controller first, and gives their names."""
    ended: list[str] = []
    while names := sorted(set(ray.util.list_named_actors()) - {but, *ended}, key=lambda n: (n != CONTROLLER, n)):
        for name in names:
            with suppress(ValueError):  # It has ended by itself.
                ray.kill(ray.get_actor(name))
            end_placement(name)
        ended += names
    return ended
