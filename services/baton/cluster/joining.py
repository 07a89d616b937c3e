"""Adds this machine's workers to a running cluster, and keeps them running."""

import logging
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from baton import __version__
from baton.cluster.config import Address
from baton.cluster.groups import Pool, WorkerGroup, check_devices, plan_pools, with_ranks
from baton.cluster.ray_node import RayNode, joined_node
from baton.cluster.scaling import Targets
from baton.cluster.supervisor import DRAIN_SECONDS, Supervisor
from baton.cluster.worker_calls import drain_all
from baton.router.policy import Role
from baton.router.router import WorkerAddress
from baton_protos.v1.inference_pb2 import WorkerStatus
from baton_workers.checkpoint.loading import check_tensors
from baton_workers.checkpoint.locate import locate
from baton_workers.errors import SetupError
from baton_workers.models.families import build_model
from baton_workers.models.sharding import Rank

log = logging.getLogger(__name__)

_ANSWER_SECONDS = 30


@dataclass(frozen=True)
class JoinConfig:
    address: Address
    token_file: Path | None
    groups: Sequence[WorkerGroup]
    model: str | None
    max_requests: int
    worker_memory: int | None
    allow_unauthenticated: bool = False
    tensor_parallel: int = 1


class Membership:
    """This machine supervises its own workers, so that they end when it leaves."""

    def __init__(self, node: RayNode, controller: Any, supervisor: Supervisor, pools: Sequence[Pool], key: str | None):
        self._node, self._controller, self._supervisor, self._pools, self._key = (
            node,
            controller,
            supervisor,
            pools,
            key,
        )
        self._enrolled: set[WorkerAddress] = set()
        self._probe: Any = None

    def statuses(self) -> list[WorkerStatus]:
        self._supervisor.tick(time.monotonic(), self._pools, Targets(), queued=0)
        return self._supervisor.statuses()

    def enrol(self) -> None:
        """Offers the workers that have become ready. Raises SetupError if the cluster refuses them."""
        from baton.cluster.actors import wait

        ready = {status.id for status in self._supervisor.statuses() if status.state == "ready"}
        if new := [w for w in self._supervisor.roster() if w.id in ready and w not in self._enrolled]:
            wait(self._controller.enrol.remote(new), _ANSWER_SECONDS)
            self._enrolled.update(new)

    def keep_up(self) -> None:
        """One round of supervision. Raises SetupError once the cluster is gone; a head that is only away is not."""
        from baton.cluster.attachment import has_ended

        self._probe, ended = has_ended(self._controller, self._probe)
        if ended or not self._node.is_alive():
            raise SetupError("the cluster has ended")
        self.statuses()
        try:
            self.enrol()
        except SetupError as error:
            log.warning("a restarted worker could not rejoin: %s", error)

    def drain(self) -> None:
        drain_all([worker.address for worker in self._supervisor.roster()], self._key, DRAIN_SECONDS)


@contextmanager
def joining(config: JoinConfig, say: Callable[[str], None]) -> Iterator[Membership]:
    """The workers start with the first call of `statuses`, and leave the cluster on exit."""
    say(f"Joining {config.address}")
    with joined_node(config.address, config.token_file, config.allow_unauthenticated) as node:
        # These import Ray, which `joined_node` must be the first to do.
        import ray

        from baton.cluster.actors import WorkerActors, wait
        from baton.cluster.controller import CONTROLLER

        try:
            controller = ray.get_actor(CONTROLLER)
        except ValueError:
            raise SetupError(f"the Ray cluster at {config.address} is not running Baton") from None
        model, orders = wait(controller.terms.remote(__version__), _ANSWER_SECONDS)
        if not orders.store.key and not node.is_loopback and not config.allow_unauthenticated:
            raise SetupError("the cluster has no --cluster-key, so joining it needs --allow-unauthenticated")
        try:
            folder = locate(config.model or model, weights=not orders.engine.random_weights, check=build_model)
        except SetupError as error:
            raise SetupError(f"{error} (--model names this machine's copy of the cluster's model)") from None
        opened, tensors, _ = replace(orders.engine, folder=folder).open()
        check_tensors(opened.shard(Rank(0, config.tensor_parallel)), tensors)
        orders = orders._replace(source=str(folder), home=Path.home())

        backend = node.devices.best_backend
        count = max(node.devices.count(node.devices.used_by(backend)) // config.tensor_parallel, 1)
        groups = with_ranks(config.groups or [WorkerGroup(Role.DECODE, backend, count)], config.tensor_parallel)
        say(f"Workers: {' '.join(map(str, groups))}, in {orders.engine.dtype}")
        check_devices(groups, node.devices)
        pools = plan_pools(groups, node.devices, config.max_requests, config.worker_memory, node_id=node.id)
        supervisor = Supervisor(
            WorkerActors(lambda: orders, detached=False),
            lambda group: wait(controller.new_id.remote(group), _ANSWER_SECONDS),
        )
        yield Membership(node, controller, supervisor, pools, orders.store.key)
