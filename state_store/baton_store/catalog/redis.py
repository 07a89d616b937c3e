"""A catalog in Redis. Each entry is a serialised CatalogEntry under `baton:v1:snapshot:KEY`, with an expiry."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import cast

import redis
from google.protobuf.message import DecodeError
from redis.backoff import NoBackoff
from redis.retry import Retry

from baton_protos.v1.snapshot_pb2 import CatalogEntry
from baton_store.errors import StoreError

_PREFIX = "baton:v1:snapshot:"
_TIMEOUT_SECONDS = 2


class RedisCatalog:
    name = "redis"

    def __init__(self, url: str) -> None:
        with _reported():
            self._redis = redis.Redis.from_url(
                url,
                socket_timeout=_TIMEOUT_SECONDS,
                socket_connect_timeout=_TIMEOUT_SECONDS,
                retry=Retry(NoBackoff(), 1),  # Once, for a connection that a restart has closed.
            )
            self._redis.ping()

    def publish(self, key: str, entry: CatalogEntry, seconds: float) -> None:
        with _reported():
            self._redis.set(_PREFIX + key, entry.SerializeToString(), px=math.ceil(seconds * 1000))

    def renew(self, key: str, seconds: float) -> None:
        with _reported():
            self._redis.pexpire(_PREFIX + key, math.ceil(seconds * 1000))

    def lookup(self, key: str) -> CatalogEntry | None:
        with _reported():
            data = cast(bytes | None, self._redis.get(_PREFIX + key))
            return None if data is None else CatalogEntry.FromString(data)

    def withdraw(self, key: str) -> None:
        with _reported():
            self._redis.delete(_PREFIX + key)


@contextmanager
def _reported() -> Iterator[None]:
    try:
        yield
    except (redis.RedisError, DecodeError, ValueError) as error:
        # Without the URL, which may hold a password.
        raise StoreError(f"cannot use Redis: {error}") from None
