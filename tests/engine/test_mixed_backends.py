"""Prefill on any back end and decode on any other, each with a page size of its own."""

from pathlib import Path

import pytest
from huggingface_hub import snapshot_download
from tokenizers import Tokenizer

from baton_workers.checkpoint.locate import DEMO_FOLDER
from tests.support.engines import TRITON_BACKEND, Worker, runner_for, sampler
from tests.support.oracle import oracle_for

PAGE_TOKENS = {"cpu": 128, TRITON_BACKEND: 16, "tpu-sim": 32, "mlx": 64, "jax": 16}
DEMO_BACKENDS = "cpu", TRITON_BACKEND, "tpu-sim", "mlx"
SOURCE = '''class Reader:
    """Reads the records of a file, one at a time."""

    def __init__(self, path, encoding="utf-8", errors=None):
        self.path = path
        self.encoding = encoding
        self.errors = errors
        self._file = None

    def close(self):
        if self._file is not None:
'''


def worker(folder, backend, store, speculate):
    if backend == "mlx":
        pytest.importorskip("mlx.core", reason="MLX is not published for this platform")
    settings = {"page_tokens": PAGE_TOKENS[backend], "prefill_tokens": 128, "max_context": 256, "max_requests": 2}
    return Worker(runner_for(folder, backend, speculate, **settings), store)


def check_hand_offs(folder, sender, receivers, store, speculate, tokens):
    """One prefill serves every receiver, since a snapshot is not used up."""
    prompt = Tokenizer.from_file(str(folder / "tokenizer.json")).encode(SOURCE).ids
    assert len(prompt) > 64  # More than one blob of each paged state.
    with worker(folder, sender, store, speculate) as prefill:
        settings = sampler(tokens), sampler(tokens, temperature=0.9, top_p=0.95, seed=-(2**35), frequency_penalty=0.2)
        exported = [prefill.prefill(prompt, each) for each in settings]
    for receiver in receivers:
        with worker(folder, receiver, store, speculate) as decode:
            answers = [decode.wait(answer) for answer in [decode.resume(earlier) for earlier in exported]]
        for answer in answers:
            assert answer.imported and len(answer.whole) == tokens, (receiver, answer.error)
            oracle_for(folder).check(prompt, answer.whole, answer.job.sampler)
        if speculate != "off":
            assert all("mtp.kv" in answer.imported and answer.steps[0][0] == 2 for answer in answers)
            assert any(accepted for answer in answers for _, accepted in answer.steps)


@pytest.mark.slow
@pytest.mark.parametrize("sender", DEMO_BACKENDS)
def test_the_demo_model_with_mtp_between_every_pair(store, sender):
    check_hand_offs(DEMO_FOLDER, sender, DEMO_BACKENDS, store, "mtp:2", tokens=8)


@pytest.mark.slow
@pytest.mark.parametrize("sender", ["cpu", "jax", "mlx"])
def test_real_weights_between_every_pair(store, sender):
    folder = Path(
        snapshot_download("HuggingFaceTB/SmolLM2-135M-Instruct", allow_patterns=["*.json", "model.safetensors"])
    )
    check_hand_offs(folder, sender, ["cpu", "jax", "mlx"], store, "off", tokens=16)
