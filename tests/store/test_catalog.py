"""One contract for both catalogs."""

import pytest
import redis

from baton_protos.v1.snapshot_pb2 import CatalogEntry
from baton_store.catalog import open_catalog
from baton_store.errors import StoreError
from tests.support.programs import eventually, free_port

ENTRY = CatalogEntry(address="127.0.0.1:1", manifest_digest=bytes(range(32)))


@pytest.fixture(params=["memory", "redis"])
def catalog(request):
    return open_catalog(request.getfixturevalue("redis_server").url if request.param == "redis" else None)


@pytest.mark.parametrize("key", ["plain", "* ? [a]\r\nFLUSHALL", "ключ"])
def test_publish_replace_withdraw(catalog, key):
    catalog.publish("other", ENTRY, 60)
    assert catalog.lookup(key) is None
    catalog.publish(key, CatalogEntry(address="old"), 60)
    catalog.publish(key, ENTRY, 60)
    assert catalog.lookup(key) == ENTRY
    catalog.withdraw(key)
    catalog.withdraw(key)
    assert (catalog.lookup(key), catalog.lookup("other")) == (None, ENTRY)


def test_entries_expire_and_stay_expired(catalog):
    catalog.publish("key", ENTRY, 60)
    catalog.renew("key", 0.01)
    eventually(lambda: catalog.lookup("key") is None)
    catalog.renew("key", 60)
    assert catalog.lookup("key") is None


def test_redis_keys_of_version_1_still_open(redis_server):
    redis.Redis.from_url(redis_server.url).set("baton:v1:snapshot:key", b"\n\x0b127.0.0.1:1\x12 " + bytes(range(32)))
    assert open_catalog(redis_server.url).lookup("key") == ENTRY


def test_redis_may_restart(redis_server):
    catalog = open_catalog(redis_server.url)
    redis_server.stop()
    with pytest.raises(StoreError, match="cannot use Redis"):
        catalog.lookup("key")
    redis_server.start()
    catalog.publish("key", ENTRY, 60)
    assert catalog.lookup("key") == ENTRY


@pytest.mark.parametrize("url", ["redis://:hunter2@127.0.0.1:{port}", "hunter2@127.0.0.1:{port}"])
def test_a_bad_url_is_refused_without_its_password(url):
    with pytest.raises(StoreError) as refusal:
        open_catalog(url.format(port=free_port()))
    assert "hunter2" not in str(refusal.value)
