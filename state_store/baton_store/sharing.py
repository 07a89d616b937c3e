"""Blobs between processes of one Linux host, as sealed memfds that pass over a Unix socket.

A memfd has no name, so the kernel frees it when its last holder ends, however that happens, and the size of /dev/shm
does not limit it. It is filled by `write`, which fails where a mapping would raise SIGBUS, and then sealed, so that
nobody can change or shorten it under a reader.
"""

import array
import fcntl
import mmap
import os
import socket
import struct
import sys
from collections.abc import Callable
from enum import IntEnum
from pathlib import Path
from typing import Any, NamedTuple

from baton_protos.transport import MAX_INTERNAL_MESSAGE_BYTES
from baton_store.limits import HASH_BYTES

MIN_SHARED_BYTES = 64 << 10  # A smaller blob is quicker to copy through the socket.

_HEADER = struct.Struct(f"<B{HASH_BYTES}s?Q")  # The verb, a digest, whether a memfd comes along, the payload's size.


def place() -> str:
    """Equal for processes of one container, or of one host outside containers. Empty where nothing can be shared.

    Shared memory is charged to whoever wrote it, so a shard in another container would fill its writers' limits.
    """
    try:
        SharedBlob.create(b"trial").view().release()
        namespaces = [os.readlink(f"/proc/self/ns/{kind}") for kind in ("net", "mnt")]
        return " ".join([Path("/proc/sys/kernel/random/boot_id").read_text().strip(), *namespaces])
    except OSError:
        return ""


class SharedBlob:
    def __init__(self, descriptor: int) -> None:
        """Takes over the descriptor."""
        self.descriptor = descriptor

    @classmethod
    def create(cls, data: bytes | memoryview) -> "SharedBlob":
        if sys.platform != "linux" or not hasattr(os, "memfd_create"):
            raise OSError("this system has no memfd")
        blob, rest = cls(os.memfd_create("baton-blob", os.MFD_CLOEXEC | os.MFD_ALLOW_SEALING)), memoryview(data)
        while rest:
            rest = rest[os.write(blob.descriptor, rest) :]
        fcntl.fcntl(blob.descriptor, fcntl.F_ADD_SEALS, _seals())
        return blob

    def is_sealed(self) -> bool:
        return sys.platform == "linux" and fcntl.fcntl(self.descriptor, fcntl.F_GET_SEALS) & _seals() == _seals()

    def view(self) -> memoryview:
        """Outlives this object, and takes a descriptor of its own."""
        # Private, since kernels before 6.7 refuse any shared mapping of a sealed file. Reading it copies nothing.
        flags = mmap.MAP_PRIVATE | getattr(mmap, "MAP_POPULATE", 0)
        return memoryview(mmap.mmap(self.descriptor, len(self), flags, mmap.PROT_READ))

    def __len__(self) -> int:
        return os.fstat(self.descriptor).st_size

    def __bytes__(self) -> bytes:
        return os.pread(self.descriptor, len(self), 0)

    def __del__(self, close: Callable[[int], None] = os.close) -> None:
        close(self.descriptor)


def _seals() -> int:
    return fcntl.F_SEAL_WRITE | fcntl.F_SEAL_SHRINK | fcntl.F_SEAL_GROW if sys.platform == "linux" else 0


class Verb(IntEnum):
    GREET = 1  # Each end's first message: its greeting in the digest's place. The client's payload is the store key.
    PUT = 2
    GET = 3
    DONE = 4  # Answers PUT, or GET with the blob.
    FAILED = 5  # The payload is the name of a gRPC status code, a space and the reason.


class Message(NamedTuple):
    verb: int
    digest: bytes = b""
    payload: bytes | memoryview | SharedBlob = b""


class Pipe:
    """Messages over a connected Unix socket. Every failure is an OSError."""

    def __init__(self, connection: socket.socket, on_silence: Callable[[int], None]) -> None:
        """`on_silence` is told how many times in a row the socket has timed out, and raises to give up."""
        self._socket = connection
        self._on_silence = on_silence

    def close(self) -> None:
        self._socket.close()

    def send(self, message: Message) -> None:
        verb, digest, payload = message
        if isinstance(payload, SharedBlob):
            rights = [(socket.SOL_SOCKET, socket.SCM_RIGHTS, array.array("i", [payload.descriptor]))]
            parts = [memoryview(_HEADER.pack(verb, digest, True, 0))]
        else:
            rights, parts = [], [memoryview(_HEADER.pack(verb, digest, False, len(payload))), memoryview(payload)]
        for rest in parts:
            while rest:
                sent = self._patiently(self._socket.sendmsg, [rest], rights, socket.MSG_NOSIGNAL)
                rest, rights = rest[sent:], []

    def receive(self, max_bytes: int = MAX_INTERNAL_MESSAGE_BYTES) -> Message:
        descriptors = array.array("i")
        header, rights, _, _ = self._patiently(
            self._socket.recvmsg, _HEADER.size, socket.CMSG_LEN(descriptors.itemsize), socket.MSG_CMSG_CLOEXEC
        )
        for _, _, data in rights:
            descriptors.frombytes(data)
        blobs = [SharedBlob(descriptor) for descriptor in descriptors]
        verb, digest, shared, size = _HEADER.unpack(header + self._read(_HEADER.size - len(header)))
        if shared and not (blobs and blobs[0].is_sealed()):
            raise ConnectionError("a blob's memory did not arrive, or is not sealed")
        if (len(blobs[0]) if shared else size) > max_bytes:
            raise ConnectionError(f"a message may have at most {max_bytes} bytes")
        return Message(verb, digest, blobs[0] if shared else self._read(size))

    def _read(self, size: int) -> bytes:
        parts = []
        while size:
            if not (part := self._patiently(self._socket.recv, min(size, 1 << 20))):
                raise ConnectionError("the other end has closed the connection")
            parts.append(part)
            size -= len(part)
        return b"".join(parts)

    def _patiently(self, operation: Callable[..., Any], *arguments: object) -> Any:
        silences = 0
        while True:
            try:
                return operation(*arguments)
            except TimeoutError:
                self._on_silence(silences := silences + 1)
