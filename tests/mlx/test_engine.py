"""The `mlx` back end under the real engine, against transformers and the `cpu` back end."""

import itertools

import pytest
import torch

from baton_workers.checkpoint.locate import DEMO_FOLDER
from baton_workers.engine.draft_policy import DraftPolicy
from tests.engine.test_hand_off import OPTIONS
from tests.models import test_parity as parity
from tests.support import checkpoints
from tests.support.engines import CHUNK, Worker, hand_off, prompt_of, runner_for, sampler
from tests.support.oracle import oracle_for
from tests.support.speculation import LOOPING, accepted_counts, check, hot

slow = pytest.mark.slow


@pytest.mark.parametrize("name", parity.TEXT_MODELS)
def test_text_models(tmp_path, name):
    family, settings = parity.TEXT_MODELS[name]
    parity.check(checkpoints.write_text_model(tmp_path, family, **settings), "mlx")


def test_qwen3_5(hybrid):
    parity.check(hybrid, "mlx", lengths=(1, 2, 3, 64, 200))


def test_attention_takes_a_long_chunk_in_parts(hybrid, monkeypatch):
    monkeypatch.setattr("baton_workers.backends.mlx.attention._MOST_SCORES", 2000)
    parity.check(hybrid, "mlx", lengths=[77])


@pytest.mark.parametrize(
    ("speculate", "saves_states"),
    [
        ("mtp:3", False),
        ("mtp:2", True),
        ("ngram:3", False),
        pytest.param("ngram:2", True, marks=slow),
        pytest.param("mtp:0", False, marks=slow),
        pytest.param("mtp:1", True, marks=slow),
    ],
)
def test_penalties_and_filters_hold_for_drafts(hybrid, speculate, saves_states):
    requests = [
        (prompt_of(40), sampler(40, **LOOPING)),
        (prompt_of(1), hot(150, **LOOPING, frequency_penalty=0.01, repetition_penalty=1.2)),
        (prompt_of(9), hot(40, presence_penalty=-1, top_k=100, top_p=0.95, min_p=0.01)),
        (prompt_of(70), hot(40, logprobs=2)),
    ]
    with Worker(runner_for(hybrid, "mlx", speculate, saves_states=saves_states)) as worker:
        answers = worker.run_all(requests)
    with Worker(runner_for(hybrid, "cpu", speculate)) as worker:
        expected = worker.run_all(requests)
    check(hybrid, answers)
    assert accepted_counts(answers) == set(range(int(speculate[-1]) + 1))
    # A wrong draft leaves the answer right, so only this shows one.
    assert [answer.steps for answer in answers] == [answer.steps for answer in expected]
    logprobs = [[entry.logprob for entry in answer[3].logprobs] for answer in (answers, expected)]
    assert logprobs[0] == pytest.approx(logprobs[1], abs=3e-4)


def test_requests_join_and_leave_while_the_draft_length_changes(hybrid, monkeypatch):
    lengths = itertools.cycle([3, 3, 0, 1, 1, 2, 3, 0, 0, 2, 2])
    monkeypatch.setattr(DraftPolicy, "choose", lambda policy, rows: next(lengths))
    with Worker(runner_for(hybrid, "mlx", "auto")) as worker:
        answers = worker.run_all([(prompt_of(1 + 5 * seed), hot(20 + seed, seed)) for seed in range(20)])
    check(hybrid, answers)
    assert accepted_counts(answers) == {0, 1, 2, 3}


@slow
def test_last_chunks_of_any_length_and_the_end_of_the_context(hybrid):
    with Worker(runner_for(hybrid, "mlx", "mtp:7", max_context=2 * CHUNK)) as worker:
        requests = [(prompt_of(CHUNK + rest), sampler(CHUNK - rest, temperature=30, seed=rest)) for rest in range(11)]
        check(hybrid, worker.run_all(requests))


def test_preempted_requests_finish(hybrid):
    runner = runner_for(hybrid, "mlx", copy=2)
    object.__setattr__(runner.capacity, "pages", 12)
    with Worker(runner) as worker:
        check(hybrid, worker.run_all([(prompt_of(20, seed), hot(70, seed)) for seed in range(4)]))
        assert worker.engine.status().preemptions


@pytest.fixture(params=["cpu to mlx", "mlx to cpu"])
def pair(request, store):
    """The bundled model, with its trained MTP head. The two workers' pages differ in size."""
    with (
        Worker(runner_for(DEMO_FOLDER, "cpu", "mtp:3", page_tokens=128), store) as cpu,
        Worker(runner_for(DEMO_FOLDER, "mlx", "mtp:3"), store) as mlx,
    ):
        yield (cpu, mlx) if request.param == "cpu to mlx" else (mlx, cpu)


@pytest.mark.parametrize("settings", [sampler(16), sampler(16, temperature=0.8, seed=7)], ids=["greedy", "seeded"])
def test_hand_off_keeps_the_answer_and_the_drafts(pair, settings):
    prompt = prompt_of(70, vocab=4000)
    alone, moved = pair[0].run(prompt, settings), hand_off(*pair, prompt, settings)
    oracle_for(DEMO_FOLDER).check(prompt, moved.whole, settings)
    assert moved.whole == alone.tokens and {"mtp.kv", "mtp.hidden"} < moved.imported.keys()
    assert moved.steps == alone.steps[1:] and moved.steps[0][0] == 3


@pytest.mark.parametrize(("first", "second"), [("cpu", "mlx"), ("mlx", "cpu")])
def test_every_option_is_handed_to_a_busy_worker(hybrid, store, first, second):
    with (
        Worker(runner_for(hybrid, first, "mtp:3", saves_states=False), store) as prefill,
        Worker(runner_for(hybrid, second, "mtp:2", saves_states=True), store) as decode,
    ):
        streams = [decode.start(prompt_of(5, seed), sampler(60)) for seed in range(2)]
        jobs = [
            prefill.start(prompt_of(length), sampler(20, seed=-(2**40), **options), export_key=prefill.lease())
            for length, options in zip((1, 2, 3, 15, 16, 17, 63, 64, 65, 600), OPTIONS.values(), strict=True)
        ]
        arrivals = [decode.resume(prefill.wait(job)) for job in jobs]
        for answer in arrivals + streams:
            oracle_for(hybrid).check(answer.prompt, decode.wait(answer).whole, answer.job.sampler)
    assert all(answer.imported for answer in arrivals)


def test_a_request_leaves_a_running_batch_for_workers_with_other_drafters(hybrid, store):
    with Worker(runner_for(hybrid), store) as worker:
        answer = worker.prefill(prompt_of(30), hot(1500))
    for speculate, saves_states in (("mtp:2", True), ("mtp:3", False), ("ngram:3", False)):
        with Worker(runner_for(hybrid, "mlx", speculate, saves_states=saves_states), store) as worker:
            other = worker.start(prompt_of(5), hot(50))
            answer = worker.export(worker.wait(worker.resume(answer), tokens=7))
            check(hybrid, [worker.wait(other)])
        assert answer.imported
    oracle_for(hybrid).check(answer.prompt, answer.whole, answer.job.sampler)


@pytest.mark.parametrize(("first", "second"), [("cpu", "mlx"), pytest.param("mlx", "cpu", marks=slow)])
def test_hand_off_in_bfloat16(store, first, second):
    """It may stray from float32 no further than twice as far as the `cpu` back end does by itself."""

    def error(answer):
        exact = oracle_for(DEMO_FOLDER).logits(answer.prompt, answer.whole).log_softmax(1)[1:]
        entries = answer.logprobs[-len(exact) :]
        ids = torch.tensor([list(entry.top_token_ids) for entry in entries])
        return (torch.tensor([list(entry.top_logprobs) for entry in entries]) - exact.gather(1, ids)).abs().mean()

    prompt, settings = prompt_of(20, vocab=4000), sampler(12, logprobs=20)
    with (
        Worker(runner_for(DEMO_FOLDER, first, "mtp:1", dtype="bfloat16"), store) as prefill,
        Worker(runner_for(DEMO_FOLDER, second, "mtp:1", dtype="bfloat16"), store) as decode,
    ):
        cpu = prefill if first == "cpu" else decode
        assert error(hand_off(prefill, decode, prompt, settings)) < 2 * error(cpu.run(prompt, settings))
