"""The disk tier. tests/stored/disk-v1 was written by the first release that had one: never write it again."""

import os
import random
import shlex
import shutil
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import pytest

from baton_store.client import Found, Prefix
from baton_store.errors import MissingError, StoreError
from baton_store.server import DiskConfig
from baton_store.snapshot.codec import digest_of
from tests.support.programs import eventually
from tests.support.stores import ANCHOR, blob, keep, kept, read, unshared

SAMPLE = Path(__file__).parent.parent / "stored" / "disk-v1"
SIZE = 100_000


def page(name):
    return random.Random(name).randbytes(SIZE)


def file_of(folder, data):
    return folder / "v1" / "blobs" / digest_of(data).hex()


@pytest.fixture
def opened(stores, tmp_path):
    """Closes the shard before, if there is one."""
    servers = []

    def open_shard(memory=1 << 30, disk=1 << 30):
        for server in servers:
            server.close()
        servers.append(stores.server(memory, disk=DiskConfig(tmp_path, disk)))
        return stores.client(servers[-1])

    return open_shard


def test_a_folder_of_format_1_still_opens(opened, tmp_path):
    shutil.copytree(SAMPLE, tmp_path, dirs_exist_ok=True)
    store = opened()
    assert set(store.find([ANCHOR])) == {
        Found("chat/1", ANCHOR, digest_of(b"chat/1"), 2, 17),
        Found("chat/2", ANCHOR, digest_of(b"chat/2"), 2, 18),
    }
    assert store.manifest("chat/2") == b"chat/2"
    assert read(store, "chat/2", [b"shared", b"second"]) == [b"shared", b"second"]


def test_what_memory_evicts_is_served_and_lent_from_disk(opened):
    store = opened(memory=SIZE + 10)
    for count, key in enumerate("abc", 1):
        keep(store, key, [page(key)])
        eventually(lambda count=count: store.status().disk_entries == count)
    assert (kept(store), store.status().cache_bytes, store.status().evictions) == (set("abc"), SIZE + 1, 0)
    assert (store.manifest("a"), read(store, "a", [page("a")])) == (b"a", [page("a")])
    store.reserve("d", SIZE, 60)
    assert store.hold("d", [digest_of(page("b"))]) == []
    store.drop("b")
    assert read(store, "d", [page("b")]) == [page("b")]


def test_a_restart_keeps_what_a_smaller_budget_has_room_for(opened, tmp_path):
    store = opened()
    for key, seconds_saved in (("a", 3), ("b", 1), ("c", 2), ("dropped", 9)):
        keep(store, key, [page(key)], seconds_saved)
    store.drop("dropped")
    (stranger := tmp_path / "v1" / "blobs" / "notes.txt").write_text("not ours")
    assert kept(opened()) == set("abc")
    assert kept(opened(disk=3 * SIZE)) == set("ac")
    eventually(lambda: not file_of(tmp_path, page("b")).exists())
    assert stranger.exists()


@pytest.mark.parametrize("damage", ["changed blob", "short blob", "lost blob", "changed record"])
def test_damage_costs_only_the_entries_that_it_touches(opened, tmp_path, damage):
    store = opened()
    keep(store, "hurt", [page("shared"), page("own")])
    keep(store, "sound", [page("shared")])
    eventually(lambda: store.status().disk_entries == 2)
    path = file_of(tmp_path, page("own"))
    if "record" in damage:
        (path,) = (path for path in tmp_path.glob("v1/entries/*") if b"hurt" in path.read_bytes())
    path.write_bytes(path.read_bytes()[:-1] + (b"" if "short" in damage else b"!"))
    if "lost" in damage:
        path.unlink()

    store = opened()
    with pytest.raises(MissingError):
        read(store, "hurt", [page("own")])
    assert (kept(store), store.status().disk_errors) == ({"sound"}, 1)
    assert read(store, "sound", [page("shared")]) == [page("shared")]
    keep(store, "hurt", [page("own")])
    assert read(opened(), "hurt", [page("own")]) == [page("own")]


def test_a_folder_serves_one_shard(stores, opened, tmp_path):
    opened()
    with pytest.raises(StoreError, match="another shard is using the folder"):
        stores.server(disk=DiskConfig(tmp_path, 1))
    with pytest.raises(StoreError, match="cannot use the folder"):
        stores.server(disk=DiskConfig(tmp_path / "lock" / "below", 1))


def test_a_kill_in_mid_write_loses_only_what_was_being_written(stores, tmp_path):
    shard = stores.process(f"--disk={tmp_path}", "--disk-size=1GiB")
    keep(store := stores.client(shard), "whole", [page("whole")])
    eventually(lambda: store.status().disk_entries)

    # A pipe in a file's place holds the writer in mid-write, since nobody reads all of it.
    stuck = random.Random(0).randbytes(4 << 20)
    os.mkfifo(path := file_of(tmp_path, stuck))
    keep(store, "torn", [page("whole"), page("torn"), stuck])
    with path.open("rb") as pipe:
        written = pipe.read(1000)
        keep(store, "meanwhile", [page("meanwhile")])  # Requests do not wait for the disk.
        shard.stop()
    path.unlink()
    path.write_bytes(written)

    shard.start()
    eventually(lambda: kept(store) == {"whole"})
    assert read(store, "whole", [page("whole")]) == [page("whole")]
    eventually(lambda: len(list(tmp_path.glob("v1/*/*"))) == 3)

    keep(store, "torn", [stuck])
    assert shard.stop(signal.SIGTERM) == 0
    shard.start()
    assert read(stores.client(shard), "torn", [stuck]) == [stuck]


@pytest.mark.slow
def test_kills_at_any_moment_leave_only_whole_entries(stores, tmp_path):
    shard, chance = stores.process(f"--disk={tmp_path}", "--disk-size=20MB"), random.Random(0)

    def pages(key):
        return [page("shared"), *(page(f"{key} {number}") for number in range(20))]

    for life in range(8):
        store = stores.client(shard)
        for number in range(chance.randint(2, 12)):
            keep(store, key := f"{life}/{number}", pages(key))
        shard.stop()
        shard.start()
        store = stores.client(shard)
        for key in kept(store):
            assert (store.manifest(key), read(store, key, pages(key))) == (key.encode(), pages(key))
    assert kept(store)


def test_a_full_disk_keeps_the_newest(stores, tmp_path):
    wrapper = unshared(f"mount -t tmpfs -o size=400k none {shlex.quote(str(tmp_path))}")
    shard = stores.process(f"--disk={tmp_path}", "--disk-size=1GiB", wrapper=wrapper)
    store, inside = stores.client(shard), Path(f"/proc/{shard.process.pid}/root{tmp_path}")
    for key in "abcdefgh":
        keep(store, key, [page(key)])
        eventually(lambda key=key: file_of(inside, key.encode()).exists() and file_of(inside, page(key)).exists())
    keep(store, "large", [bytes(1 << 20)])
    keep(store, "z", [page("z")])
    eventually(lambda: file_of(inside, b"z").exists() and store.status().disk_entries)

    assert kept(store) == {*"abcdefgh", "large", "z"} and store.status().disk_errors
    assert shard.stop(signal.SIGTERM) == 0
    assert shard.log.count("No space left on device") == 1


def test_many_conversations_at_once_stay_within_both_budgets(stores, tmp_path):
    server = stores.server(30 * SIZE, disk=DiskConfig(tmp_path, 12 * SIZE))

    def converse(family):
        store, chance, whole = stores.client(server, shared_memory=family % 2), random.Random(family), 0
        for turn in range(20):
            key, contents = f"{family}/{turn}", dict(blob(page(name)) for name in chance.sample(range(60), 4))
            store.reserve(key, 5 * SIZE, 600)
            store.put(key, [(digest, contents[digest]) for digest in store.hold(key, list(contents))])
            assert read(store, key, contents.values()) == list(contents.values())
            store.keep(key, Prefix(ANCHOR, digest_of(key.encode()), turn), key.encode(), chance.random())
            with suppress(MissingError):  # It may have been evicted already.
                whole += read(store, key, contents.values()) == list(contents.values())
            status = store.status()
            assert status.reserved_bytes + status.cache_bytes <= 30 * SIZE and status.disk_bytes <= 12 * SIZE
        return whole

    with ThreadPoolExecutor(4) as pool:
        assert sum(pool.map(converse, range(4)))
    store = stores.client(server)
    assert store.status().evictions and not store.status().disk_errors
    for key in kept(store):
        store.drop(key)
    eventually(lambda: not list(tmp_path.glob("v1/*/*")))
    assert (store.status().cache_bytes, store.status().disk_bytes, store.status().blobs) == (0, 0, 0)
