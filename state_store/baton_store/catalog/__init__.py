"""The catalog says where each live request's snapshot is. Losing it makes requests slower, never wrong."""

from typing import Protocol

from baton_protos.v1.snapshot_pb2 import CatalogEntry
from baton_store.catalog.memory import MemoryCatalog
from baton_store.catalog.redis import RedisCatalog


class Catalog(Protocol):
    """Safe to call from any thread. Raises StoreError when it cannot be reached."""

    name: str

    def publish(self, key: str, entry: CatalogEntry, seconds: float) -> None:
        """Replaces the key's entry with one that expires."""

    def renew(self, key: str, seconds: float) -> None:
        """Sets a new expiry, if the key has an entry."""

    def lookup(self, key: str) -> CatalogEntry | None: ...

    def withdraw(self, key: str) -> None: ...


def open_catalog(redis_url: str | None) -> Catalog:
    return RedisCatalog(redis_url) if redis_url else MemoryCatalog()
