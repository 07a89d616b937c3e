"""A catalog inside the shard's own process. It knows nothing of other shards, so clients ask each of them."""

import threading
from collections.abc import Sequence

from baton_protos.v1.store_pb2 import PrefixEntry, Prefixes


class MemoryCatalog:
    name = "memory"
    away = False

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._entries: dict[bytes, dict[str, PrefixEntry]] = {}  # By anchor, then key.

    def start(self, address: str) -> None:
        pass

    def add(self, entry: PrefixEntry) -> None:
        with self._lock:
            self._entries.setdefault(entry.anchor, {})[entry.key] = entry

    def remove(self, entry: PrefixEntry) -> None:
        with self._lock:
            neighbours = self._entries.get(entry.anchor, {})
            neighbours.pop(entry.key, None)
            if not neighbours:
                self._entries.pop(entry.anchor, None)

    def settle(self) -> None:
        pass

    def find(self, anchors: Sequence[bytes], peers: Sequence[str] = ()) -> Prefixes:
        with self._lock:
            return Prefixes(entries=[entry for anchor in anchors for entry in self._entries.get(anchor, {}).values()])

    def anchors(self) -> list[bytes]:
        with self._lock:
            return list(self._entries)

    def close(self) -> None:
        pass
