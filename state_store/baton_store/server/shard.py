"""One shard's leases and cache entries, over its tiers and its catalog. Safe to call from any thread.

An entry is listed, here and in the catalog, for as long as memory or the disk has it whole.
"""

import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager

from baton_protos.v1.inference_pb2 import StoreStatus
from baton_protos.v1.store_pb2 import Keeping, PrefixEntry
from baton_store.catalog import Catalog
from baton_store.errors import MissingError
from baton_store.limits import MAX_ENTRIES_PER_ANCHOR
from baton_store.server.cache import Entry
from baton_store.server.disk import Disk, DiskConfig
from baton_store.server.memory import Contents, Memory
from baton_store.snapshot.codec import digest_of


class Shard:
    def __init__(
        self,
        budget_bytes: int,
        catalog: Catalog,
        disk: DiskConfig | None = None,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self._lock = threading.RLock()
        self._catalog = catalog
        self._memory = Memory(budget_bytes, clock, self._evict_from_memory)
        self._by_key: dict[str, Entry] = {}
        self._by_name: dict[bytes, Entry] = {}
        self._by_anchor: dict[bytes, dict[Entry, None]] = {}  # The longest unused first.
        self._evictions = 0
        self._disk = Disk(disk, self._lock, self._memory.blobs, self._evicted) if disk else None
        if self._disk:
            with self._lock:
                for entry in self._disk.entries():
                    self._list(entry)
                self._disk.start()

    def close(self) -> None:
        if self._disk:
            self._disk.close()

    def reserve(self, key: str, size: int, seconds: float) -> None:
        with self._freeing():
            self._memory.reserve(key, size, seconds)

    def release(self, key: str) -> None:
        with self._freeing():
            self._memory.release(key)

    def release_expired(self) -> None:
        with self._freeing():
            self._memory.release_expired()

    def put(self, key: str, digest: bytes, contents: Contents) -> None:
        """The caller has checked the digest."""
        with self._lock:
            self._memory.put(key, digest, contents)

    def hold(self, key: str, digests: Iterable[bytes]) -> list[bytes]:
        """Returns those that the shard lacks. One that is only on disk comes back into memory."""
        with self._lock:
            self._memory.lease(key)
        missing = []
        for digest in digests:
            if (contents := self._contents(digest)) is None:
                missing.append(digest)
            else:
                self.put(key, digest, contents)
        return missing

    def get(self, digest: bytes) -> Contents:
        if (contents := self._contents(digest)) is None:
            raise MissingError(f"the store has no blob {digest[:32].hex()}")
        return contents

    def publish(self, key: str, digest: bytes, manifest: bytes, keep: Keeping | None = None) -> None:
        """The caller has checked the digest."""
        with self._freeing():
            self._memory.publish(key, digest, manifest)
            if keep is None:
                return
            self._drop("", keep.replaces)
            prefix = PrefixEntry(key=key, anchor=keep.anchor, name=keep.name, tokens=keep.tokens)
            self._list(entry := self._memory.keep(prefix, keep.seconds_saved))
            if self._disk:
                self._disk.save(entry)

    def manifest(self, key: str) -> tuple[bytes, bytes]:
        """The digest and the bytes."""
        with self._lock:
            if (digest := self._memory.published(key)) is not None:
                return digest, bytes(self._memory.blobs[digest])
            if (entry := self._by_key.get(key)) is None:
                raise MissingError(f"the store has no snapshot {key!r}")
            self.use(key)
        return entry.manifest_digest, bytes(self.get(entry.manifest_digest))

    def use(self, key: str) -> None:
        with self._lock:
            if entry := self._by_key.get(key):
                neighbours = self._by_anchor[entry.prefix.anchor]
                neighbours[entry] = neighbours.pop(entry)
                self._memory.cache.use(entry)
                if self._disk:
                    self._disk.cache.use(entry)

    def drop(self, key: str = "", name: bytes = b"") -> None:
        with self._freeing():
            self._drop(key, name)

    def verify(self, digest: bytes) -> None:
        """Forgets a blob that has changed in memory, which `hold` would pass on to one snapshot after another."""
        if (contents := self._memory.blobs.get(digest)) is not None and digest_of(bytes(contents)) != digest:
            with self._lock:
                for entry in self._memory.cache.holding(digest):
                    self._remove(entry)
                self._memory.take_from_leases(digest)

    def status(self) -> StoreStatus:
        with self._lock:
            status = self._memory.status()
            status.cache_entries, status.evictions = len(self._by_key), self._evictions
            if self._disk:
                status.MergeFrom(self._disk.status())
            return status

    @contextmanager
    def _freeing(self) -> Iterator[None]:
        with self._lock:
            yield
        self._memory.freed.clear()

    def _contents(self, digest: bytes) -> Contents | None:
        with self._lock:
            contents = self._memory.blobs.get(digest)
            if contents is not None or not self._disk or digest not in self._disk.cache.holders:
                return contents
        if (contents := self._disk.read(digest)) is None:
            with self._lock:
                for entry in self._disk.forget_damaged(digest):
                    if entry not in self._memory.cache:
                        self._remove(entry)
        return contents

    def _list(self, entry: Entry) -> None:
        prefix = entry.prefix
        self._drop(prefix.key, prefix.name)
        if len(neighbours := self._by_anchor.get(prefix.anchor, {})) >= MAX_ENTRIES_PER_ANCHOR:
            self._remove(next(iter(neighbours)))
            self._evictions += 1
        self._by_key[prefix.key] = self._by_name[prefix.name] = entry
        self._by_anchor.setdefault(prefix.anchor, {})[entry] = None
        self._catalog.add(prefix)

    def _drop(self, key: str, name: bytes) -> None:
        if entry := self._by_key.get(key):
            self._remove(entry)
        if entry := self._by_name.get(name):
            self._remove(entry)

    def _remove(self, entry: Entry) -> None:
        prefix = entry.prefix
        del self._by_key[prefix.key], self._by_name[prefix.name], self._by_anchor[prefix.anchor][entry]
        if not self._by_anchor[prefix.anchor]:
            del self._by_anchor[prefix.anchor]
        self._catalog.remove(prefix)
        self._memory.forget(entry)
        if self._disk:
            self._disk.forget(entry)

    def _evict_from_memory(self) -> None:
        # An entry that is still on its way to the disk would be lost, so it goes last.
        unwritten = self._disk.waiting if self._disk else {}
        self._memory.forget(victim := self._memory.cache.choose_victim(spared=unwritten.__contains__))
        self._evicted(victim)

    def _evicted(self, entry: Entry) -> None:
        if entry not in self._memory.cache and not (self._disk and entry in self._disk.cache):
            self._remove(entry)
            self._evictions += 1
