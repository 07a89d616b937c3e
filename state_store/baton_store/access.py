"""All that a client needs in order to reach a cluster's store."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class StoreAccess:
    shards: tuple[str, ...]  # Each HOST:PORT stays the same when its shard restarts.
    replicas: int = 1  # Shards that hold each snapshot.
    key: str | None = field(default=None, repr=False)  # The cluster's, which workers ask for too.
    shared_memory: bool = True  # With shards on the same host. False sends every blob through gRPC.
