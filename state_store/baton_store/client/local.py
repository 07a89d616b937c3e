"""One transfer through the Unix socket of a shard on this host."""

import hmac
import socket
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress

from baton_protos.v1.store_pb2 import SharedMemoryOffer
from baton_store.errors import STATUS_CODES, SnapshotError
from baton_store.limits import HASH_BYTES
from baton_store.sharing import MIN_SHARED_BYTES, Message, Pipe, SharedBlob, Verb

SILENCE_SECONDS = 0.5
MAX_VIEWS = 64  # Each takes a descriptor. A reader that keeps more gets copies.
_WINDOW = 4  # Requests that may await their answers.
_ERRORS = {code.name: error for error, code in STATUS_CODES.items()}


class LocalTransfer:
    def __init__(
        self, offer: SharedMemoryOffer, key: str, views: weakref.WeakSet[object], on_silence: Callable[[int], None]
    ) -> None:
        """Raises OSError unless the shard that made the offer is there. `views` has the mappings that are in use."""
        self._views = views
        self._unanswered = 0
        connection = socket.socket(socket.AF_UNIX)
        self._pipe = Pipe(connection, on_silence)
        try:
            connection.settimeout(SILENCE_SECONDS)
            connection.connect("\0" + offer.socket)
            self._pipe.send(Message(Verb.GREET, offer.client_greeting, key.encode()))
            if not hmac.compare_digest(self._pipe.receive(max_bytes=0).digest, offer.shard_greeting):
                raise ConnectionError("another process has the shard's socket")
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        self._pipe.close()

    def send(self, digest: bytes, data: bytes | memoryview) -> None:
        if len(digest) != HASH_BYTES:
            raise SnapshotError("a blob's bytes do not match its digest")
        payload: bytes | memoryview | SharedBlob = data
        if len(data) >= MIN_SHARED_BYTES:
            with suppress(OSError):  # With no memory or descriptor to spare, it is copied through the socket.
                payload = SharedBlob.create(data)
        if self._unanswered == _WINDOW:
            self._answer()
        self._ask(Message(Verb.PUT, digest, payload))

    def finish(self) -> None:
        while self._unanswered:
            self._answer()

    def download(self, digests: Sequence[bytes]) -> Iterator[bytes | memoryview]:
        for digest in digests:
            if self._unanswered == _WINDOW:
                yield self._answer()
            self._ask(Message(Verb.GET, digest))
        while self._unanswered:
            yield self._answer()

    def _ask(self, message: Message) -> None:
        self._pipe.send(message)
        self._unanswered += 1

    def _answer(self) -> bytes | memoryview:
        verb, _, payload = self._pipe.receive()
        self._unanswered -= 1
        if verb == Verb.FAILED:
            code, _, reason = bytes(payload).decode().partition(" ")
            raise _ERRORS[code](reason)
        if isinstance(payload, SharedBlob) and len(self._views) < MAX_VIEWS:
            with suppress(OSError):
                self._views.add((view := payload.view()).obj)
                return view
        return bytes(payload)
