"""Turns arrays into blobs and back, and decides whether a manifest can be trusted.

Nothing is allocated on a manifest's word: every size in it must equal the one that the reader's own schema gives.
"""

from collections import defaultdict

import numpy as np
from blake3 import blake3
from google.protobuf.message import DecodeError

from baton_protos.v1.snapshot_pb2 import Axis, Blob, Manifest
from baton_store.errors import SnapshotError
from baton_store.snapshot.schema import DTYPES, WIRE_PAGE_TOKENS, Kind, Schema, StateSpec, row_bytes

FORMAT_VERSION = 1

# Upper bounds on the manifest's parts, for reserving room before it exists.
_HEADER_BYTES = 256
_BLOB_ENTRY_BYTES = 256
_TOKEN_BYTES = 5


def flat(data: bytes | memoryview) -> bytes | memoryview:
    """The same bytes, as one row whose length is their number."""
    if isinstance(data, bytes):
        return data
    return data.cast("B") if data.c_contiguous and data.nbytes else data.tobytes()


def digest_of(data: bytes | memoryview) -> bytes:
    return blake3(flat(data)).digest()


def size_bound(schema: Schema) -> tuple[int, int]:
    """(fixed, per token): bytes that hold a snapshot with its manifest, the sampler's settings aside."""
    paged = sum(spec.kind is Kind.PAGED for spec in schema)
    slot_blobs = sum(spec.layers for spec in schema if spec.kind is Kind.SLOT)
    fixed = row_bytes(schema, Kind.SLOT) + _HEADER_BYTES + (slot_blobs + paged) * _BLOB_ENTRY_BYTES
    return fixed, row_bytes(schema, Kind.PAGED) + _TOKEN_BYTES + paged * _BLOB_ENTRY_BYTES // WIRE_PAGE_TOKENS


def encode_blob(spec: StateSpec, span: range, rows: np.ndarray) -> tuple[Blob, memoryview]:
    """The data is a view of `rows`, if they are contiguous."""
    data = np.ascontiguousarray(rows).reshape(-1).view(np.uint8).data
    return describe_blob(spec, span, digest_of(data)), data


def decode_blob(blob: Blob, data: bytes | memoryview) -> np.ndarray:
    """`blob` comes from `match_blobs`, and `data` from a read that checked the digest."""
    try:
        return np.frombuffer(data, DTYPES[blob.dtype]).reshape([axis.size for axis in blob.axes])
    except ValueError:
        raise SnapshotError(f"a blob of {blob.state} has {len(data)} bytes, which do not fit its axes") from None


def parse_manifest(data: bytes, fingerprint: bytes | None) -> Manifest:
    """With no fingerprint, it may come from any weights."""
    try:
        manifest = Manifest.FromString(data)
    except DecodeError:
        raise SnapshotError("the manifest cannot be parsed") from None
    if manifest.format_version != FORMAT_VERSION:
        raise SnapshotError(f"the snapshot has format {manifest.format_version}; this release reads {FORMAT_VERSION}")
    if fingerprint is not None and manifest.fingerprint != fingerprint:
        raise SnapshotError("the snapshot comes from other weights, another dtype or other model settings")
    return manifest


def match_blobs(manifest: Manifest, schema: Schema) -> list[tuple[StateSpec, range, Blob | None]]:
    """Pairs each part of the schema's state with its blob: None where a speculative state was not exported."""
    by_state: dict[str, list[Blob]] = defaultdict(list)
    for blob in manifest.blobs:
        by_state[blob.state].append(blob)

    parts: list[tuple[StateSpec, range, Blob | None]] = []
    for spec in schema:
        spans, blobs = list(spec.wire_spans(len(manifest.tokens))), by_state[spec.name]
        if spec.speculative and not blobs:
            parts += [(spec, span, None) for span in spans]
            continue
        if len(blobs) != len(spans):
            raise SnapshotError(f"the snapshot has {len(blobs)} blobs of {spec.name}, not {len(spans)}")
        for span, blob in zip(spans, blobs, strict=True):
            blob.DiscardUnknownFields()
            if blob != describe_blob(spec, span, blob.digest):
                raise SnapshotError(f"the blob of {spec.name} at {span.start} has the wrong place, axes or dtype")
            parts.append((spec, span, blob))
    return parts


def describe_blob(spec: StateSpec, span: range, digest: bytes) -> Blob:
    axes = [Axis(name=name, size=size) for name, size in spec.wire_axes(len(span))]
    return Blob(state=spec.name, dtype=spec.dtype, axes=axes, start=span.start, digest=digest)
