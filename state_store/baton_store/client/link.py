"""The way to one shard. Once the shard has failed to answer, calls fail at once, until a probe finds it back."""

import itertools
import queue
import threading
import weakref
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from typing import Any, Protocol

import grpc
from google.protobuf.empty_pb2 import Empty
from google.protobuf.message import Message

from baton_protos.transport import INTERNAL_OPTIONS, WATCHFUL_OPTIONS, credentials
from baton_protos.v1.store_pb2 import Digests, SharedMemoryOffer, StoreKey
from baton_protos.v1.store_pb2_grpc import StateStoreStub
from baton_store.access import StoreAccess
from baton_store.client.local import SILENCE_SECONDS, LocalTransfer
from baton_store.errors import STATUS_CODES, SnapshotError, StoreError, UnreachableError
from baton_store.sharing import place
from baton_store.wire import BLOB_SERVICE, reuse_freed_memory

CALL_SECONDS = 10  # A shard that is paused or cut off is noticed sooner, by pings.
_TRANSFER_SECONDS = 3600  # A stream may last as long as the prefill that feeds it.
STALL_SECONDS = 60  # For one blob, or for the disk.
_PROBE_SECONDS = 0.2
_PUT, _GET = f"/{BLOB_SERVICE}/Put", f"/{BLOB_SERVICE}/Get"
_ERRORS = {code: error for error, code in STATUS_CODES.items()} | {
    grpc.StatusCode.DEADLINE_EXCEEDED: UnreachableError,
    grpc.StatusCode.CANCELLED: UnreachableError,
}

Data = bytes | memoryview


class Upload(Protocol):
    def send(self, digest: bytes, data: Data) -> None:
        """The caller may change `data` once this returns."""

    def finish(self) -> None:
        """Waits until the shard has every blob."""

    def close(self) -> None: ...


class Link:
    def __init__(self, address: str, access: StoreAccess, connections: int) -> None:
        self.address = address
        self.failure: str | None = None  # Why the shard counts as down.
        self._metadata = credentials(access.key)
        options = INTERNAL_OPTIONS + WATCHFUL_OPTIONS
        self._channels = [grpc.insecure_channel(address, options) for _ in range(connections)]
        # All made now: making one on a channel that another thread is closing crashes the process.
        self._stubs = [StateStoreStub(channel) for channel in self._channels]
        self._turns = itertools.cycle(self._channels)
        self._lock = threading.Lock()
        self._closed = threading.Event()
        self._place = place() if access.shared_memory else ""
        self._offer: SharedMemoryOffer | None = None  # Until the shard has been asked.
        self._views = weakref.WeakSet[object]()

    def close(self) -> None:
        self._closed.set()
        for channel in self._channels:
            channel.close()

    def call(self, method: str, request: Message, seconds: float = CALL_SECONDS) -> Any:
        with self.watched():
            return getattr(self._stubs[0], method)(request, timeout=seconds, metadata=self._metadata)

    def start(self, method: str, request: Message, seconds: float = CALL_SECONDS) -> Callable[[], Any]:
        """Begins a call, and returns what waits for its answer. Missing a short deadline does not count as down."""
        with self.watched():
            future = getattr(self._stubs[0], method).future(request, timeout=seconds, metadata=self._metadata)

        def answer() -> Any:
            if seconds < CALL_SECONDS and future.code() is grpc.StatusCode.DEADLINE_EXCEEDED:
                raise UnreachableError(f"the shard {self.address} did not answer within {seconds:.2g} s")
            with self.watched(even_if_down=True):
                return future.result()

        return answer

    def upload(self, key: str) -> Upload:
        with self.watched():
            if local := self._local_transfer(key):
                return local
            reuse_freed_memory()
            put: Any = next(self._turns).stream_unary(_PUT, response_deserializer=Digests.FromString)
            return _GrpcUpload(key, lambda blobs: put.future(blobs, _TRANSFER_SECONDS, self._metadata))

    def download(self, key: str, digests: Sequence[bytes]) -> Generator[Data]:
        """The caller checks the bytes."""
        with self.watched():
            if local := self._local_transfer(key):
                with closing(local):
                    yield from local.download(digests)
                return
            reuse_freed_memory()
            get: Any = next(self._turns).unary_stream(_GET, request_serializer=Digests.SerializeToString)
            blobs = get(Digests(key=key, digests=digests), _TRANSFER_SECONDS, self._metadata)
            try:
                yield from blobs
            finally:
                blobs.cancel()

    @contextmanager
    def watched(self, even_if_down: bool = False) -> Iterator[None]:
        """Turns failures into StoreErrors, and notes those that mean that the shard is down."""
        if self._closed.is_set():
            raise StoreError("the store's client is closed")
        if (failure := self.failure) and not even_if_down:
            raise UnreachableError(failure)
        try:
            yield
        except grpc.RpcError as error:
            if (kind := _ERRORS.get(error.code(), StoreError)) is not UnreachableError:
                raise kind(error.details()) from None
            raise self._went_down(error.details()) from None
        except OSError as error:
            raise self._went_down(str(error)) from None
        except ValueError:  # How gRPC refuses a channel that another thread has just closed.
            if self._closed.is_set():
                raise StoreError("the store's client is closed") from None
            raise

    def _local_transfer(self, key: str) -> LocalTransfer | None:
        if not self._place:
            return None
        if (offer := self._offer) is None:
            offer = self._offer = self.call("OfferSharedMemory", Empty())
        if offer.place != self._place:
            return None
        try:
            return LocalTransfer(offer, key, self._views, self._check_silent_shard)
        except OSError:
            self._offer = None  # The shard may have restarted, with a new socket.
            return None

    def _check_silent_shard(self, silences: int) -> None:
        """Only gRPC's pings can tell a busy shard from a paused one."""
        if silences * SILENCE_SECONDS > STALL_SECONDS:
            raise TimeoutError(f"it moved no blob for {STALL_SECONDS} s")
        self.call("Describe", Empty())

    def _went_down(self, reason: str | None) -> UnreachableError:
        failure = f"the shard {self.address} does not answer: {reason}"
        with self._lock:
            if self.failure is None:
                self.failure = failure
                threading.Thread(target=self._probe, name="shard probe", daemon=True).start()
        return UnreachableError(failure)

    def _probe(self) -> None:
        while not self._closed.wait(_PROBE_SECONDS):
            with suppress(StoreError), self.watched(even_if_down=True):
                for stub in self._stubs:
                    stub.Describe(Empty(), timeout=CALL_SECONDS, metadata=self._metadata)
                self.failure = None
                return


class _GrpcUpload:
    def __init__(self, key: str, begin: Callable[[Iterator[bytes]], grpc.Future]) -> None:
        self._digests: list[bytes] = []
        self._messages: queue.SimpleQueue[bytes | None] = queue.SimpleQueue()
        self._messages.put(StoreKey(key=key).SerializeToString())
        self._room = threading.Semaphore(1)  # So only a few blobs wait here, however slow the link.
        self._call = begin(self._drain())
        self._call.add_done_callback(lambda _: self._room.release())

    def send(self, digest: bytes, data: Data) -> None:
        if not self._call.done() and not self._room.acquire(timeout=STALL_SECONDS):
            raise TimeoutError(f"it took no blob for {STALL_SECONDS} s")
        if self._call.done():
            self._call.result()
        self._digests.append(digest)
        self._messages.put(bytes(data))

    def finish(self) -> None:
        self._messages.put(None)
        try:
            received = self._call.result(STALL_SECONDS)
        except grpc.FutureTimeoutError:
            raise TimeoutError(f"it took no blob for {STALL_SECONDS} s") from None
        if received.digests != self._digests:
            raise SnapshotError("a blob's bytes do not match its digest")

    def close(self) -> None:
        self._call.cancel()
        self._messages.put(None)

    def _drain(self) -> Iterator[bytes]:
        while (message := self._messages.get()) is not None:
            self._room.release()
            yield message
