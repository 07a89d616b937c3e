"""Speculation with a head that was really trained."""

import json
import math
import sysconfig
from collections import Counter
from pathlib import Path

import pytest
import torch
from tokenizers import Tokenizer

from baton_workers.checkpoint.locate import DEMO_FOLDER
from tests.support import checkpoints
from tests.support.engines import BACKENDS, Worker, runner_for, sampler
from tests.support.oracle import Oracle, oracle_for

TOKENIZER = Tokenizer.from_file(str(DEMO_FOLDER / "tokenizer.json"))


def held_out_prompts(count, length=96):
    names = json.loads((DEMO_FOLDER / "training.json").read_text())["held_out_files"]
    paths = [Path(sysconfig.get_path("stdlib")) / name for name in names]
    ids = TOKENIZER.encode("".join(path.read_text() for path in paths if path.exists())).ids
    return [ids[start : start + length] for start in range(1000, len(ids), len(ids) // count)][:count]


def demo(speculate, backend="cpu", **settings):
    return runner_for(DEMO_FOLDER, backend, speculate, prefill_tokens=64, **settings)


def test_it_is_small():
    assert sum(path.stat().st_size for path in DEMO_FOLDER.iterdir()) <= 15e6


@pytest.mark.parametrize("source", ["demo", "hybrid"])
@torch.no_grad()
def test_draft_logits_equal_transformers(source, tmp_path, monkeypatch):
    from transformers.cache_utils import MtpCache
    from transformers.modeling_layers import MtpModel

    # transformers builds its head from the last layer, which attends in every published model.
    layers = ["linear_attention", "linear_attention", "full_attention"]
    folder = DEMO_FOLDER if source == "demo" else checkpoints.write_qwen3_5(tmp_path, layer_types=layers)
    prompt = [token % 256 if source == "hybrid" else token for token in held_out_prompts(1)[0]]
    runner, ours = runner_for(folder, speculate="mtp:3"), []
    sample = runner.steps.ops.sample
    monkeypatch.setattr(
        runner.steps.ops, "sample", lambda logits, *rest: (ours.append(logits), sample(logits, *rest))[1]
    )
    with Worker(runner, overlap=False) as worker:
        answer = worker.run(prompt, sampler(30))

    model = Oracle(folder).model
    model.config.num_mtp_layers, model.config.mtp_layer_types = 1, ["full_attention"]
    head = MtpModel.from_pretrained(model).eval()
    # Every step samples once for the model and then once for each draft. The prompt's earlier chunks sample once.
    first, known = math.ceil(len(prompt) / runner.capacity.prefill_tokens), len(prompt)
    for step, (_, accepted) in enumerate(answer.steps[:-1]):
        known += 1 + accepted
        ids = torch.tensor([[*prompt, *answer.tokens][:known]])
        hidden, tokens = model.model(ids[:, :-1], use_cache=False).last_hidden_state, ids[:, 1:]
        positions, cache = torch.arange(1, known)[None], MtpCache(config=model.config.get_mtp_config())
        for depth in range(3):
            hidden = head.forward_layer(0, hidden, positions, cache, input_ids=tokens)[:, -1:]
            logits = model.lm_head(hidden)
            torch.testing.assert_close(ours[first + 4 * step + depth], logits[0], atol=3e-4, rtol=0)
            tokens, positions = logits.argmax(-1), positions[:, -1:] + 1


@pytest.mark.parametrize("backend", BACKENDS)
def test_tokens_a_step_on_held_out_text_with_and_without_a_hand_off(store, backend):
    def tokens_a_step(steps):
        return sum(1 + accepted for _, accepted in steps) / len(steps)

    prompts = held_out_prompts(12)
    with Worker(demo("mtp:3", backend), store) as prefill, Worker(demo("mtp:3", backend, copy=1), store) as decode:
        alone = prefill.run_all([(prompt, sampler(64)) for prompt in prompts])
        moved = [decode.wait(a) for a in [decode.resume(prefill.prefill(prompt, sampler(64))) for prompt in prompts]]
    assert all(answer.imported for answer in moved)
    rate = tokens_a_step([step for answer in alone for step in answer.steps[1:]])
    moved_rate = tokens_a_step([step for answer in moved for step in answer.steps])
    print(f"{rate:.2f} tokens a step; {moved_rate:.2f} after a hand-off")
    assert rate >= 1.8 and moved_rate == pytest.approx(rate, rel=0.02)


def check_matrix_cell(store, backend, speculate, saves_states, tokens):
    prompt = held_out_prompts(3)[1]
    runners = [demo(speculate, backend, saves_states=saves_states, copy=copy) for copy in range(2)]
    greedy, seeded = sampler(tokens), sampler(tokens, temperature=0.8, top_p=0.95, seed=11)
    with Worker(runners[0], store) as prefill, Worker(runners[1], store) as decode:
        moving = [decode.resume(prefill.prefill(prompt, settings)) for settings in (greedy, seeded)]
        answers = [decode.wait(answer) for answer in moving] + decode.run_all([(prompt, greedy), (prompt, seeded)])
    assert all(answer.imported for answer in moving)
    for answer in answers:
        assert len(answer.whole) == tokens
        oracle_for(DEMO_FOLDER).check(prompt, answer.whole, answer.job.sampler)
    assert any(accepted for answer in answers for _, accepted in answer.steps) == (speculate[-1] != "0")


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("speculate", ["auto", "ngram:2"])
def test_greedy_and_seeded_answers_are_those_of_transformers(store, backend, speculate):
    check_matrix_cell(store, backend, speculate, False, tokens=80)


@pytest.mark.slow
@pytest.mark.parametrize("saves_states", [False, True], ids=["replay", "saved"])
@pytest.mark.parametrize("speculate", ["mtp:0", *(f"{name}:{k}" for name in ("mtp", "ngram") for k in range(1, 5))])
def test_answers_of_2000_tokens(store, speculate, saves_states):
    check_matrix_cell(store, "cpu", speculate, saves_states, tokens=2000)


@pytest.mark.gpu
@pytest.mark.parametrize(("speculate", "saves_states"), [("mtp:3", False), ("ngram:4", True)])
def test_answers_of_2000_tokens_under_graphs(store, speculate, saves_states):
    check_matrix_cell(store, "cuda", speculate, saves_states, tokens=2000)


def test_sampling_with_drafts_follows_the_models_distribution():
    """The second and third tokens come from verify steps. Their joint law is computed exactly from transformers."""
    prompt, top_k, draws = TOKENIZER.encode("    def __init__(self,").ids, 3, 900
    expected = {(): 1.0}
    for _ in range(3):
        tops = {path: oracle_for(DEMO_FOLDER).logits(prompt, [*path, 0])[-1].topk(top_k) for path in expected}
        expected = {
            (*path, token): expected[path] * share
            for path, top in tops.items()
            for token, share in zip(top.indices.tolist(), (top.values / 3).softmax(0).tolist(), strict=True)
        }
    with Worker(demo("mtp:2")) as worker:
        answers = worker.run_all([(prompt, sampler(3, temperature=3, top_k=top_k, seed=seed)) for seed in range(draws)])
    assert 0.2 < sum(answer.steps[1][1] for answer in answers) / draws < 0.95  # Drafts were both taken and refused.
    counts = Counter(tuple(answer.tokens) for answer in answers)
    assert counts.keys() <= expected.keys()
    chi_square = sum((counts[path] - draws * share) ** 2 / (draws * share) for path, share in expected.items())
    assert chi_square < 54.05  # The 99.9th percentile for 26 degrees of freedom.
