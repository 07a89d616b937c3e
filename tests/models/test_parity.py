"""Each family against transformers, which we did not write."""

import pytest
import torch

from tests.support import checkpoints
from tests.support.engines import TRITON_BACKEND, Worker, prompt_of, runner_for, sampler
from tests.support.oracle import oracle_for

LLAMA_3 = {"rope_type": "llama3", "rope_theta": 5e3, "factor": 8.0, "original_max_position_embeddings": 64}
TEXT_MODELS = {
    "llama": ("llama", {}),
    "llama-3-rope": (
        "llama",
        {"rope_parameters": LLAMA_3 | {"low_freq_factor": 1.0, "high_freq_factor": 4.0}, "head_dim": 32},
    ),
    "llama-linear-rope": ("llama", {"rope_parameters": {"rope_type": "linear", "rope_theta": 1e4, "factor": 3.0}}),
    "qwen2-yarn": ("qwen2", {"rope_parameters": LLAMA_3 | {"rope_type": "yarn", "factor": 64.0, "truncate": False}}),
    "llama-biases": ("llama", {"attention_bias": True, "mlp_bias": True, "num_key_value_heads": 6}),
    "llama-stored-in-float16": ("llama", {"dtype": torch.float16}),
    "qwen2": ("qwen2", {"tie_word_embeddings": True}),
    "qwen3": ("qwen3", {"head_dim": 20, "num_key_value_heads": 1}),
    "qwen3.5-text": ("qwen3_5_text", {"tie_word_embeddings": True, "dtype": torch.bfloat16}),
    "qwen3.5-no-attention": ("qwen3_5_text", {"layer_types": ["linear_attention"] * 3, "linear_conv_kernel_dim": 2}),
}


def check(folder, backend, lengths=(1, 70), tokens=8):
    oracle = oracle_for(folder)
    with Worker(runner_for(folder, backend)) as worker:
        answers = worker.run_all([(prompt_of(length), sampler(tokens, logprobs=3)) for length in lengths])
    for answer in answers:
        assert len(answer.tokens) == tokens, answer.error
        oracle.check(answer.prompt, answer.tokens)
        expected = oracle.logits(answer.prompt, answer.tokens).log_softmax(1).topk(3).values
        actual = torch.tensor([list(entry.top_logprobs) for entry in answer.logprobs])
        torch.testing.assert_close(actual, expected, atol=3e-4, rtol=0)


@pytest.mark.parametrize("name", TEXT_MODELS)
def test_text_models(tmp_path, name):
    family, settings = TEXT_MODELS[name]
    check(checkpoints.write_text_model(tmp_path, family, **settings), "cpu")


@pytest.mark.parametrize("name", ["llama-biases", "qwen3"])
def test_text_models_on_triton(tmp_path, name):
    family, settings = TEXT_MODELS[name]
    check(checkpoints.write_text_model(tmp_path, family, **settings), TRITON_BACKEND, lengths=[35], tokens=3)


def test_qwen3_5_in_the_published_layout(hybrid):
    assert len(list(hybrid.glob("*.safetensors"))) > 2
    check(hybrid, "cpu", lengths=(1, 2, 3, 64, 200))


def test_qwen3_5_on_triton(hybrid):
    check(hybrid, TRITON_BACKEND, lengths=(2, 35), tokens=4)


def test_qwen3_5_with_tied_embeddings_in_one_file(tmp_path):
    check(checkpoints.write_qwen3_5(tmp_path, tied=True, shard_size="1GB"), "cpu")


def test_a_config_from_before_transformers_5(tmp_path):
    family, settings = TEXT_MODELS["llama-3-rope"]
    folder = checkpoints.write_text_model(tmp_path, family, **settings)

    def in_the_old_way(config):
        config["rope_scaling"] = config.pop("rope_parameters")
        config["rope_theta"] = config["rope_scaling"].pop("rope_theta")

    checkpoints.edit_json(folder / "config.json", in_the_old_way)
    check(folder, "cpu")
