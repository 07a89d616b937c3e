"""A shard's gRPC methods: they check what they are given, and leave the rest to the shard."""

import math
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import grpc
from google.protobuf.empty_pb2 import Empty

from baton_protos.v1 import store_pb2_grpc
from baton_protos.v1.inference_pb2 import StoreStatus
from baton_protos.v1.store_pb2 import (
    Digests,
    Prefixes,
    PrefixQuery,
    Publication,
    Reservation,
    SharedMemoryOffer,
    StoreKey,
    Unwanted,
)
from baton_store.catalog import Catalog
from baton_store.errors import STATUS_CODES, RefusedError, SnapshotError, StoreError
from baton_store.limits import HASH_BYTES, MAX_ANCHORS, MAX_KEY_LENGTH, MAX_LEASE_SECONDS
from baton_store.server.shard import Shard
from baton_store.snapshot.codec import digest_of
from baton_store.wire import BLOB_SERVICE, reuse_freed_memory


class StoreService(store_pb2_grpc.StateStoreServicer):
    def __init__(self, shard: Shard, catalog: Catalog, address: str, offer: SharedMemoryOffer) -> None:
        self._shard = shard
        self._catalog = catalog
        self._address = address
        self._offer = offer

    def add_to(self, server: grpc.Server) -> None:
        store_pb2_grpc.add_StateStoreServicer_to_server(self, server)
        methods = {
            "Put": grpc.stream_unary_rpc_method_handler(self._put, response_serializer=Digests.SerializeToString),
            "Get": grpc.unary_stream_rpc_method_handler(self._get, request_deserializer=Digests.FromString),
        }
        server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(BLOB_SERVICE, methods)])

    def Reserve(self, request: Reservation, context: grpc.ServicerContext) -> Empty:
        with _as_status(context):
            if not 0 < len(request.key) <= MAX_KEY_LENGTH:
                raise RefusedError(f"key must have 1 to {MAX_KEY_LENGTH} characters")
            if not 0 < request.seconds <= MAX_LEASE_SECONDS:
                raise RefusedError(f"seconds must be above 0 and at most {MAX_LEASE_SECONDS}")
            self._shard.reserve(request.key, request.size_bytes, request.seconds)
        return Empty()

    def Release(self, request: StoreKey, context: grpc.ServicerContext) -> Empty:
        self._shard.release(request.key)
        return Empty()

    def Hold(self, request: Digests, context: grpc.ServicerContext) -> Digests:
        with _as_status(context):
            return Digests(digests=self._shard.hold(request.key, request.digests))

    def Publish(self, request: Publication, context: grpc.ServicerContext) -> Empty:
        manifest, keep = request.manifest, request.keep if request.HasField("keep") else None
        with _as_status(context):
            if digest_of(manifest) != request.manifest_digest:
                raise SnapshotError("the manifest's bytes do not match its digest")
            if keep is not None:
                _check_hashes([keep.anchor, keep.name, keep.replaces or keep.name])
                if not 0 <= keep.seconds_saved < math.inf:
                    raise RefusedError("seconds_saved must be finite and not negative")
            self._shard.publish(request.key, request.manifest_digest, manifest, keep)
        if keep is not None:
            self._catalog.settle()
        return Empty()

    def Lookup(self, request: StoreKey, context: grpc.ServicerContext) -> Publication:
        with _as_status(context):
            digest, manifest = self._shard.manifest(request.key)
        return Publication(manifest_digest=digest, manifest=manifest)

    def Find(self, request: PrefixQuery, context: grpc.ServicerContext) -> Prefixes:
        with _as_status(context):
            if len(request.anchors) > MAX_ANCHORS:
                raise RefusedError(f"a query must have at most {MAX_ANCHORS} anchors")
            _check_hashes(anchors := list(dict.fromkeys(request.anchors)))
        return self._catalog.find(anchors, request.peers)

    def Drop(self, request: Unwanted, context: grpc.ServicerContext) -> Empty:
        self._shard.drop(request.key, request.name)
        self._catalog.settle()
        return Empty()

    def Verify(self, request: Digests, context: grpc.ServicerContext) -> Empty:
        for digest in request.digests:
            self._shard.verify(digest)
        return Empty()

    def OfferSharedMemory(self, request: Empty, context: grpc.ServicerContext) -> SharedMemoryOffer:
        return self._offer

    def Describe(self, request: Empty, context: grpc.ServicerContext) -> StoreStatus:
        status = self._shard.status()
        status.address, status.catalog, status.catalog_away = self._address, self._catalog.name, self._catalog.away
        return status

    def _put(self, messages: Iterator[bytes], context: grpc.ServicerContext) -> Digests:
        reuse_freed_memory()
        key, received = StoreKey.FromString(next(messages, b"")).key, Digests()
        with _as_status(context):
            for data in messages:
                received.digests.append(digest := digest_of(data))
                self._shard.put(key, digest, data)
        return received

    def _get(self, request: Digests, context: grpc.ServicerContext) -> Iterator[bytes]:
        reuse_freed_memory()
        self._shard.use(request.key)
        with _as_status(context):
            for digest in request.digests:
                yield bytes(self._shard.get(digest))


def _check_hashes(hashes: Iterable[bytes]) -> None:
    if any(len(each) != HASH_BYTES for each in hashes):
        raise RefusedError(f"anchors and names must have {HASH_BYTES} bytes")


@contextmanager
def _as_status(context: grpc.ServicerContext) -> Iterator[None]:
    try:
        yield
    except StoreError as error:
        context.abort(STATUS_CODES[type(error)], str(error))
