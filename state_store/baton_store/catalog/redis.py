"""A catalog that shards share through Redis, so that one of them can answer for all.

Each shard mirrors its own entries into one hash, `baton:v1:prefixes:ADDRESS`, which expires unless the shard renews
it. A field is an anchor, and its value a serialised Prefixes. The field `stamp` changes with every write: a shard that
does not find its last stamp there knows that Redis was flushed, restarted or rolled back, and writes everything again.
"""

import logging
import secrets
import threading
from collections.abc import Sequence
from contextlib import suppress
from typing import Any
from urllib.parse import urlsplit

import redis
from google.protobuf.message import DecodeError
from redis.backoff import NoBackoff
from redis.retry import Retry

from baton_protos.v1.store_pb2 import PrefixEntry, Prefixes
from baton_store.catalog.memory import MemoryCatalog
from baton_store.errors import StoreError

logger = logging.getLogger("baton.store")

EXPIRY_SECONDS = 10
RENEW_SECONDS = 1.0
QUERY_SECONDS = 0.1  # A request is waiting, and the shards can be asked instead.
_MAX_QUERY_FIELDS = 8192  # Past this, asking the shards side by side is quicker than parsing Redis's answer.
_WRITE_SECONDS = 2
_SETTLE_SECONDS = 0.25
_PREFIX = "baton:v1:prefixes:"
_STAMP = b"stamp"
_FAILURES = (redis.RedisError, OSError, ValueError, DecodeError)


class RedisCatalog:
    name = "redis"

    def __init__(self, url: str, must_answer: bool) -> None:
        self.away = False
        self._own = MemoryCatalog()
        self._writes, self._queries = _connect(url, _WRITE_SECONDS, retries=1), _connect(url, QUERY_SECONDS, retries=0)
        self._changed = threading.Condition()
        self._outdated: set[bytes] = set()  # Anchors.
        self._changes = self._mirrored = 0  # How many there have been, and how many of them Redis has.
        self._stamp = b""
        self._slow = self._closed = False
        self._mirror: threading.Thread | None = None
        if must_answer:
            try:
                self._writes.ping()
            except _FAILURES as error:
                raise StoreError(f"cannot use Redis: {self._describe(error)}") from None

    def start(self, address: str) -> None:
        self._mirror = threading.Thread(target=self._keep_mirror, args=[_PREFIX + address], name="catalog", daemon=True)
        self._mirror.start()

    def add(self, entry: PrefixEntry) -> None:
        self._own.add(entry)
        self._note(entry.anchor)

    def remove(self, entry: PrefixEntry) -> None:
        self._own.remove(entry)
        self._note(entry.anchor)

    def settle(self) -> None:
        with self._changed:
            changes = self._changes
            self._changed.wait_for(lambda: self._mirrored >= changes or self.away, _SETTLE_SECONDS)

    def find(self, anchors: Sequence[bytes], peers: Sequence[str]) -> Prefixes:
        found = self._own.find(anchors)
        if 0 < len(peers) * len(anchors) <= _MAX_QUERY_FIELDS and not (self.away or self._slow):
            try:
                found.MergeFrom(self._query(anchors, peers))
            except _FAILURES:
                self._slow = True  # Until the next write succeeds.
        return found

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self._changed.notify_all()
        if self._mirror:
            self._mirror.join()
        self._writes.close()
        self._queries.close()

    def _describe(self, error: Exception) -> str:
        """Redis quotes the arguments of a command that it does not know, and those of HELLO include the password."""
        password = self._writes.connection_pool.connection_kwargs.get("password")
        return str(error).partition(", with args")[0].replace(password, "***") if password else str(error)

    def _query(self, anchors: Sequence[bytes], peers: Sequence[str]) -> Prefixes:
        pipeline, found = self._queries.pipeline(transaction=False), Prefixes()
        for peer in peers:
            pipeline.hmget(_PREFIX + peer, [_STAMP, *anchors])
        for peer, (stamp, *values) in zip(peers, pipeline.execute(), strict=True):
            if stamp:
                found.peers.append(peer)
                found.MergeFromString(b"".join(filter(None, values)))
        return found

    def _note(self, anchor: bytes) -> None:
        with self._changed:
            self._outdated.add(anchor)
            self._changes += 1
            self._changed.notify_all()

    def _keep_mirror(self, name: str) -> None:
        while not self._closed:
            with self._changed:
                outdated, self._outdated, changes = self._outdated, set(), self._changes
            failure = None
            try:
                if not (self._stamp and self._write(name, list(outdated), afresh=False)):
                    self._write(name, self._own.anchors(), afresh=True)
            except _FAILURES as error:
                failure, self._stamp = error, b""
            if failure and not self.away:
                logger.warning("cannot use Redis, so each shard answers for itself: %s", self._describe(failure))
            elif self.away and not failure:
                logger.warning("Redis is back, and has this shard's entries again")
            with self._changed:
                self.away, self._slow, self._mirrored = bool(failure), False, changes
                self._changed.notify_all()
                self._changed.wait_for(lambda: self._closed or (self._outdated and not self.away), RENEW_SECONDS)
        if not self.away:
            with suppress(*_FAILURES):  # It expires anyway.
                self._writes.delete(name)

    def _write(self, name: str, anchors: Sequence[bytes], afresh: bool) -> bool:
        """Returns whether Redis was as this shard had left it."""
        values = {anchor: self._own.find([anchor]).SerializeToString() for anchor in anchors}
        expected, self._stamp = self._stamp, secrets.token_bytes(16)
        transaction = self._writes.pipeline()
        transaction.hmget(name, [_STAMP])
        if afresh:
            transaction.delete(name)
        if emptied := [anchor for anchor, value in values.items() if not value]:
            transaction.hdel(name, *emptied)
        filled: dict[Any, bytes] = {anchor: value for anchor, value in values.items() if value}
        transaction.hset(name, mapping={_STAMP: self._stamp, **filled})
        transaction.expire(name, EXPIRY_SECONDS)
        return bool(transaction.execute()[0] == [expected])


def _connect(url: str, seconds: float, retries: int) -> redis.Redis:
    """A retry gets past a connection that a restart has closed."""
    try:
        parts = urlsplit(url)
        # A password's own / ? or # ends the authority early, and errors would then quote part of it as the host.
        if "@" in parts.path + parts.fragment or any("@" in each.partition("=")[0] for each in parts.query.split("&")):
            raise ValueError
        client = redis.Redis.from_url(
            url, socket_timeout=seconds, socket_connect_timeout=seconds, retry=Retry(NoBackoff(), retries)
        )
        client.connection_pool.connection_class(**client.connection_pool.connection_kwargs)  # Refuses unknown options.
    except (ValueError, TypeError, redis.RedisError):
        raise StoreError(
            "the Redis URL must look like redis://[[USER]:PASSWORD@]HOST[:PORT][/DB][?OPTION=VALUE], or rediss:// for"
            " TLS, with known options and any / ? # in the password percent-encoded"
        ) from None
    return client
