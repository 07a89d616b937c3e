"""Every back end honours a plan's copies, masks and prompt log-probabilities."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from baton_store.snapshot.schema import Kind
from baton_workers.engine.plan import Copy, Place, Plan, Row
from tests.support.checkpoints import VOCAB
from tests.support.engines import PAGE, prompt_of, sampler
from tests.support.oracle import NEAR_TIE, final_scores, oracle_for
from tests.support.plans import (
    DRAFTS,
    SLOTS,
    admitting,
    decode,
    every_backend,
    masks_of,
    place_of,
    small_runner,
    state_of,
)
from tests.support.speculation import hot

SPARE, OTHER_SPARE = SLOTS + 1, SLOTS + 2
PREFIX = prompt_of(PAGE + 5)


@pytest.fixture(params=every_backend())
def runner(hybrid, request):
    return small_runner(hybrid, request.param)


def run(runner, plan):
    return runner.submit(replace(plan, drafts=DRAFTS))().rows


def assert_same_state(actual, expected):
    assert actual.keys() == expected.keys()
    for name, rows in expected.items():
        np.testing.assert_array_equal(actual[name], rows, name)


def test_a_checkpoint_stays_as_it_was_and_another_request_goes_on_from_it(hybrid, runner):
    first, length, settings = place_of(1), len(PREFIX), hot()
    prompt, branch = PREFIX + prompt_of(4), PREFIX + prompt_of(3)
    run(runner, admitting(first, prompt, settings, prefills=[Row(1, length, samples=False)]))
    before, checkpoint = state_of(runner, first, length), Place(SPARE, first.pages[:2])
    answer = run(runner, Plan(slot_copies=[Copy(1, SPARE)], prefills=[Row(1, 4)]))[0].tokens
    answer += decode(runner, 1, 3)
    assert_same_state(state_of(runner, checkpoint, length), before)

    second, page_copies = place_of(2), []
    if runner.shares_pages:
        page_copies = [Copy(first.pages[1], second.pages[1])]
        second = Place(2, [first.pages[0], *second.pages[1:]])
    copies = {"slot_copies": [Copy(SPARE, 2)], "page_copies": page_copies}
    hit = run(runner, admitting(second, branch, settings, length, prefills=[Row(2, 3)], **copies))[0].tokens
    hit += decode(runner, 2, 3)
    answer += decode(runner, 1, 1)
    oracle_for(hybrid).check(branch, hit, settings)
    oracle_for(hybrid).check(prompt, answer, settings)
    assert_same_state(state_of(runner, checkpoint, length), before)


def test_copies_come_in_order_and_before_a_new_request_clears_their_source(runner):
    run(runner, admitting(place_of(1), PREFIX[:3], sampler(), prefills=[Row(1, 3)]))
    before = state_of(runner, place_of(1), 3)
    copies = [Copy(1, SPARE), Copy(SPARE, OTHER_SPARE)]
    run(runner, admitting(Place(1, place_of(2).pages), [7], sampler(), slot_copies=copies, prefills=[Row(1, 1)]))
    assert run(runner, Plan(slot_copies=[Copy(1, SPARE)])) == []
    assert_same_state(state_of(runner, Place(OTHER_SPARE, place_of(1).pages), 3), before)
    assert_same_state(
        state_of(runner, Place(SPARE, place_of(2).pages), 1), state_of(runner, place_of(2)._replace(slot=1), 1)
    )


def test_state_may_arrive_pages_first_while_steps_run_and_a_masked_row_need_not_know_its_drafts(hybrid, runner):
    settings, length, target = hot(), len(PREFIX), place_of(2)
    answer = run(runner, admitting(place_of(1), PREFIX, settings, prefills=[Row(1, length)]))[0].tokens
    state = state_of(runner, place_of(1), length)
    for kind in (Kind.PAGED, Kind.SLOT):
        for spec in (spec for spec in runner.schema if spec.kind is kind):
            for span in spec.wire_spans(length):
                runner.write(spec, target, span, state[spec.name][span.start : span.stop])
        decode(runner, 1, 1)
    row = Row(2, 1, masks=masks_of(np.arange(VOCAB)[None] == 299))
    (emitted,) = run(runner, admitting(target, PREFIX + answer, settings, length, redrafts=[2], decodes=[row]))
    assert emitted.tokens == [299]
    assert emitted.next_drafts == runner.read_drafts(2) and len(emitted.next_drafts) >= DRAFTS
    oracle_for(hybrid).check([*PREFIX, *answer, 299], decode(runner, 2, 2), settings)


def test_each_token_obeys_the_mask_for_its_position_and_other_rows_are_left_alone(hybrid, runner):
    prompt, free = prompt_of(4), hot(seed=5)
    settings = hot(seed=2, frequency_penalty=0.5, logit_bias={9: 2}, min_tokens=9, stop_token_ids=[3])
    allowed = np.random.default_rng(0).random((20, VOCAB)) < 0.7
    allowed[:, oracle_for(hybrid).logits(prompt, [0])[0].topk(20).indices] = False
    allowed[1] = np.arange(VOCAB) == 31  # The sign bit of its word.
    others = run(runner, admitting(place_of(1), prompt, free, prefills=[Row(1, 4)]))[0].tokens
    (emitted,) = run(
        runner, admitting(place_of(2), prompt, settings, prefills=[Row(2, 4, masks=masks_of(allowed[:1]))])
    )
    answer, steps = list(emitted.tokens), 1
    while len(answer) < 8:
        drafts, row = emitted.next_drafts, Row(2, 1 + DRAFTS, masks=masks_of(allowed[len(answer) :][: 1 + DRAFTS]))
        other, emitted = run(runner, Plan(decodes=[Row(1, 1 + DRAFTS), row]))
        assert emitted.tokens[:-1] == drafts[: len(emitted.tokens) - 1] and not other.next_drafts
        answer, others, steps = answer + emitted.tokens, others + other.tokens, steps + 1
    assert steps < len(answer), "no draft was accepted"

    allowed[len(answer) :] = True  # Masks last for one step.
    answer += decode(runner, 2, 2)
    oracle_for(hybrid).check(prompt, others, free)
    for index, logits in enumerate(oracle_for(hybrid).logits(prompt, answer)):
        masked = logits.masked_fill(torch.from_numpy(~allowed[index]), -torch.inf)
        scores = final_scores(masked, prompt, answer[:index], settings)
        assert scores.max() - scores[answer[index]] < NEAR_TIE, index


def test_a_mask_that_allows_nothing_gives_no_token(runner):
    row = Row(1, 1, masks=masks_of(np.zeros((1, VOCAB), bool)))
    assert run(runner, admitting(place_of(1), [1], hot(top_p=0.5), prefills=[row]))[0].tokens == [-1]


def test_prompt_logprobs_agree_with_transformers_across_chunks_and_blocks(hybrid, runner):
    prompts = {1: prompt_of(3), 2: prompt_of(23), 3: prompt_of(5)}
    for slot, prompt in prompts.items():
        run(runner, admitting(place_of(slot), prompt, sampler()))
    rows = [Row(1, 3), Row(2, 22, samples=False, prompt_logprobs=3), Row(3, 5, prompt_logprobs=0)]
    unscored, long, short = run(runner, Plan(prefills=rows))
    (last,) = run(runner, Plan(prefills=[Row(2, 1, prompt_logprobs=3)]))
    assert not unscored.prompt_logprobs and not last.prompt_logprobs
    for prompt, emitted, alternatives in ((prompts[2], long, 3), (prompts[3], short, 0)):
        expected = oracle_for(hybrid).logits(prompt[:1], prompt[1:]).log_softmax(1)
        for found, token, logprobs in zip(emitted.prompt_logprobs, prompt[1:], expected, strict=True):
            top = logprobs.topk(alternatives)
            assert list(found.top_token_ids) == top.indices.tolist()
            wanted = [float(logprobs[token]), *top.values.tolist()]
            assert [found.logprob, *found.top_logprobs] == pytest.approx(wanted, abs=1e-4)


@pytest.mark.gpu
def test_copies_masks_and_scores_are_queued_without_waiting_for_the_gpu(hybrid):
    runner, masks = small_runner(hybrid, "cuda"), masks_of(np.arange(VOCAB)[None] == 7)
    run(runner, admitting(place_of(1), PREFIX, hot(), prefills=[Row(1, len(PREFIX))]))
    rows = {"decodes": [Row(1, 1, masks=masks)], "prefills": [Row(2, len(PREFIX), masks=masks, prompt_logprobs=2)]}
    copies = {"slot_copies": [Copy(1, SPARE)], "page_copies": [Copy(1, place_of(3).pages[0])]}
    torch.cuda.set_sync_debug_mode("error")
    try:
        wait = runner.submit(admitting(place_of(2), PREFIX, hot(), drafts=DRAFTS, **rows, **copies))
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert [row.tokens for row in wait().rows] == [[7], [7]]
