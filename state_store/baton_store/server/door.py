"""The shard's Unix socket, for clients on its own host.

Its name is abstract, so it leaves no file, and any local process can connect. So a client must first say a secret that
it got over gRPC, where the cluster's key is checked.
"""

import hmac
import resource
import secrets
import socket
import threading
import time
import weakref
from contextlib import closing, suppress

from baton_protos.v1.store_pb2 import SharedMemoryOffer
from baton_store.errors import STATUS_CODES, RefusedError, SnapshotError, StoreError
from baton_store.limits import HASH_BYTES, MAX_KEY_LENGTH
from baton_store.server.memory import Contents
from baton_store.server.shard import Shard
from baton_store.sharing import Message, Pipe, SharedBlob, Verb
from baton_store.snapshot.codec import digest_of

MAX_CONNECTIONS = 256
_GREETING_SECONDS = 5
_IDLE_SECONDS = 3600


class Door:
    def __init__(self, shard: Shard, place: str) -> None:
        self.offer = SharedMemoryOffer(
            socket=f"baton-store-{secrets.token_hex(16)}",
            place=place,
            client_greeting=secrets.token_bytes(HASH_BYTES),
            shard_greeting=secrets.token_bytes(HASH_BYTES),
        )
        self._shard = shard
        self._connections: set[socket.socket] = set()
        self._closed = False

        # Each shared blob takes a descriptor. Half stay free; past that, blobs are copied into private memory.
        _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
        with suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
        self._max_shared = resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 2
        self._shared = weakref.WeakSet[SharedBlob]()

        self._listener = socket.socket(socket.AF_UNIX)
        self._listener.bind("\0" + self.offer.socket)
        self._listener.listen(MAX_CONNECTIONS)
        self._acceptor = threading.Thread(target=self._accept, name="store door", daemon=True)
        self._acceptor.start()

    def close(self) -> None:
        self._closed = True
        self._listener.shutdown(socket.SHUT_RDWR)
        self._acceptor.join()
        self._listener.close()
        for connection in self._connections.copy():
            with suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)

    def _accept(self) -> None:
        while not self._closed:
            try:
                connection, _ = self._listener.accept()
            except OSError:  # Closed, or out of descriptors for now.
                time.sleep(0.01)
                continue
            if len(self._connections) >= MAX_CONNECTIONS:
                connection.close()  # The client uses gRPC instead.
                continue
            self._connections.add(connection)
            threading.Thread(target=self._serve, args=[connection], name="store guest", daemon=True).start()

    def _serve(self, connection: socket.socket) -> None:
        try:
            with suppress(OSError), closing(Pipe(connection, _give_up)) as pipe:
                connection.settimeout(_GREETING_SECONDS)
                greeting = pipe.receive(max_bytes=4 * MAX_KEY_LENGTH)
                if not hmac.compare_digest(greeting.digest, self.offer.client_greeting):
                    return
                pipe.send(Message(Verb.GREET, self.offer.shard_greeting))
                connection.settimeout(_IDLE_SECONDS)
                self._shard.use(key := bytes(greeting.payload).decode(errors="replace"))
                while True:
                    pipe.send(self._answer(key, pipe.receive()))
        finally:
            self._connections.discard(connection)

    def _answer(self, key: str, request: Message) -> Message:
        try:
            if request.verb == Verb.GET:
                contents = self._shard.get(request.digest)
                return Message(Verb.DONE, payload=contents if isinstance(contents, SharedBlob) else bytes(contents))
            if request.verb != Verb.PUT:
                raise RefusedError(f"{request.verb} is no request")
            self._shard.put(key, request.digest, self._checked(request))
            return Message(Verb.DONE)
        except StoreError as error:
            return Message(Verb.FAILED, payload=f"{STATUS_CODES[type(error)].name} {error}".encode())

    def _checked(self, request: Message) -> Contents:
        blob = request.payload
        if isinstance(blob, SharedBlob) and len(blob) and len(self._shared) < self._max_shared:
            self._shared.add(blob)
            digest = digest_of(blob.view())
        else:
            digest = digest_of(blob := bytes(blob))
        if digest != request.digest:
            raise SnapshotError("a blob's bytes do not match its digest")
        return blob


def _give_up(silences: int) -> None:
    raise TimeoutError
