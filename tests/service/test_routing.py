"""What the router does when room, the catalog or a worker runs out."""

import asyncio
import time
import urllib.error
import urllib.request
from contextlib import closing

import grpc
import pytest
import redis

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
        runner = service.workers["prefill-0"]._engine.runner
        submit = runner.submit
        monkeypatch.setattr(runner, "submit", lambda plan: (time.sleep(2.5), submit(plan))[1])
        assert answered(hybrid, service.client).handoff_bytes


def test_without_redis_requests_are_slower_never_wrong(hybrid, redis_server):
    with in_process(hybrid, redis=redis_server.url) as service, redis.Redis.from_url(redis_server.url) as observer:
        assert answered(hybrid, service.client).handoff_bytes
        eventually(lambda: not observer.keys())
        assert observer.info("commandstats")["cmdstat_set"]["calls"] == 1
        redis_server.stop()
        assert not answered(hybrid, service.client).handoff_bytes
        redis_server.start()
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


def lose_serving_worker(service):
    busy = eventually(
        lambda: [w.id for w in service.client.status().workers if w.role == "decode" and w.active_requests]
    )
    service.workers[busy[0]].close()


def test_a_stream_goes_on_unchanged_when_its_worker_is_lost(hybrid):
    letters = dict.fromkeys(range(64, 67), 8)  # a, b and c, so that text is often held back for the stop string.
    sampling = Sampling(
        max_tokens=400, temperature=1, seed=4, frequency_penalty=0.01, logit_bias=letters, stop=["ab!"], ignore_eos=True
    )
    with in_process(hybrid, ["prefill", "decode", "decode"], speculation=Speculation.parse("mtp:2")) as service:
        undisturbed, stream = service.client.generate("a", sampling), service.client.stream("a", sampling)
        responses = [next(stream) for _ in range(5)]
        lose_serving_worker(service)
        responses += stream
    assert [token for response in responses for token in response.token_ids] == undisturbed.token_ids
    assert "".join(response.text for response in responses) == undisturbed.text
    assert (responses[-1].route.decode_workers, responses[-1].usage.completion_tokens) == (
        ["decode-1", "decode-2"],
        400,
    )


def test_a_request_does_not_outlive_two_workers(hybrid):
    with in_process(hybrid, ["decode"] * 3, "auto") as service:
        stream = service.client.stream("a", LONG)
        next(stream)
        lose_serving_worker(service)
        lose_serving_worker(service)
        assert "decode-1 was lost" in refusal(list, stream).message
        answered(hybrid, service.client)


def test_losing_the_last_decode_worker_ends_its_streams_with_an_error(hybrid):
    with in_process(hybrid) as service:
        stream = service.client.stream("a", LONG)
        next(stream), next(stream)
        service.workers["decode-1"].close()
        error = refusal(list, stream)
        assert error.code == grpc.StatusCode.UNAVAILABLE and "decode-1 was lost" in error.message
        assert [worker.state for worker in service.client.status().workers] == ["ready", "failed"]
        with pytest.raises(urllib.error.HTTPError, match="503"):
            urllib.request.urlopen(f"http://127.0.0.1:{service.http_port}/health")


def test_a_folder_with_no_tokenizer_serves_ids(tmp_path):
    with in_process(checkpoints.write_text_model(tmp_path, "qwen3"), ["colocated"], "auto") as service:
        answered(tmp_path, service.client)
        for prompt, sampling in (("a", SHORT), ([{"role": "user"}], SHORT), ([1], Sampling(stop=["a"]))):
            assert "token ids only" in refusal(service.client.generate, prompt, sampling).message
