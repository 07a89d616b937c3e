"""One worker: whatever else it is doing, each answer is the one that transformers gives."""

import math
from dataclasses import replace

import pytest

from baton_protos.v1.worker_pb2 import Progress
from tests.support import checkpoints
from tests.support.engines import BACKENDS, Worker, prompt_of, runner_for, sampler
from tests.support.oracle import oracle_for
from tests.support.programs import eventually

pytestmark = pytest.mark.parametrize("backend", BACKENDS)


@pytest.mark.parametrize("overlap", [False, True])
def test_more_requests_than_slots(hybrid, backend, overlap):
    requests = [(prompt_of(1 + 7 * index), sampler(3 + index % 9)) for index in range(30)]
    with Worker(runner_for(hybrid, backend), overlap=overlap) as worker:
        for answer in worker.run_all(requests):
            assert (len(answer.tokens), answer.end) == (answer.job.sampler.max_tokens, Progress.LENGTH)
            oracle_for(hybrid).check(answer.prompt, answer.tokens)


def test_the_shortest_prompts_in_recycled_slots(hybrid, backend):
    with Worker(runner_for(hybrid, backend)) as worker:
        worker.run_all([(prompt_of(40, seed), sampler(presence_penalty=2, logit_bias={9: 50})) for seed in range(12)])
        for answer in worker.run_all([(prompt_of(length), sampler()) for length in (1, 2, 3)]):
            oracle_for(hybrid).check(answer.prompt, answer.tokens)


@pytest.mark.parametrize("chunk", [1, 7, 64, 65, 512])
def test_the_chunk_size_changes_nothing(hybrid, backend, chunk):
    with Worker(runner_for(hybrid, backend, prefill_tokens=chunk)) as worker:
        answer = worker.run(prompt_of(150), sampler())
    oracle_for(hybrid).check(answer.prompt, answer.tokens)


def test_a_stop_token_ends_the_answer_unless_it_comes_too_early(hybrid, backend):
    with Worker(runner_for(hybrid, backend)) as worker:
        free = worker.run(prompt_of(9), sampler()).tokens
        stopped = worker.run(prompt_of(9), sampler(stop_token_ids=[free[4]]))
        held = worker.run(prompt_of(9), sampler(stop_token_ids=[free[4]], min_tokens=12))
    assert (stopped.tokens, stopped.end) == (free[: free.index(free[4]) + 1], Progress.STOP)
    assert len(held.tokens) == 12 and free[4] not in held.tokens
    oracle_for(hybrid).check(held.prompt, held.tokens, held.job.sampler)


@pytest.mark.parametrize("speculate", ["off", "mtp:3"])
def test_requests_that_each_need_most_of_the_pool_all_finish(hybrid, backend, speculate, monkeypatch):
    runner = runner_for(hybrid, backend, speculate)
    monkeypatch.setattr(runner, "capacity", replace(runner.capacity, pages=12))
    settings = [sampler(120, temperature=1, seed=seed, frequency_penalty=0.5) for seed in range(3)]
    with Worker(runner) as worker:
        answers = worker.run_all([(prompt_of(15), each) for each in settings])
        assert worker.engine.status().preemptions > 0
    for answer in answers:
        assert len(answer.tokens) == 120
        oracle_for(hybrid).check(answer.prompt, answer.tokens, answer.job.sampler)


def test_cancelled_requests_stop_and_others_go_on(hybrid, backend):
    with Worker(runner_for(hybrid, backend)) as worker:
        survivor = worker.start(prompt_of(5), sampler(30))
        doomed = [worker.start(prompt_of(50, seed), sampler(4000)) for seed in range(40)]
        worker.wait(survivor, tokens=5)
        for answer in doomed:
            worker.engine.cancel(answer.job.id)
        worker.wait(survivor)
        eventually(worker.is_empty)
        assert worker.engine.status().generated_tokens < 4000
    oracle_for(hybrid).check(survivor.prompt, survivor.tokens)


@pytest.mark.parametrize(
    ("prompt", "settings", "complaint"),
    [
        ([], sampler(), "no prompt"),
        ([checkpoints.VOCAB], sampler(), "outside the vocabulary"),
        ([1], sampler(logit_bias={-1: 1}), "outside the vocabulary"),
        ([1], sampler(checkpoints.CONTEXT), "context holds 4096"),
        ([1], sampler(min_tokens=1, stop_token_ids=range(checkpoints.VOCAB)), "every token is ruled out"),
    ],
)
def test_a_bad_job_fails_alone(hybrid, backend, prompt, settings, complaint):
    with Worker(runner_for(hybrid, backend)) as worker:
        good, bad = worker.run_all([(prompt_of(5), sampler()), (prompt, settings)])
    assert bad.end == Progress.FAILED and complaint in bad.error
    oracle_for(hybrid).check(good.prompt, good.tokens)


def test_a_broken_device_fails_every_job_and_the_worker(hybrid, backend, monkeypatch):
    def submit(plan):
        raise RuntimeError("the device fell off the bus")

    monkeypatch.setattr(runner := runner_for(hybrid, backend), "submit", submit)
    worker = Worker(runner)
    for _ in range(2):
        assert "fell off the bus" in worker.run([1], sampler()).error
    assert worker.engine.status().state == "failed"
    worker.engine.close()


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_long_repetitive_run_stays_finite(hybrid, backend, dtype):
    with Worker(runner_for(hybrid, backend, dtype=dtype, prefill_tokens=512)) as worker:
        answer = worker.run([7, 8] * 1000, sampler(2000, logprobs=0))
    assert len(answer.logprobs) == 2000
    assert all(math.isfinite(entry.logprob) for entry in answer.logprobs)
