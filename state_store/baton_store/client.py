"""A blocking client of the state store, safe to share between threads. It checks every byte that it reads."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager

import grpc
from google.protobuf.empty_pb2 import Empty

from baton_protos.transport import INTERNAL_OPTIONS
from baton_protos.v1.inference_pb2 import StoreStatus
from baton_protos.v1.store_pb2 import Digests, Publication, PutBlob, Reservation, StoreKey
from baton_protos.v1.store_pb2_grpc import StateStoreStub
from baton_store.access import StoreAccess
from baton_store.errors import STATUS_CODES, SnapshotError, StoreError
from baton_store.snapshot.codec import digest_of

_CALL_SECONDS = 10
_TRANSFER_SECONDS = 300
_ERRORS = {code: error for error, code in STATUS_CODES.items()}


class StoreClient:
    def __init__(self, access: StoreAccess, connections: int = 1) -> None:
        self._channels = [grpc.insecure_channel(access.shards[0], INTERNAL_OPTIONS) for _ in range(connections)]
        self._stubs = itertools.cycle([StateStoreStub(channel) for channel in self._channels])

    def close(self) -> None:
        for channel in self._channels:
            channel.close()

    def reserve(self, key: str, size_bytes: int, seconds: float) -> None:
        """Takes a lease, or renews it."""
        with self._call() as store:
            store.Reserve(Reservation(key=key, size_bytes=size_bytes, seconds=seconds), timeout=_CALL_SECONDS)

    def release(self, key: str) -> None:
        with self._call() as store:
            store.Release(StoreKey(key=key), timeout=_CALL_SECONDS)

    def put(self, key: str, blobs: Iterable[tuple[bytes, bytes]]) -> None:
        """Streams (digest, data) pairs into a lease, drawing each from `blobs` as the one before has gone."""
        with self._call() as store:
            store.Put((PutBlob(key=key, digest=digest, data=data) for digest, data in blobs), timeout=_TRANSFER_SECONDS)

    def get(self, digests: Sequence[bytes]) -> Iterator[bytes]:
        with self._call() as store:
            replies = store.Get(Digests(digests=digests), timeout=_TRANSFER_SECONDS)
            for digest in digests:
                data = reply.data if (reply := next(replies, None)) is not None else b""
                if digest_of(data) != digest:
                    raise SnapshotError(f"blob {digest[:32].hex()} is damaged")
                yield data

    def publish(self, key: str, manifest: bytes) -> None:
        """Makes a snapshot visible. Its blobs go first."""
        digest = digest_of(manifest)
        self.put(key, [(digest, manifest)])
        with self._call() as store:
            store.Publish(Publication(key=key, manifest_digest=digest), timeout=_CALL_SECONDS)

    def manifest(self, key: str) -> bytes:
        with self._call() as store:
            entry = store.Lookup(StoreKey(key=key), timeout=_CALL_SECONDS)
        (data,) = self.get([entry.manifest_digest])
        return data

    def status(self, timeout: float = _CALL_SECONDS) -> StoreStatus:
        with self._call() as store:
            return store.Describe(Empty(), timeout=timeout)

    @contextmanager
    def _call(self) -> Iterator[StateStoreStub]:
        try:
            yield next(self._stubs)
        except grpc.RpcError as error:
            raise _ERRORS.get(error.code(), StoreError)(error.details()) from None
