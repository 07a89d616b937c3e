"""The disk tier: a copy of the cache entries, within a budget of its own.

One thread writes and deletes every file, and never holds the shard's lock while it does. It copies each entry soon
after it is kept, so that eviction from memory has nothing to wait for and a restart loses little.
"""

import errno
import logging
import threading
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path

from baton_protos.v1.inference_pb2 import StoreStatus
from baton_store.errors import StoreError
from baton_store.limits import MAX_ENTRIES
from baton_store.server.cache import Cache, Entry
from baton_store.server.folder import Folder, decode_entry, encode_entry
from baton_store.server.memory import Contents
from baton_store.snapshot.codec import digest_of

logger = logging.getLogger("baton.store")

_NO_SPACE = (errno.ENOSPC, errno.EDQUOT)
_QUIET_SECONDS = 60  # Between complaints about writing.
_CLOSING_SECONDS = 10  # For the entries that are still to be written.


@dataclass(frozen=True)
class DiskConfig:
    folder: Path
    budget_bytes: int


class Disk:
    """The caller holds `lock`, except for `read` and `close`."""

    def __init__(
        self,
        config: DiskConfig,
        lock: threading.RLock,
        memory: Mapping[bytes, Contents],
        evicted: Callable[[Entry], None],
    ) -> None:
        self.cache = Cache()
        self.waiting: dict[Entry, None] = {}  # To be written, in this order. The first may be under way.
        self._budget = config.budget_bytes
        self._changed = threading.Condition(lock)
        self._memory = memory
        self._evicted = evicted
        self._records: dict[Entry, tuple[bytes, int]] = {}  # The digest and size of each entry's own file.
        self._bytes = 0  # Of the files that entries hold.
        self._dead_records: list[bytes] = []
        self._dead_blobs: set[bytes] = set()
        self._suspect: set[bytes] = set()  # Those of them whose files may be damaged or half-written.
        self._errors = 0
        self._quiet_until = 0.0
        self._failing = self._closing = False
        self._writer = threading.Thread(target=self._write_all, name="disk tier", daemon=True)
        try:
            self._folder = Folder(config.folder)
            self._load()
        except OSError as error:
            raise StoreError(f"cannot use the folder {config.folder}: {error.strerror}") from None

    def entries(self) -> list[Entry]:
        """The oldest first."""
        return list(self._records)

    def start(self) -> None:
        self._make_room(0)  # The budget may be smaller than it was.
        self._writer.start()

    def close(self) -> None:
        with self._changed:
            self._closing = True
            self._changed.notify()
        self._writer.join(_CLOSING_SECONDS)
        with self._changed:
            self.waiting.clear()
        self._writer.join()
        self._folder.close()

    def save(self, entry: Entry) -> None:
        self.waiting[entry] = None
        self._changed.notify()

    def forget(self, entry: Entry) -> None:
        self.waiting.pop(entry, None)
        if entry in self.cache:
            record, size = self._records.pop(entry)
            unheld = self.cache.remove(entry)
            self._bytes -= size + sum(entry.blobs[digest] for digest in unheld)
            self._dead_records.append(record)
            self._dead_blobs.update(unheld)
            self._changed.notify()

    def read(self, digest: bytes) -> bytes | None:
        return self._folder.blobs.read(digest)

    def forget_damaged(self, digest: bytes) -> list[Entry]:
        """Returns the entries that held the blob."""
        if entries := self.cache.holding(digest):
            self._errors += 1
            logger.warning("the file of blob %s is damaged; %d cache entries go with it", digest.hex(), len(entries))
            self._suspect.add(digest)
        for entry in entries:
            self.forget(entry)
        return entries

    def status(self) -> StoreStatus:
        return StoreStatus(
            disk_budget_bytes=self._budget,
            disk_bytes=self._bytes,
            disk_entries=len(self.cache),
            disk_errors=self._errors,
        )

    def _load(self) -> None:
        sizes = self._folder.blobs.sizes()
        for record, size in self._folder.entries.sizes().items():
            entry = decode_entry(self._folder.entries.read(record) or b"")
            if entry and entry.blobs.items() <= sizes.items():
                self._add(entry, record, size)
            else:
                self._errors += 1
                self._dead_records.append(record)
        self._dead_blobs = sizes.keys() - self.cache.holders.keys()
        self._suspect = set(self._dead_blobs)

    def _add(self, entry: Entry, record: bytes, record_bytes: int) -> None:
        self._bytes += record_bytes + sum(entry.blobs[digest] for digest in self._unwritten(entry))
        self._records[entry] = record, record_bytes
        self.cache.add(entry)

    def _unwritten(self, entry: Entry) -> list[bytes]:
        return [digest for digest in entry.blobs if digest not in self.cache.holders]

    def _make_room(self, size: int) -> None:
        while self.cache and (self._bytes + size > self._budget or len(self.cache) >= MAX_ENTRIES):
            self.forget(victim := self.cache.choose_victim())
            self._evicted(victim)

    def _write_all(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self.waiting or self._dead_records or self._dead_blobs or self._closing)
                entry = next(iter(self.waiting), None)
                done = self._closing and entry is None
            if entry:
                self._write(entry)
            self._delete_dead()
            if done:
                return

    def _write(self, entry: Entry) -> None:
        data = encode_entry(entry)
        record = digest_of(data)
        with self._changed:
            if entry not in self.waiting or entry.prefix.size_bytes + len(data) > self._budget:
                self.waiting.pop(entry, None)
                return
            # Files of an entry that this one replaced are still there, and need not be written again.
            present = {digest for digest in entry.blobs if digest in self.cache.holders or digest in self._dead_blobs}
            present -= self._suspect
            size = 0
            while size < (size := len(data) + sum(entry.blobs[digest] for digest in self._unwritten(entry))):
                self._make_room(size)  # Which may free blobs that this entry needs, and so raise the size.
        self._delete_dead(sparing=entry)
        whole = retry = False
        try:
            if self._write_blobs(entry, present):
                self._folder.entries.write(record, data)
                whole = True
        except OSError as error:
            retry = self._failed(error, entry)
        with self._changed:
            if whole and entry in self.waiting:
                self._add(entry, record, len(data))
                self._failing = False
            else:
                self._dead_records.append(record)
                self._dead_blobs.update(self._unwritten(entry))
            if not retry:
                self.waiting.pop(entry, None)

    def _write_blobs(self, entry: Entry, present: set[bytes]) -> bool:
        """False if the entry left memory meanwhile."""
        for digest in entry.blobs.keys() - present:
            with self._changed:
                if entry not in self.waiting:
                    return False
                contents = self._memory[digest]
            self._folder.blobs.write(digest, bytes(contents))
        return True

    def _failed(self, error: OSError, entry: Entry) -> bool:
        """Returns whether to try once more."""
        with self._changed:
            first, self._failing = not self._failing, True
            if time.monotonic() > self._quiet_until:
                self._quiet_until = time.monotonic() + _QUIET_SECONDS
                logger.warning("cannot write to the disk tier: %s", error.strerror)
            self._errors += 1
            if error.errno in _NO_SPACE:  # The disk has less room than the budget says.
                self._make_room(self._budget - self._bytes + entry.prefix.size_bytes)
            return first

    def _delete_dead(self, sparing: Entry | None = None) -> None:
        with self._changed:
            records, self._dead_records = self._dead_records, []
            blobs = self._dead_blobs - (sparing.blobs.keys() if sparing else set())
            self._dead_blobs -= blobs
            self._suspect -= blobs
            blobs -= self.cache.holders.keys()
        for record in records:
            self._folder.entries.delete(record)
        for digest in blobs:
            self._folder.blobs.delete(digest)
