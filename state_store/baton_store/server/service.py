"""The state store as a gRPC server."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import grpc
from google.protobuf.empty_pb2 import Empty

from baton_protos.transport import internal_server
from baton_protos.v1 import store_pb2_grpc
from baton_protos.v1.inference_pb2 import StoreStatus
from baton_protos.v1.snapshot_pb2 import CatalogEntry
from baton_protos.v1.store_pb2 import BlobData, Digests, Publication, PutBlob, Reservation, StoreKey
from baton_store.catalog import Catalog
from baton_store.errors import STATUS_CODES, MissingError, StoreError
from baton_store.server.blobs import Blobs

MAX_KEY_LENGTH = 256
MAX_LEASE_SECONDS = 24 * 3600
_THREADS = 64
_SWEEP_SECONDS = 0.5


class StoreServer(store_pb2_grpc.StateStoreServicer):
    """Serves from construction until `close`."""

    def __init__(self, budget_bytes: int, catalog: Catalog, host: str = "127.0.0.1") -> None:
        self._blobs = Blobs(budget_bytes)
        self._catalog = catalog
        self._closed = threading.Event()
        self._server, self.address = internal_server(host, _THREADS)
        store_pb2_grpc.add_StateStoreServicer_to_server(self, self._server)
        self._server.start()
        threading.Thread(target=self._sweep, name="lease sweeper", daemon=True).start()

    def close(self) -> None:
        self._closed.set()
        self._server.stop(grace=None).wait()

    def Reserve(self, request: Reservation, context: grpc.ServicerContext) -> Empty:
        if not 0 < len(request.key) <= MAX_KEY_LENGTH:
            context.abort(grpc.StatusCode.INVALID_ARGUMENT, f"key must have 1 to {MAX_KEY_LENGTH} characters")
        if not 0 < request.seconds <= MAX_LEASE_SECONDS:
            context.abort(grpc.StatusCode.INVALID_ARGUMENT, f"seconds must be above 0 and at most {MAX_LEASE_SECONDS}")
        with _as_status(context):
            if not self._blobs.reserve(request.key, request.size_bytes, request.seconds):
                with suppress(StoreError):  # The lease itself holds, with or without its entry.
                    self._catalog.renew(request.key, request.seconds)
        return Empty()

    def Release(self, request: StoreKey, context: grpc.ServicerContext) -> Empty:
        self._blobs.release(request.key)
        self._withdraw(request.key)
        return Empty()

    def Put(self, request_iterator: Iterator[PutBlob], context: grpc.ServicerContext) -> Empty:
        with _as_status(context):
            for blob in request_iterator:
                self._blobs.put(blob.key, blob.digest, blob.data)
        return Empty()

    def Get(self, request: Digests, context: grpc.ServicerContext) -> Iterator[BlobData]:
        with _as_status(context):
            for digest in request.digests:
                yield BlobData(data=self._blobs.get(digest))

    def Publish(self, request: Publication, context: grpc.ServicerContext) -> Empty:
        entry = CatalogEntry(address=self.address, manifest_digest=request.manifest_digest)
        with _as_status(context):
            self._catalog.publish(request.key, entry, self._blobs.seconds_left(request.key))
            try:
                self._blobs.seconds_left(request.key)
            except MissingError:  # Released meanwhile, so nobody else will withdraw the entry.
                self._withdraw(request.key)
                raise
        return Empty()

    def Lookup(self, request: StoreKey, context: grpc.ServicerContext) -> CatalogEntry:
        with _as_status(context):
            if (entry := self._catalog.lookup(request.key)) is None:
                raise MissingError(f"the catalog has no snapshot {request.key!r}")
            return entry

    def Describe(self, request: Empty, context: grpc.ServicerContext) -> StoreStatus:
        status = self._blobs.status()
        status.address, status.catalog = self.address, self._catalog.name
        return status

    def _sweep(self) -> None:
        while not self._closed.wait(_SWEEP_SECONDS):
            for key in self._blobs.release_expired():
                self._withdraw(key)

    def _withdraw(self, key: str) -> None:
        with suppress(StoreError):  # An entry that cannot be withdrawn expires by itself.
            self._catalog.withdraw(key)


@contextmanager
def _as_status(context: grpc.ServicerContext) -> Iterator[None]:
    try:
        yield
    except StoreError as error:
        context.abort(STATUS_CODES[type(error)], str(error))
