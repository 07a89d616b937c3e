"""The prefix cache, streamed hand-offs, grammars and prompt log-probabilities, through each back end's engine."""

import re

import pytest
from llguidance import LLMatcher
from tokenizers import Tokenizer

from baton_protos.v1.worker_pb2 import Caching, Progress
from baton_workers.engine import couriers
from baton_workers.engine.draft_policy import DraftPolicy
from baton_workers.engine.prefixes import Chain
from tests.support.checkpoints import END_OF_TEXT
from tests.support.engines import BACKENDS, Worker, prompt_of, runner_for, sampler
from tests.support.families import checkpoint
from tests.support.oracle import oracle_for
from tests.support.plans import DRAFTS, MOST_DRAFTS, every_backend, small_runner
from tests.support.programs import eventually
from tests.support.speculation import accepted_counts, check, hot

ROOT, SHARED = bytes(32), 37  # The checkpoint's last page is partly filled.
PREFIX = prompt_of(SHARED + 1)
CACHING = Caching(root=ROOT, reusable=True, checkpoints=[SHARED], tokens_per_second=1e-3)  # Always worth publishing.

PATTERN = r"[ -~]{5}=[0-9]"
CONSTRAINED = hot(
    12, seed=1, grammar=LLMatcher.grammar_from_regex(PATTERN), stop_token_ids=[END_OF_TEXT], frequency_penalty=0.7,
    repetition_penalty=1.2, logit_bias=dict.fromkeys(range(40, 90), 6),  # So that many drafts are printable.
)  # fmt: skip

with_triton = pytest.mark.parametrize("backend", every_backend(slow=["tpu-sim"]))
interpreters_slow = pytest.mark.parametrize("backend", every_backend())
# The interpreters share their storage with `cpu` and `jax`.
every_storage = pytest.mark.parametrize("backend", [*BACKENDS, "jax", "mlx"])


@pytest.fixture(autouse=True)
def use_drafts(monkeypatch):
    def use(count):
        monkeypatch.setattr(DraftPolicy, "choose", lambda policy, rows: count)

    use(DRAFTS)
    return use


@pytest.fixture
def worker(hybrid, store, backend):
    with Worker(small_runner(hybrid, backend), store) as worker:
        yield worker


@pytest.fixture
def other(hybrid, store, backend):
    """Of another back end, with other pages."""
    runner = small_runner(hybrid, "jax") if backend == "cpu" else runner_for(hybrid, "cpu", "mtp:2", page_tokens=32)
    with Worker(runner, store) as worker:
        yield worker


@with_triton
def test_a_cache_hit_equals_a_fresh_run_and_accepts_the_same_drafts(hybrid, worker):
    prompt = PREFIX + prompt_of(3)
    fresh, hit = (worker.run(prompt, hot(4, seed=2), caching=CACHING) for _ in range(2))
    assert (fresh.cached_tokens, hit.cached_tokens) == (0, SHARED)
    assert (hit.tokens, hit.steps) == (fresh.tokens, fresh.steps) and any(accepted_counts([hit]))
    check(hybrid, [hit])


def fetch_and_keep(store, sender, receiver):
    """An answer from the sender's checkpoint in the store, and one from the receiver's own copy of it."""
    sender.run(PREFIX + prompt_of(2), hot(1), caching=CACHING)
    anchors = Chain(ROOT, PREFIX).links()
    eventually(lambda: store.find(anchors))
    (found,) = store.find(anchors)
    keys = {"import_key": found.key, "import_tokens": found.tokens}
    fetched = receiver.run(PREFIX + prompt_of(3), hot(2), caching=CACHING, **keys)
    kept = receiver.run(PREFIX + prompt_of(4), hot(2), caching=CACHING)
    assert fetched.imported and kept.imported is None
    assert fetched.cached_tokens == kept.cached_tokens == SHARED
    return fetched, kept


@every_storage
@pytest.mark.parametrize("receives", [False, True], ids=["sends", "receives"])
def test_a_published_checkpoint_serves_another_back_end_which_then_keeps_it(hybrid, store, worker, other, receives):
    answers = fetch_and_keep(store, *((other, worker) if receives else (worker, other)))
    assert "mtp.kv" in answers[0].imported
    check(hybrid, answers)


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["jax", "mlx"])
def test_checkpoints_of_a_model_with_no_pages(store, use_drafts, backend):
    use_drafts(0)
    pytest.importorskip(backend)
    folder, oracle = checkpoint("gla")
    runners = [runner_for(folder, name, max_context=64, max_requests=1) for name in ("cpu", backend)]
    with Worker(runners[0], store) as sender, Worker(runners[1], store) as receiver:
        for answer in fetch_and_keep(store, sender, receiver):
            oracle.check(answer.prompt, answer.tokens, answer.job.sampler)


@every_storage
@pytest.mark.parametrize("receives", [False, True], ids=["sends", "receives"])
def test_pages_go_ahead_of_their_snapshot(hybrid, monkeypatch, worker, other, receives):
    monkeypatch.setattr(couriers, "STREAMED_TOKENS", 64)
    sender, receiver = (other, worker) if receives else (worker, other)
    prompt, settings = prompt_of(70), hot(3)
    first = sender.prefill(prompt, settings)
    assert bool(first.pages) == sender.engine.runner.shares_pages

    rest = receiver.start(prompt, settings, import_key=first.job.export_key, import_tokens=len(prompt), held=True)
    receiver.engine.feed(rest.job.id, first.pages)
    requests = receiver.engine._requests
    eventually(lambda: rest.job.id in requests and len(requests[rest.job.id].arrival.fetched) == len(first.pages))
    receiver.engine.resume(rest.job.id, first.tokens)
    assert receiver.wait(rest).imported and len(rest.tokens) == 2, rest.error
    oracle_for(hybrid).check(prompt, first.tokens + rest.tokens, settings)


@pytest.fixture(scope="module")
def constrained_alone(hybrid):
    """With no speculation, hand-off or overlap."""
    with Worker(runner_for(hybrid), overlap=False) as worker:
        answer = worker.run(prompt_of(3), CONSTRAINED)
    text = Tokenizer.from_file(str(hybrid / "tokenizer.json")).decode(answer.tokens)
    assert answer.end == Progress.STOP and re.fullmatch(PATTERN, text)
    return answer


@interpreters_slow
def test_a_constrained_penalised_answer_is_the_same_for_any_drafts(backend, worker, use_drafts, constrained_alone):
    answers = []
    for count in (0, MOST_DRAFTS) if backend.endswith("-sim") else range(MOST_DRAFTS + 1):
        use_drafts(count)
        answers.append(worker.run(constrained_alone.prompt, CONSTRAINED))
        assert answers[-1].tokens == constrained_alone.tokens, (count, answers[-1].error)
    assert any(accepted_counts(answers))


@with_triton
def test_a_grammar_holds_across_a_hand_off(worker, other, constrained_alone):
    earlier = other.run(
        constrained_alone.prompt, CONSTRAINED, generated=constrained_alone.tokens[:5], export_key=other.lease()
    )
    answer = worker.wait(worker.resume(earlier))
    assert answer.imported and answer.whole == constrained_alone.tokens


@with_triton
def test_prompt_logprobs_cover_a_prompt_that_is_cached_and_read_in_chunks(hybrid, worker):
    prompt = PREFIX + prompt_of(2)
    worker.run(prompt, sampler(1), caching=CACHING)
    second_mark = Caching(root=ROOT, reusable=True, checkpoints=[SHARED - 3])
    found = worker.run(prompt, sampler(1, prompt_logprobs=1), caching=second_mark).prompt_logprobs
    expected = oracle_for(hybrid).logits(prompt[:1], prompt[1:]).log_softmax(1)
    own = [float(logprobs[token]) for logprobs, token in zip(expected, prompt[1:], strict=True)]
    assert [entry.logprob for entry in found] == pytest.approx(own, abs=1e-4)
    assert [list(entry.top_token_ids) for entry in found] == expected.argmax(1, keepdim=True).tolist()
