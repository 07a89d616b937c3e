"""One shard, through each of the two ways that blobs travel."""

import grpc
import numpy as np
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

from baton_store.client import Found, Prefix
from baton_store.errors import MissingError, RefusedError, SnapshotError, StoreError, StoreFullError
from baton_store.limits import MAX_ANCHORS, MAX_ENTRIES_PER_ANCHOR
from baton_store.snapshot.codec import digest_of
from tests.support.programs import eventually
from tests.support.stores import ANCHOR, blob, keep, kept, publish, read


@pytest.fixture(params=["grpc", "shared memory"])
def store(request, stores, store_server):
    return stores.client(store_server, shared_memory=request.param != "grpc")


def test_blobs_come_back_in_the_order_asked(store):
    contents = [bytes(20 << 20), b"", b"x", *(bytes([each]) * 70_000 for each in range(9))]
    publish(store, "key", contents)
    assert read(store, "key", contents[::-1]) == contents[::-1]
    assert store.manifest("key") == b"key"

    store.release("key")
    with pytest.raises(MissingError, match="no snapshot"):
        store.manifest("key")
    with pytest.raises(MissingError, match="no blob"):
        read(store, "key", [b"x"])


@pytest.mark.parametrize("step", [1, 2])
def test_a_buffer_may_be_reused_for_the_next_blob(store, step):
    rows = np.empty((200, 400), np.float32)[:, ::step]

    def blobs():
        for value in range(8):
            rows[:] = value
            yield blob(rows.data)

    store.reserve("key", 8 * rows.nbytes, 60)
    store.put("key", blobs())
    expected = [np.full_like(rows, value).tobytes() for value in range(8)]
    assert read(store, "key", expected) == expected


def test_blobs_are_served_before_publication_and_a_manifest_may_be_replaced(store):
    store.reserve("key", 10, 60)
    store.put("key", [blob(b"page")])
    assert read(store, "key", [b"page"]) == [b"page"]
    for manifest in (b"first", b"second", b"third"):
        store.publish("key", manifest)
        assert store.manifest("key") == manifest
    with pytest.raises(StoreFullError):
        store.publish("key", b"too large")
    assert store.manifest("key") == b"third"


def test_the_writers_own_failure_reaches_it(store):
    def blobs():
        yield blob(b"page")
        raise OSError("the device failed")

    store.reserve("key", 10, 60)
    with pytest.raises(OSError, match="the device failed"):
        store.put("key", blobs())
    store.publish("key", b"still")


def test_refusals(store):
    store.reserve("key", 4, 60)
    with pytest.raises(StoreFullError, match="are free"):
        store.reserve("large", 1 << 40, 60)
    with pytest.raises(StoreFullError, match="larger than the 4 bytes"):
        store.put("key", [blob(b"12345")] * 50)
    with pytest.raises(SnapshotError, match="do not match"):
        store.put("key", [(digest_of(b"1"), b"2")])
    with pytest.raises(MissingError, match="no blob"):
        read(store, "key", [b"1"])
    with pytest.raises(MissingError, match="has ended"):
        store.put("other", [blob(b"1")])
    with pytest.raises(RefusedError, match="a blob may have at most"):
        store.put("key", [(ANCHOR, bytes((256 << 20) + 1))])
    for key, seconds in (("", 1), ("k" * 257, 1), ("key", float("nan")), ("key", 0)):
        with pytest.raises(RefusedError, match="must"):
            store.reserve(key, 1, seconds)
    for name, seconds_saved in ((b"short", 1), (ANCHOR, -1), (ANCHOR, float("nan"))):
        with pytest.raises(RefusedError, match="must"):
            store.keep("key", Prefix(ANCHOR, name, 1), b"", seconds_saved)
    for anchors in ([b"stamp"], [ANCHOR] * (MAX_ANCHORS + 1)):
        with pytest.raises(RefusedError, match="must"):
            store.find(anchors)
    assert (store.status().reserved_bytes, store.status().cache_entries) == (4, 0)


def test_a_lease_that_nobody_renews_is_swept(store):
    publish(store, "key", [b"page"])
    store.reserve("key", 100, 0.01)
    eventually(lambda: not store.status().leases)
    assert (store.status().reserved_bytes, store.status().blobs) == (0, 0)
    with pytest.raises(MissingError):
        store.manifest("key")


def test_a_kept_snapshot_outlives_its_lease_and_lends_its_blobs(store):
    keep(store, "a/1", [b"page"])
    store.release("a/1")
    assert store.find([bytes(32), ANCHOR]) == [Found("a/1", ANCHOR, digest_of(b"a/1"), 1, 7)]
    assert (store.status().leases, store.status().cache_bytes) == (0, 7)

    store.reserve("a/2", 100, 60)
    assert store.hold("a/2", [digest_of(b"more"), digest_of(b"page")]) == [digest_of(b"more")]
    assert (store.status().reserved_bytes, store.status().cache_bytes) == (100, 3)
    store.keep("a/2", Prefix(ANCHOR, digest_of(b"a/2"), 70), b"two", 1.0, replaces=digest_of(b"a/1"))
    assert kept(store) == {"a/2"}
    assert (store.manifest("a/2"), read(store, "a/2", [b"page"])) == (b"two", [b"page"])

    store.drop("a/2")
    assert (kept(store), store.status().cache_bytes) == (set(), 0)


def test_a_blob_that_rots_in_memory_is_not_passed_on(store, store_server):
    keep(store, "a/1", [b"page"])
    publish(store, "a/2", [b"page"])
    store_server._shard._memory.blobs[digest_of(b"page")] = b"rage"
    with pytest.raises(SnapshotError, match="is damaged"):
        read(store, "a/1", [b"page"])
    assert (kept(store), store.hold("a/2", [digest_of(b"page")])) == (set(), [digest_of(b"page")])
    store.put("a/2", [blob(b"page")])
    assert read(store, "a/2", [b"page"]) == [b"page"]


def test_a_crowded_anchor_loses_its_longest_unused_entry(stores, store_server):
    store = stores.client(store_server)
    for number in range(MAX_ENTRIES_PER_ANCHOR):
        keep(store, str(number), [])
    store.manifest("0")
    keep(store, "last", [])
    assert kept(store) == {*map(str, range(MAX_ENTRIES_PER_ANCHOR)), "last"} - {"1"}


@pytest.mark.parametrize("given", [None, "wrong"])
def test_only_health_checks_pass_without_the_key(stores, given):
    server = stores.server(key="right")
    keep(owner := stores.client(server, key="right"), "key", [b"page"])
    for shared_memory in (False, True):
        store = stores.client(server, key=given, shared_memory=shared_memory)
        calls = [
            (store.status,),
            (store.reserve, "key", 1, 1),
            (store.put, "key", [blob(b"x")]),
            (store.manifest, "key"),
            (store.drop, "key"),
            (read, store, "key", [b"page"]),
        ]
        for call, *arguments in calls:
            with pytest.raises(StoreError, match="needs the cluster's key"):
                call(*arguments)
        assert not kept(store)
    assert kept(owner) == {"key"}
    with grpc.insecure_channel(server.address, [("grpc.enable_http_proxy", 0)]) as channel:
        reply = health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest())
    assert reply.status == health_pb2.HealthCheckResponse.SERVING
