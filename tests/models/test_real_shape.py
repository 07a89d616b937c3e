"""Qwen3.5-0.8B's dimensions on the GPU's tuned path."""

import pytest
import torch
import transformers

from benchmarks.shapes import SHAPES
from tests.support.engines import Worker, prompt_of, runner_for, sampler
from tests.support.oracle import Oracle

pytestmark = pytest.mark.gpu


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    torch.manual_seed(0)
    settings = {key: value for key, value in SHAPES["0.8B"].items() if key != "model_type"}
    with torch.device("cuda"):
        model = transformers.AutoModelForCausalLM.from_config(transformers.Qwen3_5TextConfig(**settings))
    for parameter in model.parameters():
        if parameter.ndim == 1:
            parameter.data += 0.1 * torch.randn_like(parameter)
    model.bfloat16().save_pretrained(folder := tmp_path_factory.mktemp("0.8B"))
    return folder


@pytest.fixture(scope="module")
def runner(folder):
    return runner_for(
        folder, "cuda", dtype="bfloat16", page_tokens=64, prefill_tokens=1024, memory_bytes=8 << 30, max_requests=40
    )


def test_we_round_no_worse_than_transformers_does_in_bfloat16(folder, runner):
    with Worker(runner) as worker:
        answers = worker.run_all([(prompt_of(n, vocab=248_000), sampler(48, logprobs=20)) for n in (1, 100, 1500)])
    exact, rounded = Oracle(folder, device="cuda"), Oracle(folder, torch.bfloat16, "cuda")
    for answer in answers:
        ids = torch.tensor([list(entry.top_token_ids) for entry in answer.logprobs])
        ours = torch.tensor([list(entry.top_logprobs) for entry in answer.logprobs])
        truth, theirs = (o.logits(answer.prompt, answer.tokens).log_softmax(1).gather(1, ids) for o in (exact, rounded))
        our_error, their_error = ((logprobs - truth).square().mean().sqrt() for logprobs in (ours, theirs))
        print(f"{len(answer.prompt)} tokens in: RMS error {our_error:.4f}; transformers in bfloat16 {their_error:.4f}")
        # The ids are those that our rounding favoured, which counts against us.
        assert our_error < 1.25 * their_error


def test_nothing_compiles_once_the_worker_is_ready(runner, monkeypatch):
    import triton

    compiled = []
    monkeypatch.setattr(triton.knobs.runtime, "jit_cache_hook", lambda **what: compiled.append(what["repr"]))
    with Worker(runner) as worker:
        for requests in (1, 3, 17, 33):
            worker.run_all(
                [(prompt_of(1 + 16 * i + requests), sampler(3, top_k=i, temperature=i)) for i in range(requests)]
            )
    assert compiled == []
