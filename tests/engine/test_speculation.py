"""Drafts may change how fast an answer comes, never the answer."""

import itertools

import pytest

from baton_protos.v1.worker_pb2 import Progress
from baton_workers.engine.draft_policy import DraftPolicy
from tests.support import checkpoints
from tests.support.engines import BACKENDS, CHUNK, TRITON_BACKEND, Worker, hand_off, prompt_of, runner_for, sampler
from tests.support.oracle import oracle_for
from tests.support.speculation import LOOPING, accepted_counts, check, hot

every_backend = pytest.mark.parametrize("backend", BACKENDS)


@every_backend
@pytest.mark.parametrize("saves_states", [False, True], ids=["replay", "saved"])
@pytest.mark.parametrize("speculate", ["mtp:0", "mtp:1", "mtp:2", "mtp:4", "ngram:3"])
def test_penalties_and_filters_hold_for_drafts(hybrid, backend, speculate, saves_states):
    requests = [
        (prompt_of(40), sampler(40, **LOOPING)),
        (prompt_of(1), hot(150, **LOOPING, frequency_penalty=0.01, repetition_penalty=1.2)),
        (prompt_of(9), hot(40, presence_penalty=-1, top_k=100, top_p=0.95, min_p=0.01)),
        (prompt_of(70), hot(40, logprobs=2)),
    ]
    with Worker(runner_for(hybrid, backend, speculate, saves_states=saves_states)) as worker:
        answers = worker.run_all(requests)
    check(hybrid, answers)
    assert accepted_counts(answers) == set(range(int(speculate[-1]) + 1))
    expected = (
        oracle_for(hybrid).logits(answers[3].prompt, answers[3].tokens).log_softmax(1)[range(40), answers[3].tokens]
    )
    assert [entry.logprob for entry in answers[3].logprobs] == pytest.approx(expected.tolist(), abs=3e-4)


@pytest.mark.parametrize(("speculate", "saves_states"), [("mtp:2", False), ("ngram:2", True)])
def test_on_triton(hybrid, speculate, saves_states):
    with Worker(runner_for(hybrid, TRITON_BACKEND, speculate, saves_states=saves_states)) as worker:
        answer = worker.run([5, 5, 6, 6, 7, 7, 5, 7, 6, 5], hot(9, seed=3, **LOOPING))
    check(hybrid, [answer])
    assert max(accepted_counts([answer])) > 0


@every_backend
def test_a_last_chunk_of_any_length_is_not_taken_for_a_verify(hybrid, backend):
    with Worker(runner_for(hybrid, backend, "mtp:3")) as worker:
        answers = [worker.run(prompt_of(2 * CHUNK + rest), hot(6)) for rest in range(14)]
        answers += [worker.run([*answer.prompt, *answer.tokens], hot(6)) for answer in answers[:5]]
    check(hybrid, answers)


@every_backend
def test_the_draft_length_may_change_at_every_step(hybrid, backend, monkeypatch):
    lengths = itertools.cycle([3, 3, 0, 1, 1, 2, 3, 0, 0, 2, 2])
    monkeypatch.setattr(DraftPolicy, "choose", lambda policy, rows: next(lengths))
    with Worker(runner_for(hybrid, backend, "auto")) as worker:
        # More than there are slots, so that prefills run among verifies in ever different places.
        answers = worker.run_all([(prompt_of(1 + 5 * seed), hot(20 + seed, seed)) for seed in range(20)])
    check(hybrid, answers)
    assert accepted_counts(answers) == {0, 1, 2, 3}


@every_backend
def test_accepted_tokens_never_run_past_a_limit_or_a_stop(hybrid, backend):
    def eager(max_tokens, **settings):
        return sampler(max_tokens, temperature=30, seed=2, **settings)

    with Worker(runner_for(hybrid, backend, "mtp:3")) as worker:
        whole = worker.run(prompt_of(5), eager(12))
        assert 3 in accepted_counts([whole])
        for count in range(1, 10):
            limited = worker.run(prompt_of(5), eager(count))
            stopped = worker.run(prompt_of(5), eager(12, stop_token_ids=[whole.tokens[count - 1]]))
            assert (limited.tokens, limited.end) == (whole.tokens[:count], Progress.LENGTH)
            assert (stopped.tokens, stopped.end) == (whole.tokens[:count], Progress.STOP)


@every_backend
def test_up_to_the_end_of_the_context(hybrid, backend):
    with Worker(runner_for(hybrid, backend, "mtp:4", max_context=128)) as worker:
        check(
            hybrid, worker.run_all([(prompt_of(110), sampler(18 - gap, temperature=30, seed=gap)) for gap in range(6)])
        )


@every_backend
def test_the_first_step_after_a_hand_off_verifies_the_same_drafts(hybrid, store, backend):
    with (
        Worker(runner_for(hybrid, backend, "mtp:3"), store) as prefill,
        Worker(runner_for(hybrid, backend, "mtp:3", copy=1), store) as decode,
    ):
        alone, moved = prefill.run(prompt_of(100), hot(60)), hand_off(prefill, decode, prompt_of(100), hot(60))
    assert {"mtp.kv", "mtp.hidden"} < moved.imported.keys()
    assert moved.steps == alone.steps[1:] and moved.steps[0][0] == 3


@every_backend
def test_a_request_moves_between_workers_with_any_draft_lengths(hybrid, store, backend):
    with Worker(runner_for(hybrid, backend, "mtp:1"), store) as worker:
        answer = worker.prefill(prompt_of(30), hot(1500))
    for speculate in ("mtp:4", "mtp:2", "off", "ngram:3", "mtp:3", "mtp:0"):
        with Worker(runner_for(hybrid, backend, speculate), store) as worker:
            answer = worker.export(worker.wait(worker.resume(answer), tokens=7))
        assert answer.imported
        if speculate.startswith("mtp"):  # Missing drafts are made from the hidden state that came along.
            assert answer.steps[0][0] == int(speculate[-1])
    oracle_for(hybrid).check(answer.prompt, answer.whole, answer.job.sampler)


def test_ngram_drafts_for_a_model_with_no_head(tmp_path):
    folder = checkpoints.write_text_model(tmp_path, "llama")
    with Worker(runner_for(folder, speculate="ngram:4")) as worker:
        answer = worker.run(prompt_of(10), sampler(60, **LOOPING))
    check(folder, [answer])
    assert max(accepted_counts([answer])) > 0
