"""The disk tier's files. This is format 1:

    lock                locked by the shard that uses the folder
    v1/blobs/DIGEST     a blob's bytes
    v1/entries/DIGEST   a serialised CacheRecord

Every file is named by the BLAKE3 digest of its contents, in hexadecimal, and is checked as it is read. So nothing is
synced: what a kill or a power cut leaves half-written counts as damaged.
"""

import fcntl
import os
import re
from contextlib import suppress
from pathlib import Path

from google.protobuf.message import DecodeError

from baton_protos.v1.store_pb2 import BlobSize, CacheRecord
from baton_store.errors import StoreError
from baton_store.server.cache import Entry
from baton_store.snapshot.codec import digest_of

_NAME = re.compile("[0-9a-f]{64}")


class Files:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        folder.mkdir(exist_ok=True)

    def sizes(self) -> dict[bytes, int]:
        """By digest, the oldest first. Files with other names are not ours, and are left alone."""
        found = [(path.stat(), path.name) for path in self._folder.iterdir() if _NAME.fullmatch(path.name)]
        return {bytes.fromhex(name): stat.st_size for stat, name in sorted(found, key=lambda each: each[0].st_mtime)}

    def read(self, digest: bytes) -> bytes | None:
        """None if the file is missing, unreadable or damaged."""
        with suppress(OSError):
            if digest_of(data := (self._folder / digest.hex()).read_bytes()) == digest:
                return data
        return None

    def write(self, digest: bytes, data: bytes) -> None:
        (self._folder / digest.hex()).write_bytes(data)

    def delete(self, digest: bytes) -> None:
        with suppress(OSError):  # The next start tries again.
            (self._folder / digest.hex()).unlink()


class Folder:
    def __init__(self, path: Path) -> None:
        path.mkdir(parents=True, exist_ok=True)
        self._lock = os.open(path / "lock", os.O_RDWR | os.O_CREAT, 0o600)
        try:
            fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            (path / "v1").mkdir(mode=0o700, exist_ok=True)  # Manifests hold users' tokens.
            self.blobs, self.entries = Files(path / "v1" / "blobs"), Files(path / "v1" / "entries")
        except OSError as error:
            self.close()
            if isinstance(error, BlockingIOError):
                raise StoreError(f"another shard is using the folder {path}") from None
            raise

    def close(self) -> None:
        os.close(self._lock)


def encode_entry(entry: Entry) -> bytes:
    return CacheRecord(
        prefix=entry.prefix,
        seconds_saved=entry.seconds_saved,
        manifest_digest=entry.manifest_digest,
        blobs=[BlobSize(digest=digest, size_bytes=size) for digest, size in entry.blobs.items()],
    ).SerializeToString(deterministic=True)


def decode_entry(data: bytes) -> Entry | None:
    try:
        record = CacheRecord.FromString(data)
    except DecodeError:
        return None
    blobs = {blob.digest: blob.size_bytes for blob in record.blobs}
    if record.manifest_digest not in blobs:
        return None
    return Entry(record.prefix, record.seconds_saved, record.manifest_digest, blobs)
