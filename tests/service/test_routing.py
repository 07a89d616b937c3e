"""What the router does with room and load."""

import asyncio
import time
from contextlib import closing

import grpc
import pytest

from baton import AsyncClient, Sampling
from baton.router import leases
from baton_workers.config import Speculation
from tests.support import checkpoints
from tests.support.clusters import in_process, is_idle, refusal
from tests.support.engines import prompt_of
from tests.support.oracle import oracle_for
from tests.support.programs import eventually

SHORT = Sampling(max_tokens=6, temperature=0, ignore_eos=True)
LONG = Sampling(max_tokens=4000, temperature=0, ignore_eos=True)


def answered(folder, client, length=30):
    answer = client.generate(prompt_of(length), SHORT)
    oracle_for(folder).check(prompt_of(length), list(answer.token_ids))
    return answer.route


def at_once(service, prompts, sampling=SHORT):
    async def crowd():
        async with AsyncClient(service.address) as client:
            return await asyncio.gather(*(client.generate(prompt, sampling) for prompt in prompts))

    return asyncio.run(crowd())


def test_a_colocated_worker_hands_nothing_off(hybrid):
    with in_process(hybrid, ["colocated"], "auto") as service:
        route = answered(hybrid, service.client)
    assert (route.prefill_worker, route.decode_workers, route.handoff_bytes) == ("colocated-0", ["colocated-0"], 0)


def test_load_spreads_over_the_workers(hybrid):
    with in_process(hybrid, ["prefill", "prefill", "decode", "decode"]) as service:
        routes = [answer.route for answer in at_once(service, [prompt_of(400)] * 12)]
    assert {route.prefill_worker for route in routes} == {"prefill-0", "prefill-1"}
    assert {route.decode_workers[0] for route in routes} == {"decode-2", "decode-3"}


def test_usage_counts_drafts(hybrid):
    with in_process(hybrid, speculation=Speculation.parse("mtp:3")) as service:
        usage = service.client.generate("a", Sampling(max_tokens=60, temperature=2, seed=1, ignore_eos=True)).usage
    assert 0 < usage.accepted_tokens < usage.completion_tokens == 60
    steps = 59 - usage.accepted_tokens
    assert 3 * (steps - 3) <= usage.drafted_tokens <= 3 * steps  # The last steps draft no more than is wanted.


def test_a_full_queue_refuses_at_once(hybrid):
    async def overfill(service):
        async with AsyncClient(service.address) as client:
            with closing(service.client.stream("a", LONG)) as running:
                next(running)
                queued = asyncio.create_task(client.generate("a", SHORT))
                while not (await client.status()).queued_requests:
                    await asyncio.sleep(0.01)
                error = refusal(service.client.generate, "a", SHORT)
            return error, await queued

    with in_process(hybrid, max_requests=1, max_queue=1) as service:
        error, answer = asyncio.run(overfill(service))
    assert error.code == grpc.StatusCode.RESOURCE_EXHAUSTED and "queue of 1" in error.message
    assert answer.finish_reason == "length"


def test_a_small_store_takes_hand_offs_in_turn_and_leaves_larger_ones_to_the_decoder(hybrid):
    with in_process(hybrid, store_bytes=60_000) as service:
        assert all(answer.route.handoff_bytes > 30_000 for answer in at_once(service, [prompt_of(30)] * 8))
        route = answered(hybrid, service.client, length=200)
        eventually(lambda: is_idle(service.client))
    assert (route.prefill_worker, route.handoff_bytes) == ("decode-1", 0)


def test_a_lease_outlasts_a_slow_prefill(hybrid, monkeypatch):
    monkeypatch.setattr(leases, "LEASE_SECONDS", 1.5)
    with in_process(hybrid) as service:
        runner = service.runner("prefill-0")
        submit = runner.submit
        monkeypatch.setattr(runner, "submit", lambda plan: (time.sleep(2.5), submit(plan))[1])
        assert answered(hybrid, service.client).handoff_bytes


@pytest.mark.parametrize("lost", ["store", "prefill-0"])
@pytest.mark.parametrize("mode", ["auto", "always"])
def test_losing_the_way_to_hand_off(hybrid, mode, lost):
    with in_process(hybrid, mode=mode) as service:
        (service.workers | {"store": service.store})[lost].close()
        service.client.status()
        if mode == "auto":
            assert answered(hybrid, service.client).prefill_worker == "decode-1"
        else:
            assert refusal(service.client.generate, "a", SHORT).code == grpc.StatusCode.UNAVAILABLE


def test_pages_reach_the_decoder_while_the_prompt_is_still_being_read(hybrid, monkeypatch):
    with in_process(hybrid, prefill_tokens=256, speculation=Speculation.parse("mtp:2")) as service:
        prefiller, decoder, written = service.runner("prefill-0"), service.runner("decode-1"), []
        submit, write = prefiller.submit, decoder.write

        def wait_before_the_last_chunk(plan):
            if any(row.samples for row in plan.prefills):
                eventually(lambda: written)
            return submit(plan)

        monkeypatch.setattr(prefiller, "submit", wait_before_the_last_chunk)
        monkeypatch.setattr(decoder, "write", lambda *part: (written.append((part[0].name, part[2])), write(*part)))
        route = answered(hybrid, service.client, length=2000)
        eventually(lambda: is_idle(service.client))
    assert len(written) == len(set(written))
    assert route.handoff_bytes_by_kind["attention.kv"] == 2000 * 2 * 2 * 32 * 4


def test_gateways_see_each_others_load_and_cache(hybrid):
    with in_process(hybrid, ["colocated"] * 2, "auto", max_requests=1) as service:
        answered(hybrid, service.client, length=300)
        other, *_ = service.start_gateway()
        again = other.generate(prompt_of(300), SHORT)
        assert again.usage.cached_tokens == 299
        with closing(service.client.stream("a", LONG)) as running:
            next(running)
            (busy,) = (worker.id for worker in other.status().workers if worker.active_requests)
            assert busy not in answered(hybrid, other, length=300).decode_workers


def test_a_folder_with_no_tokenizer_serves_ids(tmp_path):
    with in_process(checkpoints.write_text_model(tmp_path, "qwen3"), ["colocated"], "auto") as service:
        answered(tmp_path, service.client)
        for prompt, sampling in (("a", SHORT), ([{"role": "user"}], SHORT), ([1], Sampling(stop=["a"]))):
            assert "token ids only" in refusal(service.client.generate, prompt, sampling).message
