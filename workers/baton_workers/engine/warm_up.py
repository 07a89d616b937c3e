"""Runs made-up requests through a runner, so that nothing is compiled or first allocated once it serves."""

from collections.abc import Iterable

import numpy as np

from baton_protos.v1.snapshot_pb2 import Sampler
from baton_workers.engine.plan import Admission, Copy, Place, Plan, Row, Runner
from baton_workers.models.batch import mask_of

_SAMPLER = Sampler(temperature=1, top_p=0.9, top_k=2, repetition_penalty=1.5, logprobs=1)


def warm_up(runner: Runner, shapes: Iterable[tuple[int, int]]) -> None:
    """Each shape is (requests, prompt tokens of each). They have no pages, so they all write to the padding page."""
    capacity, drafts = runner.capacity, runner.speculation.drafts
    for requests, tokens in shapes:
        slots, tokens = range(1, min(requests, capacity.slots) + 1), min(tokens, capacity.max_context)
        admissions = [Admission(slot, [0] * tokens, tokens, 0, (), _SAMPLER) for slot in slots]
        runner.submit(Plan(admissions, prefills=[Row(slot, tokens, logprobs=1) for slot in slots], drafts=drafts))()
        runner.submit(Plan(decodes=[Row(slot, 1 + drafts, logprobs=1) for slot in slots], drafts=drafts))()
    _use_every_option(runner)
    for spec in runner.schema:
        place, span = Place(slot=1, pages=[0]), range(1)
        runner.write(spec, place, span, runner.read(spec, place, span))


def _use_every_option(runner: Runner) -> None:
    drafts, spare = runner.speculation.drafts, runner.capacity.slots + 1
    masks = np.stack([mask_of([0], runner.vocab_size)] * (1 + drafts))
    tokens = min(2, runner.capacity.prefill_tokens)
    chunk = Row(1, tokens, masks=masks[:1], prompt_logprobs=1)
    runner.submit(Plan([Admission(1, [0] * tokens, tokens, 0, (), _SAMPLER)], prefills=[chunk], drafts=drafts))()
    runner.submit(Plan(decodes=[Row(1, 1 + drafts, masks=masks)], drafts=drafts))()
    if runner.capacity.spare_slots:
        runner.submit(Plan(slot_copies=[Copy(1, spare), Copy(spare, 1)]))()
        runner.submit(Plan(vacated=[spare]))()
    if runner.shares_pages and runner.capacity.pages:
        runner.submit(Plan(page_copies=[Copy(0, 1)]))()
