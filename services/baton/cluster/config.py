"""What a cluster is asked to be, and the choices that are left to it."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from enum import StrEnum
from typing import NamedTuple

from baton.cluster.hardware import Devices
from baton.gateway.config import GatewayConfig
from baton.router.policy import Disaggregate, Role
from baton_protos.transport import join_address
from baton_workers.backends import find_backend
from baton_workers.checkpoint.settings import Settings
from baton_workers.config import Speculation
from baton_workers.errors import SetupError
from baton_workers.models.families import text_settings

MAX_WORKERS = 64  # In one group.

_UNITS = {"": 1, "b": 1} | {
    f"{letter}{suffix}": base**power
    for power, letter in enumerate("kmgt", 1)
    for suffix, base in (("", 1000), ("b", 1000), ("i", 1024), ("ib", 1024))
}


class Dtype(StrEnum):
    AUTO = "auto"
    BFLOAT16 = "bfloat16"
    FLOAT32 = "float32"


class Address(NamedTuple):
    host: str
    port: int

    @classmethod
    def parse(cls, name: str, text: str) -> "Address":
        match = re.fullmatch(r"\[?([\w.:-]+?)\]?:([0-9]{1,5})", text)
        if not match or not 0 < int(match[2]) < 65536 or match[1] in ("0.0.0.0", "::"):
            raise SetupError(f"{name} must be HOST:PORT, at which other machines reach the server, not {text!r}")
        return cls(match[1], int(match[2]))

    def __str__(self) -> str:
        return join_address(self.host, self.port)


class WorkerGroup(NamedTuple):
    role: Role
    backend: str
    size: int = 1

    @classmethod
    def parse(cls, role: Role, text: str) -> "WorkerGroup":
        backend, colon, count = text.partition(":")
        find_backend(backend)
        if colon and count not in map(str, range(1, MAX_WORKERS + 1)):
            raise SetupError(f"--{role}: the count after the colon must be from 1 to {MAX_WORKERS}, not {count!r}")
        return cls(role, backend, int(count or 1))

    def __str__(self) -> str:
        return f"--{self.role} {self.backend}:{self.size}"


@dataclass(frozen=True)
class ClusterConfig:
    """docs/cli.md describes each field, under the name of its flag."""

    model: str
    groups: Sequence[WorkerGroup] = ()
    host: str = "127.0.0.1"
    port: int = 50051
    http_port: int = 8000
    dtype: Dtype = Dtype.AUTO
    speculation: Speculation = Speculation()  # noqa: RUF009 (frozen)
    disaggregate: Disaggregate = Disaggregate.AUTO
    max_context: int | None = None
    max_requests: int = 256
    max_queue: int = 1024
    worker_memory: int | None = None
    store_memory: int | None = None
    redis: str | None = None
    dashboard: bool = True
    random_weights: bool = False
    cluster_address: Address | None = None
    mixed_weights: bool = False
    gateway: GatewayConfig = GatewayConfig()  # noqa: RUF009 (frozen)

    def __post_init__(self) -> None:
        if self.cluster_address:
            return  # Other machines may bring the workers that are missing.
        if self.mixed_weights:
            raise SetupError("--allow-mixed-weights is for machines that join, so it needs --cluster-address")
        roles = {group.role for group in self.groups}
        if roles == {Role.PREFILL}:
            raise SetupError("prefill workers alone cannot answer: add --decode or --colocated")
        if roles and Role.PREFILL not in roles and self.disaggregate is Disaggregate.ALWAYS:
            raise SetupError("--disaggregate always needs a --prefill worker")


def parse_bytes(flag: str, text: str | None) -> int | None:
    if text is None:
        return None
    match = re.fullmatch(r"(\d{1,15}(?:\.\d{1,9})?)\s*([a-z]*)", text.strip().lower())
    if not match or match[2] not in _UNITS or not (size := int(float(match[1]) * _UNITS[match[2]])):
        raise SetupError(f"{flag} must be a size such as 512MiB or 40GB, not {text!r}")
    return size


def default_groups(devices: Devices, disaggregate: Disaggregate) -> list[WorkerGroup]:
    """Two workers on one device only take turns, and hold the weights twice. So phases split only across devices."""
    backend = devices.best_backend
    count = devices.count(devices.used_by(backend))
    if count < 2 and disaggregate is Disaggregate.AUTO:
        return [WorkerGroup(Role.COLOCATED, backend)]
    prefillers = max(count // 4, 1)
    return [
        WorkerGroup(Role.PREFILL, backend, prefillers),
        WorkerGroup(Role.DECODE, backend, max(count - prefillers, 1)),
    ]


def choose_dtype(asked: Dtype, groups: Sequence[WorkerGroup], devices: Devices, config: Settings) -> str:
    """One for the whole cluster, since snapshots hold it. Most CPUs multiply float32 faster than bfloat16."""
    if asked is not Dtype.AUTO:
        return asked.value
    backends, stored = {group.backend for group in groups}, config.values | text_settings(config).values
    if stored.get("dtype", stored.get("torch_dtype")) == "float32" or any(name.endswith("-sim") for name in backends):
        return "float32"
    return "bfloat16" if any(map(devices.accelerates, backends)) else "float32"
