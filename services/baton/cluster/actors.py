"""The store and the workers as named Ray actors. Ray places and watches them; requests reach them over gRPC."""

import logging
import math
import os
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import ray

from baton.cluster.config import WorkerGroup
from baton.router.router import WorkerAddress
from baton_store.catalog import open_catalog
from baton_store.server import StoreServer
from baton_workers.config import EngineConfig
from baton_workers.errors import SetupError
from baton_workers.service import WorkerServer


class StateStore:
    def __init__(self, budget_bytes: int, redis_url: str | None) -> None:
        self._server = StoreServer(budget_bytes, open_catalog(redis_url))

    def address(self) -> str:
        return self._server.address


class Worker:
    def __init__(self, id: str, role: str, config: EngineConfig, home: Path) -> None:
        os.environ["HOME"] = str(home)  # Ray's is temporary, and compiled kernels should outlive it.
        logging.basicConfig(format="%(levelname)s %(message)s")
        self._arguments = id, role, config

    def serve(self, store_address: str) -> str:
        self._server = WorkerServer(*self._arguments, store_address)
        return self._server.address

    def __repr__(self) -> str:
        """Ray shows this in its dashboard and before each log line."""
        return self._arguments[0]


class Actors(NamedTuple):
    store_address: str
    workers: list[WorkerAddress]
    handles: list[Any]  # An actor ends with its last handle.


def start_actors(
    groups: Sequence[WorkerGroup], engine: EngineConfig, gpus: int, store_bytes: int, redis_url: str | None
) -> Actors:
    """Returns once they listen. The workers go on loading."""
    on_gpus = sum(group.size for group in groups if group.backend == "cuda")
    on_host = sum(group.size for group in groups) - on_gpus
    if on_gpus and not gpus:
        raise SetupError("the cuda back end cannot run: this machine shows no NVIDIA GPU")

    store: Any = ray.remote(StateStore).options(name="state-store", num_cpus=0).remote(store_bytes, redis_url)
    names, roles, workers = [], [], list[Any]()
    numbers: Counter[tuple[str, str]] = Counter()
    for role, backend, size in groups:
        sharers = math.ceil(on_gpus / gpus) if backend == "cuda" else on_host
        gpu_share = (10_000 // sharers) / 10_000 if backend == "cuda" else 0  # Ray counts in ten-thousandths.
        config = replace(engine, backend=backend, device_sharers=sharers)
        for _ in range(size):
            names.append(name := f"{role}-{backend}-{numbers[role, backend]}")
            numbers[role, backend] += 1
            roles.append(role)
            actor = ray.remote(Worker).options(name=name, num_cpus=0, num_gpus=gpu_share)
            workers.append(actor.remote(name, role.value, config, Path.home()))
    try:
        store_address = ray.get(store.address.remote())
        addresses = ray.get([worker.serve.remote(store_address) for worker in workers])
    except ray.exceptions.RayError as error:
        raise SetupError(f"an actor could not start: {str(error).strip().splitlines()[-1]}") from None
    return Actors(store_address, list(map(WorkerAddress, names, roles, addresses)), [store, *workers])
