"""What a cluster is asked to be, and the choices that are left to it."""

import os
import re
import sys
from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from pathlib import Path
from typing import Literal, NamedTuple

from baton.cluster.groups import WorkerGroup, with_ranks
from baton.cluster.hardware import Devices
from baton.cluster.scaling import Targets
from baton.cluster.security import check_cluster_key, is_loopback
from baton.gateway.config import GatewayConfig
from baton.router.config import RouterConfig
from baton.router.policy import Disaggregate, Role
from baton_protos.transport import join_address
from baton_workers.checkpoint.settings import Settings
from baton_workers.config import Speculation
from baton_workers.errors import SetupError
from baton_workers.models.families import text_settings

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
            raise SetupError(f"{name} must be HOST:PORT, at which other machines reach it, not {text!r}")
        return cls(match[1], int(match[2]))

    def __str__(self) -> str:
        return join_address(self.host, self.port)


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
    redis: str | None = field(default=None, repr=False)
    dashboard: bool = True
    random_weights: bool = False
    cluster_address: Address | None = None
    mixed_weights: bool = False
    gateway: GatewayConfig = GatewayConfig()  # noqa: RUF009 (frozen)
    sparse_pages: int | None = None
    quantize: Literal["fp8"] | None = None
    tensor_parallel: int = 1
    prefix_cache: bool = RouterConfig.prefix_cache
    snapshot_every: int | None = RouterConfig.snapshot_every
    worker_timeout: float = RouterConfig.worker_timeout
    recovery_timeout: float = RouterConfig.recovery_timeout
    stores: tuple[Address, ...] = ()
    store_replicas: int = 1
    store_disk: Path | None = None
    store_disk_size: int | None = None
    shared_memory: bool = True
    ray_address: Address | None = None
    token_file: Path | None = None
    ray_metrics_port: int | None = None
    revision: int = 0
    targets: Targets = Targets()  # noqa: RUF009 (frozen)
    cluster_key: str | None = field(default=None, repr=False)
    allow_unauthenticated: bool = False
    grace: float = 20

    def __post_init__(self) -> None:
        self._check_ray()
        self._check_workers()
        self._check_store()
        check_cluster_key(self.cluster_key)
        if not self.gateway.api_keys and not self.allow_unauthenticated and not is_loopback(self.host):
            raise SetupError(
                f"--host {self.host} is not loopback, so anyone who can reach it could use the model: "
                "give --api-key, or --allow-unauthenticated"
            )

    @property
    def router(self) -> RouterConfig:
        return RouterConfig(
            disaggregate=self.disaggregate,
            max_queue=self.max_queue,
            prefix_cache=self.prefix_cache,
            snapshot_every=self.snapshot_every,
            worker_timeout=self.worker_timeout,
            recovery_timeout=self.recovery_timeout,
        )

    def _check_ray(self) -> None:
        if self.ray_address:
            if self.cluster_address:
                raise SetupError("give --ray-address or --cluster-address, not both: machines can join either")
        elif self.revision:
            raise SetupError("--revision orders the gateways of one deployment, so it needs --ray-address")
        elif placed := [group.name for group in self.groups if group.resources or group.labels]:
            raise SetupError(f"group {placed[0]} is placed by Ray resources or labels, so it needs --ray-address")

    def _check_workers(self) -> None:
        roles = {group.role for group in with_ranks(self.groups, self.tensor_parallel) if group.size}
        if self.groups and not roles:
            raise SetupError("every group has 0 replicas; a cluster needs at least one worker of its own")
        if self.cluster_address or self.ray_address:
            return  # Other machines may bring the workers that are missing.
        if self.mixed_weights:
            raise SetupError("--allow-mixed-weights is for machines that join, so it needs --cluster-address")
        if roles == {Role.PREFILL}:
            raise SetupError("prefill workers alone cannot answer: add --decode or --colocated")
        if roles and Role.PREFILL not in roles and self.disaggregate is Disaggregate.ALWAYS:
            raise SetupError("--disaggregate always needs a --prefill worker")

    def _check_store(self) -> None:
        built_in = {"store-memory": self.store_memory, "store-disk": self.store_disk, "redis": self.redis}
        if self.stores and (given := [flag for flag, value in built_in.items() if value]):
            raise SetupError(f"--{given[0]} is for the built-in store; with --store, set it on each `baton store`")
        if len(set(self.stores)) < len(self.stores):
            raise SetupError("--store names one shard twice")
        if self.store_replicas > max(len(self.stores), 1):
            raise SetupError(f"--store-replicas {self.store_replicas} needs at least as many --store shards")
        if bool(self.store_disk) != bool(self.store_disk_size):
            raise SetupError("--store-disk and --store-disk-size go together")


def parse_ray_address(text: str) -> Address:
    if "://" in text:
        raise SetupError("--ray-address is the HOST:PORT of Ray's head, as `ray start` takes it, not a URL")
    if text == "auto":
        folder = os.environ.get("RAY_TMPDIR") or (sys.platform == "linux" and os.environ.get("TMPDIR")) or "/tmp"
        try:
            text = os.environ.get("RAY_ADDRESS") or Path(folder, "ray", "ray_current_cluster").read_text().strip()
        except OSError:
            raise SetupError("--ray-address auto finds no `ray start` on this machine; give HOST:PORT") from None
    return Address.parse("--ray-address", text)


def parse_quantize(text: str) -> Literal["fp8"] | None:
    if text not in ("fp8", "off"):
        raise SetupError(f"--quantize must be fp8 or off, not {text[:40]!r}: no other format is supported")
    return "fp8" if text == "fp8" else None


def parse_bytes(flag: str, text: str | None) -> int | None:
    if text is None:
        return None
    match = re.fullmatch(r"(\d{1,15}(?:\.\d{1,9})?)\s*([a-z]*)", text.strip().lower())
    if not match or match[2] not in _UNITS or not (size := int(float(match[1]) * _UNITS[match[2]])):
        raise SetupError(f"{flag} must be a size such as 512MiB or 40GB, not {text!r}")
    return size


def default_groups(devices: Devices, disaggregate: Disaggregate, tensor_parallel: int = 1) -> list[WorkerGroup]:
    """Two workers on one device only take turns, and hold the weights twice. So phases split only across devices."""
    backend = devices.best_backend
    count = devices.count(devices.used_by(backend)) // tensor_parallel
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
