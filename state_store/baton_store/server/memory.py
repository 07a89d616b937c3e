"""A shard's memory: immutable blobs, held by leases and by cache entries. The caller holds the shard's lock.

The blobs, each counted once, and the room that leases may still fill never exceed the budget. A lease gets all its
room when it is granted, so half-written snapshots never wait on each other. Entries use what is left, and give way.
"""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Protocol

from baton_protos.v1.inference_pb2 import StoreStatus
from baton_protos.v1.store_pb2 import PrefixEntry
from baton_store.errors import MissingError, StoreFullError
from baton_store.limits import MAX_BLOBS_PER_LEASE, MAX_ENTRIES, MAX_LEASES
from baton_store.server.cache import Cache, Entry


class Contents(Protocol):
    """Bytes, or shared memory."""

    def __len__(self) -> int: ...

    def __bytes__(self) -> bytes: ...


@dataclass
class _Lease:
    size: int
    expiry: float
    blobs: dict[bytes, int] = field(default_factory=dict)  # Sizes by digest.
    filled: int = 0  # Their sum.
    manifest_digest: bytes | None = None

    @property
    def room(self) -> int:
        return self.size - self.filled


class Memory:
    def __init__(self, budget_bytes: int, clock: Callable[[], float], evict: Callable[[], None]) -> None:
        """`evict` forgets one of `cache`."""
        self.cache = Cache()
        self.blobs: dict[bytes, Contents] = {}
        self.freed: list[Contents] = []  # For the caller to clear, outside the lock: giving memory back is slow.
        self._budget = budget_bytes
        self._clock = clock
        self._evict = evict
        self._leases: dict[str, _Lease] = {}
        self._lessees: Counter[bytes] = Counter()  # Leases, by digest.
        self._blob_bytes = 0
        self._leased_bytes = 0  # Of the blobs that some lease holds.
        self._promised_bytes = 0  # The room in all leases.

    def reserve(self, key: str, size: int, seconds: float) -> None:
        """Grants a lease, or renews the one that the key has. A lease may grow, but not shrink."""
        lease = self._leases.get(key) or _Lease(0, 0.0)
        if key not in self._leases and len(self._leases) >= MAX_LEASES:
            raise StoreFullError(f"a shard grants at most {MAX_LEASES} leases")
        lease.expiry = self._clock() + seconds
        growth = max(size - lease.size, 0)
        if growth > (free := self._unleased_bytes()):
            raise StoreFullError(f"{growth} bytes were asked for, and {free} of the store's {self._budget} are free")
        self._leases[key] = lease
        lease.size += growth
        self._promise(growth)

    def release(self, key: str) -> None:
        if (lease := self._leases.pop(key, None)) is not None:
            self._promised_bytes -= lease.room
            for digest in lease.blobs:
                self._let_go(digest)

    def release_expired(self) -> None:
        now = self._clock()
        for key in [key for key, lease in self._leases.items() if lease.expiry <= now]:
            self.release(key)

    def put(self, key: str, digest: bytes, contents: Contents) -> None:
        lease, size = self.lease(key), len(contents)
        if digest in lease.blobs:
            return
        if size > lease.room:
            raise StoreFullError(f"the snapshot is larger than the {lease.size} bytes reserved for it")
        if len(lease.blobs) >= MAX_BLOBS_PER_LEASE:
            raise StoreFullError(f"a lease holds at most {MAX_BLOBS_PER_LEASE} blobs")
        lease.blobs[digest] = size
        lease.filled += size
        self._promised_bytes -= size
        if digest not in self.blobs:
            self.blobs[digest] = contents
            self._blob_bytes += size
        if not self._lessees[digest]:
            self._leased_bytes += size
        self._lessees[digest] += 1

    def publish(self, key: str, digest: bytes, manifest: bytes) -> None:
        """The manifest before, if there is one, makes room for this one."""
        lease = self.lease(key)
        old = lease.manifest_digest
        if old is not None and old != digest and len(manifest) <= lease.room + lease.blobs[old]:
            self._take_from(lease, old)
        self.put(key, digest, manifest)
        lease.manifest_digest = digest

    def published(self, key: str) -> bytes | None:
        """The digest of the manifest."""
        return lease.manifest_digest if (lease := self._leases.get(key)) else None

    def keep(self, prefix: PrefixEntry, seconds_saved: float) -> Entry:
        """Turns a lease that has a manifest into a cache entry."""
        lease = self._leases[prefix.key]
        assert lease.manifest_digest is not None
        prefix.size_bytes = lease.filled
        if len(self.cache) >= MAX_ENTRIES:
            self._evict()
        self.cache.add(entry := Entry(prefix, seconds_saved, lease.manifest_digest, lease.blobs))
        self.release(prefix.key)
        return entry

    def forget(self, entry: Entry) -> None:
        for digest in self.cache.remove(entry):
            self._free_if_unheld(digest)

    def take_from_leases(self, digest: bytes) -> None:
        for lease in self._leases.values():
            if digest in lease.blobs:
                self._take_from(lease, digest)

    def lease(self, key: str) -> _Lease:
        lease = self._leases.get(key)
        if lease is None or lease.expiry <= self._clock():
            raise MissingError(f"the lease {key!r} has ended")
        return lease

    def status(self) -> StoreStatus:
        return StoreStatus(
            budget_bytes=self._budget,
            reserved_bytes=self._leased_bytes + self._promised_bytes,
            leases=len(self._leases),
            blobs=len(self._lessees),
            cache_bytes=self._blob_bytes - self._leased_bytes,
        )

    def _take_from(self, lease: _Lease, digest: bytes) -> None:
        size = lease.blobs.pop(digest)
        lease.filled -= size
        if lease.manifest_digest == digest:
            lease.manifest_digest = None
        self._let_go(digest)
        # If other leases hold the blob its memory stays taken, and the lease gets back only as much room as is free.
        regained = min(size, self._unleased_bytes())
        lease.size -= size - regained
        self._promise(regained)

    def _unleased_bytes(self) -> int:
        return self._budget - self._leased_bytes - self._promised_bytes

    def _promise(self, size: int) -> None:
        self._promised_bytes += size
        while self._blob_bytes + self._promised_bytes > self._budget:
            self._evict()

    def _let_go(self, digest: bytes) -> None:
        self._lessees[digest] -= 1
        if not self._lessees[digest]:
            del self._lessees[digest]
            self._leased_bytes -= len(self.blobs[digest])
            self._free_if_unheld(digest)

    def _free_if_unheld(self, digest: bytes) -> None:
        if digest not in self._lessees and digest not in self.cache.holders:
            self.freed.append(contents := self.blobs.pop(digest))
            self._blob_bytes -= len(contents)
