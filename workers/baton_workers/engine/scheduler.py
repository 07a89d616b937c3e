"""Decides what each step runs: continuous batching, chunked prefill, slots, pages and preemption.

It plans a step before the last one's tokens are back, so it reckons with bounds on each request's length. A slot and
its pages are freed only when no unfinished step or transfer uses them.
"""

from collections import deque
from collections.abc import Callable, Sequence
from typing import NamedTuple

from baton_protos.v1.worker_pb2 import Progress
from baton_workers.engine.capacity import Capacity
from baton_workers.engine.plan import Admission, Emitted, PageGrant, Plan, Row
from baton_workers.engine.request import Request, Stage


class Step(NamedTuple):
    plan: Plan
    requests: list[Request]  # Of the plan's decodes, then its prefills.


class Scheduler:
    def __init__(self, capacity: Capacity, max_drafts: int = 0) -> None:
        self.capacity = capacity
        self.preemptions = 0
        self._max_drafts = max_drafts
        # Stacks, so that memory already touched is used again first.
        self._free_slots = list(range(capacity.slots, 0, -1))
        self._free_pages = list(range(capacity.pages, 0, -1))
        self._waiting: deque[Request] = deque()
        self._placed: dict[str, Request] = {}  # Those with a slot, oldest first.

    @property
    def used_slots(self) -> int:
        return self.capacity.slots - len(self._free_slots)

    @property
    def used_pages(self) -> int:
        return self.capacity.pages - len(self._free_pages)

    def add(self, request: Request) -> None:
        self._waiting.append(request)

    def end(self, request: Request) -> None:
        if request.stage is Stage.WAITING:
            self._waiting.remove(request)
        request.stage = Stage.ENDED
        self._settle(request)

    def admit(self) -> list[Request]:
        """Places waiting requests in order. Returns those that must now be imported, each with a hold on it."""
        imports = []
        while self._waiting and self._free_slots:
            request = self._waiting[0]
            tokens = len(request.tokens) + self._max_drafts
            # A spare page for each placed request, or the newcomer would be preempted at once.
            if self.capacity.pages_for(tokens) + len(self._placed) > len(self._free_pages):
                break
            self._waiting.popleft()
            self._placed[request.id] = request
            request.slot, request.unread, request.stage = self._free_slots.pop(), len(request.tokens), Stage.RUNNING
            self._grow(request, tokens)
            if request.import_key:
                request.stage = Stage.IMPORTING
                request.holds += 1
                imports.append(request)
        return imports

    def imported(self, request: Request, consumed: int, drafts: Sequence[int]) -> None:
        """`consumed` is 0 if the snapshot could not be used."""
        request.import_key = ""
        if request.stage is Stage.IMPORTING:
            request.stage, request.drafts = Stage.RUNNING, drafts
            unread = len(request.tokens) - consumed
            request.unread = 0 if consumed and unread == 1 else unread  # A decode step reads the pending token.
        self.release(request)

    def departures(self) -> list[Request]:
        """Requests that must now be exported, each with a hold on it."""
        ready = [request for request in self._placed.values() if request.stage is Stage.LEAVING and not request.holds]
        for request in ready:
            request.stage = Stage.EXPORTING
            request.holds += 1
        return ready

    def release(self, request: Request) -> None:
        request.holds -= 1
        self._settle(request)

    def plan(self, choose_drafts: Callable[[int], int]) -> Step | None:
        running = [request for request in self._placed.values() if request.stage is Stage.RUNNING]
        decoding = [request for request in running if not request.unread]
        drafts = choose_drafts(len(decoding))
        decodes = self._plan_decodes(decoding, drafts)
        prefills = self._plan_prefills([r for r in running if r.unread and r.stage is Stage.RUNNING])
        if not decodes and not prefills:
            return None

        admissions, grants, redrafts = [], [], []
        for request, row in decodes + prefills:
            if not request.admitted:
                admissions.append(self._admission(request))
                if not request.unread and len(request.drafts) < drafts:
                    redrafts.append(request.slot)
            if request.granted < len(request.pages):
                grants += [PageGrant(row.slot, i, request.pages[i]) for i in range(request.granted, len(request.pages))]
                request.granted = len(request.pages)
            request.holds += 1
            request.fewest_coming += row.samples
            request.most_coming += row.samples if request.unread else row.tokens
            request.unread = max(request.unread - row.tokens, 0)
            if row.samples and request.export_key:
                request.stage = Stage.LEAVING
        plan = Plan(admissions, grants, redrafts, [row for _, row in decodes], [row for _, row in prefills], drafts)
        return Step(plan, [request for request, _ in decodes + prefills])

    def digest(self, step: Step, results: Sequence[Emitted]) -> list[Progress]:
        reports = []
        rows, decodes = (*step.plan.decodes, *step.plan.prefills), len(step.plan.decodes)
        for index, (request, row, emitted) in enumerate(zip(step.requests, rows, results, strict=True)):
            request.fewest_coming -= row.samples
            request.most_coming -= row.tokens if index < decodes else row.samples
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
            tokens = min(1 + drafts, wanted)
            # After the verified tokens, the drafter writes a row for each draft but the last.
            reach = len(request.tokens) + request.most_coming - 1 + tokens + max(drafts - 1, 0)
            if self._grow(request, reach) or (self._make_room(request) and self._grow(request, reach)):
                rows.append((request, Row(request.slot, tokens, True, request.logprobs)))
        return rows

    def _plan_prefills(self, prefilling: list[Request]) -> list[tuple[Request, Row]]:
        rows, budget = [], self.capacity.prefill_tokens
        for request in prefilling:
            if not (tokens := min(request.unread, budget)):
                break
            rows.append((request, Row(request.slot, tokens, tokens == request.unread, request.logprobs)))
            budget -= tokens
        return rows

    def _admission(self, request: Request) -> Admission:
        request.admitted = True
        consumed = len(request.tokens) - (request.unread or 1)
        drafts = () if request.unread else request.drafts
        return Admission(request.slot, tuple(request.tokens), request.prompt_length, consumed, drafts, request.sampler)

    def _grow(self, request: Request, tokens: int) -> bool:
        missing = self.capacity.pages_for(tokens) - len(request.pages)
        if missing > len(self._free_pages):
            return False
        for _ in range(missing):
            request.pages.append(self._free_pages.pop())
        return True

    def _make_room(self, starved: Request) -> bool:
        """Preempts the youngest request unless that is `starved` itself, so the oldest always finishes."""
        if any(request.stage in (Stage.PREEMPTED, Stage.ENDED) for request in self._placed.values()):
            return False  # Pages are about to come back.
        youngest = next(request for request in reversed(self._placed.values()) if request.stage is Stage.RUNNING)
        if youngest is starved:
            return False
        youngest.stage = Stage.PREEMPTED
        self.preemptions += 1
        self._settle(youngest)
        return True

    def _settle(self, request: Request) -> None:
        if request.holds or request.stage not in (Stage.PREEMPTED, Stage.ENDED) or not request.slot:
            return
        del self._placed[request.id]
        self._free_slots.append(request.slot)
        self._free_pages += reversed(request.pages)
        request.slot, request.pages, request.granted, request.admitted = 0, [], 0, False
        if request.stage is Stage.PREEMPTED:  # Its state is computed again from its tokens.
            request.stage = Stage.WAITING
            self._waiting.appendleft(request)
