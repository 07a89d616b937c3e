"""How a router behaves."""

from dataclasses import dataclass

from baton.router.policy import Disaggregate


@dataclass(frozen=True)
class RouterConfig:
    """docs/cli.md describes each field, under the name of its flag."""

    disaggregate: Disaggregate = Disaggregate.AUTO
    max_queue: int = 1024
    prefix_cache: bool = True
    snapshot_every: int | None = None  # Tokens between failover snapshots. 0 is never; None is whenever one pays.
    worker_timeout: float = 10  # Seconds of silence after which a worker is taken for dead.
    recovery_timeout: float = 180  # Seconds that a stream waits for a worker when it has lost the last one.
