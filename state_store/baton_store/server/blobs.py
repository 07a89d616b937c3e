"""Immutable blobs in memory, held by leases.

A lease takes its whole size from the budget when it is granted, so half-written snapshots never wait on each other.
A blob lives as long as some lease holds it.
"""

import threading
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field

from baton_protos.v1.inference_pb2 import StoreStatus
from baton_store.errors import MissingError, SnapshotError, StoreFullError
from baton_store.snapshot.codec import digest_of


@dataclass
class _Lease:
    size: int
    expiry: float
    used: int = 0
    digests: set[bytes] = field(default_factory=set)


class Blobs:
    def __init__(self, budget_bytes: int, clock: Callable[[], float] = time.monotonic) -> None:
        self._budget = budget_bytes
        self._clock = clock
        self._lock = threading.RLock()
        self._leases: dict[str, _Lease] = {}
        self._data: dict[bytes, bytes] = {}
        self._holders: Counter[bytes] = Counter()
        self._reserved = 0

    def reserve(self, key: str, size: int, seconds: float) -> bool:
        """Grants a lease, or renews the one that the key has. Returns whether it is new."""
        with self._lock:
            if lease := self._leases.get(key):
                lease.expiry = self._clock() + seconds
                return False
            if size > (free := self._budget - self._reserved):
                raise StoreFullError(f"{size} bytes were asked for, and {free} of the store's {self._budget} are free")
            self._leases[key] = _Lease(size, self._clock() + seconds)
            self._reserved += size
            return True

    def release(self, key: str) -> None:
        with self._lock:
            if (lease := self._leases.pop(key, None)) is None:
                return
            self._reserved -= lease.size
            for digest in lease.digests:
                self._holders[digest] -= 1
                if not self._holders[digest]:
                    del self._holders[digest], self._data[digest]

    def release_expired(self) -> list[str]:
        with self._lock:
            expired = [key for key, lease in self._leases.items() if lease.expiry <= self._clock()]
            for key in expired:
                self.release(key)
            return expired

    def seconds_left(self, key: str) -> float:
        with self._lock:
            return self._lease(key).expiry - self._clock()

    def put(self, key: str, digest: bytes, data: bytes) -> None:
        if digest_of(data) != digest:
            raise SnapshotError("a blob's bytes do not match its digest")
        with self._lock:
            lease = self._lease(key)
            if digest in lease.digests:
                return
            if lease.used + len(data) > lease.size:
                raise StoreFullError(f"the snapshot is larger than the {lease.size} bytes reserved for it")
            lease.used += len(data)
            lease.digests.add(digest)
            self._holders[digest] += 1
            self._data.setdefault(digest, data)

    def get(self, digest: bytes) -> bytes:
        if (data := self._data.get(digest)) is None:
            raise MissingError(f"the store has no blob {digest[:32].hex()}")
        return data

    def status(self) -> StoreStatus:
        with self._lock:
            return StoreStatus(
                budget_bytes=self._budget,
                reserved_bytes=self._reserved,
                leases=len(self._leases),
                blobs=len(self._data),
            )

    def _lease(self, key: str) -> _Lease:
        lease = self._leases.get(key)
        if lease is None or lease.expiry <= self._clock():
            raise MissingError(f"the lease {key!r} has ended")
        return lease
