"""One contract for both catalogs, and then what only Redis does."""

import subprocess
from contextlib import ExitStack, closing
from pathlib import Path

import pytest
import redis

from baton_protos.v1.store_pb2 import PrefixEntry
from baton_store.catalog import open_catalog
from baton_store.catalog import redis as redis_catalog
from baton_store.errors import StoreError
from baton_store.limits import MAX_ANCHORS
from baton_store.snapshot.codec import digest_of
from tests.support.programs import RedisServer, eventually, free_port, require
from tests.support.stores import ANCHOR, keep

SAMPLE = Path(__file__).parent.parent / "stored" / "redis-v1.bin"
OTHER = digest_of(b"other")


def entry(key, anchor=ANCHOR):
    return PrefixEntry(key=key, anchor=anchor, name=digest_of(key.encode()), tokens=70, size_bytes=1 << 33)


def keys(reply):
    return sorted(found.key for found in reply.entries)


@pytest.fixture
def started():
    with ExitStack() as stack:

        def start(url, address):
            catalog = stack.enter_context(closing(open_catalog(url)))
            catalog.start(address)
            return catalog

        yield start


@pytest.fixture(params=["memory", "redis", "redis, from a peer"])
def view(request, started):
    """A catalog, and a way to ask for its entries."""
    url = None if request.param == "memory" else request.getfixturevalue("redis_server").url
    catalog = started(url, "a:1")
    if "peer" not in request.param:
        return catalog, lambda anchors: catalog.find(anchors, [])
    peer = started(url, "b:1")
    return catalog, lambda anchors: peer.find(anchors, ["a:1"])


@pytest.mark.parametrize("key", ["plain", "* ? [a]\r\nFLUSHALL", "ключ"])
def test_add_find_remove(view, key):
    catalog, find = view
    for each in (entry("0"), entry(key, OTHER), entry("1")):
        catalog.add(each)
    eventually(lambda: keys(find([ANCHOR])) == ["0", "1"])
    assert list(find([bytes(32), OTHER]).entries) == [entry(key, OTHER)]

    for each in (entry(key, OTHER), entry(key, OTHER), entry("0")):
        catalog.remove(each)
    eventually(lambda: keys(find([ANCHOR, OTHER])) == ["1"])


def test_the_most_anchors_in_one_query(view):
    catalog, find = view
    anchors = [digest_of(str(number).encode()) for number in range(MAX_ANCHORS)]
    for anchor in anchors[::2]:
        catalog.add(entry(anchor.hex(), anchor))
    eventually(lambda: keys(find(anchors)) == sorted(anchor.hex() for anchor in anchors[::2]))


def test_it_does_not_answer_for_a_shard_that_it_does_not_know(view):
    assert not view[0].find([ANCHOR], ["unknown:1"]).peers


def test_values_of_version_1_still_open(redis_server, started):
    fields = {"stamp": "any", ANCHOR: SAMPLE.read_bytes()}
    redis.Redis.from_url(redis_server.url).hset("baton:v1:prefixes:a:1", mapping=fields)
    reply = started(redis_server.url, "b:1").find([ANCHOR], ["a:1"])
    assert (list(reply.entries), reply.peers) == ([entry("chat/1"), entry("chat/2")], ["a:1"])


def test_a_garbled_value_leaves_shards_to_answer_for_themselves(redis_server, started):
    redis.Redis.from_url(redis_server.url).hset("baton:v1:prefixes:a:1", mapping={"stamp": "any", ANCHOR: b"\xff"})
    assert not started(redis_server.url, "b:1").find([ANCHOR], ["a:1"]).peers


@pytest.mark.parametrize("mishap", ["flush", "restart", "restart from an old dump"])
def test_a_shard_rebuilds_its_part(redis_server, started, mishap):
    catalog, peer = started(redis_server.url, "a:1"), started(redis_server.url, "b:1")
    admin = redis.Redis.from_url(redis_server.url)

    def seen():
        return keys(peer.find([ANCHOR, OTHER], ["a:1"]))

    catalog.add(entry("old"))
    eventually(lambda: seen() == ["old"])
    if "dump" in mishap:
        admin.save()
    catalog.remove(entry("old"))
    catalog.add(entry("new", OTHER))
    eventually(lambda: seen() == ["new"])

    if mishap == "flush":
        admin.flushall()
    else:
        redis_server.stop()
        eventually(lambda: catalog.away)
        assert keys(catalog.find([OTHER], ["b:1"])) == ["new"]
        redis_server.start()
    eventually(lambda: seen() == ["new"] and not catalog.away)


def test_a_dead_shards_part_expires(redis_server, started, monkeypatch):
    monkeypatch.setattr(redis_catalog, "EXPIRY_SECONDS", 2)
    catalog, peer = started(redis_server.url, "a:1"), started(redis_server.url, "b:1")
    eventually(lambda: peer.find([ANCHOR], ["a:1"]).peers)
    monkeypatch.setattr(catalog, "_write", lambda *_, **__: True)
    eventually(lambda: not redis.Redis.from_url(redis_server.url).exists("baton:v1:prefixes:a:1"))
    assert not peer.find([ANCHOR], ["a:1"]).peers


@pytest.mark.parametrize(
    "url",
    [
        "redis://:hunter2@127.0.0.1:{port}",
        "hunter2@127.0.0.1:{port}",
        "redis://:hunter2/x@127.0.0.1:{port}",
        "redis://:hunter2?x=y@127.0.0.1:{port}",
        "redis://:hunter2#x@127.0.0.1:{port}",
        "redis://:[hunter2]@127.0.0.1:{port}",
        "redis://127.0.0.1:{port}?hunter2=1",
        "unix:///nowhere/redis.sock?password=hunter2",
    ],
)
def test_a_bad_url_is_refused_without_its_password(url):
    with pytest.raises(StoreError) as refusal:
        open_catalog(url.format(port=free_port()))
    assert "hunter2" not in str(refusal.value)


def test_a_redis_that_quotes_the_password_is_not_quoted(tmp_path):
    with RedisServer(tmp_path, "--rename-command", "HELLO", "", "--rename-command", "AUTH", "") as server:
        with pytest.raises(StoreError, match="unknown command") as refusal:
            open_catalog(f"redis://:hunter2@127.0.0.1:{server.port}")
        assert "hunter2" not in str(refusal.value)


def test_redis_with_a_password_and_tls(tmp_path, stores, caplog):
    certificate, secret, port = tmp_path / "certificate.pem", tmp_path / "key.pem", free_port()
    command = [require("openssl", "`apt-get install openssl`"), "req", "-x509", "-newkey", "rsa:2048", "-nodes"]
    command += ["-subj", "/CN=test", "-addext", "subjectAltName=IP:127.0.0.1", "-keyout", secret, "-out", certificate]
    subprocess.run(command, check=True, capture_output=True)
    flags = ["--requirepass", "hunter2/#", "--tls-port", str(port), "--tls-auth-clients", "no"]
    with RedisServer(tmp_path, *flags, "--tls-cert-file", certificate, "--tls-key-file", secret):
        url = f"rediss://:hunter2%2F%23@127.0.0.1:{port}?ssl_ca_certs={certificate}"
        shard = stores.server(redis=url)
        keep(stores.client(shard), "key", [])
        with closing(open_catalog(url)) as peer:
            eventually(lambda: keys(peer.find([ANCHOR], [shard.address])) == ["key"])

        for wrong, complaint in ((url.replace("%23", ""), "password"), (url.partition("?")[0], "certificate verify")):
            with pytest.raises(StoreError, match=complaint) as refusal:
                open_catalog(wrong)
            store = stores.client(stores.server(redis=wrong))
            eventually(lambda store=store: store.status().catalog_away)
            assert complaint in caplog.text
            assert "hunter2" not in f"{refusal.value} {caplog.text} {store.status()}"
