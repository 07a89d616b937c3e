import pytest

from baton_store.client import Found, Prefix
from baton_store.errors import MissingError, SnapshotError, StoreError, StoreFullError
from baton_store.snapshot.codec import digest_of
from tests.support.programs import eventually


def blob(data):
    return digest_of(data), data


def test_blobs_come_back_in_the_order_asked(store):
    contents = [bytes(20 << 20), b"", b"x"]
    store.reserve("key", 21 << 20, 60)
    store.put("key", map(blob, contents))
    store.publish("key", b"manifest")
    assert list(store.get("key", [digest_of(data) for data in reversed(contents)])) == contents[::-1]
    assert store.manifest("key") == b"manifest"

    store.release("key")
    with pytest.raises(MissingError, match="no snapshot"):
        store.manifest("key")
    with pytest.raises(MissingError, match="no blob"):
        list(store.get("key", [digest_of(b"x")]))


def test_refusals(store):
    store.reserve("key", 4, 60)
    with pytest.raises(StoreFullError, match="are free"):
        store.reserve("large", 1 << 40, 60)
    with pytest.raises(StoreFullError, match="larger than the 4 bytes"):
        store.put("key", [blob(b"12345")])
    with pytest.raises(SnapshotError, match="do not match"):
        store.put("key", [(digest_of(b"1"), b"2")])
    with pytest.raises(MissingError, match="has ended"):
        store.put("other", [blob(b"1")])
    for key, seconds in (("", 1), ("k" * 257, 1), ("key", float("nan")), ("key", 0)):
        with pytest.raises(StoreError, match="must"):
            store.reserve(key, 1, seconds)
    assert store.status().reserved_bytes == 4
    with pytest.raises(MissingError):
        list(store.get("key", [digest_of(b"1")]))


def test_a_lease_that_nobody_renews_is_swept(store):
    store.reserve("key", 100, 60)
    store.publish("key", b"manifest")
    store.reserve("key", 100, 0.01)
    eventually(lambda: not store.status().leases)
    assert (store.status().reserved_bytes, store.status().blobs) == (0, 0)
    with pytest.raises(MissingError):
        store.manifest("key")


def test_a_kept_snapshot_outlives_its_lease_and_lends_its_blobs(store):
    anchor, first, second = (digest_of(text) for text in (b"anchor", b"first", b"second"))
    store.reserve("chat/1", 100, 60)
    store.put("chat/1", [blob(b"page")])
    store.keep("chat/1", Prefix(anchor, first, 64), b"one", 1.0)
    store.release("chat/1")
    assert store.find([first, anchor]) == [Found("chat/1", anchor, first, 64, 7)]
    assert (store.status().leases, store.status().cache_bytes) == (0, 7)

    store.reserve("chat/2", 100, 60)
    assert store.hold("chat/2", [digest_of(b"more"), digest_of(b"page")]) == [digest_of(b"more")]
    assert (store.status().reserved_bytes, store.status().cache_bytes) == (100, 3)
    store.put("chat/2", [blob(b"more")])
    store.keep("chat/2", Prefix(anchor, second, 70), b"two", 1.0, replaces=first)
    assert [found.key for found in store.find([anchor])] == ["chat/2"]
    assert (store.manifest("chat/2"), *store.get("chat/2", [digest_of(b"page")])) == (b"two", b"page")

    store.drop("chat/2")
    assert (store.find([anchor]), store.status().cache_bytes) == ([], 0)
