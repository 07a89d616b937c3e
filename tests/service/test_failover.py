"""Streams outlive their workers. tests/faults does the same to real processes."""

import asyncio
import json
import threading
import time
import urllib.error
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress

import grpc
import pytest

from baton import AsyncClient, BatonError, Sampling
from baton_workers.config import Speculation
from baton_workers.engine import loop
from tests.support.clusters import in_process, is_idle, refusal
from tests.support.engines import prompt_of
from tests.support.oracle import oracle_for
from tests.support.programs import eventually

MTP = Speculation.parse("mtp:2")
SHORT = Sampling(max_tokens=6, temperature=0, ignore_eos=True)
LONG = Sampling(max_tokens=4000, temperature=0, ignore_eos=True)
SEEDED = Sampling(max_tokens=120, temperature=1, seed=4, frequency_penalty=0.1, ignore_eos=True)
TWO_DECODERS = ["prefill", "decode", "decode"]


class Brake:
    """Lets each decode worker give only so many more tokens, so that a test acts at a known point of an answer."""

    def __init__(self, service, monkeypatch, tokens):
        self.service, self.released, self.worker = service, threading.Event(), None
        for id in service.workers:
            if not id.startswith("prefill"):
                self._fit(id, monkeypatch, service.status_of(id).generated_tokens + tokens)

    def _fit(self, id, monkeypatch, limit):
        engine = self.service.workers[id]._engine
        submit = engine.runner.submit

        def braked(plan):
            if engine.status().generated_tokens >= limit and self.worker in (None, id) and not self.released.is_set():
                self.worker = id
                self.released.wait(120)
            return submit(plan)

        monkeypatch.setattr(engine.runner, "submit", braked)

    def wait(self):
        return eventually(lambda: self.worker, seconds=120)

    def kill(self):
        worker = self.service.workers[self.wait()]
        worker._server.stop(grace=None).wait()
        self.released.set()
        worker.close()


def same(stream, undisturbed):
    """The last response, once the stream has proved to be the undisturbed answer."""
    responses = list(stream)
    assert [token for response in responses for token in response.token_ids] == undisturbed.token_ids
    assert "".join(response.text for response in responses) == undisturbed.text
    assert responses[-1].usage.completion_tokens == undisturbed.usage.completion_tokens
    return responses[-1]


def begin(client, prompt, sampling):
    """A stream whose client has stopped reading after the first message."""
    stream = client.stream(prompt, sampling)
    first = next(stream)
    return (response for part in ([first], stream) for response in part)


def read_on(service, id):
    return service.status_of(id).prefilled_tokens


@pytest.mark.parametrize(("cache", "every"), [(True, 16), (False, 16), (False, 0)])
def test_a_stream_goes_on_unchanged_from_its_newest_snapshot_or_its_tokens(hybrid, monkeypatch, cache, every):
    with in_process(hybrid, TWO_DECODERS, speculation=MTP, prefix_cache=cache, snapshot_every=every) as service:
        prompt = prompt_of(900)
        undisturbed = service.client.generate(prompt, SEEDED, cache_salt="other")
        eventually(lambda: cache or not service.client.status().store.cache_entries)
        brake, stream = Brake(service, monkeypatch, 60), begin(service.client, prompt, SEEDED)
        lost = brake.wait()
        (survivor,) = {"decode-1", "decode-2"} - {lost}
        eventually(lambda: not every or service.client.status().store.cache_entries)
        eventually(lambda: not service.client.status().store.leases)
        before = read_on(service, "prefill-0")
        brake.kill()

        assert same(stream, undisturbed).route.decode_workers == [lost, survivor]
        read_again = read_on(service, "prefill-0") - before + read_on(service, survivor)
        assert read_again < 64 if every else read_again > 960
        eventually(lambda: is_idle(service.client) and (cache or not service.client.status().store.cache_entries))


def test_failover_keeps_text_that_was_held_back_for_a_stop_string(hybrid, monkeypatch):
    sampling = Sampling(max_tokens=60, temperature=0, logit_bias={64: 100}, stop=["a" * 59 + "!"], ignore_eos=True)
    with in_process(hybrid, TWO_DECODERS) as service:
        undisturbed = service.client.generate("b", sampling)
        brake, stream = Brake(service, monkeypatch, 20), begin(service.client, "b", sampling)
        brake.kill()
        assert len(same(stream, undisturbed).route.decode_workers) == 2 and undisturbed.text == "a" * 60


def test_failover_keeps_the_grammar_the_seed_and_the_penalties(hybrid, monkeypatch):
    words = {"type": "array", "items": {"type": "string", "pattern": "^[a-z]{4}$"}, "minItems": 12, "maxItems": 12}
    sampling = Sampling(max_tokens=900, temperature=1, seed=8, repetition_penalty=1.3, json_schema=json.dumps(words))
    with in_process(hybrid, TWO_DECODERS, speculation=MTP, snapshot_every=8) as service:
        undisturbed = service.client.generate(prompt_of(50), sampling)
        brake, stream = Brake(service, monkeypatch, 30), begin(service.client, prompt_of(50), sampling)
        brake.kill()
        assert len(same(stream, undisturbed).route.decode_workers) == 2 and len(json.loads(undisturbed.text)) == 12


def test_a_stalled_worker_fails_the_health_check_and_is_fenced_when_it_comes_back(hybrid, monkeypatch):
    with in_process(hybrid) as service:
        undisturbed = service.client.generate("a", SEEDED)
        brake, stream = Brake(service, monkeypatch, 40), begin(service.client, "a", SEEDED)
        brake.wait()
        with monkeypatch.context() as patch:
            patch.setattr(loop, "STALL_SECONDS", 3)
            eventually(lambda: service.status_of("decode-1").state == "stalled")
            with pytest.raises(urllib.error.HTTPError, match="503"):
                urllib.request.urlopen(f"http://127.0.0.1:{service.http_port}/health")
        brake.released.set()
        assert same(stream, undisturbed).route.decode_workers == ["decode-1", "decode-1"]
        eventually(lambda: is_idle(service.client))


def test_streams_wait_for_the_last_decode_worker_to_be_replaced(hybrid, monkeypatch):
    with in_process(hybrid) as service:
        undisturbed = service.client.generate("a", SEEDED)
        brake, stream = Brake(service, monkeypatch, 40), begin(service.client, "a", SEEDED)
        brake.kill()
        eventually(lambda: not service.client.status().ready)
        assert "no decode worker" in refusal(service.client.generate, "a", SHORT).message
        service.start_worker("decode-1")
        same(stream, undisturbed)


def test_a_stream_that_finds_no_worker_in_time_ends_with_an_error(hybrid):
    with in_process(hybrid, recovery_timeout=0.2) as service:
        stream = service.client.stream("a", LONG)
        next(stream), next(stream)
        service.workers["decode-1"].close()
        error = refusal(list, stream)
        assert error.code == grpc.StatusCode.UNAVAILABLE and "no other was ready within 0.2 s" in error.message
        assert [worker.state for worker in service.client.status().workers] == ["ready", "failed"]


def break_on(service, monkeypatch, token, ids):
    for runner in map(service.runner, ids):

        def submit(plan, submit=runner.submit):
            if any(admission.tokens[0] == token for admission in plan.admissions):
                raise RuntimeError("the device has broken down")
            return submit(plan)

        monkeypatch.setattr(runner, "submit", submit)


def test_a_poisonous_request_ends_after_two_workers(hybrid, monkeypatch):
    with in_process(hybrid, ["colocated"] * 3, "auto") as service:
        break_on(service, monkeypatch, 13, service.workers)
        assert "broken down" in refusal(service.client.generate, [13], SHORT).message
        assert sorted(worker.state for worker in service.client.status().workers) == ["failed", "failed", "ready"]
        oracle_for(hybrid).check([14], list(service.client.generate([14], SHORT).token_ids))


def test_a_failed_prefill_is_tried_again(hybrid, monkeypatch):
    with in_process(hybrid, ["prefill", "prefill", "decode"]) as service:
        break_on(service, monkeypatch, 13, ["prefill-0"])
        answer = service.client.generate([13], SHORT)
        oracle_for(hybrid).check([13], list(answer.token_ids))
        assert answer.route.prefill_worker == "prefill-1" and answer.route.handoff_bytes
        assert service.status_of("prefill-0").state == "failed"


def test_drain_moves_every_gateways_streams_without_reading_anything_again(hybrid, monkeypatch):
    sampling = Sampling(max_tokens=500, temperature=1, seed=4, ignore_eos=True)
    with in_process(hybrid, ["colocated"], "auto", speculation=MTP, prefix_cache=False) as service:
        clients, prompts = [service.client, service.start_gateway()[0]] * 2, [prompt_of(40, seed) for seed in range(4)]
        runner, moved = service.runner("colocated-0"), threading.Event()
        submit = runner.submit
        monkeypatch.setattr(runner, "submit", lambda plan: (moved.wait(0.2), submit(plan))[1])
        streams = [begin(client, prompt, sampling) for client, prompt in zip(clients, prompts, strict=True)]
        with ThreadPoolExecutor() as threads:
            draining = threads.submit(service.client.drain, "colocated-0")
            eventually(lambda: service.status_of("colocated-0").state == "draining")  # They have nowhere to go yet.
            service.start_worker("colocated-1")
            draining.result()
        moved.set()
        assert (service.status_of("colocated-0").state, service.status_of("colocated-0").used_slots) == ("drained", 0)

        answers = [list(stream) for stream in streams]
        assert not read_on(service, "colocated-1")
        assert all(answer[-1].route.decode_workers == ["colocated-0", "colocated-1"] for answer in answers)
        same(answers[0], service.client.generate(prompts[0], sampling))
        assert refusal(service.client.drain, "nobody").code == grpc.StatusCode.NOT_FOUND


def test_early_exits_leave_nothing_held_and_nothing_running(hybrid):
    async def crowd(address):
        async def hasty(client, index):
            with suppress(BatonError):
                await client.generate(prompt_of(600 if index % 5 else 40, index % 7), LONG, timeout=0.001 + index / 500)

        async with AsyncClient(address) as client:
            await asyncio.gather(*(hasty(client, index) for index in range(500)))

    with in_process(hybrid, TWO_DECODERS, max_requests=8, speculation=MTP, prefill_tokens=128) as service:
        asyncio.run(crowd(service.address))
        eventually(lambda: is_idle(service.client))
        counts = [worker.generated_tokens for worker in service.client.status().workers]
        time.sleep(0.3)
        assert counts == [worker.generated_tokens for worker in service.client.status().workers]
        with closing(service.client.stream("a", SHORT)) as stream:
            assert list(stream)[-1].finish_reason == "length"
