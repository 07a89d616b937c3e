"""A catalog inside the store's own process, for a cluster on one machine."""

import threading
import time

from baton_protos.v1.snapshot_pb2 import CatalogEntry


class MemoryCatalog:
    name = "memory"

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._entries: dict[str, tuple[CatalogEntry, float]] = {}  # With the monotonic time of expiry.

    def publish(self, key: str, entry: CatalogEntry, seconds: float) -> None:
        with self._lock:
            self._entries[key] = entry, time.monotonic() + seconds

    def renew(self, key: str, seconds: float) -> None:
        with self._lock:
            if (entry := self._live(key)) is not None:
                self._entries[key] = entry, time.monotonic() + seconds

    def lookup(self, key: str) -> CatalogEntry | None:
        with self._lock:
            return self._live(key)

    def withdraw(self, key: str) -> None:
        with self._lock:
            self._entries.pop(key, None)

    def _live(self, key: str) -> CatalogEntry | None:
        entry, expiry = self._entries.get(key, (None, 0.0))
        return entry if expiry > time.monotonic() else None
