"""Decides what each step runs: continuous batching, chunked prefill, slots, pages and preemption.

It plans a step before the last one's tokens are back, so it reckons with bounds on each request's length. A slot and
its pages are freed only when no unfinished step or transfer uses them.
"""

from collections import deque
from collections.abc import Callable, Sequence
from typing import NamedTuple

from baton_protos.v1.worker_pb2 import Progress
from baton_workers.engine.cache import Cache, Checkpoint
from baton_workers.engine.capacity import Capacity
from baton_workers.engine.checkpoints import Checkpoints, Saving, Start, StateBytes
from baton_workers.engine.pages import Pages
from baton_workers.engine.plan import Admission, Copy, Emitted, PageGrant, Plan, Row
from baton_workers.engine.request import Request, Stage
from baton_workers.engine.speeds import Speeds


class Step(NamedTuple):
    plan: Plan
    requests: list[Request]  # Of the plan's decodes, then its prefills.
    hits: list[tuple[Request, Checkpoint]]
    savings: list[Saving]


class Scheduler:
    def __init__(self, capacity: Capacity, max_drafts: int, sizes: StateBytes, shares_pages: bool) -> None:
        self.capacity = capacity
        self.preemptions = 0
        self.speeds = Speeds()
        self.pages = Pages(capacity.pages)
        self.cache = Cache(capacity, self.pages, shares_pages)
        self.checkpoints = Checkpoints(self.cache, capacity, sizes, self.speeds)
        self._max_drafts = max_drafts
        self._free_slots = list(range(capacity.slots, 0, -1))  # A stack, like the free pages.
        self._waiting: deque[Request] = deque()
        self._placed: dict[str, Request] = {}  # Those with a slot, oldest first.
        self._hits: list[tuple[Request, Checkpoint]] = []  # To be copied by the next step.

    @property
    def used_slots(self) -> int:
        return self.capacity.slots - len(self._free_slots)

    def add(self, request: Request) -> None:
        request.stage = Stage.WAITING
        self._waiting.append(request)

    def end(self, request: Request) -> None:
        if request.stage is Stage.WAITING:
            self._waiting.remove(request)
        request.stage = Stage.ENDED
        self._settle(request)

    def requeue(self, request: Request) -> None:
        """Takes its slot and pages away. It will be the next to get new ones."""
        request.stage = Stage.PREEMPTED
        self._settle(request)

    def release(self, request: Request) -> None:
        request.holds -= 1
        self._settle(request)

    def admit(self) -> None:
        """Places waiting requests in order. One with a snapshot to start from is then IMPORTING."""
        while self._waiting and self._free_slots:
            request = self._waiting[0]
            if not (start := self.checkpoints.find_start(request)):
                break
            if not self._give_pages(request, start):
                if self._placed or not start.checkpoint:
                    break
                self.cache.drop(start.checkpoint)  # Its partly filled page may be the very one that is missing.
                continue
            self._placed[request.id] = self._waiting.popleft()
            request.slot = self._free_slots.pop()
            self.cache.vacated.discard(request.slot)
            if request.arrival:
                request.stage = Stage.IMPORTING
                request.arrival.shared = len(start.pages) * self.capacity.page_tokens
            elif (checkpoint := start.checkpoint) and request.trail:
                self.cache.count_hit(checkpoint)
                self._hits.append((request, checkpoint))
                request.holds += 1
                request.trail.last_mark = checkpoint.prefix.tokens
                self.begin(request, checkpoint.prefix.tokens)
            else:
                self.begin(request, 0)

    def begin(self, request: Request, consumed: int) -> None:
        """The request runs from the state of that many tokens, which its slot and pages have or are about to get."""
        unread = len(request.tokens) - consumed
        if consumed and unread == 1 and len(request.tokens) > request.prompt_length:
            unread = 0  # A decode step reads the pending token.
        request.stage, request.unread, request.skipped = Stage.RUNNING, unread, consumed
        request.written, request.prompt_scores = 0, []
        self.checkpoints.begin(request)

    def has_pages_for(self, request: Request) -> bool:
        return self.capacity.pages_for(len(request.tokens) + self._max_drafts) <= len(request.pages)

    def plan(self, choose_drafts: Callable[[int], int]) -> Step | None:
        running = [request for request in self._placed.values() if request.stage is Stage.RUNNING]
        hits, self._hits, savings = self._hits, [], self.checkpoints.plan(running)
        # A constrained row's masks follow from its last step's tokens, so it alone waits for them.
        ready = [request for request in running if not request.constraint or request.masks is not None]
        decoding = [request for request in ready if not request.unread]
        drafts = choose_drafts(len(decoding))
        decodes = self._plan_decodes(decoding, drafts)
        prefills = self._plan_prefills([r for r in ready if r.unread and r.stage is Stage.RUNNING])
        if not (decodes or prefills or hits or savings):
            return None

        admissions, grants, redrafts = [], [], []
        for request, row in decodes + prefills:
            if not request.admitted:
                admissions.append(self._admission(request))
                if not request.unread and len(request.drafts) < drafts and not request.constraint:
                    redrafts.append(request.slot)
            if request.granted < len(request.pages):
                grants += [PageGrant(row.slot, i, request.pages[i]) for i in range(request.granted, len(request.pages))]
                request.granted = len(request.pages)
            request.holds += 1
            request.fewest_coming += row.samples
            request.most_coming += row.samples if request.unread else row.tokens
            request.unread = max(request.unread - row.tokens, 0)
            if row.samples:
                request.masks = None
                if request.departure:
                    request.stage = Stage.LEAVING

        slot_copies = [Copy(checkpoint.slot, request.slot) for request, checkpoint in hits]
        slot_copies += [Copy(saving.request.slot, saving.slot) for saving in savings]
        page_copies = [copy for request, hit in hits for copy in self.cache.page_copies(hit, request.pages)]
        vacated, self.cache.vacated = sorted(self.cache.vacated), set()
        rows = [row for _, row in decodes], [row for _, row in prefills]
        plan = Plan(admissions, grants, redrafts, *rows, drafts, vacated, slot_copies, page_copies)
        return Step(plan, [request for request, _ in decodes + prefills], hits, savings)

    def digest(self, step: Step, results: Sequence[Emitted]) -> list[Progress]:
        for request, checkpoint in step.hits:
            request.written = request.skipped
            self.cache.unpin(checkpoint)
            self.release(request)
        for saving in step.savings:
            self.checkpoints.confirm(saving)
            self.release(saving.request)

        reports = []
        rows, decodes = (*step.plan.decodes, *step.plan.prefills), len(step.plan.decodes)
        for index, (request, row, emitted) in enumerate(zip(step.requests, rows, results, strict=True)):
            request.fewest_coming -= row.samples
            request.most_coming -= row.tokens if index < decodes else row.samples
            if index >= decodes:
                request.written = 0 if row.samples else (request.written or request.skipped) + row.tokens
                request.prompt_scores += emitted.prompt_logprobs
            if row.samples and request.stage is not Stage.ENDED:
                reports.append(progress := request.take(emitted))
                if progress.end != Progress.RUNNING:
                    request.stage = Stage.ENDED
            self.release(request)
        return reports

    def _plan_decodes(self, decoding: list[Request], drafts: int) -> list[tuple[Request, Row]]:
        rows = []
        for request in decoding:
            wanted = request.max_length - len(request.tokens) - request.fewest_coming
            if wanted <= 0 or request.stage is not Stage.RUNNING:
                continue
            tokens, masks = min(1 + drafts, wanted), None
            if request.masks is not None:
                tokens = len(masks := request.masks[:tokens])
            # After the verified tokens, the drafter writes a row for each draft but the last.
            reach = len(request.tokens) + request.most_coming - 1 + tokens + max(drafts - 1, 0)
            if self._grow(request, reach) or (self._make_room(request) and self._grow(request, reach)):
                rows.append((request, Row(request.slot, tokens, True, request.logprobs, masks)))
        return rows

    def _plan_prefills(self, prefilling: list[Request]) -> list[tuple[Request, Row]]:
        rows, budget = [], self.capacity.prefill_tokens
        for request in prefilling:
            if not budget:
                break
            tokens = min(self.checkpoints.longest_chunk(request), budget)
            samples = tokens == request.unread
            masks = request.masks[:1] if samples and request.masks is not None else None
            rows.append((request, Row(request.slot, tokens, samples, request.logprobs, masks, request.prompt_logprobs)))
            budget -= tokens
        return rows

    def _admission(self, request: Request) -> Admission:
        request.admitted = True
        consumed = len(request.tokens) - (request.unread or 1)
        drafts = () if request.unread else request.drafts
        return Admission(request.slot, tuple(request.tokens), request.prompt_length, consumed, drafts, request.sampler)

    def _give_pages(self, request: Request, start: Start) -> bool:
        tokens = len(request.tokens) + bool(request.arrival and request.arrival.held) + self._max_drafts
        more = self.capacity.pages_for(tokens) - len(start.pages) + self.pages.count_unused(start.pages)
        # A spare page for each placed request, or the newcomer would be preempted at once.
        if self.pages.used + more + len(self._placed) > self.capacity.pages:
            return False
        request.pages = list(start.pages)
        self.pages.use(request.pages)
        if checkpoint := start.checkpoint:
            checkpoint.pins += 1  # Until the step that copies it has run.
        if self._grow(request, tokens):
            return True
        self.pages.stop_using(request.pages)
        request.pages = []
        if checkpoint:
            self.cache.unpin(checkpoint)
        return False

    def _grow(self, request: Request, tokens: int) -> bool:
        missing = self.capacity.pages_for(tokens) - len(request.pages)
        if missing <= 0:
            return True
        if not self.cache.free_pages(missing):
            return False
        request.pages += self.pages.take(missing)
        return True

    def _make_room(self, starved: Request) -> bool:
        """Preempts the youngest request unless that is `starved` itself, so the oldest always finishes."""
        if any(request.stage in (Stage.PREEMPTED, Stage.ENDED) for request in self._placed.values()):
            return False  # Pages are about to come back.
        youngest = next(request for request in reversed(self._placed.values()) if request.stage is Stage.RUNNING)
        if youngest is starved:
            return False
        self.preemptions += 1
        self.requeue(youngest)
        return True

    def _settle(self, request: Request) -> None:
        if request.holds or request.stage not in (Stage.PREEMPTED, Stage.ENDED) or not request.slot:
            return
        del self._placed[request.id]
        self.checkpoints.finish(request)
        self._free_slots.append(request.slot)
        self.cache.vacated.add(request.slot)
        self.pages.stop_using(request.pages)
        request.slot, request.pages, request.granted, request.admitted = 0, [], 0, False
        if request.stage is Stage.PREEMPTED:  # Its state is computed again from its tokens.
            request.stage, request.drafts = Stage.WAITING, ()
            self._waiting.appendleft(request)
