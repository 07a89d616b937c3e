"""One request's way through the cluster: its prefill, hand-offs and failovers.

It runs as a task of its own, so a client that reads slowly holds up neither a drain nor a failover. It has the tokens,
so a snapshot only ever saves time: whatever is lost, the next worker can go on from them.
"""

import asyncio
import itertools
import logging
import time
from contextlib import closing, suppress
from dataclasses import dataclass, field
from typing import Any

from baton.errors import unavailable
from baton.router.admission import Place
from baton.router.fleet import Fleet
from baton.router.jobs import Jobs
from baton.router.link import Visit, WorkerLink, WorkerLostError
from baton.router.mailbox import Mailbox
from baton.router.order import Order, Trace
from baton.router.policy import Demand, Disaggregate, Load, Role
from baton_protos.v1.inference_pb2 import Route
from baton_protos.v1.worker_pb2 import Command, Export, Feed, Progress, Resume
from baton_store.errors import StoreError, StoreFullError

log = logging.getLogger(__name__)

# A request may be what kills its workers. It ends if it loses this many without gaining that many tokens in between.
MAX_LOSSES = 2
FORGIVING_TOKENS = 32
MAX_ATTEMPTS = 32  # In all, with those whose worker was gone before the job reached it.

_DRAIN_SLACK_TOKENS = 4096  # An answer goes on while its move is arranged.

_DECODERS = Role.DECODE, Role.COLOCATED


@dataclass
class _Snapshot:
    """A hand-off's lease."""

    key: str
    tokens: int = 0  # That it covers; 0 until it is whole.
    released: asyncio.Event = field(default_factory=asyncio.Event)


class Journey:
    def __init__(self, fleet: Fleet, order: Order, route: Route, trace: Trace) -> None:
        self.mailbox = Mailbox()
        self._fleet, self._order, self._route, self._trace = fleet, order, route, trace
        self._jobs = Jobs(fleet, order)
        self._tokens = self._jobs.tokens
        self._is_new = True  # It may be refused. Later, it must be finished however that can be done.
        self._last_token_time = time.monotonic()
        self._place: Place | None = None
        self._snapshot: _Snapshot | None = None
        self._held: Visit | None = None  # On the decoder, which takes pages while the prompt is still being read.
        self._reading_on = ""  # A decoder that reads the tokens itself, until it gives one.

    async def travel(self) -> None:
        """Until the answer's last token is in the mailbox."""
        losses, lost_at = 0, 0
        try:
            for attempt in itertools.count(1):
                try:
                    self._place = self._place or await self._find_place()
                    if await self._stay(self._place):
                        return
                except WorkerLostError as error:
                    self._trace.fail_over(error.worker)
                    if error.had_job:
                        losses = 1 if len(self._tokens) >= lost_at + FORGIVING_TOKENS else losses + 1
                        lost_at = len(self._tokens)
                    if losses >= MAX_LOSSES or attempt >= MAX_ATTEMPTS or not self._fleet.links:
                        raise
                    log.warning("request %s goes on elsewhere: %s", self._order.id, error.message)
                    self._leave()
                    if self._snapshot and not self._snapshot.tokens:
                        self._release()
                self._is_new = False
        finally:
            self._leave()
            self._release()
            self._jobs.close()

    async def _find_place(self) -> Place:
        fleet = self._fleet
        self._trace.enter("queue")
        if not self._snapshot and not (self._is_new and fleet.admission.is_full):
            await self._jobs.look_in_store(self._is_new)

        def demand() -> Demand:
            return self._jobs.demand(in_hand=self._snapshot is not None)

        if self._is_new:
            return await fleet.admission.place(demand, under_way=False)
        while True:
            with suppress(TimeoutError):
                async with asyncio.timeout(fleet.config.recovery_timeout):
                    return await fleet.admission.place(demand, under_way=True)
            if not any(load.can_decode(demand()) for load in fleet.loads):
                seconds = fleet.config.recovery_timeout
                raise unavailable(f"the request's worker was lost, and no other was ready within {seconds:g} s")

    async def _stay(self, place: Place) -> bool:
        """Returns whether the answer has ended. If not, the request needs another place, or has one already."""
        must_hand_off = self._is_new and self._fleet.config.disaggregate is Disaggregate.ALWAYS
        if must_hand_off and not place.prefiller:
            raise unavailable("no prefill worker is ready, and the server runs with --disaggregate always")
        decoder, prefiller = self._link(place.decoder), place.prefiller and self._link(place.prefiller)
        if prefiller and not await self._lease(prefiller, len(self._tokens), insist=must_hand_off):
            prefiller = None
            place.read_on_decoder()
        if not self._jobs.has_begun:
            self._route.prefill_worker = place.reader.id
        if prefiller and self._snapshot and await self._prefill(place, prefiller, decoder, self._snapshot.key):
            return True

        if not self._held and not place.decoder.ready and self._fleet.has_ready(*_DECODERS):
            self._leave()  # It has been drained or lost since it was chosen.
            return False
        with closing(self._arrive(place, decoder)) as visit:
            if not visit.end.done():
                self._route.decode_workers.append(place.decoder.id)
            either: list[asyncio.Future[Any]] = [visit.end, decoder.draining]
            await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
            moving = None if visit.end.done() else asyncio.create_task(self._move(visit))
            try:
                end = await visit.ended()
            finally:
                if moving:
                    moving.cancel()
        if self._is_over(end):
            return True
        if not self._snapshot:
            self._leave()
        return False

    async def _prefill(self, place: Place, prefiller: WorkerLink, decoder: WorkerLink, key: str) -> bool:
        """Returns whether the answer has ended."""
        length = told = len(self._tokens)

        def hear(progress: Progress) -> None:
            nonlocal told
            self._hear(progress)
            if progress.pages and not self._held and place.decoder.ready:
                self._held = decoder.start(self._jobs.to_import(key, length, held=True), self._hear)
                told = len(self._tokens)  # The first token may have overtaken the first pages.
            if progress.pages and self._held:
                self._held.send(Command(feed=Feed(job_id=self._held.id, pages=progress.pages)))

        self._trace.enter("prefill", prefiller.load.id)
        with closing(prefiller.start(self._jobs.to_read(place.from_store, export_key=key), hear)) as visit:
            if self._is_over(await visit.ended()):
                return True
        if self._held and (self._held.end.done() or not self._snapshot):
            self._held.close()
            self._held = None
        if self._held:
            self._held.send(Command(resume=Resume(job_id=self._held.id, tokens=self._tokens[told:])))
        return False

    def _arrive(self, place: Place, decoder: WorkerLink) -> Visit:
        if snapshot := self._snapshot:
            self._trace.enter("hand-off", decoder.load.id)
            held, self._held = self._held, None
            return held or decoder.start(self._jobs.to_import(snapshot.key, snapshot.tokens), self._hear)
        self._trace.enter("prefill", decoder.load.id)
        self._reading_on = decoder.load.id
        return decoder.start(self._jobs.to_read(place.from_store), self._hear)

    async def _move(self, visit: Visit) -> None:
        """Asks a draining worker for the request, which goes on there until another has room."""
        if self._snapshot:
            await self._snapshot.released.wait()
        place = await self._fleet.admission.place(lambda: self._jobs.demand(in_hand=True), under_way=True)
        self._leave()
        self._place = place
        length = min(len(self._tokens) + _DRAIN_SLACK_TOKENS, len(self._order.prompt) + self._order.sampler.max_tokens)
        await self._lease(visit.link, length, insist=False)
        # With no lease the export fails, and the request goes on from its tokens.
        visit.send(Command(export=Export(job_id=visit.id, key=self._snapshot.key if self._snapshot else "no lease")))

    def _hear(self, progress: Progress) -> None:
        if progress.token_ids:
            self._tokens += progress.token_ids
            self._last_token_time = time.monotonic()
            if self._place:
                self._place.finish_reading()
            if self._reading_on:
                self._trace.enter("decode", self._reading_on)
                self._reading_on = ""
            self._trace.advance(progress)
            self.mailbox.put(progress)
        elif progress.HasField("imported") and self._snapshot and self._snapshot.tokens and self._place:
            self._release()
            sizes = progress.imported.bytes_by_state
            for state, size in sizes.items():
                self._route.handoff_bytes_by_kind[state] += size
                self._route.handoff_bytes += size
            if sizes:
                self._trace.hand_off(sum(sizes.values()), time.monotonic() - self._last_token_time)
            self._trace.enter("decode", self._place.decoder.id)

    def _is_over(self, end: Progress) -> bool:
        """If not, the request has left its worker, with a whole snapshot or with none."""
        if end.end != Progress.EXPORTED:
            return True
        if end.error:
            log.warning("request %s will be read again: %s", self._order.id, end.error)
            self._release()
        elif self._snapshot:
            self._snapshot.tokens = len(self._tokens) - 1
        return False

    async def _lease(self, exporter: WorkerLink, length: int, *, insist: bool) -> bool:
        """Room in the store for the whole of a snapshot of up to `length` tokens. With `insist`, waits for it."""
        fixed, per_token = exporter.load.snapshot_bytes
        self._snapshot = _Snapshot(self._jobs.new_key())
        size = fixed + length * per_token + self._order.sampler.ByteSize()
        try:
            await self._fleet.leases.take(self._snapshot.key, size, wait=insist)
            return True
        except StoreError as error:
            self._release()
            if insist and not isinstance(error, StoreFullError):
                raise unavailable(f"the state store does not answer: {error}") from None
            log.warning("request %s cannot be handed off, so its decoder reads it: %s", self._order.id, error)
            return False

    def _link(self, load: Load) -> WorkerLink:
        if (link := self._fleet.links.get(load.id)) and link.load is load:
            return link
        raise WorkerLostError(load.id, "it has left the cluster", had_job=False)

    def _leave(self) -> None:
        for held in (self._held, self._place):
            if held:
                held.close()
        self._held, self._place, self._reading_on = None, None, ""

    def _release(self) -> None:
        if self._snapshot:
            self._fleet.leases.release(self._snapshot.key)
            self._snapshot.released.set()
            self._snapshot = None
