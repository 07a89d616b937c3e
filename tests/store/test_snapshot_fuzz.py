"""Whatever a manifest says, the decoder raises only SnapshotError, and allocates nothing on its word."""

import tracemalloc
from contextlib import suppress

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from baton_protos.v1.snapshot_pb2 import Axis, Manifest
from baton_store.errors import SnapshotError
from baton_store.snapshot import codec
from baton_store.snapshot.schema import DTYPES, Kind, StateSpec

SCHEMA = [
    StateSpec("kv", Kind.PAGED, (("head", 2), ("dim", 3)), "bfloat16", layers=2),
    StateSpec("recurrent", Kind.SLOT, (("key", 4), ("value", 5)), "float32", layers=3),
    StateSpec("draft", Kind.PAGED, (("dim", 3),), "float32", speculative=True),
]
TOKENS = 70
ENCODED = [
    codec.encode_blob(spec, span, np.ones([size for _, size in spec.wire_axes(len(span))], DTYPES[spec.dtype]))
    for spec in SCHEMA
    for span in spec.wire_spans(TOKENS)
]
CONTENTS = {entry.digest: data for entry, data in ENCODED}
MANIFEST = Manifest(
    format_version=1, fingerprint=b"weights", tokens=range(TOKENS), blobs=[entry for entry, _ in ENCODED]
).SerializeToString()

SIZES = st.sampled_from([0, 1, 6, 64, 2**24, 2**31, 2**32 - 1])
NAMES = st.sampled_from(["", "kv", "recurrent", "draft", "token", "layer", "float32", "bfloat16", "object", "V9999"])
LIES = st.sampled_from(["size", "start", "name", "dtype", "state", "digest", "axes", "tokens", "repeated", "left out"])


def decode(data):
    arrays = []
    for spec, span, entry in codec.match_blobs(codec.parse_manifest(data, b"weights"), SCHEMA):
        if entry is None:
            assert spec.speculative
            continue
        arrays.append(rows := codec.decode_blob(entry, CONTENTS.get(entry.digest, b"other")))
        assert (rows.shape, rows.dtype) == (tuple(size for _, size in spec.wire_axes(len(span))), DTYPES[spec.dtype])
    return arrays


def survive(data):
    tracemalloc.start()
    try:
        with suppress(SnapshotError):
            decode(data)
        assert tracemalloc.get_traced_memory()[1] < 1 << 20
    finally:
        tracemalloc.stop()


def test_the_unharmed_manifest_decodes():
    assert [rows.tobytes() for rows in decode(MANIFEST)] == [data for _, data in ENCODED]


@settings(max_examples=500)
@given(st.lists(st.tuples(st.integers(0, len(MANIFEST)), st.integers(0, 40), st.binary(max_size=8)), max_size=3))
def test_mangled_bytes(edits):
    data = MANIFEST
    for start, removed, inserted in edits:
        data = data[:start] + inserted + data[start + removed :]
    survive(data)


@settings(max_examples=500)
@given(st.data())
def test_well_formed_lies(data):
    manifest = Manifest.FromString(MANIFEST)
    for _ in range(data.draw(st.integers(1, 3))):
        entry = manifest.blobs[data.draw(st.integers(0, len(manifest.blobs) - 1))]
        axis = entry.axes[data.draw(st.integers(0, len(entry.axes) - 1))]
        match data.draw(LIES):
            case "size":
                axis.size = data.draw(SIZES)
            case "start":
                entry.start = data.draw(SIZES)
            case "name":
                axis.name = data.draw(NAMES)
            case "dtype" | "state" as field:
                setattr(entry, field, data.draw(NAMES))
            case "digest":
                entry.digest = data.draw(st.sampled_from([b"", *CONTENTS]))
            case "axes":
                entry.axes.extend([Axis(size=data.draw(SIZES))] * data.draw(st.sampled_from([1, 100])))
            case "tokens":
                manifest.tokens[:] = [1] * data.draw(st.sampled_from([0, 1, 64, 71, 100_000]))
            case "repeated":
                manifest.blobs.append(entry)
            case "left out":
                manifest.blobs.remove(entry)
    survive(manifest.SerializeToString())
