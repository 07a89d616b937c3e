"""Groups of like workers: as they are asked for, and as Ray is to place them."""

import math
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from baton.cluster.hardware import Device, Devices
from baton.router.policy import Role
from baton_workers.backends import find_backend
from baton_workers.errors import SetupError

MAX_WORKERS = 64  # In one group.
MAX_REQUESTS = 4096  # On one worker.

# Ray nodes that Baton started for a gateway or a joining machine carry this label, and get no one else's workers.
PRIVATE_LABEL = "baton-private"
NODE_LABEL = "ray.io/node-id"  # Ray gives each node its id under this.

_DEVICE_NAMES = {"GPU": "NVIDIA GPU", "TPU": "TPU"}


@dataclass(frozen=True)
class WorkerGroup:
    role: Role
    backend: str
    size: int = 1
    max_size: int | None = None  # If given, the group may grow from `size` to this.
    name: str = ""  # Its workers' ids start with this. Unless given, ROLE-BACKEND.
    resources: Mapping[str, float] = field(default_factory=dict)  # Ray's, for each rank of a worker.
    labels: Mapping[str, str] = field(default_factory=dict)  # Of Ray's nodes.
    workers_per_device: int | None = None
    max_requests: int | None = None
    worker_memory: int | None = None
    tensor_parallel: int | None = None  # Unless given, the cluster's.

    def __post_init__(self) -> None:
        find_backend(self.backend, self.ranks)
        object.__setattr__(self, "name", self.name or f"{self.role}-{self.backend}")
        if not re.fullmatch(r"[a-z0-9][a-z0-9-]{0,62}", self.name):
            raise SetupError(f"a group's name is up to 63 of a-z, 0-9 and -, not {self.name[:80]!r}")
        if not self.size <= self.most <= MAX_WORKERS:
            raise SetupError(f"group {self.name}: its maximum must be from its minimum to {MAX_WORKERS}")
        if self.most > self.size == 0:
            raise SetupError(f"group {self.name} scales by what its workers measure, so its minimum is at least 1")

    @classmethod
    def parse(cls, role: Role, text: str) -> "WorkerGroup":
        backend, colon, count = text.partition(":")
        sizes = count.split("-", 1) if colon else ["1"]
        if not all(size in map(str, range(1, MAX_WORKERS + 1)) for size in sizes):
            raise SetupError(
                f"--{role}: after the colon comes a count from 1 to {MAX_WORKERS}, or a range such as 1-4, "
                f"not {count!r}"
            )
        return cls(role, backend, *map(int, sizes))  # type: ignore[arg-type]

    @property
    def most(self) -> int:
        return self.size if self.max_size is None else self.max_size

    @property
    def ranks(self) -> int:
        return self.tensor_parallel or 1

    def __str__(self) -> str:
        most = f"-{self.most}" if self.most > self.size else ""
        ranks = f" ({self.ranks} ranks each)" if self.ranks > 1 else ""
        return f"--{self.role} {self.backend}:{self.size}{most}{ranks}"


def with_ranks(groups: Sequence[WorkerGroup], tensor_parallel: int) -> list[WorkerGroup]:
    return [replace(group, tensor_parallel=group.tensor_parallel or tensor_parallel) for group in groups]


def merge_groups(groups: Sequence[WorkerGroup]) -> list[WorkerGroup]:
    """One for each name: `--decode cpu --decode cpu` is `--decode cpu:2`."""
    merged: dict[str, WorkerGroup] = {}
    for group in groups:
        if (first := merged.setdefault(group.name, group)) is not group:
            if replace(group, size=first.size, max_size=first.max_size) != first:
                raise SetupError(f"two different groups are named {group.name}; give each a name of its own")
            size, most = first.size + group.size, first.most + group.most
            merged[group.name] = replace(first, size=size, max_size=most if most > size else None)
    return list(merged.values())


@dataclass(frozen=True)
class Shape:
    """What one worker is, and what it asks of Ray. A worker whose group's shape changes is replaced."""

    role: Role
    backend: str
    resources: Mapping[str, float]  # For each of its processes.
    labels: Mapping[str, str]
    device_sharers: int
    max_requests: int
    memory_bytes: int | None
    tensor_parallel: int = 1

    @property
    def processes(self) -> int:
        return self.tensor_parallel if find_backend(self.backend).ranks == "processes" else 1


@dataclass(frozen=True)
class Pool:
    name: str
    least: int
    most: int
    shape: Shape


def check_devices(groups: Sequence[WorkerGroup], devices: Devices) -> None:
    """For workers that must all run on this machine. On an existing cluster, missing hardware may yet arrive."""
    users = _users(groups, devices)
    for group in groups:
        device = devices.used_by(group.backend)
        if group.most and not (count := devices.count(device)):
            name = _DEVICE_NAMES[device]
            raise SetupError(f"the {group.backend} back end cannot run: this machine shows no {name}")
        if group.most and device == "TPU" and users[device] > count:
            raise SetupError(f"{users[device]} workers or ranks need a TPU chip each, and this machine has {count}")


def plan_pools(
    groups: Sequence[WorkerGroup],
    devices: Devices,
    max_requests: int,
    worker_memory: int | None,
    *,
    node_id: str | None,
) -> list[Pool]:
    """With a `node_id`, all run on that node, which has `devices`. Otherwise Ray's whole cluster has them."""
    unplaced = [group for group in groups if not group.resources and not group.labels]
    users = _users(unplaced, devices)
    pools = []
    for group in groups:
        device = devices.used_by(group.backend)
        resources, labels, sharers = dict(group.resources), dict(group.labels), 1
        if group in unplaced:
            labels = {NODE_LABEL: node_id} if node_id else {PRIVATE_LABEL: "!true"}
            # Shares allow for every group at its largest. Where more devices may come, each worker asks for one.
            if node_id or device == "host":
                sharers = math.ceil(users[device] / max(devices.count(device), 1))
        sharers = group.workers_per_device or max(sharers, 1)
        if device == "TPU" and sharers > 1:
            raise SetupError(f"group {group.name}: workers cannot share a TPU chip")
        if device != "host":
            resources.setdefault(device, (10_000 // sharers) / 10_000)  # Ray counts in ten-thousandths.
        if group.ranks > 1 and find_backend(group.backend).ranks == "devices":
            if device != "host" and sharers > 1:
                raise SetupError(
                    f"group {group.name}: each rank of the {group.backend} back end needs a whole {device}"
                )
            resources = {name: amount * group.ranks for name, amount in resources.items()}
        limits = group.max_requests or max_requests, group.worker_memory or worker_memory
        shape = Shape(group.role, group.backend, resources, labels, sharers, *limits, group.ranks)
        pools.append(Pool(group.name, group.size, group.most, shape))
    return pools


def _users(groups: Sequence[WorkerGroup], devices: Devices) -> Counter[Device]:
    return Counter(devices.used_by(group.backend) for group in groups for _ in range(group.most * group.ranks))
