"""The catalog is the prefix index: which shard has which cache entries. Correctness never rests on it."""

from collections.abc import Sequence
from typing import Protocol

from baton_protos.v1.store_pb2 import PrefixEntry, Prefixes
from baton_store.catalog.memory import MemoryCatalog
from baton_store.catalog.redis import RedisCatalog


class Catalog(Protocol):
    """One shard's view. Safe to call from any thread; no call raises, and only `settle` and `find` wait, briefly."""

    name: str
    away: bool  # Whether what it shares with other shards is out of reach.

    def start(self, address: str) -> None:
        """Shows other shards this one's entries, under its address."""

    def add(self, entry: PrefixEntry) -> None: ...

    def remove(self, entry: PrefixEntry) -> None: ...

    def settle(self) -> None:
        """Waits for other shards to be able to see the changes so far."""

    def find(self, anchors: Sequence[bytes], peers: Sequence[str]) -> Prefixes:
        """This shard's entries under the anchors, and those of the peers that it can answer for."""

    def close(self) -> None: ...


def open_catalog(redis_url: str | None, *, must_answer: bool = True) -> Catalog:
    """Raises StoreError if the URL is malformed or, with `must_answer`, if Redis cannot be used now."""
    return RedisCatalog(redis_url, must_answer) if redis_url else MemoryCatalog()
