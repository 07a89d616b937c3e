"""A shard's books, with no network."""

import tempfile
from contextlib import suppress
from pathlib import Path

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, rule

from baton_protos.v1.store_pb2 import Keeping
from baton_store.catalog import MemoryCatalog
from baton_store.errors import MissingError, StoreFullError
from baton_store.server import DiskConfig
from baton_store.server.shard import Shard
from baton_store.snapshot.codec import digest_of
from tests.support.programs import eventually
from tests.support.stores import ANCHOR, blob

BUDGET, DISK_BUDGET = 2400, 2000
KEYS = st.sampled_from("abcde")
PAGE = st.sampled_from([bytes([size]) * size * 100 for size in range(6)])


def total(contents):
    return sum(map(len, contents))


def keeping(name, seconds_saved, replaces=None):
    replaced = digest_of(replaces.encode()) if replaces else b""
    return Keeping(anchor=ANCHOR, name=digest_of(name.encode()), seconds_saved=seconds_saved, replaces=replaced)


def listed(catalog):
    return {entry.key for entry in catalog.find([ANCHOR]).entries}


class ShardAgainstAModel(RuleBasedStateMachine):
    """The model knows leases exactly. Of entries, it knows what each holds, and learns which were evicted."""

    disk = None

    def __init__(self):
        super().__init__()
        self.now = 0
        self.leases = {}  # key: (size, expiry, contents)
        self.entries = {}  # key: (name, contents)
        self.open()

    def open(self):
        self.catalog = MemoryCatalog()
        self.shard = Shard(BUDGET, self.catalog, self.disk, lambda: self.now)

    def reserved(self):
        room = sum(size - total(contents) for size, _, contents in self.leases.values())
        return room + total({data for *_, contents in self.leases.values() for data in contents})

    @rule(key=KEYS, size=st.integers(0, 15).map(lambda size: size * 100 + 1), seconds=st.integers(1, 3))
    def reserve(self, key, size, seconds):
        old_size, _, contents = self.leases.get(key, (0, 0, set()))
        if self.reserved() + size - old_size > BUDGET:
            with pytest.raises(StoreFullError):
                self.shard.reserve(key, size, seconds)
            assert listed(self.catalog) == self.entries.keys()  # A refusal evicts nothing.
            size = old_size
        else:
            self.shard.reserve(key, size, seconds)
        if size:
            self.leases[key] = max(size, old_size), self.now + seconds, contents

    @rule(key=KEYS, data=PAGE, by_holding=st.booleans())
    def put(self, key, data, by_holding):
        def add():
            if not by_holding or self.shard.hold(key, [digest_of(data)]):
                assert not by_holding or all(data not in held[-1] for held in self.entries.values())
                self.shard.put(key, *blob(data))

        if key not in self.leases:
            with pytest.raises(MissingError):
                add()
        elif total(self.leases[key][2] | {data}) > self.leases[key][0]:
            with pytest.raises(StoreFullError):
                add()
        else:
            add()
            self.leases[key][2].add(data)

    @rule(key=KEYS, pages=st.sets(PAGE, max_size=3), name=KEYS, saved=st.integers(0, 9), replaces=st.none() | KEYS)
    def keep(self, key, pages, name, saved, replaces):
        self.reserve(key, total(pages) + 1, 1)
        self.everything_adds_up()
        if key in self.leases:
            for data in sorted(pages):
                self.put(key, data, by_holding=True)
            self.shard.publish(key, *blob(key.encode()), keeping(name, saved, replaces))
            self.entries = {other: entry for other, entry in self.entries.items() if entry[0] not in (name, replaces)}
            self.entries[key] = name, self.leases.pop(key)[2] | {key.encode()}
            assert key in listed(self.catalog)

    @rule(key=KEYS)
    def release(self, key):
        self.shard.release(key)
        self.leases.pop(key, None)

    @rule(key=KEYS)
    def drop(self, key):
        self.shard.drop(key)
        self.entries.pop(key, None)

    @rule(key=KEYS)
    def use(self, key):
        with suppress(MissingError):
            assert self.shard.manifest(key) == blob(key.encode())

    @rule()
    def tick(self):
        self.now += 1
        self.shard.release_expired()
        self.leases = {key: lease for key, lease in self.leases.items() if lease[1] > self.now}

    @invariant()
    def everything_adds_up(self):
        self.settle()
        assert listed(self.catalog) <= self.entries.keys()
        self.entries = {key: self.entries[key] for key in listed(self.catalog)}
        leased = {data for *_, contents in self.leases.values() for data in contents}
        held = leased | {data for _, contents in self.entries.values() for data in contents}
        assert all(self.shard.get(digest_of(data)) == data for data in held)

        status, resident = self.shard.status(), set(self.shard._memory.blobs.values())
        assert leased <= resident <= held
        assert (status.leases, status.blobs, status.cache_entries) == (len(self.leases), len(leased), len(self.entries))
        assert (status.reserved_bytes, status.cache_bytes) == (self.reserved(), total(resident - leased))
        assert status.reserved_bytes + status.cache_bytes <= BUDGET

    def settle(self):
        pass


class ShardWithADisk(ShardAgainstAModel):
    def __init__(self):
        self.folder = tempfile.TemporaryDirectory()
        self.disk = DiskConfig(Path(self.folder.name), DISK_BUDGET)
        super().__init__()

    def teardown(self):
        self.shard.close()
        self.folder.cleanup()

    @rule()
    def restart(self):
        before = self.shard.status()
        self.shard.close()
        self.open()
        self.leases, after = {}, self.shard.status()
        assert (after.cache_entries, after.disk_bytes, after.disk_errors) == (before.disk_entries, before.disk_bytes, 0)

    def settle(self):
        def files_match_the_books():
            with suppress(FileNotFoundError):
                if not self.shard._disk.waiting:
                    stored = sum(path.stat().st_size for path in self.disk.folder.glob("v1/*/*"))
                    return stored == self.shard.status().disk_bytes <= DISK_BUDGET

        eventually(files_match_the_books)


TestShard = ShardAgainstAModel.TestCase
TestShardWithADisk = ShardWithADisk.TestCase
TestShardWithADisk.settings = settings(max_examples=25)


class Cached:
    """Room for three entries, each of 99 bytes and a one-letter key as its manifest."""

    def __init__(self):
        self.catalog = MemoryCatalog()
        self.shard = Shard(300, self.catalog)

    def keep(self, key, seconds_saved, contents=None):
        contents = contents or [key.encode() * 99]
        self.shard.reserve(key, total(contents) + 1, 60)
        for data in contents:
            self.shard.put(key, *blob(data))
        self.shard.publish(key, *blob(key.encode()), keeping(key, seconds_saved))
        return "".join(sorted(listed(self.catalog)))


def test_what_saves_least_per_byte_goes_first():
    cache = Cached()
    cache.keep("a", 1, [b"small"])
    cache.keep("b", 5)
    cache.keep("c", 3)
    assert cache.keep("d", 1) == "abd"


def test_an_entry_ages_unless_it_is_used():
    cache = Cached()
    cache.keep("a", 3.5)
    cache.keep("b", 3.5)
    survivors = []
    for key in "cdefgh":
        cache.shard.use("a")
        survivors.append(cache.keep(key, 1))
    assert survivors == ["abc", "abd", "abe", "abf", "afg", "agh"]


def test_an_entry_pays_only_its_share_of_a_blob():
    cache = Cached()
    cache.keep("a", 9, [b"s" * 99])
    cache.keep("b", 1, [b"s" * 99])
    cache.keep("c", 1.5)
    assert cache.keep("d", 1, [b"d" * 120]) == "abd"
