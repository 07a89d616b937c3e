import pytest
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, rule

from baton_store.errors import MissingError, SnapshotError, StoreError, StoreFullError
from baton_store.server.blobs import Blobs
from baton_store.snapshot.codec import digest_of
from tests.support.programs import eventually


def blob(data):
    return digest_of(data), data


def test_blobs_come_back_in_the_order_asked(store):
    contents = [bytes(20 << 20), b"", b"x"]
    store.reserve("key", 21 << 20, 60)
    store.put("key", map(blob, contents))
    store.publish("key", b"manifest")
    assert list(store.get([digest_of(data) for data in reversed(contents)])) == contents[::-1]
    assert store.manifest("key") == b"manifest"

    store.release("key")
    with pytest.raises(MissingError, match="no snapshot"):
        store.manifest("key")
    with pytest.raises(MissingError, match="no blob"):
        list(store.get([digest_of(b"x")]))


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
    assert (store.status().reserved_bytes, store.status().blobs) == (4, 0)


def test_a_lease_that_nobody_renews_is_swept(store):
    store.reserve("key", 100, 60)
    store.publish("key", b"manifest")
    store.reserve("key", 100, 0.01)
    eventually(lambda: not store.status().leases)
    assert (store.status().reserved_bytes, store.status().blobs) == (0, 0)
    with pytest.raises(MissingError):
        store.manifest("key")


class LeasesAgainstAModel(RuleBasedStateMachine):
    BUDGET = 20
    keys = st.sampled_from("abcd")

    def __init__(self):
        super().__init__()
        self.now, self.leases = 0, {}  # key: (size, expiry, contents)
        self.blobs = Blobs(self.BUDGET, lambda: self.now)

    @rule(key=keys, size=st.integers(0, 12), seconds=st.integers(1, 3))
    def reserve(self, key, size, seconds):
        if key not in self.leases and size + sum(lease[0] for lease in self.leases.values()) > self.BUDGET:
            with pytest.raises(StoreFullError):
                self.blobs.reserve(key, size, seconds)
            return
        self.blobs.reserve(key, size, seconds)
        size, _, contents = self.leases.get(key, (size, 0, set()))
        self.leases[key] = size, self.now + seconds, contents

    @rule(key=keys, data=st.sampled_from([b"1", b"22", b"4444", b"7777777"]))
    def put(self, key, data):
        if key not in self.leases:
            with pytest.raises(MissingError):
                self.blobs.put(key, *blob(data))
        elif sum(map(len, self.leases[key][2] | {data})) > self.leases[key][0]:
            with pytest.raises(StoreFullError):
                self.blobs.put(key, *blob(data))
        else:
            self.blobs.put(key, *blob(data))
            self.leases[key][2].add(data)

    @rule(key=keys)
    def release(self, key):
        self.blobs.release(key)
        self.leases.pop(key, None)

    @rule()
    def tick(self):
        self.now += 1
        self.blobs.release_expired()
        self.leases = {key: lease for key, lease in self.leases.items() if lease[1] > self.now}

    @invariant()
    def holds_exactly_what_live_leases_hold(self):
        held, status = {data for lease in self.leases.values() for data in lease[2]}, self.blobs.status()
        assert all(self.blobs.get(digest_of(data)) == data for data in held)
        assert (status.blobs, status.reserved_bytes) == (len(held), sum(lease[0] for lease in self.leases.values()))


TestLeases = LeasesAgainstAModel.TestCase
