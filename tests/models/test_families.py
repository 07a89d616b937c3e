"""HGRN2, GLA, mixtures of experts and latent attention on each back end, against libraries that we did not write."""

from dataclasses import replace

import pytest
import torch

from baton import Sampling
from baton_protos.v1.worker_pb2 import Caching
from baton_store.snapshot.schema import Kind
from baton_workers.backends import load_runner
from baton_workers.backends.self_check import TOLERANCES, check_kernels, probe_config
from baton_workers.config import EngineConfig, Speculation
from baton_workers.errors import SetupError
from tests.support.clusters import in_process
from tests.support.engines import TRITON_BACKEND, Worker, hand_off, prompt_of, runner_for, sampler
from tests.support.families import FLA_MODELS, TOP_K, WRITERS, checkpoint
from tests.support.oracle import check_with_logprobs
from tests.support.speculation import accepted_counts, hot

slow = pytest.mark.slow

# How each family drafts, and a pair of back ends for it. Every back end sends and receives each kind of state.
HAND_OFFS = [
    ("hgrn2", "ngram:2", "cpu", "mlx"),
    pytest.param("hgrn2", "ngram:2", "tpu-sim", TRITON_BACKEND, marks=slow),
    pytest.param("gla", "ngram:2", TRITON_BACKEND, "tpu-sim", marks=slow),
    ("qwen3.5-moe", "mtp:2", "mlx", "cpu"),
    pytest.param("qwen3.5-moe", "mtp:2", TRITON_BACKEND, "jax", marks=slow),
    pytest.param("qwen3-next", "mtp:2", "tpu-sim", "mlx", marks=slow),
    ("glm-5.2", "mtp:2", "cpu", "mlx"),
    pytest.param("glm-5.2", "mtp:2", "mlx", "tpu-sim", marks=slow),
    pytest.param("deepseek-v3.2", "mtp:2", "jax", TRITON_BACKEND, marks=slow),
    pytest.param("deepseek-v3", "mtp:2", "tpu-sim", "mlx", marks=slow),
]


def worker(name, backend="cpu", speculate="off", store=None, **settings):
    if backend == "mlx":
        pytest.importorskip("mlx.core", reason="MLX is not published for this platform")
    limits = {"max_context": 256, "max_requests": 3, "prefill_tokens": 64, "page_tokens": 16 + 16 * (backend == "cpu")}
    return Worker(runner_for(checkpoint(name)[0], backend, speculate, **limits | settings), store)


def check(name, answer):
    check_with_logprobs(checkpoint(name)[1], answer)


@pytest.mark.parametrize("name", [*FLA_MODELS, *WRITERS])
def test_each_variant(name):
    with worker(name, prefill_tokens=18) as alone:
        for answer in alone.run_all([(prompt_of(length), sampler(3, logprobs=3)) for length in (1, 21)]):
            check(name, answer)


@pytest.mark.parametrize(("name", "speculate", "sender", "receiver"), HAND_OFFS)
def test_hand_off_and_speculation(store, name, speculate, sender, receiver):
    prompt = [*prompt_of(63), 5, 5, 6, 6, 5, 6, 5]
    with worker(name, sender, speculate, store) as prefill, worker(name, receiver, speculate, store) as decode:
        answer = hand_off(prefill, decode, prompt, hot(8, seed=4, logprobs=3, logit_bias={5: 20, 6: 20}))
    check(name, answer)
    assert len(accepted_counts([answer])) > 1


@pytest.mark.parametrize("name", ["glm-5.2", "deepseek-v3.2"])
def test_indexer_keys_travel_with_prompts_below_at_and_above_top_k(store, name):
    with worker(name, store=store) as prefill, worker(name, store=store, copy=1, page_tokens=16) as decode:
        for length in (TOP_K - 3, TOP_K, TOP_K + 1, 12 * TOP_K):
            answer = hand_off(prefill, decode, prompt_of(length), sampler(6, logprobs=3))
            check(name, answer)
            assert answer.imported["attention.index_keys"] == length * 2 * 16 * 4  # Two layers have an indexer.


@pytest.mark.parametrize("name", ["hgrn2", "qwen3-next", "glm-5.2"])
def test_through_the_whole_service_from_cpu_to_mlx(name):
    pytest.importorskip("mlx.core", reason="MLX is not published for this platform")
    folder, oracle = checkpoint(name)
    with in_process(folder, backends=["cpu", "mlx"], max_context=256, max_requests=2) as service:
        for prompt in map(prompt_of, (TOP_K - 4, TOP_K, 4 * TOP_K)):
            answer = service.client.generate(prompt, Sampling(max_tokens=3, temperature=0, ignore_eos=True))
            oracle.check(prompt, list(answer.token_ids))
            assert answer.route.handoff_bytes


@pytest.mark.parametrize(("name", "speculate"), [("gla", "ngram:2"), ("glm-5.2", "mtp:2")])
def test_a_cached_prefix_gives_the_same_answer_and_drafts(store, name, speculate):
    caching = Caching(root=bytes(32), reusable=True, checkpoints=[37])
    with worker(name, "cpu", speculate, store) as alone:
        fresh, hit = (alone.run(prompt_of(40), hot(5, logprobs=3), caching=caching) for _ in range(2))
    assert (fresh.cached_tokens, hit.cached_tokens) == (0, 37) and hit.steps == fresh.steps
    check(name, hit)


def test_padding_latents_on_jax_costs_no_page_while_memory_lasts():
    """The start-up check counts on every slot's pages."""
    config = probe_config(EngineConfig(checkpoint("glm-5.2")[0], "jax"), plain=True)
    assert load_runner(config).capacity.pages == load_runner(replace(config, backend="cpu")).capacity.pages


def test_sparse_pages_change_the_answer_only_within_their_budget():
    def answer_with(**settings):
        with worker("glm-5.2", **settings) as alone:
            return alone.run(prompt_of(150), hot(10, logprobs=3))

    def logprobs(answer):
        return torch.tensor([entry.logprob for entry in answer.logprobs])

    by_tokens, by_pages = answer_with(sparse_pages=1), answer_with(sparse_pages=8)
    check("glm-5.2", by_tokens)
    assert by_pages.logprobs[0] == by_tokens.logprobs[0]  # A prompt is always read exactly.
    assert not torch.allclose(logprobs(by_pages), logprobs(by_tokens), atol=0.01)
    drafted = answer_with(sparse_pages=8, speculate="mtp:2")
    torch.testing.assert_close(logprobs(drafted), logprobs(by_pages), atol=3e-4, rtol=0)


@pytest.mark.parametrize(
    ("name", "backend", "pages", "message"),
    [
        ("deepseek-v3", "cpu", 8, "needs a model with sparse attention"),
        ("glm-5.2", "mlx", 8, "cannot work on the mlx back end"),
        ("glm-5.2", "cpu", 0, "must be from 1 to"),
    ],
)
def test_sparse_pages_are_refused_where_they_cannot_be_honoured(name, backend, pages, message):
    with pytest.raises(SetupError, match=f"--sparse-pages {message}"):
        EngineConfig(checkpoint(name)[0], backend, sparse_pages=pages).open()


def test_a_recurrent_model_has_no_pages_and_its_snapshot_does_not_grow(store):
    settings = {"store": store, "max_context": 4096, "prefill_tokens": 512}
    with worker("gla", **settings) as prefill, worker("gla", copy=1, **settings) as decode:
        short, long = (hand_off(prefill, decode, prompt_of(length), sampler(2)) for length in (3, 3000))
    assert short.imported == long.imported == {"gla.recurrent": 2 * 2 * 12 * 24 * 4}
    assert all(spec.kind is Kind.SLOT for spec in runner_for(checkpoint("gla")[0]).schema)


@slow
@pytest.mark.parametrize(("name", "speculate"), [("gla", "ngram:2"), ("deepseek-v3.2", "off")])
def test_the_start_up_check_passes(name, speculate):
    verdict = check_kernels(EngineConfig(checkpoint(name)[0], TRITON_BACKEND, speculation=Speculation.parse(speculate)))
    assert verdict.kernels == "checked"
    assert max(error for _, error in verdict.errors) < TOLERANCES["float32"] / 5
