"""Published models' dimensions add up to their known sizes, and settings that cannot be honoured are refused."""

import math

import pytest

from baton_store.snapshot.schema import Kind, row_bytes
from baton_workers.checkpoint.settings import Settings
from baton_workers.errors import SetupError
from baton_workers.models.families import build_model
from benchmarks.shapes import DEEPSEEK_V3_2, GLA_340M, GLM_5_2, HGRN2_340M, SHAPES
from tests.support import fla

KIB, MIB = 1 << 10, 1 << 20

QWEN3_NEXT = SHAPES["35B-A3B"] | {
    "model_type": "qwen3_next",
    "vocab_size": 151_936,
    "num_hidden_layers": 48,
    "num_experts": 512,
    "num_experts_per_tok": 10,
}
GLM_5 = GLM_5_2 | {"index_topk_freq": 1}


def model_of(config):
    return build_model(Settings(config, "config.json"), stored_names=[])


def tensors_of(model):
    return {name: shape for weight in model.weights().values() for name, shape in weight.sources.items()}


@pytest.mark.parametrize("config", [HGRN2_340M, GLA_340M], ids=["hgrn2", "gla"])
def test_the_tensors_are_those_of_flash_linear_attention(config):
    model = model_of(config)
    assert tensors_of(model) == fla.call("shapes", config)
    assert [(spec.kind, spec.row_bytes) for spec in model.schema("bfloat16")] == [(Kind.SLOT, 12 * MIB)]


@pytest.mark.parametrize(
    ("config", "parameters", "token_bytes", "recurrent_bytes"),
    [
        pytest.param(SHAPES["35B-A3B"], 64.56 * 2**29, 20 * KIB, 60 * MIB, id="35B-A3B"),
        pytest.param(QWEN3_NEXT, 80e9, 24 * KIB, 72 * MIB, id="qwen3-next"),
        pytest.param(GLM_5, 744e9, 89_856 + 19_968, 0, id="glm-5"),
        pytest.param(GLM_5_2, 744e9, 89_856 + 5_376, 0, id="glm-5.2"),
        pytest.param(DEEPSEEK_V3_2, 671e9, 70_272 + 15_616, 0, id="deepseek-v3.2"),
    ],
)
def test_sizes(config, parameters, token_bytes, recurrent_bytes):
    model = model_of(config)
    assert sum(map(math.prod, tensors_of(model).values())) == pytest.approx(parameters, rel=0.005)
    schema = model.schema("bfloat16")
    assert row_bytes(schema, Kind.PAGED) == token_bytes
    assert sum(spec.row_bytes for spec in schema if spec.name.endswith(".recurrent")) == recurrent_bytes


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"index_topk_pattern": "FFF" + "SSSF" * 18 + "SSS"},
        {"indexer_types": ["full"] * 2 + ["full", *["shared"] * 3] * 19},
    ],
)
def test_three_ways_to_say_which_layers_share_an_index(settings):
    blocks = model_of((GLM_5 if settings else GLM_5_2) | settings).blocks
    assert [index for index, block in enumerate(blocks) if block.mixer.indexer] == [0, 1, *range(2, 78, 4)]


@pytest.mark.parametrize(
    ("config", "key", "value"),
    [
        (HGRN2_340M, "use_short_conv", True),
        (HGRN2_340M, "expand_ratio", 100),
        (GLA_340M, "attn", {"layers": [1]}),
        (GLA_340M, "feature_map", "relu"),
        (GLA_340M, "num_kv_heads", 3),
        (QWEN3_NEXT, "num_experts_per_tok", 513),
        (DEEPSEEK_V3_2, "scoring_func", "softmax"),
        (DEEPSEEK_V3_2, "n_group", 7),
        (DEEPSEEK_V3_2, "topk_group", 9),
        (DEEPSEEK_V3_2, "attention_bias", True),
        (GLM_5_2, "index_topk_pattern", "S" * 78),
        (GLM_5_2, "mlp_layer_types", ["dense"]),
    ],
)
def test_refusals_name_the_setting(config, key, value):
    with pytest.raises(SetupError, match=f"config.json: {key} = "):
        model_of(config | {key: value})
