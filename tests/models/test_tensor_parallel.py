"""Every family over several ranks, against libraries that we did not write, and hand-offs between unequal degrees."""

import functools
import json
import tempfile
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from baton_protos.v1.worker_pb2 import Caching
from baton_workers.checkpoint.settings import Settings
from baton_workers.engine.plan import Admission, Copy, PageGrant, Plan, Row
from baton_workers.errors import SetupError
from baton_workers.models.families import build_model
from baton_workers.models.sharding import Rank
from baton_workers.models.state_shares import StateShares
from baton_workers.ranks.wire import decode_plan, encode_plan
from benchmarks.shapes import SHAPES
from tests.support import checkpoints, families, fla
from tests.support.engines import Worker, hand_off, prompt_of, sampler
from tests.support.oracle import Oracle, check_with_logprobs
from tests.support.ranks import ranked_runner
from tests.support.speculation import accepted_counts, hot

slow = pytest.mark.slow

# At four ranks, two hold each key head. The vocabulary divides among none.
HEADS = {"vocab_size": 301, "num_attention_heads": 8}
HYBRID = HEADS | {"linear_num_value_heads": 12}
LATENT = HEADS | {"num_key_value_heads": 8}
WRITERS = {
    "hybrid": functools.partial(checkpoints.write_qwen3_5, **HYBRID, tied=True),
    "moe": functools.partial(families.write_qwen3_5_moe, **HYBRID),
    "qwen3-next": functools.partial(families.write_qwen3_next, **HYBRID),
    "sparse-mla": functools.partial(families.WRITERS["glm-5.2"], **LATENT),
    "full-rank-mla": functools.partial(families.WRITERS["deepseek-v3-full-rank"], **LATENT),
    "biased": functools.partial(
        checkpoints.write_text_model, family="llama", **HEADS, head_dim=8, attention_bias=True, mlp_bias=True
    ),
}
RECURRENT = {"hgrn2": {"expand_ratio": 12}, "gla": {"num_kv_heads": 2, "intermediate_size": 80}}
PROMPT = [*prompt_of(63), 5, 5, 6, 6, 5, 6, 5]


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    @functools.cache
    def write(name):
        folder = Path(tempfile.mkdtemp(dir=tmp_path_factory.getbasetemp()))
        checkpoints.write_tokenizer(folder)
        if name in RECURRENT:
            fla.call("write", folder, name, families.FLA | {"vocab_size": 301} | RECURRENT[name])
            return folder, fla.FlaOracle(folder)
        torch.manual_seed(0)
        return WRITERS[name](folder), Oracle(folder)

    return write


@contextmanager
def worker(folder, backend, degree, speculate="off", store=None, **settings):
    if backend == "mlx":
        pytest.importorskip("mlx.core", reason="MLX is not published for this platform")
    with ranked_runner(folder, backend, degree, speculate, **settings) as runner, Worker(runner, store) as running:
        yield running


@pytest.mark.parametrize("name", [*WRITERS, *RECURRENT])
def test_each_family_on_four_ranks(checkpoint, name):
    folder, oracle = checkpoint(name)
    with worker(folder, "cpu", 4) as alone:
        for answer in alone.run_all([([300, 0, 150], sampler(3, logprobs=3)), (prompt_of(21), sampler(3, logprobs=3))]):
            check_with_logprobs(oracle, answer)


@pytest.mark.parametrize(
    ("name", "sender", "receiver"),
    [
        ("hybrid", ("cpu", 4), ("cpu", 1)),
        ("moe", ("cpu", 1), ("cpu", 2)),
        ("sparse-mla", ("cpu", 2), ("cpu", 4)),
        pytest.param("hybrid", ("jax", 2), ("cpu", 4), marks=slow),
        pytest.param("hybrid", ("cpu", 2), ("jax", 4), marks=slow),
        pytest.param("moe", ("jax", 4), ("jax", 2), marks=slow),
        pytest.param("sparse-mla", ("jax", 2), ("jax", 4), marks=slow),
        pytest.param("hybrid", ("tpu-sim", 2), ("mlx", 1), marks=slow),
        pytest.param("hybrid", ("cuda", 2), ("cuda", 1), marks=pytest.mark.gpu),
        pytest.param("moe", ("cuda", 1), ("cuda", 2), marks=pytest.mark.gpu),
    ],
    ids=str,
)
def test_hand_off_between_unequal_degrees_with_speculation(checkpoint, store, name, sender, receiver):
    folder, oracle = checkpoint(name)
    with worker(folder, *sender, "mtp:2", store) as prefill, worker(folder, *receiver, "mtp:2", store) as decode:
        answer = hand_off(prefill, decode, PROMPT, hot(8, seed=4, logprobs=3, logit_bias={5: 20, 6: 20}))
    check_with_logprobs(oracle, answer)
    assert len(accepted_counts([answer])) > 1


@pytest.mark.parametrize("backend", ["cpu", pytest.param("jax", marks=slow)])
def test_ranks_keep_up_with_a_cached_prefix_a_grammar_and_prompt_scores(checkpoint, store, backend):
    folder, oracle = checkpoint("hybrid")
    caching = Caching(root=bytes(32), reusable=True, checkpoints=[37])
    constrained = hot(9, grammar="start: /[a-f]{20}/", stop_token_ids=[checkpoints.END_OF_TEXT])
    answers = {}
    for degree in (1, 2):
        with worker(folder, backend if degree > 1 else "cpu", degree, "mtp:2", store) as alone:
            fresh, hit = (alone.run(prompt_of(40, degree), hot(5, logprobs=3), caching=caching) for _ in range(2))
            answers[degree] = alone.run(PROMPT, constrained), alone.run(PROMPT, sampler(1, prompt_logprobs=1))
        assert (fresh.cached_tokens, hit.cached_tokens) == (0, 37)
        check_with_logprobs(oracle, hit)
    assert len(answers[1][0].tokens) == 9 and answers[2][0].tokens == answers[1][0].tokens
    whole, ranked = ([entry.logprob for entry in answers[degree][1].prompt_logprobs] for degree in (1, 2))
    assert len(whole) == len(PROMPT) - 1 and ranked == pytest.approx(whole, abs=3e-4)


@given(st.sampled_from([2, 4, 8, 16]), st.integers(1, 3))
def test_the_shares_of_any_state_join_to_the_whole(degree, rows):
    model = build_model(Settings(SHAPES["9B"] | {"num_hidden_layers": 4}, "config.json"))
    shares = StateShares(model, degree, "float32")
    for spec in shares.schema:
        shape = [size for _, size in spec.wire_axes(rows)]
        whole = np.arange(np.prod(shape)).reshape(shape)
        parts = shares.split(spec, whole)
        assert {part.shape[-len(spec.axes) :] for part in parts} == {shares.own(spec).shape}
        assert np.array_equal(shares.join(spec, {number: parts[number] for number in shares.holders(spec)}), whole)


def test_every_field_of_a_plan_reaches_the_other_ranks():
    masks = np.array([[1, 2**32 - 1], [3, 4]], np.uint32)
    fields = {
        "admissions": [Admission(1, [2, 3], 2, 1, [4], hot(3))],
        "grants": [PageGrant(1, 2, 3), PageGrant(4, 5, 6)],
        "redrafts": [7],
        "decodes": [Row(1, 2, logprobs=0), Row(2, 2, masks=masks)],
        "prefills": [Row(3, 9, samples=False, prompt_logprobs=0)],
        "drafts": 1,
        "vacated": [8],
        "slot_copies": [Copy(1, 9)],
        "page_copies": [Copy(2, 3)],
    }
    assert fields.keys() == vars(Plan()).keys()
    assert repr(decode_plan(encode_plan(Plan(**fields)))) == repr(Plan(**fields))


def test_a_rank_holds_little_more_than_its_share():
    model = build_model(Settings(SHAPES["35B-A3B"], "config.json"))
    assert 1 / 8 < model.shard(Rank(7, 8)).weight_bytes("bfloat16") / model.weight_bytes("bfloat16") < 1.03 / 8


def test_a_model_that_does_not_fit_is_told_the_degree_that_would(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(SHAPES["9B"]))
    settings = {"random_weights": True, "dtype": "bfloat16", "memory_bytes": 8 << 30}
    with (
        pytest.raises(SetupError, match=r"each rank has 8\.00 GiB.* --tensor-parallel 4 would do"),
        worker(tmp_path, "cpu", 2, **settings),
    ):
        pass
