"""Shared memory between processes of one host."""

import gc
import json
import os
import socket
import subprocess
import sys
from contextlib import closing, suppress
from pathlib import Path

import pytest

from baton_store.client.local import MAX_VIEWS
from baton_store.sharing import MIN_SHARED_BYTES, Message, Pipe, SharedBlob, Verb
from baton_store.snapshot.codec import digest_of
from tests.support.programs import eventually
from tests.support.stores import publish, read, unshared

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux has memfd")

PAGES = [number.to_bytes(2) * (MIN_SHARED_BYTES // 2) for number in range(3 * MAX_VIEWS)]


def segments(pid="self"):
    found = 0
    for path in Path(f"/proc/{pid}/fd").iterdir():
        with suppress(FileNotFoundError):
            found += "baton-blob" in os.readlink(path)
    return found


def is_shared(store):
    publish(store, "trial", PAGES[:1])
    (data,) = store.get("trial", [digest_of(PAGES[0])])
    store.release("trial")
    assert data == PAGES[0]
    return isinstance(data, memoryview)


@pytest.mark.parametrize("at_shard", [False, True])
@pytest.mark.parametrize("at_client", [False, True])
def test_either_end_can_force_grpc(stores, at_shard, at_client):
    store = stores.client(stores.server(shared_memory=at_shard), shared_memory=at_client)
    assert is_shared(store) == (at_shard and at_client)


def test_what_came_one_way_leaves_the_other(stores):
    server = stores.server()
    near, far = stores.client(server), stores.client(server, shared_memory=False)
    publish(near, "a", PAGES[:2])
    publish(far, "b", PAGES[2:4])
    assert read(far, "a", PAGES[:2]) + read(near, "b", PAGES[2:4]) == PAGES[:4]


def test_views_outlive_a_killed_shard_and_nothing_outlives_them(stores):
    gc.collect()
    before, shard = segments(), stores.process()
    publish(store := stores.client(shard), "key", PAGES)
    assert segments(shard.process.pid) == len(PAGES)
    views = list(store.get("key", [digest_of(page) for page in PAGES]))
    assert segments() == before + MAX_VIEWS and views[0].readonly
    store.release("key")
    eventually(lambda: not segments(shard.process.pid))

    publish(store, "key", PAGES)
    assert "/dev/shm" not in Path(f"/proc/{shard.process.pid}/maps").read_text()
    name = store._links[shard.address]._offer.socket
    assert name in Path("/proc/net/unix").read_text()
    shard.stop()
    assert views == PAGES and name not in Path("/proc/net/unix").read_text()
    del views
    assert segments() == before

    shard.start()
    eventually(lambda: not store._links[shard.address].failure)
    eventually(lambda: is_shared(store))


def test_a_shard_that_is_short_of_descriptors_copies(stores):
    shard = stores.process(wrapper=["sh", "-c", 'ulimit -n 128 && exec "$@"', "sh"])
    publish(store := stores.client(shard), "key", PAGES)
    assert (read(store, "key", PAGES), segments(shard.process.pid)) == (PAGES, 64)


def test_a_shard_in_another_container_is_reached_through_grpc(stores):
    assert not is_shared(stores.client(stores.process(wrapper=unshared("true"))))


def test_a_tiny_dev_shm_does_not_matter():
    benchmark = [sys.executable, "-m", "benchmarks.store", "--blobs=4", "--repeats=1"]
    command = [*unshared("mount -t tmpfs -o size=4k none /dev/shm"), *benchmark]
    lines = subprocess.run(command, check=True, stdout=subprocess.PIPE, cwd=Path(__file__).parents[2]).stdout
    assert [json.loads(line)["path"] for line in lines.splitlines()] == ["grpc", "shared_memory"]


def knock(store, greeting=None):
    (link,) = store._links.values()
    connection = socket.socket(socket.AF_UNIX)
    connection.connect("\0" + link._offer.socket)
    pipe = Pipe(connection, print)
    pipe.send(Message(Verb.GREET, greeting or link._offer.client_greeting, b"key"))
    return closing(pipe)


def test_the_socket_refuses_a_caller_who_has_not_shown_the_key(stores):
    publish(store := stores.client(stores.server(key="secret"), key="secret"), "key", PAGES[:1])
    with knock(store, bytes(32)) as pipe, pytest.raises(ConnectionError):
        pipe.receive()


def test_memory_that_could_still_change_is_refused(stores):
    publish(store := stores.client(stores.server()), "key", PAGES[:1])
    with knock(store) as pipe:
        assert pipe.receive().verb == Verb.GREET
        unsealed = SharedBlob(os.memfd_create("unsealed"))
        pipe.send(Message(Verb.PUT, digest_of(b""), unsealed))
        with pytest.raises(ConnectionError):
            pipe.receive()
    assert store.status().blobs == 2
