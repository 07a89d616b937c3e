"""Several shards, some of which die, pause or come back."""

import itertools
import signal
from collections import Counter
from types import SimpleNamespace

import pytest
import redis

from baton_store.client import finder
from baton_store.client.client import rank_shards
from baton_store.client.link import Link
from baton_store.errors import MissingError, SnapshotError, StoreFullError, UnreachableError
from baton_store.snapshot.codec import digest_of
from tests.support.programs import eventually
from tests.support.stores import blob, keep, kept, publish, read

PAGES = [bytes([number]) * 100_000 for number in range(3)]


def family_of(*shards):
    """One that ranks them in this order."""
    addresses = [shard.address for shard in shards]
    return next(name for name in map(str, itertools.count()) if rank_shards(addresses, name) == addresses)


def figures(store, name):
    return [getattr(shard, name) for shard in store.status().shards]


def test_families_spread_evenly_and_move_only_to_a_new_shard():
    old = ["a:1", "b:1", "c:1"]
    moves = Counter((rank_shards(old, f"{n}/x")[0], rank_shards([*old, "d:1"], f"{n}/y/z")[0]) for n in range(3000))
    assert moves.keys() == {(before, after) for before in old for after in (before, "d:1")}
    assert all(abs(moves[each, each] - 750) < 100 and abs(moves[each, "d:1"] - 250) < 60 for each in old)


def test_the_ranking_stays_what_the_disks_were_filled_by():
    assert rank_shards(["a:1", "b:1", "c:1", "d:1"], "family/rest") == ["c:1", "b:1", "a:1", "d:1"]


def test_a_family_shares_its_blobs_on_its_replicas(stores):
    shards = [stores.server() for _ in range(3)]
    router, worker, family = stores.client(*shards, replicas=2), stores.client(*shards, replicas=2), family_of(*shards)
    keep(worker, f"{family}/1", PAGES[:2])
    router.reserve(key := f"{family}/2", 1 << 20, 60)
    assert worker.hold(key, [digest_of(page) for page in PAGES]) == [digest_of(PAGES[2])]
    worker.put(key, [blob(PAGES[2])])
    assert (figures(router, "cache_entries"), figures(router, "blobs")) == ([1, 1, 0], [3, 3, 0])
    assert [found.key for found in router.find([digest_of(b"anchor")])] == [f"{family}/1"]

    worker.release(key)
    router.drop(f"{family}/1")
    assert (router.status().leases, router.status().cache_bytes, router.status().budget_bytes) == (0, 0, 3 << 30)


def test_a_reader_takes_each_blob_from_a_replica_that_has_it_whole(stores):
    first, second = stores.server(), stores.server()
    store, key = stores.client(first, second, replicas=2), family_of(first, second)
    publish(store, key, PAGES)
    for shard, data in ((first, PAGES[0]), (second, PAGES[1]), (first, PAGES[2]), (first, key.encode())):
        shard._shard._memory.blobs[digest_of(data)] = b"!" * len(data)
    for _ in ("damaged", "missing"):
        assert (store.manifest(key), read(store, key, PAGES)) == (key.encode(), PAGES)

    second._shard._memory.blobs[digest_of(PAGES[0])] = PAGES[1]
    with pytest.raises(SnapshotError, match="is damaged"):
        read(store, key, PAGES)
    with pytest.raises(MissingError):
        read(store, key, PAGES)


def test_one_replica_with_room_is_enough(stores):
    small, large = stores.server(10), stores.server()
    publish(store := stores.client(small, large, replicas=2), key := family_of(small, large), PAGES)
    assert read(store, key, PAGES) == PAGES
    with pytest.raises(StoreFullError):
        stores.client(small, large).reserve(key, 11, 60)


@pytest.mark.parametrize("shared_memory", [False, True])
def test_a_replica_may_die_in_mid_write(stores, shared_memory):
    first, second = stores.server(), stores.server()
    store, key = stores.client(first, second, replicas=2, shared_memory=shared_memory), family_of(first, second)

    def blobs():
        yield blob(PAGES[0])
        first.close()
        yield from map(blob, PAGES[1:])

    store.reserve(key, 1 << 20, 60)
    store.put(key, blobs())
    store.publish(key, b"manifest")
    assert (store.manifest(key), read(store, key, PAGES)) == (b"manifest", PAGES)
    assert [bool(error) for error in figures(store, "error")] == [True, False]
    second.close()
    with pytest.raises(UnreachableError, match="does not answer"):
        store.status()


def test_a_lease_goes_past_a_dead_shard_and_stays_there(stores):
    first, second = stores.server(), stores.server()
    router, worker, key = stores.client(first, second), stores.client(first, second), family_of(first, second)
    keep(worker, key + "/early", PAGES)
    first.close()
    router.reserve(key, 1 << 20, 60)
    worker.put(key, map(blob, PAGES[:1]))

    stores.server(port=int(first.address.rpartition(":")[2]))
    eventually(lambda: not any(figures(router, "error") + figures(worker, "error")))
    router.reserve(key, 1 << 20, 60)
    worker.put(key, map(blob, PAGES[1:]))
    worker.publish(key, b"manifest")
    assert (router.manifest(key), read(router, key, PAGES)) == (b"manifest", PAGES)
    assert figures(router, "leases") == [0, 1]
    publish(worker, key + "/late", PAGES)
    assert figures(router, "leases") == [1, 1]


def test_an_entry_is_replaced_on_whichever_shard_has_it(stores):
    first, second = stores.server(), stores.server()
    keep(store := stores.client(first, second), old := family_of(first, second), [])
    keep(store, new := family_of(second, first), [], replaces=old)
    assert kept(store) == {new}


def test_a_paused_shard_is_waited_for_once(stores, monkeypatch):
    paused, other = stores.process(), stores.server()
    key = family_of(paused, other)
    clients = [stores.client(paused, other, replicas=2, shared_memory=shared) for shared in (False, True) * 2]
    for store in clients:
        keep(store, key, PAGES)
        store.reserve(key + "/new", 1 << 20, 600)
    paused.pause()
    for store in clients[:2]:
        assert read(store, key, PAGES) == PAGES
    for store in clients[2:]:
        store.put(key + "/new", map(blob, PAGES))
    monkeypatch.setattr(finder, "FIND_SECONDS", 0.3)
    newcomer = stores.client(paused, other, shared_memory=False)
    eventually(lambda: kept(newcomer) == {key})
    assert read(newcomer, key, PAGES) == PAGES

    for store in (*clients, newcomer):
        link = store._links[paused.address]
        with monkeypatch.context() as patch:
            # Any call but the probe's would fail the test.
            patch.setattr(link, "_stubs", [SimpleNamespace(Describe=link._stubs[0].Describe)])
            publish(store, key + "/later", PAGES)
            assert "does not answer" in store.status().shards[0].error
    paused.resume()
    eventually(lambda: not any(figures(newcomer, "error")))


def test_find_takes_one_call_with_redis_and_does_without_it(stores, redis_server, monkeypatch):
    shards = [stores.server(redis=redis_server.url) for _ in range(3)]
    store, keys = stores.client(*shards), {family_of(*shards[first:], *shards[:first]) for first in range(3)}
    for key in keys:
        keep(store, key, PAGES)
    calls, start = [], Link.start
    monkeypatch.setattr(Link, "start", lambda *arguments: calls.append(arguments) or start(*arguments))

    def calls_to_find_all():
        calls.clear()
        return kept(store) == keys and len(calls)

    eventually(lambda: calls_to_find_all() == 1)
    redis.Redis.from_url(redis_server.url).flushall()
    assert calls_to_find_all()
    eventually(lambda: calls_to_find_all() == 1)

    for how in (signal.SIGSTOP, signal.SIGKILL):
        redis_server.process.send_signal(how)
        eventually(lambda: calls_to_find_all() == 3 and store.status().catalog_away)
        publish(store, "hand-off", PAGES)
        assert (store.manifest("hand-off"), read(store, "hand-off", PAGES)) == (b"hand-off", PAGES)
    redis_server.stop()
    redis_server.start()
    eventually(lambda: calls_to_find_all() == 1)

    shards[0].close()
    eventually(lambda: kept(store) == keys - {family_of(*shards)})
