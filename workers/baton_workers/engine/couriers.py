"""Starts transfers beside the step loop, and takes in their results on it. A request has one at a time."""

import logging
import uuid
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar

from baton_protos.v1.snapshot_pb2 import Blob
from baton_protos.v1.worker_pb2 import Import, Progress
from baton_store.client import StoreClient
from baton_store.errors import MissingError, SnapshotError, StoreError, UnreachableError
from baton_store.snapshot.codec import size_bound
from baton_store.snapshot.schema import WIRE_PAGE_TOKENS
from baton_workers.engine.checkpoints import Publication
from baton_workers.engine.plan import Place, Runner
from baton_workers.engine.request import Arrival, Departure, Request, Stage, Trail
from baton_workers.engine.scheduler import Scheduler
from baton_workers.engine.transfer import Imported, Links, Transfers

log = logging.getLogger(__name__)

STREAMED_TOKENS = 512  # Pages go ahead of their snapshot once this many are ready.
_CONCURRENT_TRANSFERS = 4
_PUBLICATION_SECONDS = 300

Result = TypeVar("Result")
Beside = Callable[[ThreadPoolExecutor, Callable[[], Any], Callable[[Future[Any]], None]], None]
"""Runs the first function in the pool, and then the second on the loop's thread."""


class Couriers:
    def __init__(
        self, runner: Runner, store: StoreClient, scheduler: Scheduler, beside: Beside, tell: Callable[[Progress], None]
    ) -> None:
        self._store, self._scheduler, self._beside, self._tell = store, scheduler, beside, tell
        self._streams_pages = runner.shares_pages  # Otherwise a running request's cannot be read.
        self._fixed_bytes, self._token_bytes = size_bound(runner.schema)
        self._transfers = Transfers(runner, store, scheduler.speeds)
        self._threads = ThreadPoolExecutor(_CONCURRENT_TRANSFERS, "transfer")
        self._publisher = ThreadPoolExecutor(1, "publisher")  # Apart, so that no hand-off queues behind it.
        self._idle: dict[str, Request] = {}  # With an arrival or a departure, and no transfer under way.
        self._publishing = False

    def watch(self, request: Request) -> None:
        if (request.arrival or request.departure) and not request.in_transit:
            self._idle[request.id] = request

    def dispatch(self) -> None:
        for request in list(self._idle.values()):
            if request.stage is Stage.ENDED:
                del self._idle[request.id]
            elif request.arrival:
                self._bring(request, request.arrival)
            elif request.departure:
                self._take_away(request, request.departure)

        checkpoints = self._scheduler.checkpoints
        while checkpoints.finished:
            self._publisher.submit(self._withdraw, checkpoints.finished.pop())
        if not self._publishing and (publication := checkpoints.next_publication()):
            self._publishing = True
            chain, length = publication.trail.chain, publication.checkpoint.prefix.tokens
            work = partial(
                self._publish, publication, f"{chain.family(length)}/{uuid.uuid4().hex}", chain.links(length)
            )
            self._beside(self._publisher, work, partial(self._published, publication))

    def close(self) -> None:
        self._threads.shutdown(cancel_futures=True)
        self._publisher.shutdown(cancel_futures=True)
        self._transfers.close()

    def _bring(self, request: Request, arrival: Arrival) -> None:
        if request.stage is not Stage.IMPORTING:
            return
        if arrival.held:
            if arrival.feed:
                pages, arrival.feed = arrival.feed, []
                work = partial(self._transfers.receive_pages, arrival, request.place, _links(request), pages)
                self._start(request, work, _shrug)
        elif self._scheduler.has_pages_for(request):
            restore = partial(self._transfers.restore, request, arrival, _links(request))
            self._start(request, restore, partial(self._imported, request, arrival))
        else:  # It gained more tokens than it was given room for while it was held.
            arrival.fetched.clear()
            self._scheduler.requeue(request)

    def _take_away(self, request: Request, departure: Departure) -> None:
        ready = request.written - request.written % WIRE_PAGE_TOKENS
        if request.stage is Stage.LEAVING and not request.holds:
            request.stage = Stage.EXPORTING
            export = partial(self._transfers.export, request, departure, _links(request))
            self._start(request, export, partial(self._exported, request))
        elif (
            request.stage in (Stage.RUNNING, Stage.LEAVING)
            and ready >= departure.sent_tokens + STREAMED_TOKENS
            and self._streams_pages
            and not departure.stumbled
        ):
            work = partial(self._transfers.send_pages, departure, request.place, _links(request), ready)
            self._start(request, work, partial(self._sent_pages, request, departure))

    def _start(self, request: Request, work: Callable[[], Result], then: Callable[[Future[Result]], None]) -> None:
        def finish(future: Future[Result]) -> None:
            request.in_transit = False
            then(future)
            self._scheduler.release(request)
            self.watch(request)

        del self._idle[request.id]
        request.in_transit = True
        request.holds += 1
        self._beside(self._threads, partial(_with_one_retry, work), finish)

    def _imported(self, request: Request, arrival: Arrival, future: Future[Imported]) -> None:
        request.arrival, sizes = None, dict[str, int]()
        if request.stage is Stage.ENDED:
            return
        try:
            consumed, request.drafts, sizes = future.result()
        except StoreError as error:
            log.warning("job %s: computing its state again, as its snapshot cannot be used: %s", request.id, error)
            if isinstance(error, MissingError | SnapshotError):
                self._publisher.submit(self._store.drop, arrival.key)  # If it is a cache entry, it misleads no other.
            if request.trail:
                request.trail.stored = 0
            self._scheduler.requeue(request)
        else:
            if request.trail:
                request.trail.moved = consumed
            self._scheduler.begin(request, consumed)
        self._tell(Progress(job_id=request.id, imported=Import(bytes_by_state=sizes)))
        if error_text := request.renew_masks():
            self._tell(Progress(job_id=request.id, end=Progress.FAILED, error=error_text))

    def _sent_pages(self, request: Request, departure: Departure, future: Future[list[Blob]]) -> None:
        try:
            if (pages := future.result()) and request.stage is not Stage.ENDED:
                self._tell(Progress(job_id=request.id, pages=pages))
        except StoreError:
            departure.stumbled = True

    def _exported(self, request: Request, future: Future[None]) -> None:
        progress = Progress(job_id=request.id, end=Progress.EXPORTED)
        try:
            future.result()
            if request.trail:
                request.trail.moved = len(request.tokens) - 1
        except StoreError as error:
            progress.error = f"cannot publish the snapshot: {error}"
        if request.stage is not Stage.ENDED:
            self._tell(progress)

    def _publish(self, publication: Publication, key: str, links: Links) -> None:
        checkpoint, trail, of_answer = publication
        length = checkpoint.prefix.tokens
        self._store.reserve(key, self._fixed_bytes + length * self._token_bytes, _PUBLICATION_SECONDS)
        try:
            place = Place(checkpoint.slot, checkpoint.pages)
            manifest = self._transfers.send_checkpoint(key, place, links, trail.chain.tokens[: length + 1])
            self._store.keep(key, checkpoint.prefix, manifest, self._scheduler.checkpoints.seconds_saved(trail, length))
        except StoreError:
            self._store.release(key)
            raise
        if of_answer:
            self._withdraw(trail)
            trail.entry = key

    def _published(self, publication: Publication, future: Future[None]) -> None:
        self._publishing = False
        try:
            future.result()
            publication.trail.stored = publication.checkpoint.prefix.tokens
        except StoreError as error:
            log.debug("job %s: a checkpoint was not published: %s", publication.trail.job_id, error)
        self._scheduler.cache.unpin(publication.checkpoint)

    def _withdraw(self, trail: Trail) -> None:
        if trail.entry:
            with suppress(StoreError):  # It will be evicted in time.
                self._store.drop(trail.entry)


def _links(request: Request) -> Links:
    return request.trail.chain.links() if request.trail else ()


def _with_one_retry(work: Callable[[], Result]) -> Result:
    with suppress(UnreachableError):
        return work()
    return work()


def _shrug(future: Future[None]) -> None:
    with suppress(StoreError):  # The import will try those pages again.
        future.result()
