"""The dimensions of published models, for running them with random weights.

`python -m benchmarks.shapes 9B FOLDER` writes a config.json that `baton serve FOLDER --random-weights` takes.
"""

import json
import sys
from pathlib import Path
from typing import Any

_COMMON = {
    "model_type": "qwen3_5_text",
    "vocab_size": 248_320,
    "max_position_embeddings": 262_144,
    "full_attention_interval": 4,
    "head_dim": 256,
    "linear_num_key_heads": 16,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_conv_kernel_dim": 4,
    "mtp_num_hidden_layers": 1,
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e7, "partial_rotary_factor": 0.25},
}
SHAPES: dict[str, dict[str, Any]] = {
    "0.8B": {
        **_COMMON,
        "hidden_size": 1024,
        "intermediate_size": 3584,
        "num_hidden_layers": 24,
        "num_attention_heads": 8,
        "num_key_value_heads": 2,
        "linear_num_value_heads": 16,
        "tie_word_embeddings": True,
    },
    "9B": {
        **_COMMON,
        "hidden_size": 4096,
        "intermediate_size": 12_288,
        "num_hidden_layers": 32,
        "num_attention_heads": 16,
        "num_key_value_heads": 4,
        "linear_num_value_heads": 32,
        "tie_word_embeddings": False,
    },
    "27B": {
        **_COMMON,
        "hidden_size": 5120,
        "intermediate_size": 17_408,
        "num_hidden_layers": 64,
        "num_attention_heads": 24,
        "num_key_value_heads": 4,
        "linear_num_value_heads": 48,
        "tie_word_embeddings": False,
    },
    "35B-A3B": {
        **_COMMON,
        "model_type": "qwen3_5_moe_text",
        "hidden_size": 2048,
        "num_hidden_layers": 40,
        "num_attention_heads": 16,
        "num_key_value_heads": 2,
        "linear_num_value_heads": 32,
        "num_experts": 256,
        "num_experts_per_tok": 8,
        "moe_intermediate_size": 512,
        "shared_expert_intermediate_size": 512,
    },
}

_FLA_340M = {"vocab_size": 32_000, "hidden_size": 1024, "num_hidden_layers": 24}
HGRN2_340M: dict[str, Any] = {**_FLA_340M, "model_type": "hgrn2", "expand_ratio": 128}
GLA_340M: dict[str, Any] = {**_FLA_340M, "model_type": "gla", "num_heads": 4}

_SPARSE_LATENT = {
    "kv_lora_rank": 512,
    "qk_rope_head_dim": 64,
    "index_head_dim": 128,
    "index_topk": 2048,
    "first_k_dense_replace": 3,
    "n_routed_experts": 256,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 2048,
    "num_nextn_predict_layers": 1,
}
GLM_5_2: dict[str, Any] = {
    **_SPARSE_LATENT,
    "model_type": "glm_moe_dsa",
    "vocab_size": 154_880,
    "max_position_embeddings": 1_048_576,
    "hidden_size": 6144,
    "intermediate_size": 12_288,
    "num_hidden_layers": 78,
    "num_attention_heads": 64,
    "q_lora_rank": 2048,
    "qk_nope_head_dim": 192,
    "v_head_dim": 256,
    "index_n_heads": 32,
    "index_skip_topk_offset": 3,
    "index_topk_freq": 4,
    "rope_theta": 8e6,
}
DEEPSEEK_V3_2: dict[str, Any] = {
    **_SPARSE_LATENT,
    "model_type": "deepseek_v32",
    "vocab_size": 129_280,
    "max_position_embeddings": 163_840,
    "hidden_size": 7168,
    "intermediate_size": 18_432,
    "num_hidden_layers": 61,
    "num_attention_heads": 128,
    "q_lora_rank": 1536,
    "qk_nope_head_dim": 128,
    "v_head_dim": 128,
    "index_n_heads": 64,
    "n_group": 8,
    "topk_group": 4,
    "rope_scaling": {
        "type": "yarn",
        "factor": 40,
        "original_max_position_embeddings": 4096,
        "mscale": 1,
        "mscale_all_dim": 1,
    },
}


def write_config(size: str, folder: Path) -> Path:
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(SHAPES[size], indent=2))
    return folder


if __name__ == "__main__":
    write_config(sys.argv[1], Path(sys.argv[2]))
