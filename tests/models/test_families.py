"""HGRN2, GLA, mixtures of experts and latent attention on each back end, against libraries that we did not write."""

import pytest
import torch

from baton_store.snapshot.schema import Kind
from baton_workers.backends.self_check import TOLERANCES, check_kernels
from baton_workers.config import EngineConfig, Speculation
from tests.support.engines import TRITON_BACKEND, Worker, hand_off, prompt_of, runner_for, sampler
from tests.support.families import FLA_MODELS, WRITERS, checkpoint
from tests.support.speculation import accepted_counts, hot

slow = pytest.mark.slow

# How each family drafts, and a pair of back ends for it. Every back end sends and receives each kind of state.
HAND_OFFS = [
    ("hgrn2", "ngram:2", "cpu", "mlx"),
    pytest.param("hgrn2", "ngram:2", "tpu-sim", TRITON_BACKEND, marks=slow),
    pytest.param("gla", "ngram:2", TRITON_BACKEND, "tpu-sim", marks=slow),
    pytest.param("gla-grouped", "ngram:2", "mlx", "jax", marks=slow),
    ("qwen3.5-moe", "mtp:2", "mlx", "cpu"),
    pytest.param("qwen3.5-moe", "mtp:2", TRITON_BACKEND, "jax", marks=slow),
    pytest.param("qwen3-next", "mtp:2", "tpu-sim", "mlx", marks=slow),
]


def worker(name, backend="cpu", speculate="off", store=None, **settings):
    if backend == "mlx":
        pytest.importorskip("mlx.core", reason="MLX is not published for this platform")
    limits = {"max_context": 256, "max_requests": 3, "prefill_tokens": 64, "page_tokens": 16 + 16 * (backend == "cpu")}
    return Worker(runner_for(checkpoint(name)[0], backend, speculate, **limits | settings), store)


def check(name, answer):
    oracle, settings = checkpoint(name)[1], answer.job.sampler
    assert len(answer.whole) == settings.max_tokens, answer.error
    oracle.check(answer.prompt, answer.whole, settings)
    expected = oracle.logits(answer.prompt, answer.whole).log_softmax(1).topk(3).values[-len(answer.tokens) :]
    actual = torch.tensor([list(entry.top_logprobs) for entry in answer.logprobs])
    torch.testing.assert_close(actual, expected, atol=3e-4, rtol=0)


@pytest.mark.parametrize("name", [*FLA_MODELS, *WRITERS])
def test_each_variant(name):
    with worker(name, prefill_tokens=18) as alone:
        for answer in alone.run_all([(prompt_of(length), sampler(3, logprobs=3)) for length in (1, 21)]):
            check(name, answer)


@pytest.mark.parametrize(("name", "speculate", "sender", "receiver"), HAND_OFFS)
def test_hand_off_and_speculation(store, name, speculate, sender, receiver):
    prompt = [*prompt_of(63), 5, 5, 6, 6, 5, 6, 5]
    with worker(name, sender, speculate, store) as prefill, worker(name, receiver, speculate, store) as decode:
        answer = hand_off(prefill, decode, prompt, hot(10, seed=3, logprobs=3, logit_bias={5: 20, 6: 20}))
    check(name, answer)
    assert len(accepted_counts([answer])) > 1


def test_a_recurrent_model_has_no_pages_and_its_snapshot_does_not_grow(store):
    settings = {"store": store, "max_context": 4096, "prefill_tokens": 512}
    with worker("gla", **settings) as prefill, worker("gla", copy=1, **settings) as decode:
        short, long = (hand_off(prefill, decode, prompt_of(length), sampler(2)) for length in (3, 3000))
    assert short.imported == long.imported == {"gla.recurrent": 2 * 2 * 12 * 24 * 4}
    assert all(spec.kind is Kind.SLOT for spec in runner_for(checkpoint("gla")[0]).schema)


@slow
@pytest.mark.parametrize(("name", "speculate"), [("gla", "ngram:2"), ("qwen3.5-moe", "off")])
def test_the_start_up_check_passes(name, speculate):
    verdict = check_kernels(EngineConfig(checkpoint(name)[0], TRITON_BACKEND, speculation=Speculation.parse(speculate)))
    assert verdict.kernels == "checked"
    assert max(error for _, error in verdict.errors) < TOLERANCES["float32"] / 5
