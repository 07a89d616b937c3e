"""The dimensions of published Qwen3.5 models, for running them with random weights.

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
}


def write_config(size: str, folder: Path) -> Path:
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(SHAPES[size], indent=2))
    return folder


if __name__ == "__main__":
    write_config(sys.argv[1], Path(sys.argv[2]))
