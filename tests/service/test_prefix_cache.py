"""Reuse of earlier requests' work, on one worker and through the store. transformers judges every answer."""

import pytest
import redis

from baton import Sampling
from baton.router.policy import choose
from baton_workers.config import Speculation
from benchmarks import reuse
from tests.support.clusters import in_process, is_idle
from tests.support.engines import prompt_of
from tests.support.oracle import oracle_for
from tests.support.programs import eventually

MTP = Speculation.parse("mtp:3")


@pytest.fixture(scope="module")
def service(hybrid):
    with in_process(hybrid, speculation=MTP) as service:
        yield service
        eventually(lambda: is_idle(service.client))


def ask(folder, client, prompt, count=4, **options):
    answer = client.generate(prompt, Sampling(max_tokens=count, temperature=0, ignore_eos=True), **options)
    oracle_for(folder).check(prompt, list(answer.token_ids))
    return answer


def stored(service, entries):
    eventually(lambda: service.client.status().store.cache_entries >= entries)


def test_a_new_prompt_reports_no_cached_tokens_and_its_repeat_nearly_all(hybrid, service):
    answers = [ask(hybrid, service.client, prompt_of(300)) for _ in range(2)]
    assert [answer.usage.cached_tokens for answer in answers] == [0, 299]


def test_pages_that_the_decoder_holds_are_not_sent_again(hybrid, service):
    prompt, token_bytes = prompt_of(650), 2 * 2 * 32 * 4
    routes = [ask(hybrid, service.client, tokens, 20).route for tokens in (prompt, prompt + prompt_of(50))]
    assert [route.handoff_bytes_by_kind["attention.kv"] // token_bytes for route in routes] == [650, 700 - 640]


def test_a_salt_keeps_tenants_apart(hybrid, service):
    answers = [ask(hybrid, service.client, prompt_of(200), cache_salt=salt) for salt in ("a", "b", "", "a")]
    assert [answer.usage.cached_tokens for answer in answers] == [0, 0, 0, 199]


@pytest.mark.parametrize("shared", [100, 480, 3900])
def test_questions_after_a_shared_prefix_hit_from_the_third_on(hybrid, service, shared):
    prompts = [[*prompt_of(shared, seed=1), question, *prompt_of(70, question)] for question in range(10)]
    answers = [service.client.generate(prompt, Sampling(max_tokens=3, temperature=0)) for prompt in prompts]
    assert all(shared - 64 <= answer.usage.cached_tokens <= shared for answer in answers[2:])
    oracle_for(hybrid).check(prompts[-1], list(answers[-1].token_ids))


def test_a_turn_hits_although_the_template_has_rewritten_the_answer_before_it(hybrid, service):
    chat = [{"role": "system", "content": "Be brief. " * 20}, {"role": "user", "content": "Why? " * 20}]
    first = service.client.generate(chat, Sampling(max_tokens=10))
    chat += [{"role": "assistant", "content": "Not what it said."}, {"role": "user", "content": "Go on."}]
    second = service.client.generate(chat, Sampling(max_tokens=10, temperature=0))
    assert first.usage.prompt_tokens - 32 <= second.usage.cached_tokens < first.usage.prompt_tokens
    oracle_for(hybrid).check(service.client.tokenize(chat), list(second.token_ids))


def test_a_prompt_that_is_to_be_scored_is_read_whole(hybrid, service):
    sampling = Sampling(max_tokens=1, prompt_logprobs=0)
    first, again = (service.client.generate(prompt_of(150), sampling) for _ in range(2))
    assert again.usage.cached_tokens == 0 and len(again.prompt_logprobs) == len(first.prompt_logprobs) >= 149


@pytest.mark.parametrize("speculate", ["off", "mtp:3"])
@pytest.mark.parametrize("cache", [False, True])
def test_five_turns(hybrid, cache, speculate):
    settings = {"prefix_cache": cache, "speculation": Speculation.parse(speculate)}
    with in_process(hybrid, ["colocated"], "auto", **settings) as service:
        history = []
        for turn in range(5):
            answer = ask(hybrid, service.client, prompt := history + prompt_of(45, turn), 70)
            assert len(history) - answer.usage.cached_tokens <= 64 if cache else not answer.usage.cached_tokens
            history = prompt + list(answer.token_ids)
        if not cache:
            eventually(lambda: not service.status_of("colocated-0").cached_prefixes)
            eventually(lambda: not service.client.status().store.cache_entries)


def test_a_conversation_goes_on_rightly_after_a_stop_inside_accepted_drafts(hybrid):
    # With so few tokens to choose from, most drafts are accepted.
    few = {"temperature": 1, "seed": 3, "logit_bias": dict.fromkeys(range(10, 40), 30)}
    with in_process(hybrid, ["colocated"], "auto", speculation=MTP) as service:
        for stop in range(10, 16):
            prompt = prompt_of(60, stop)
            answer = service.client.generate(
                prompt, Sampling(max_tokens=300, min_tokens=70, stop_token_ids=[stop], **few)
            )
            assert answer.usage.accepted_tokens > answer.usage.completion_tokens / 4
            assert ask(hybrid, service.client, [*prompt, *answer.token_ids, 5]).usage.cached_tokens > 60


def test_drafts_are_as_good_after_a_hit(hybrid, service):
    sampling = Sampling(max_tokens=80, temperature=2, seed=1, ignore_eos=True)
    first, again = (service.client.generate(prompt_of(333), sampling) for _ in range(2))
    assert (again.token_ids, again.usage.accepted_tokens) == (first.token_ids, first.usage.accepted_tokens)
    assert again.usage.cached_tokens and again.usage.accepted_tokens


@pytest.mark.parametrize("page_tokens", [16, 128])
def test_a_local_hit_is_extended_from_the_store(hybrid, page_tokens):
    a, b, c = prompt_of(300), prompt_of(1500), prompt_of(20)
    with in_process(hybrid, ["colocated"], "auto", speculation=MTP, page_tokens=page_tokens) as service:
        ask(hybrid, service.client, a)
        holder = service.workers.pop("colocated-0")
        service.start_worker("colocated-1", page_tokens=64)
        eventually(lambda: [(w.id, w.state) for w in service.client.status().workers] == [("colocated-1", "ready")])
        assert ask(hybrid, service.client, a + b).usage.cached_tokens == 299
        stored(service, 2)

        service.workers = {"colocated-0": holder}
        eventually(lambda: [(w.id, w.state) for w in service.client.status().workers] == [("colocated-0", "ready")])
        before = service.status_of("colocated-0").prefilled_tokens
        assert ask(hybrid, service.client, a + b + c).usage.cached_tokens == 1799
        assert service.status_of("colocated-0").prefilled_tokens - before == 21


def test_without_redis_requests_are_slower_never_wrong(hybrid, redis_server):
    def on_a_new_worker():
        service.start_worker("prefill-0")
        eventually(lambda: not service.status_of("prefill-0").prefilled_tokens and service.client.status().ready)
        answer = ask(hybrid, service.client, prompt_of(1500))
        assert answer.route.handoff_bytes
        return answer.usage.cached_tokens

    with in_process(hybrid, redis=redis_server.url) as service, redis.Redis.from_url(redis_server.url) as observer:
        ask(hybrid, service.client, prompt_of(1500))
        stored(service, 1)
        redis_server.stop()
        assert on_a_new_worker() in (0, 1499)
        redis_server.start()
        eventually(lambda: observer.keys() and not service.client.status().store.catalog_away)
        eventually(lambda: on_a_new_worker() == 1499)


@pytest.mark.slow
def test_chats_over_four_workers_reuse_nine_tenths_of_what_they_could(hybrid):
    assert reuse.measure(hybrid, choose, reuse.Workload(chats=8, at_once=4, turns=4, answer_tokens=60)) >= 0.9
