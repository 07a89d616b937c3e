"""What a gateway asks the controller to run, and what happens when another has already asked for something else."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from pathlib import Path
from typing import Any, NamedTuple

import blake3

from baton import __version__
from baton.cluster.config import ClusterConfig
from baton.cluster.groups import Pool
from baton.cluster.scaling import Targets
from baton.cluster.security import Secrets
from baton_store.server import DiskConfig
from baton_workers.config import EngineConfig
from baton_workers.errors import SetupError

# The workers and the built-in store are made for these settings, so a change replaces them all.
_FIXED = (
    *("model", "dtype", "random_weights", "speculation", "max_context", "sparse_pages", "quantize", "mixed_weights"),
    *("stores", "store_replicas", "store_memory", "store_disk", "store_disk_size", "shared_memory"),
)
_LIVE = ("groups", "max_requests", "worker_memory", "tensor_parallel", "targets")
_FLAGS = {
    "shared_memory": "no_shared_memory",
    "speculation": "speculate",
    "mixed_weights": "allow_mixed_weights",
    "stores": "store",
}


class Identity(NamedTuple):
    """It travels as a plain tuple of plain values, so that any two releases can compare theirs."""

    revision: int
    fixed: Mapping[str, str]
    live: Mapping[str, str]

    @classmethod
    def of(cls, config: ClusterConfig, secrets: Secrets) -> "Identity":
        fixed = {_FLAGS.get(name, name): repr(getattr(config, name)) for name in _FIXED}
        fixed |= {name: blake3.blake3(repr(value).encode()).hexdigest() for name, value in vars(secrets).items()}
        live = {name: repr(getattr(config, name)) for name in _LIVE}
        return cls(config.revision, fixed | {"Baton's version": __version__}, live)


class Step(Enum):
    ATTACH = auto()
    UPDATE = auto()  # The running workers stay, as far as the new groups allow.
    REPLACE = auto()


def next_step(asked: Identity, running: Identity, has_served: bool) -> Step:
    """Raises SetupError if a gateway that asks for this cannot serve."""
    fixed, live = _differences(asked.fixed, running.fixed), _differences(asked.live, running.live)
    # A deployment that never loaded has nothing to lose, and whoever mends its configuration should not be refused.
    if asked.revision > running.revision or (asked.revision == running.revision and not has_served):
        changed = bool(live) or asked.revision > running.revision
        return Step.REPLACE if fixed else Step.UPDATE if changed else Step.ATTACH
    if fixed or (live and asked.revision == running.revision):
        raise SetupError(
            f"the cluster runs revision {running.revision} of a deployment that differs from this one in "
            f"{', '.join(fixed or live)}: give --revision {running.revision + 1} to change it, or run `baton down`"
        )
    return Step.ATTACH


def _differences(one: Mapping[str, Any], other: Mapping[str, Any]) -> list[str]:
    return sorted(name for name in one.keys() | other.keys() if one.get(name) != other.get(name))


@dataclass(frozen=True)
class BuiltInStore:
    memory_bytes: int | None  # Unless given, a share of its host's.
    disk: DiskConfig | None
    host_name: str | None  # If the head has a name, others use that: it outlasts the head's address.


@dataclass(frozen=True)
class Deployment:
    """It holds no secret: Ray stores it."""

    identity: Identity
    model: str  # As the user named it.
    source: str  # What each worker's node fetches: a name, or a folder.
    engine: EngineConfig
    pools: Sequence[Pool]
    targets: Targets
    store: tuple[str, ...] | BuiltInStore
    store_replicas: int
    shared_memory: bool  # Whether a store's clients on its host may use it.
    home: Path | None  # The user's, where Ray's processes were given a temporary one.
