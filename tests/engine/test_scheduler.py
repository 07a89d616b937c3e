"""The scheduler against a device made of integers, which notices any use of another request's slot or page."""

from collections import deque

from hypothesis import given, settings
from hypothesis import strategies as st

from baton_protos.v1.worker_pb2 import Job, Progress
from baton_workers.engine.capacity import CONTEXT_SLACK, Capacity
from baton_workers.engine.plan import Emitted
from baton_workers.engine.request import Request, Stage
from baton_workers.engine.scheduler import Scheduler
from tests.support.engines import sampler

PAGE, CONTEXT = 4, 40


class Device:
    """Token i of request r is 1000·r + i. Each cache cell remembers the token that was written to it."""

    def __init__(self, random):
        self.random, self.rows, self.pages, self.cells = random, {}, {}, {}

    def run(self, plan):
        for admission in plan.admissions:
            self.rows[admission.slot] = [admission.tokens[0], admission.consumed]
            self.pages[admission.slot] = {}
        for grant in plan.grants:
            self.pages[grant.slot][grant.place] = grant.page
        decoded = [self._step(row, self.random.randint(1, row.tokens), plan.drafts) for row in plan.decodes]
        return decoded + [Emitted(self._step(row, row.tokens, plan.drafts).tokens[-1:]) for row in plan.prefills]

    def _step(self, row, kept, drafts):
        base, consumed = self.rows[row.slot]
        assert all(self.cells[self._cell(row.slot, position)] == base + position for position in range(consumed))
        drafted_rows = max(drafts - 1, 0) if row.samples else 0
        for position in range(consumed, consumed + max(row.tokens, kept + drafted_rows)):
            self.cells[self._cell(row.slot, position)] = base + position
        self.rows[row.slot][1] += kept
        return Emitted([base + position + 1 for position in range(consumed, consumed + kept)])

    def _cell(self, slot, position):
        return self.pages[slot][position // PAGE], position % PAGE


@settings(max_examples=150)
@given(
    lengths=st.lists(st.tuples(st.integers(1, 15), st.integers(1, 25)), min_size=1, max_size=10),
    slots=st.integers(1, 6),
    spare_pages=st.integers(0, 6),
    chunk=st.integers(1, 20),
    most_drafts=st.integers(0, 7),
    random=st.randoms(use_true_random=True),
)
def test_every_request_ends_whole_and_frees_what_it_held(lengths, slots, spare_pages, chunk, most_drafts, random):
    capacity = Capacity(slots, (CONTEXT + CONTEXT_SLACK) // PAGE + spare_pages, PAGE, CONTEXT, chunk)
    scheduler, device, unfinished, cancelled = Scheduler(capacity, most_drafts), Device(random), deque(), set()
    requests = [
        Request(Job(id=str(r), tokens=range(1000 * r, 1000 * r + n), prompt_length=n, sampler=sampler(wanted)))
        for r, (n, wanted) in enumerate(lengths)
    ]
    arriving = deque(requests)
    for _ in range(3000):
        while arriving and random.random() < 0.6:
            scheduler.add(arriving.popleft())
        victim = random.choice(requests)
        if random.random() < 0.02 and victim not in arriving and victim.stage is not Stage.ENDED:
            scheduler.end(victim)
            cancelled.add(victim)
        scheduler.admit()
        if step := scheduler.plan(lambda rows: random.randint(0, most_drafts)):
            assert sum(row.tokens for row in step.plan.prefills) <= chunk
            unfinished.append((step, device.run(step.plan)))
        while len(unfinished) > bool(step):
            assert all(progress.end != Progress.FAILED for progress in scheduler.digest(*unfinished.popleft()))
        if not unfinished and all(request.stage is Stage.ENDED for request in requests):
            break
    for request in set(requests) - cancelled:
        assert request.tokens == list(range(request.tokens[0], request.tokens[0] + request.max_length))
    assert (scheduler.used_slots, scheduler.used_pages) == (0, 0)
