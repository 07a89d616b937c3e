"""The scheduler and its cache against a device made of integers, which notices any use of the wrong slot or page."""

from collections import deque
from itertools import accumulate

from hypothesis import given, settings
from hypothesis import strategies as st

from baton_protos.v1.worker_pb2 import Caching, Job, Progress
from baton_workers.engine.capacity import CONTEXT_SLACK, Capacity
from baton_workers.engine.checkpoints import StateBytes
from baton_workers.engine.plan import Emitted
from baton_workers.engine.request import Request, Stage
from baton_workers.engine.scheduler import Scheduler
from tests.support.engines import sampler

CONTEXT, STOP = 330, 0


def step(state, token):
    return hash((state, token))


def states(tokens):
    """After 0, 1, 2, … tokens."""
    return list(accumulate(tokens, step, initial=0))


def follower(state):
    return state % 211


def continuation(prompt, count):
    tokens, state = list(prompt), states(prompt)[-1]
    for _ in range(count):
        tokens.append(follower(state))
        state = step(state, tokens[-1])
        if tokens[-1] == STOP:
            break
    return tokens


class Device:
    """A slot holds a hash of the tokens that it has consumed. So does each row of a page, up to its own token."""

    def __init__(self, random, page_tokens):
        self.random, self.page_tokens = random, page_tokens
        self.slots, self.rows, self.tokens, self.consumed, self.pages = {}, {}, {}, {}, {}
        self.prefilled = 0

    def run(self, plan):
        for slot in plan.vacated:
            self.slots.pop(slot, None)
        for source, target in plan.slot_copies:
            self.slots[target] = self.slots[source]
        for source, target in plan.page_copies:
            self.rows[target] = dict(self.rows[source])
        for slot, tokens, _, consumed, *_ in plan.admissions:
            self.tokens[slot], self.consumed[slot], self.pages[slot] = list(tokens), consumed, {}
            if not consumed:
                self.slots[slot] = 0
        for grant in plan.grants:
            self.pages[grant.slot][grant.place] = grant.page
        self.prefilled += sum(row.tokens for row in plan.prefills)
        decoded = [self._step(row, self.random.randint(1, row.tokens), plan.drafts) for row in plan.decodes]
        return decoded + [self._step(row, row.tokens, plan.drafts) for row in plan.prefills]

    def _step(self, row, kept, drafts):
        slot, tokens, start = row.slot, self.tokens[row.slot], self.consumed[row.slot]
        expected, known = states(tokens[:start]), len(tokens)
        assert self.slots[slot] == expected[-1]
        assert [self._page(slot, at)[at % self.page_tokens] for at in range(start)] == expected[1:]
        for at in range(start, start + max(row.tokens, kept + (max(drafts - 1, 0) if row.samples else 0))):
            if at < start + kept:
                self.slots[slot] = step(self.slots[slot], tokens[at])
                if at + 1 == len(tokens):
                    tokens.append(follower(self.slots[slot]))
            self._page(slot, at)[at % self.page_tokens] = self.slots[slot] if at < start + kept else "rejected"
        self.consumed[slot] += kept
        return Emitted(tokens[known:])

    def _page(self, slot, position):
        return self.rows.setdefault(self.pages[slot][position // self.page_tokens], {})


class Bench:
    def __init__(self, capacity, drafts, random):
        self.scheduler, self.drafts, self.random = (
            Scheduler(capacity, drafts, StateBytes(1000, 10), True),
            drafts,
            random,
        )
        self.device, self.unfinished, self.publishing = Device(random, capacity.page_tokens), deque(), None

    def request(self, prompt, wanted, marks=(), salt=b"root"):
        caching = Caching(root=salt, reusable=True, checkpoints=marks, snapshot_every=40)
        settings = sampler(wanted, stop_token_ids=[STOP])
        return Request(
            Job(
                id=str(self.random.random()),
                tokens=prompt,
                prompt_length=len(prompt),
                sampler=settings,
                caching=caching,
            )
        )

    def turn(self):
        scheduler = self.scheduler
        scheduler.admit()
        if step := scheduler.plan(lambda rows: self.random.randint(0, self.drafts)):
            assert sum(row.tokens for row in step.plan.prefills) <= scheduler.capacity.prefill_tokens
            self.unfinished.append((step, self.device.run(step.plan)))
        while len(self.unfinished) > bool(step):
            assert all(progress.end != Progress.FAILED for progress in scheduler.digest(*self.unfinished.popleft()))

        if self.publishing and self.random.random() < 0.3:
            checkpoint, trail, _ = self.publishing
            assert self.device.slots[checkpoint.slot] == states(trail.chain.tokens[: checkpoint.prefix.tokens])[-1]
            scheduler.cache.unpin(checkpoint)
            self.publishing = None
        self.publishing = self.publishing or scheduler.checkpoints.next_publication()

    def finish(self, *requests):
        for request in requests:
            self.scheduler.add(request)
        for _ in range(5000):
            self.turn()
            if not self.unfinished and not self.publishing and not self.scheduler.used_slots:
                break
        return requests[-1] if requests else None


@settings(max_examples=120)
@given(
    count=st.integers(1, 10),
    slots=st.integers(1, 6),
    spare_slots=st.integers(0, 8),
    page_tokens=st.sampled_from([16, 64, 128]),
    spare_pages=st.integers(0, 12),
    chunk=st.integers(20, 200),
    drafts=st.integers(0, 7),
    random=st.randoms(use_true_random=True),
)
def test_every_request_ends_whole_and_frees_what_it_held(
    count, slots, spare_slots, page_tokens, spare_pages, chunk, drafts, random
):
    pages = -(-(CONTEXT + CONTEXT_SLACK) // page_tokens) + spare_pages
    bench = Bench(Capacity(slots, pages, page_tokens, CONTEXT, chunk, spare_slots), drafts, random)
    scheduler, requests, cancelled = bench.scheduler, [], set()
    for _ in range(5000):
        while len(requests) < count and random.random() < 0.1:
            earlier = random.choice(requests).tokens[: random.randint(0, 400)] if requests else []
            prompt = [*earlier, *random.choices(range(1, 3), k=random.randint(1, 90))][: CONTEXT - 10]
            marks = sorted({random.randrange(len(prompt)) for _ in range(3)} - {0})
            requests.append(bench.request(prompt, random.randint(1, min(120, CONTEXT - len(prompt))), marks))
            scheduler.add(requests[-1])
        if requests and random.random() < 0.01 and (victim := random.choice(requests)).stage is not Stage.ENDED:
            scheduler.end(victim)
            cancelled.add(victim)
        bench.turn()
        if len(requests) == count and all(request.stage is Stage.ENDED for request in requests):
            break
    bench.finish()

    for request in set(requests) - cancelled:
        assert request.tokens == continuation(request.tokens[: request.prompt_length], request.sampler.max_tokens)
    assert (scheduler.used_slots, scheduler.pages.used) == (0, 0)
    while scheduler.cache.evict(lambda checkpoint: checkpoint.lasting):
        pass
    assert (len(scheduler.cache), scheduler.pages.free) == (0, pages)
    assert all(scheduler.cache.take_slot() for _ in range(spare_slots)) and not scheduler.cache.take_slot()


@given(st.randoms(use_true_random=True), st.integers(0, 7), st.integers(1, 150))
@settings(max_examples=40)
def test_the_next_turn_starts_within_64_tokens_of_the_end_of_the_answer(random, drafts, wanted):
    bench = Bench(Capacity(2, 100, 16, CONTEXT, 64, spare_slots=8), drafts, random)
    prompt = random.choices(range(1, 200), k=100)
    first = bench.finish(bench.request(prompt, wanted, [95]))
    assert len(first.tokens) - bench.finish(bench.request([*first.tokens, 7, 7], 1)).skipped <= 64


@given(st.randoms(use_true_random=True))
@settings(max_examples=5)
def test_a_burst_reads_a_shared_prefix_once_and_holds_it_once(random):
    bench = Bench(Capacity(8, 40, 16, CONTEXT, 512, spare_slots=8), 0, random)
    burst = [bench.request([*range(1, 257), own], 20, [255]) for own in range(1, 9)]
    bench.finish(*burst)
    assert [request.skipped for request in burst] == [0] + [255] * 7
    assert not bench.scheduler.preemptions


@given(st.randoms(use_true_random=True))
@settings(max_examples=5)
def test_what_saves_the_least_for_its_bytes_is_evicted_first(random):
    bench = Bench(Capacity(1, 100, 16, CONTEXT, 512, spare_slots=3), 0, random)

    def skipped(token, length):
        return bench.finish(bench.request([token] * length, 1, [length - 1])).skipped

    assert [skipped(1, 300), skipped(2, 50), skipped(2, 50), skipped(2, 50), skipped(3, 60)] == [0, 0, 49, 49, 0]
    skipped(4, 100)
    assert [skipped(1, 300), skipped(2, 50), skipped(3, 60)] == [299, 49, 0]
    for token in range(5, 40):  # In the end, what nobody asks for goes however much it saved.
        skipped(token, 60)
    assert not skipped(1, 300)
