"""The store and the workers as named Ray actors. Ray places and watches them; requests reach them over gRPC."""

import logging
import math
import os
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from baton.cluster.config import WorkerGroup
from baton.cluster.ray_node import RayNode
from baton.router.policy import Role
from baton.router.router import WorkerAddress
from baton_store.access import StoreAccess
from baton_store.catalog import open_catalog
from baton_store.server import StoreServer
from baton_workers.config import EngineConfig
from baton_workers.errors import SetupError
from baton_workers.service import WorkerServer

_DEVICE_NAMES = {"GPU": "NVIDIA GPU", "TPU": "TPU"}


class StateStore:
    def __init__(self, budget_bytes: int, redis_url: str | None, host: str) -> None:
        self._server = StoreServer(budget_bytes, open_catalog(redis_url), host)

    def address(self) -> str:
        return self._server.address


class Worker:
    def __init__(self, id: str, role: str, config: EngineConfig, home: Path) -> None:
        os.environ["HOME"] = str(home)  # Ray's is temporary, and compiled kernels should outlive it.
        logging.basicConfig(format="%(levelname)s %(message)s")
        self._arguments = id, role, config

    def serve(self, store_address: str, host: str) -> str:
        self._server = WorkerServer(*self._arguments, StoreAccess((store_address,)), host)
        return self._server.address

    def __repr__(self) -> str:
        """Ray shows this in its dashboard and before each log line."""
        return self._arguments[0]


def start(actor: type, name: str, *arguments: object, **resources: float) -> Any:
    """Starts an actor on this machine. It ends with its last handle."""
    here = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)
    options = {"num_cpus": 0, "num_gpus": resources.pop("GPU", 0), "resources": resources, "scheduling_strategy": here}
    return ray.remote(actor).options(name=name, **options).remote(*arguments)


def wait(call: Any, timeout: float | None = None) -> Any:
    """The result of a call to an actor. Its refusals, and its death, become a SetupError."""
    try:
        return ray.get(call, timeout=timeout)
    except ray.exceptions.RayTaskError as error:
        raise SetupError(str(error.cause)) from None
    except ray.exceptions.RayError as error:
        raise SetupError(f"an actor does not answer: {str(error).strip().splitlines()[-1]}") from None


class Workers:
    """This machine's workers. They listen once `serve` returns, and go on loading."""

    def __init__(self, groups: Sequence[WorkerGroup], engine: EngineConfig, node: RayNode, controller: Any) -> None:
        self._host = node.host
        self._actors: list[tuple[str, Role, Any]] = []
        each = [(role, backend, node.devices.used_by(backend)) for role, backend, size in groups for _ in range(size)]
        users = Counter(device for _, _, device in each)
        for role, backend, device in each:
            if not (count := node.devices.count(device)):
                raise SetupError(f"the {backend} back end cannot run: this machine shows no {_DEVICE_NAMES[device]}")
            if device == "TPU" and users[device] > count:
                raise SetupError(f"{users[device]} workers need a TPU chip each, and this machine has {count}")
            sharers = math.ceil(users[device] / count)
            # Ray counts in ten-thousandths.
            resources = {} if device == "host" else {str(device): (10_000 // sharers) / 10_000}
            id = wait(controller.new_id.remote(f"{role}-{backend}"))
            config = replace(engine, backend=backend, device_sharers=sharers)
            self._actors.append((id, role, start(Worker, id, id, role.value, config, Path.home(), **resources)))

    def serve(self, store_address: str) -> list[WorkerAddress]:
        addresses = wait([actor.serve.remote(store_address, self._host) for _, _, actor in self._actors])
        return [WorkerAddress(id, role, at) for (id, role, _), at in zip(self._actors, addresses, strict=True)]
