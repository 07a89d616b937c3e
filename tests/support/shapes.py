"""One layer of each kind at each family's real widths, for compiling. Vocabularies are small, to save time."""

from benchmarks.shapes import DEEPSEEK_V3_2, GLA_340M, GLM_5_2, HGRN2_340M, SHAPES

_ONE_LAYER = {"num_hidden_layers": 1, "vocab_size": 1024}

LAYERS = {
    "hgrn2": HGRN2_340M | _ONE_LAYER,
    "gla": GLA_340M | _ONE_LAYER | {"hidden_size": 2048},  # As at 1.3B, whose heads are the widest.
    "35B-A3B": SHAPES["35B-A3B"] | _ONE_LAYER,
    "glm-5.2": GLM_5_2 | _ONE_LAYER,
    "deepseek-v3": DEEPSEEK_V3_2 | _ONE_LAYER | {"model_type": "deepseek_v3", "first_k_dense_replace": 0},
}
