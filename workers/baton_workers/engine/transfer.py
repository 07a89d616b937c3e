"""Export and import: a request's state to a snapshot in the store, and back. Runs beside the step loop."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from typing import NamedTuple, TypeVar

import numpy as np

from baton_protos.v1.snapshot_pb2 import Blob, Manifest
from baton_store.client import StoreClient
from baton_store.errors import SnapshotError
from baton_store.snapshot import codec
from baton_store.snapshot.schema import DTYPES, StateSpec
from baton_workers.engine.plan import Runner
from baton_workers.engine.request import Request

STREAMS = 4  # One gRPC stream in Python is bound by one core.
_PARTS_PER_STREAM = 8  # Fewer are not worth another stream.

Part = TypeVar("Part")
Result = TypeVar("Result")


class Imported(NamedTuple):
    consumed: int
    drafts: Sequence[int]
    bytes_by_state: dict[str, int]


class Transfers:
    """Only a few blobs are in host memory at a time, however long the request."""

    def __init__(self, runner: Runner, store: StoreClient) -> None:
        self._runner = runner
        self._store = store
        self._streams = ThreadPoolExecutor(2 * STREAMS, "transfer stream")

    def export(self, request: Request) -> None:
        runner, place = self._runner, request.place
        *consumed, pending = request.tokens

        def send(parts: Sequence[tuple[StateSpec, range]]) -> list[Blob]:
            entries: list[Blob] = []

            def blobs() -> Iterator[tuple[bytes, bytes]]:
                for spec, span in parts:
                    entry, data = codec.encode_blob(spec, span, runner.read(spec, place, span))
                    entries.append(entry)
                    yield entry.digest, data

            self._store.put(request.export_key, blobs())
            return entries

        sent = self._in_streams(
            send, [(spec, span) for spec in runner.schema for span in spec.wire_spans(len(consumed))]
        )
        manifest = Manifest(
            format_version=codec.FORMAT_VERSION,
            fingerprint=runner.fingerprint,
            tokens=consumed,
            pending_token=pending,
            drafts=runner.read_drafts(place.slot),
            prompt_length=request.prompt_length,
            sampler=request.sampler,
            blobs=sorted((entry for entries in sent for entry in entries), key=lambda blob: (blob.state, blob.start)),
        )
        self._store.publish(request.export_key, manifest.SerializeToString(deterministic=True))

    def restore(self, request: Request) -> Imported:
        """If this raises StoreError, the request's slot and pages hold nothing that may be used."""
        runner, place = self._runner, request.place
        fingerprint = None if runner.mixed_weights else runner.fingerprint
        manifest = codec.parse_manifest(self._store.manifest(request.import_key), fingerprint)
        consumed = len(manifest.tokens)
        if not consumed or [*manifest.tokens, manifest.pending_token] != request.tokens[: consumed + 1]:
            raise SnapshotError("the snapshot covers other tokens")
        if not all(0 <= draft < runner.vocab_size for draft in manifest.drafts):
            raise SnapshotError("the snapshot has a draft outside the vocabulary")

        def receive(parts: Sequence[tuple[StateSpec, range, Blob | None]]) -> Counter[str]:
            sizes: Counter[str] = Counter()
            contents = self._store.get(request.import_key, [blob.digest for _, _, blob in parts if blob])
            for spec, span, blob in parts:
                if blob:
                    rows = codec.decode_blob(blob, next(contents))
                    sizes[spec.name] += rows.nbytes
                else:
                    rows = np.zeros([size for _, size in spec.wire_axes(len(span))], DTYPES[spec.dtype])
                runner.write(spec, place, span, rows)
            return sizes

        sizes = sum(self._in_streams(receive, codec.match_blobs(manifest, runner.schema)), Counter[str]())
        return Imported(consumed, manifest.drafts[: runner.speculation.drafts], dict(sizes))

    def close(self) -> None:
        self._streams.shutdown(cancel_futures=True)

    def _in_streams(self, move: Callable[[Sequence[Part]], Result], parts: Sequence[Part]) -> list[Result]:
        streams = min(STREAMS, 1 + len(parts) // _PARTS_PER_STREAM)
        futures = [self._streams.submit(move, parts[index::streams]) for index in range(streams)]
        wait(futures)  # Even if one fails: the slot must not be used again while another still writes to it.
        return [future.result() for future in futures]
