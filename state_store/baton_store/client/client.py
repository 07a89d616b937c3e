"""A blocking client of all the store's shards, safe to share between threads. It checks every byte that it reads.

A key is FAMILY/REST. The family ranks the shards, the same way for every client. A lease goes to the first `replicas`
that answer, and whoever needs it later asks the shards in the same order.
"""

import threading
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from typing import Any

from google.protobuf.empty_pb2 import Empty
from google.protobuf.message import Message

from baton_protos.transport import MAX_INTERNAL_MESSAGE_BYTES
from baton_protos.v1.inference_pb2 import StoreStatus
from baton_protos.v1.store_pb2 import Digests, Keeping, Publication, Reservation, StoreKey, Unwanted
from baton_store.access import StoreAccess
from baton_store.client.finder import Finder
from baton_store.client.link import CALL_SECONDS, STALL_SECONDS, Data, Link, Upload
from baton_store.client.prefixes import Found, Prefix
from baton_store.errors import MissingError, RefusedError, SnapshotError, StoreError, UnreachableError
from baton_store.snapshot.codec import digest_of, flat

_SUMMED = (
    *("budget_bytes", "reserved_bytes", "leases", "blobs", "cache_entries", "cache_bytes", "evictions"),
    *("disk_budget_bytes", "disk_bytes", "disk_entries", "disk_errors"),
)


def rank_shards(addresses: Iterable[str], key: str) -> list[str]:
    """Rendezvous hashing: adding or removing a shard moves only the families that it ranks first for."""
    family = key.partition("/")[0]
    return sorted(addresses, key=lambda address: digest_of(f"{family}/{address}".encode()))


class _Outcomes:
    """What each of several shards made of one call."""

    def __init__(self) -> None:
        self.answers: dict[Link, Any] = {}
        self.errors: dict[Link, StoreError] = {}

    @contextmanager
    def of(self, link: Link) -> Iterator[None]:
        try:
            yield
        except StoreError as error:
            self.errors[link] = error

    def error(self) -> StoreError:
        """The one that says most: a shard that lacks something or is away may be just the wrong one to ask."""
        return min(self.errors.values(), key=lambda error: isinstance(error, MissingError | UnreachableError))

    def require_one(self) -> dict[Link, Any]:
        if not self.answers:
            raise self.error()
        return self.answers


class StoreClient:
    def __init__(self, access: StoreAccess, connections: int = 1) -> None:
        if not access.shards or access.replicas < 1:
            raise RefusedError("a store needs at least one shard and one replica")
        self._links = {address: Link(address, access, connections) for address in access.shards}
        self._replicas = access.replicas
        self._finder = Finder(list(self._links.values()))
        self._lock = threading.Lock()
        self._granted: dict[str, tuple[list[Link], float]] = {}  # This client's leases: where, and until when.

    def close(self) -> None:
        for link in self._links.values():
            link.close()

    def reserve(self, key: str, size_bytes: int, seconds: float) -> None:
        """Takes a lease, or renews it where this client took it. A larger size makes it grow."""
        request = Reservation(key=key, size_bytes=size_bytes, seconds=seconds)
        holders = self._granted_by(key)
        outcomes = _ask(holders, "Reserve", request)
        if all(isinstance(outcomes.errors.get(link), UnreachableError) for link in holders):
            outcomes = self._ask_in_order(key, "Reserve", request, passing=UnreachableError)
            holders = list(outcomes.answers)
        outcomes.require_one()
        with self._lock:
            now = time.monotonic()
            self._granted.pop(key, None)
            self._granted[key] = holders, now + seconds
            while self._granted and self._granted[oldest := next(iter(self._granted))][1] < now:
                del self._granted[oldest]

    def release(self, key: str) -> None:
        """Ends a lease. If it has become a cache entry, that stays."""
        holders = self._granted_by(key) or self._ranked(key)
        self._granted.pop(key, None)
        _ask(holders, "Release", StoreKey(key=key)).require_one()

    def hold(self, key: str, digests: Sequence[bytes]) -> list[bytes]:
        """Adds to a lease those of the blobs that its shards have already. Returns those that must still be put."""
        request = Digests(key=key, digests=digests)
        replies = self._ask_in_order(key, "Hold", request, seconds=STALL_SECONDS).require_one()
        missing = {digest for reply in replies.values() for digest in reply.digests}
        return [digest for digest in digests if digest in missing]

    def put(self, key: str, blobs: Iterable[tuple[bytes, Data]]) -> None:
        """Streams (digest, data) pairs into a lease. They are drawn in this thread, and each may then be reused."""
        outcomes, uploads = _Outcomes(), dict[Link, Upload]()
        with ExitStack() as stack:
            for link in self._holders(key):
                with outcomes.of(link):
                    uploads[link] = stack.enter_context(closing(link.upload(key)))

            def working() -> list[tuple[Link, Upload]]:
                if uploads.keys() <= outcomes.errors.keys():
                    raise outcomes.error()
                return [(link, upload) for link, upload in uploads.items() if link not in outcomes.errors]

            for digest, data in blobs:
                if len(data := flat(data)) > MAX_INTERNAL_MESSAGE_BYTES:
                    raise RefusedError(f"a blob may have at most {MAX_INTERNAL_MESSAGE_BYTES} bytes")
                for link, upload in working():
                    with outcomes.of(link), link.watched():
                        upload.send(digest, data)
            for link, upload in working():
                with outcomes.of(link), link.watched(even_if_down=True):
                    upload.finish()
            working()

    def get(self, key: str, digests: Sequence[bytes]) -> Iterator[Data]:
        """Any blobs that have been put, published or not. What it yields is read-only, and stays valid."""
        links, done, outcomes = self._ranked(key), 0, _Outcomes()
        while done < len(digests):
            if (link := next((link for link in links if link not in outcomes.errors), None)) is None:
                raise outcomes.error()
            with outcomes.of(link), closing(link.download(key, digests[done:])) as contents:
                for digest in digests[done:]:
                    data = _checked(link, digest, next(contents, b""))
                    outcomes.errors.clear()  # A shard that lacked one blob may have the next.
                    done += 1
                    yield data

    def publish(self, key: str, manifest: bytes) -> None:
        """Makes a snapshot visible, in place of the key's last one. Its blobs go first."""
        self._publish(key, manifest, None)

    def keep(self, key: str, prefix: Prefix, manifest: bytes, seconds_saved: float, replaces: bytes = b"") -> None:
        """Publishes, and ends the lease by making it a cache entry. The entry named `replaces` is dropped."""
        keeping = Keeping(
            anchor=prefix.anchor, name=prefix.name, tokens=prefix.tokens, seconds_saved=seconds_saved, replaces=replaces
        )
        keepers = self._publish(key, manifest, keeping)
        self._granted.pop(key, None)
        if replaces:
            _ask([link for link in self._links.values() if link not in keepers], "Drop", Unwanted(name=replaces))

    def manifest(self, key: str) -> bytes:
        outcomes = _Outcomes()
        for link in self._ranked(key):
            with outcomes.of(link):
                reply = link.call("Lookup", StoreKey(key=key))
                return bytes(_checked(link, reply.manifest_digest, reply.manifest))
        raise outcomes.error()

    def find(self, anchors: Sequence[bytes]) -> list[Found]:
        """The cache entries under any of the anchors, on the shards that answer at once."""
        return self._finder.find(anchors)

    def drop(self, key: str) -> None:
        """Removes a cache entry."""
        _ask(self._ranked(key), "Drop", Unwanted(key=key)).require_one()

    def status(self, timeout: float = CALL_SECONDS) -> StoreStatus:
        """The sums, with each shard's own figures in `shards`. Raises StoreError only if no shard answers."""
        outcomes = _ask(self._links.values(), "Describe", Empty(), timeout)
        answers = outcomes.require_one().values()
        total = StoreStatus(
            address=",".join(self._links),
            catalog=",".join(sorted({answer.catalog for answer in answers})),
            catalog_away=any(answer.catalog_away for answer in answers),
        )
        for name in _SUMMED:
            setattr(total, name, sum(getattr(answer, name) for answer in answers))
        for address, link in self._links.items():
            total.shards.append(outcomes.answers.get(link) or StoreStatus(error=str(outcomes.errors[link])))
            total.shards[-1].address = address
        return total

    def _ranked(self, key: str) -> list[Link]:
        return [self._links[address] for address in rank_shards(self._links, key)]

    def _granted_by(self, key: str) -> list[Link]:
        holders, expiry = self._granted.get(key, ([], 0.0))
        return holders if expiry > time.monotonic() else []

    def _holders(self, key: str) -> list[Link]:
        if len(self._links) <= self._replicas:
            return self._ranked(key)
        return self._granted_by(key) or list(self._ask_in_order(key, "Hold", Digests(key=key)).require_one())

    def _publish(self, key: str, manifest: bytes, keeping: Keeping | None) -> list[Link]:
        request = Publication(key=key, manifest_digest=digest_of(manifest), manifest=manifest, keep=keeping)
        return list(self._ask_in_order(key, "Publish", request).require_one())

    def _ask_in_order(
        self,
        key: str,
        method: str,
        request: Message,
        passing: type[StoreError] | tuple[type[StoreError], ...] = (UnreachableError, MissingError),
        seconds: float = CALL_SECONDS,
    ) -> _Outcomes:
        """Asks `replicas` shards, and one more for each that fails with a `passing` error."""
        links, outcomes, wanted = self._ranked(key), _Outcomes(), self._replicas
        while wanted and links:
            latest, links = _ask(links[:wanted], method, request, seconds), links[wanted:]
            outcomes.answers |= latest.answers
            outcomes.errors |= latest.errors
            wanted = sum(isinstance(error, passing) for error in latest.errors.values())
        return outcomes


def _ask(links: Iterable[Link], method: str, request: Message, seconds: float = CALL_SECONDS) -> _Outcomes:
    """Asks them all at once."""
    outcomes, calls = _Outcomes(), {}
    for link in links:
        with outcomes.of(link):
            calls[link] = link.start(method, request, seconds)
    for link, answer in calls.items():
        with outcomes.of(link):
            outcomes.answers[link] = answer()
    return outcomes


def _checked(link: Link, digest: bytes, data: Data) -> Data:
    if digest_of(data) == digest:
        return data
    with suppress(StoreError):
        link.call("Verify", Digests(digests=[digest]))
    raise SnapshotError(f"blob {digest[:32].hex()} is damaged")
