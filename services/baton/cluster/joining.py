"""Adds this machine's workers to a running cluster."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

from baton import __version__
from baton.cluster.config import Address, WorkerGroup
from baton.cluster.ray_node import joined_node
from baton.router.policy import Role
from baton_protos.v1.inference_pb2 import WorkerStatus
from baton_workers.checkpoint.loading import check_tensors
from baton_workers.checkpoint.locate import locate
from baton_workers.errors import SetupError
from baton_workers.models.families import build_model

_ANSWER_SECONDS = 30


@dataclass(frozen=True)
class JoinConfig:
    address: Address
    token_file: Path | None
    groups: Sequence[WorkerGroup]
    model: str | None
    max_requests: int
    worker_memory: int | None


class Member(NamedTuple):
    statuses: Callable[[], list[WorkerStatus]]
    enrol: Callable[[], None]  # Once they have loaded. Raises SetupError if the cluster refuses them.
    is_enrolled: Callable[[], bool]


@contextmanager
def joining(config: JoinConfig, say: Callable[[str], None]) -> Iterator[Member]:
    """The workers are loading on entry, and leave the cluster on exit."""
    say(f"Joining {config.address}")
    with joined_node(config.address, config.token_file) as node:
        # These import Ray, which `joined_node` must be the first to do.
        import ray

        from baton.cluster.actors import Workers, wait
        from baton.cluster.controller import CONTROLLER, describe

        try:
            controller = ray.get_actor(CONTROLLER)
        except ValueError:
            raise SetupError(f"the Ray cluster at {config.address} is not running Baton") from None
        terms = wait(controller.terms.remote(__version__), _ANSWER_SECONDS)
        try:
            folder = locate(config.model or terms.model, weights=not terms.engine.random_weights, check=build_model)
        except SetupError as error:
            raise SetupError(f"{error} (--model names this machine's copy of the cluster's model)") from None
        engine = replace(
            terms.engine, folder=folder, max_requests=config.max_requests, memory_bytes=config.worker_memory
        )
        check_tensors(*engine.open()[:2])

        backend = node.devices.best_backend
        groups = config.groups or [WorkerGroup(Role.DECODE, backend, node.devices.count(node.devices.used_by(backend)))]
        say(f"Workers: {' '.join(map(str, groups))}, in {engine.dtype}")
        actors = Workers(groups, engine, node, controller)
        workers = actors.serve(terms.store_address)

        def is_enrolled() -> bool:
            try:
                return bool(set(workers) & set(wait(controller.roster.remote(), _ANSWER_SECONDS)))
            except SetupError:
                return False

        yield Member(
            lambda: [describe(worker).status for worker in workers],
            lambda: wait(controller.enrol.remote(workers), _ANSWER_SECONDS),
            is_enrolled,
        )
