"""When a request leaves a checkpoint, and which ones are worth copying to the store.

While tokens are read, chunks end at the lengths that the router marked. An answer's end cannot be foreseen, since the
next step is under way before a stop token is seen; so an answer keeps one recent checkpoint, which also serves as its
failover snapshot.
"""

from collections.abc import Iterable
from math import lcm
from typing import NamedTuple

from baton_store.client import Prefix
from baton_store.snapshot.schema import WIRE_PAGE_TOKENS
from baton_workers.engine.cache import Cache, Checkpoint
from baton_workers.engine.capacity import Capacity
from baton_workers.engine.prefixes import PrefixIndex
from baton_workers.engine.request import NEVER, Request, Stage, Trail
from baton_workers.engine.speeds import ASSUMED_TOKENS_PER_SECOND, Speeds

ANSWER_INTERVAL = 48  # With two steps of drafts on top, an answer still ends within 64 tokens of its checkpoint.
SMALLEST_GAIN = 32  # Tokens. Fewer are not worth a slot, or a pause in reading.

_ROUND_TRIP_SECONDS = 0.005  # Of one publication's calls.
_FAILOVER_MARGIN = 2  # A failover snapshot is written and read, so it must save twice its time.


class StateBytes(NamedTuple):
    slot: int
    token: int


class Start(NamedTuple):
    """What a worker already has of a request's state."""

    pages: list[int]  # Full ones, to share.
    checkpoint: Checkpoint | None = None


class Saving(NamedTuple):
    """A checkpoint that a step begins by taking."""

    request: Request
    trail: Trail
    slot: int
    mark: Prefix | None  # None in an answer, whose length is known only when the step before has been digested.


class Publication(NamedTuple):
    checkpoint: Checkpoint
    trail: Trail
    of_answer: bool


class Checkpoints:
    def __init__(self, cache: Cache, capacity: Capacity, sizes: StateBytes, speeds: Speeds) -> None:
        self.finished: list[Trail] = []  # Those whose snapshot nobody will want any more.
        self._cache, self._capacity, self._sizes, self._speeds = cache, capacity, sizes, speeds
        self._publications: dict[Checkpoint, Publication] = {}  # Oldest first.
        self._coming = PrefixIndex[Prefix]()  # Marks that running requests have yet to reach.
        self._answering: set[Trail] = set()  # Those with a checkpoint of their answer.

    def find_start(self, request: Request) -> Start | None:
        """None if a running request is about to leave a checkpoint that is worth waiting for."""
        if not request.trail or request.prompt_logprobs is not None:
            return Start([])
        chain, page_tokens = request.trail.chain, self._capacity.page_tokens
        if request.arrival:
            pages = self._cache.find_pages(chain, request.arrival.tokens)
            # A blob is written whole or not at all.
            return Start(pages[: len(pages) - len(pages) % (lcm(page_tokens, WIRE_PAGE_TOKENS) // page_tokens)])
        hit, mark = self._cache.find(chain), self._coming.longest(chain)
        length = hit.prefix.tokens if hit else 0
        if mark and mark.tokens >= length + SMALLEST_GAIN:
            return None
        return Start(self._cache.pages_to_share(hit), hit) if hit else Start([])

    def begin(self, request: Request) -> None:
        """The request has the state of its `skipped` tokens, and is about to run."""
        if not (trail := request.trail) or not self._capacity.spare_slots:
            return
        previous = request.skipped
        for length in trail.settings.checkpoints:
            # The first case keeps what has just been fetched from the store.
            if request.unread and (length == request.skipped or previous + SMALLEST_GAIN <= length):
                mark = trail.chain.prefix(length)
                if mark not in self._cache and mark.name not in self._coming:
                    trail.marks.append(mark)
                    self._coming.add(mark, mark)
                    previous = length
        if not request.departure:
            request.checkpoint_at = len(request.tokens) + 1

    def longest_chunk(self, request: Request) -> int:
        marks = request.trail.marks if request.trail else ()
        return marks[0].tokens - (len(request.tokens) - request.unread) if marks else request.unread

    def plan(self, running: Iterable[Request]) -> list[Saving]:
        """Each has a hold on its request."""
        savings = []
        for request in running:
            if (trail := request.trail) and request.unread:
                if trail.marks and not self.longest_chunk(request):
                    mark = trail.marks.popleft()
                    if slot := self._cache.take_slot():
                        savings.append(Saving(request, trail, slot, mark))
                    else:
                        self._coming.discard(mark.name)
            elif trail and len(request.tokens) >= request.checkpoint_at and (slot := self._roll(request, trail)):
                savings.append(Saving(request, trail, slot, None))
        for saving in savings:
            saving.request.holds += 1
        return savings

    def confirm(self, saving: Saving) -> None:
        """Call when its step has run, before the request takes that step's tokens."""
        request, trail, slot, mark = saving
        length, checkpoint = mark.tokens if mark else len(request.tokens) - 1, None
        # The state of an answer that has ended may have run past its last token.
        if (mark or request.stage is not Stage.ENDED) and trail.chain.prefix(length) not in self._cache:
            gain = max(length - trail.last_mark, 1)
            worth = gain / (self._sizes.slot + gain * self._sizes.token)
            checkpoint = self._cache.add(trail.chain, length, slot, request.pages, worth)
        if mark:
            self._coming.discard(mark.name)

        if not checkpoint:
            self._cache.return_slot(slot)
        elif mark:
            trail.last_mark = length
            self._cache.make_lasting(checkpoint)
            if request.departure:  # After the export, its pages will be in the store already.
                trail.unpublished.append(checkpoint)
            else:
                self._offer(Publication(checkpoint, trail, of_answer=False))
        else:
            if trail.newest:
                self._cache.drop(trail.newest)
            trail.newest = checkpoint
            if self._protects(trail, length):
                self._publications[checkpoint] = Publication(checkpoint, trail, of_answer=True)

    def finish(self, request: Request) -> None:
        """The request is giving up its slot, for good or until it is placed again."""
        if not (trail := request.trail):
            return
        request.checkpoint_at = NEVER
        while trail.marks:
            self._coming.discard(trail.marks.pop().name)
        while trail.unpublished:
            self._offer(Publication(trail.unpublished.pop(0), trail, of_answer=False))
        self._answering.discard(trail)
        newest, trail.newest = trail.newest, None
        if trail.settings.reusable:
            if newest and not newest.dropped:
                self._cache.make_lasting(newest)
                self._offer(Publication(newest, trail, of_answer=True))
            return
        if newest:
            self._cache.drop(newest)
        if request.stage is Stage.ENDED:
            self.finished.append(trail)

    def next_publication(self) -> Publication | None:
        """Its checkpoint is pinned, for the caller to unpin."""
        while self._publications:
            checkpoint, trail, _ = publication = self._publications.pop(next(iter(self._publications)))
            if not checkpoint.dropped and checkpoint.prefix.tokens > trail.stored:
                checkpoint.pins += 1
                return publication
        return None

    def seconds_saved(self, trail: Trail, tokens: int) -> float:
        return tokens / (trail.settings.tokens_per_second or ASSUMED_TOKENS_PER_SECOND)

    def _roll(self, request: Request, trail: Trail) -> int | None:
        """A slot for the answer's next checkpoint, if it is to have one now."""
        length, every = len(request.tokens), trail.settings.snapshot_every
        interval = min(every or ANSWER_INTERVAL, ANSWER_INTERVAL)
        if not trail.newest and length < trail.last_mark + interval:
            request.checkpoint_at = trail.last_mark + interval  # The prompt's own is near enough until then.
            return None
        request.checkpoint_at = length + interval
        if not trail.settings.reusable and not self._protects(trail, length):
            return None
        # Answers may have half of the spare slots, or a full batch would push out every prompt.
        if trail not in self._answering and 2 * len(self._answering) >= self._capacity.spare_slots:
            return None
        if slot := self._cache.take_slot():
            self._answering.add(trail)
        return slot

    def _offer(self, publication: Publication) -> None:
        """To the store's cache, if fetching it will be quicker than reading its tokens."""
        checkpoint, trail, _ = publication
        length = checkpoint.prefix.tokens
        if self._seconds_to_publish(trail, length) < self.seconds_saved(trail, length - trail.stored):
            self._publications[checkpoint] = publication

    def _protects(self, trail: Trail, length: int) -> bool:
        """Whether an answer is due for a failover snapshot."""
        if trail.settings.HasField("snapshot_every"):
            return 0 < trail.settings.snapshot_every <= length + 1 - trail.stored
        cost = _ROUND_TRIP_SECONDS + self._seconds_to_publish(trail, length)
        return _FAILOVER_MARGIN * cost < self.seconds_saved(trail, length - trail.stored)

    def _seconds_to_publish(self, trail: Trail, length: int) -> float:
        new_tokens = max(length - max(trail.stored, trail.moved), 0)
        return self._speeds.transfer_seconds(self._sizes.slot + new_tokens * self._sizes.token)
