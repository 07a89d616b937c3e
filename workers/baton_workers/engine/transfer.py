"""Export and import: state to a snapshot in the store, and back. Runs beside the step loop."""

import threading
import time
from collections import Counter, OrderedDict
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from typing import NamedTuple, TypeVar

import numpy as np

from baton_protos.v1.snapshot_pb2 import Blob, Manifest
from baton_store.client import StoreClient
from baton_store.errors import SnapshotError
from baton_store.snapshot import codec
from baton_store.snapshot.schema import DTYPES, WIRE_PAGE_TOKENS, Kind, StateSpec
from baton_workers.engine.plan import Place, Runner
from baton_workers.engine.request import Arrival, Departure, Request
from baton_workers.engine.speeds import Speeds

STREAMS = 4  # One gRPC stream in Python is bound by one core.
_PARTS_PER_STREAM = 8  # Fewer are not worth another stream.
_REMEMBERED_PAGES = 1 << 16

Part = tuple[StateSpec, range]
Links = Sequence[bytes]
"""Of the chain over a request's tokens. Empty if it has none."""

Item = TypeVar("Item")


class Imported(NamedTuple):
    consumed: int
    drafts: Sequence[int]
    bytes_by_state: dict[str, int]


class _Digests:
    """The blob that each recent page went to or came from the store as, so that it need not be read again."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._digests: OrderedDict[tuple[str, bytes], bytes] = OrderedDict()

    def recall(self, links: Links, spec: StateSpec, span: range) -> bytes | None:
        return self._digests.get((spec.name, link)) if (link := _link_of(links, spec, span)) else None

    def remember(self, links: Links, spec: StateSpec, span: range, digest: bytes) -> None:
        if link := _link_of(links, spec, span):
            with self._lock:
                self._digests[spec.name, link] = digest
                self._digests.move_to_end((spec.name, link))
                if len(self._digests) > _REMEMBERED_PAGES:
                    self._digests.popitem(last=False)


def _link_of(links: Links, spec: StateSpec, span: range) -> bytes | None:
    block = span.stop // WIRE_PAGE_TOKENS
    return links[block] if spec.kind is Kind.PAGED and len(span) == WIRE_PAGE_TOKENS and block < len(links) else None


class Transfers:
    """Only a few blobs are in host memory at a time, however long the request."""

    def __init__(self, runner: Runner, store: StoreClient, speeds: Speeds) -> None:
        self._runner, self._store, self._speeds = runner, store, speeds
        self._streams = ThreadPoolExecutor(3 * STREAMS, "transfer stream")
        self._digests = _Digests()

    def send_pages(self, departure: Departure, place: Place, links: Links, tokens: int) -> list[Blob]:
        """The first part of an export: the pages of that many tokens, a multiple of the wire page."""
        parts = [part for part in self._parts(tokens, departure.sent_tokens) if part[0].kind is Kind.PAGED]
        entries = self._send(departure.key, place, links, parts)
        departure.sent += entries
        departure.sent_tokens = tokens
        return entries

    def export(self, request: Request, departure: Departure, links: Links) -> None:
        place = request.place
        entries = self._send(departure.key, place, links, self._parts(len(request.tokens) - 1, departure.sent_tokens))
        manifest = self._manifest(request.tokens, departure.sent + entries)
        manifest.drafts.extend(self._runner.read_drafts(place.slot))
        manifest.prompt_length = request.prompt_length
        manifest.sampler.CopyFrom(request.sampler)
        self._store.publish(departure.key, manifest.SerializeToString(deterministic=True))

    def send_checkpoint(self, key: str, place: Place, links: Links, tokens: Sequence[int]) -> bytes:
        """The state of all but the last of `tokens`. Returns its manifest, which belongs to no one request."""
        entries = self._send(key, place, links, self._parts(len(tokens) - 1))
        return self._manifest(tokens, entries).SerializeToString(deterministic=True)

    def receive_pages(self, arrival: Arrival, place: Place, links: Links, pages: Sequence[Blob]) -> None:
        """The first part of an import. The manifest will show whether they were the right ones."""
        digests = {(page.state, page.start): page.digest for page in pages}
        wanted = [
            (spec, span, codec.describe_blob(spec, span, digest))
            for spec, span in self._parts(arrival.tokens, arrival.shared)
            if spec.kind is Kind.PAGED and (digest := digests.get((spec.name, span.start)))
        ]
        self._receive(arrival, place, links, wanted)

    def restore(self, request: Request, arrival: Arrival, links: Links) -> Imported:
        """If this raises StoreError, the request's slot and own pages hold nothing that may be used."""
        runner = self._runner
        fingerprint = None if runner.mixed_weights else runner.fingerprint
        manifest = codec.parse_manifest(self._store.manifest(arrival.key), fingerprint)
        consumed = len(manifest.tokens)
        if (
            consumed < max(arrival.shared, 1)
            or [*manifest.tokens, manifest.pending_token] != request.tokens[: consumed + 1]
        ):
            raise SnapshotError("the snapshot covers other tokens")
        if not all(0 <= draft < runner.vocab_size for draft in manifest.drafts):
            raise SnapshotError("the snapshot has a draft outside the vocabulary")

        wanted = []
        for spec, span, blob in codec.match_blobs(manifest, runner.schema):
            if spec.kind is Kind.PAGED and span.stop <= arrival.shared:
                if blob:
                    self._digests.remember(links, spec, span, blob.digest)
            elif not blob or arrival.fetched.get((spec.name, span.start), (b"", 0))[0] != blob.digest:
                wanted.append((spec, span, blob))
        self._receive(arrival, request.place, links, wanted)

        sizes: Counter[str] = Counter()
        for (state, _), (_, size) in arrival.fetched.items():
            sizes[state] += size
        drafts = manifest.drafts[: runner.speculation.drafts] if consumed + 1 == len(request.tokens) else ()
        return Imported(consumed, drafts, dict(sizes))

    def close(self) -> None:
        self._streams.shutdown(cancel_futures=True)

    def _parts(self, tokens: int, pages_from: int = 0) -> list[Part]:
        return [
            (spec, span)
            for spec in self._runner.schema
            for span in spec.wire_spans(tokens)
            if spec.kind is Kind.SLOT or span.start >= pages_from
        ]

    def _manifest(self, tokens: Sequence[int], entries: list[Blob]) -> Manifest:
        return Manifest(
            format_version=codec.FORMAT_VERSION,
            fingerprint=self._runner.fingerprint,
            tokens=tokens[:-1],
            pending_token=tokens[-1],
            blobs=sorted(entries, key=lambda blob: (blob.state, blob.start)),
        )

    def _send(self, key: str, place: Place, links: Links, parts: Sequence[Part]) -> list[Blob]:
        """Pages that the store still has from an earlier snapshot are neither read nor sent."""
        recalled = [self._digests.recall(links, *part) for part in parts]
        known = [digest for digest in recalled if digest]
        held = set(known).difference(self._store.hold(key, known) if known else ())
        entries, unsent = [], []
        for (spec, span), digest in zip(parts, recalled, strict=True):
            if digest and digest in held:
                entries.append(codec.describe_blob(spec, span, digest))
            else:
                unsent.append((spec, span))

        def send(share: Sequence[Part]) -> int:
            sizes = []

            def blobs() -> Iterator[tuple[bytes, memoryview]]:
                for spec, span in share:
                    entry, data = codec.encode_blob(spec, span, self._runner.read(spec, place, span))
                    self._digests.remember(links, spec, span, entry.digest)
                    entries.append(entry)
                    sizes.append(len(data))
                    yield entry.digest, data

            self._store.put(key, blobs())
            return sum(sizes)

        self._in_streams(send, unsent)
        return entries

    def _receive(
        self, arrival: Arrival, place: Place, links: Links, parts: Sequence[tuple[StateSpec, range, Blob | None]]
    ) -> None:
        def receive(share: Sequence[tuple[StateSpec, range, Blob | None]]) -> int:
            contents, size = self._store.get(arrival.key, [blob.digest for _, _, blob in share if blob]), 0
            for spec, span, blob in share:
                if blob:
                    self._runner.write(spec, place, span, rows := codec.decode_blob(blob, next(contents)))
                    self._digests.remember(links, spec, span, blob.digest)
                    arrival.fetched[spec.name, span.start] = blob.digest, rows.nbytes
                    size += rows.nbytes
                else:
                    shape = [extent for _, extent in spec.wire_axes(len(span))]
                    self._runner.write(spec, place, span, np.zeros(shape, DTYPES[spec.dtype]))
            return size

        self._in_streams(receive, parts)

    def _in_streams(self, move: Callable[[Sequence[Item]], int], parts: Sequence[Item]) -> None:
        """`move` returns how many bytes it moved."""
        streams, started = min(STREAMS, -(-len(parts) // _PARTS_PER_STREAM)), time.perf_counter()
        futures = [self._streams.submit(move, parts[index::streams]) for index in range(streams)]
        wait(futures)  # Even if one fails: the slot must not be used again while another still writes to it.
        self._speeds.add_transfer(sum(future.result() for future in futures), time.perf_counter() - started)
