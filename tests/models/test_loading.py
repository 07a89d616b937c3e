"""A checkpoint that is not what its config says is refused, by name."""

import json
import shutil

import pytest
import torch

from baton_store.snapshot.schema import Kind, row_bytes
from baton_workers.backends import load_runner
from baton_workers.checkpoint.settings import Settings
from baton_workers.config import EngineConfig, Speculation
from baton_workers.errors import SetupError
from baton_workers.models.families import build_model
from benchmarks.shapes import SHAPES
from tests.support import checkpoints
from tests.support.engines import Worker, runner_for, sampler

A_LOG = "model.language_model.layers.2.linear_attn.A_log"


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    return checkpoints.write_qwen3_5(tmp_path_factory.mktemp("original"), shard_size="1GB")


@pytest.fixture
def folder(original, tmp_path):
    return shutil.copytree(original, tmp_path / "model")


def refused(folder, **settings):
    with pytest.raises(SetupError) as refusal:
        load_runner(EngineConfig(folder, **settings))
    return str(refusal.value)


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda tensors: tensors.pop(A_LOG), f"lacks tensor {A_LOG}"),
        (lambda tensors: tensors.pop("lm_head.weight"), "lacks tensor lm_head.weight"),
        (lambda tensors: tensors.pop("mtp.fc.weight"), "lacks tensor mtp.fc.weight"),
        (
            lambda tensors: tensors.update({A_LOG: torch.zeros(7)}),
            f"{A_LOG} has shape [7], but config.json implies [6]",
        ),
        (lambda tensors: tensors.update({A_LOG: torch.zeros(6).byte()}), f"{A_LOG} has dtype U8"),
        (lambda tensors: tensors.update({"model.adapter": torch.zeros(1)}), "unexpected tensor model.adapter"),
    ],
)
def test_tensors(folder, edit, message):
    checkpoints.edit_tensors(folder / "model.safetensors", edit)
    assert message in refused(folder, speculation=Speculation.parse("auto"))


@pytest.mark.parametrize(
    ("top", "text", "message"),
    [
        ({"model_type": "gpt2"}, {}, 'model_type = "gpt2" is not supported'),
        ({"architectures": ["Qwen3_5ForSequenceClassification"]}, {}, "Qwen3_5ForSequenceClassification"),
        ({"quantization_config": {"quant_method": "awq"}}, {}, "awq"),
        ({}, {"hidden_size": None}, "has no hidden_size"),
        ({}, {"head_dim": "32"}, 'head_dim = "32" must be a whole number'),
        ({}, {"num_key_value_heads": 4}, "num_key_value_heads = 4 must divide"),
        ({}, {"layer_types": ["sliding_attention"] * 3}, "layer_types"),
        ({}, {"hidden_act": "gelu"}, 'hidden_act = "gelu" is not supported'),
        ({}, {"rope_parameters": {"rope_type": "longrope"}}, '"longrope" is not supported'),
    ],
)
def test_configs(folder, top, text, message):
    checkpoints.edit_json(
        folder / "config.json", lambda config: (config.update(top), config["text_config"].update(text))
    )
    assert message in refused(folder)


def test_files(folder):
    weights = folder / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-100])
    assert f"cannot read {weights}" in refused(folder)
    weights.unlink()
    assert "has no model.safetensors" in refused(folder)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": {"a": "../elsewhere"}}))
    assert "not a file beside it" in refused(folder)
    (folder / "config.json").write_text("{")
    assert "config.json is not valid JSON" in refused(folder, random_weights=True)


def test_settings_that_the_model_cannot_honour(tmp_path):
    folder = checkpoints.write_text_model(tmp_path, "llama")
    assert "more than the model's 4096 positions" in refused(folder, max_context=5000)
    assert "needs an MTP head" in refused(folder, speculation=Speculation.parse("mtp:2"))
    assert "--worker-memory" in refused(folder, memory_bytes=100_000)


def test_the_index_names_the_shards_and_their_layout_leaves_the_fingerprint_alone(hybrid, folder):
    shard = (folder / "model.safetensors").rename(folder / "model.safetensors-00001-of-00001.safetensors")
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": {A_LOG: shard.name}}))
    assert runner_for(folder).fingerprint == runner_for(hybrid, speculate="mtp:3").fingerprint
    assert runner_for(folder).fingerprint != runner_for(folder, dtype="bfloat16").fingerprint


def test_random_weights_need_only_the_config_and_are_the_same_on_every_worker(original, tmp_path):
    shutil.copy(original / "config.json", tmp_path)
    answers = []
    for copy in range(2):
        with Worker(runner_for(tmp_path, speculate="mtp:2", copy=copy, random_weights=True)) as worker:
            answers.append(worker.run([1, 2, 3], sampler(logprobs=0)))
    assert len(answers[0].tokens) == 12 and answers[0].logprobs == answers[1].logprobs


@pytest.mark.parametrize(
    ("size", "weights_gib", "recurrent_mib", "token_kib"), [("0.8B", 1.40, 18, 12), ("9B", 16.68, 48, 32)]
)
def test_published_sizes(size, weights_gib, recurrent_mib, token_kib):
    model = build_model(Settings(SHAPES[size], "config.json"), stored_names=[])
    schema = {spec.name: spec for spec in model.schema("bfloat16")}
    assert round(model.weight_bytes("bfloat16") / 2**30, 2) == weights_gib
    assert schema["delta.recurrent"].row_bytes == recurrent_mib << 20
    assert row_bytes(schema.values(), Kind.PAGED) == token_kib << 10
