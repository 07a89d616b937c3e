"""Other ways to store the same weights load, and quantisations that do not load are refused by name."""

import json
import shutil

import pytest

from baton_workers.checkpoint.locate import locate
from baton_workers.checkpoint.settings import Settings
from baton_workers.errors import SetupError
from baton_workers.models.families import build_model
from benchmarks.shapes import SHAPES
from tests.support import checkpoints
from tests.support.engines import runner_for
from tests.support.families import checkpoint, write_qwen3_5_moe


def test_fused_and_split_experts_are_the_same_weights(tmp_path):
    fused, _ = checkpoint("qwen3.5-moe")
    write_qwen3_5_moe(tmp_path, fused=False)
    assert b"experts.gate_up_proj" in (fused / "model.safetensors").read_bytes()
    assert b"experts.gate_up_proj" not in (tmp_path / "model.safetensors").read_bytes()
    assert runner_for(tmp_path).fingerprint == runner_for(fused).fingerprint


def test_the_routing_is_part_of_the_fingerprint(tmp_path):
    original, _ = checkpoint("qwen3-next")
    folder = shutil.copytree(original, tmp_path / "model")
    checkpoints.edit_json(folder / "config.json", lambda config: config.update(num_experts_per_tok=2))
    assert runner_for(folder).fingerprint != runner_for(original).fingerprint


@pytest.mark.parametrize(
    ("quantisation", "named"),
    [
        ({"quant_method": "awq"}, "awq"),
        ({"quant_method": "gptq"}, "gptq"),
        ({"quant_method": "modelopt", "quant_algo": "NVFP4"}, "NVFP4"),
        ({"quant_method": "compressed-tensors", "format": "nvfp4-pack-quantized"}, "nvfp4"),
        ({"quant_method": "fp8"}, "weight_block_size"),
        (checkpoints.FP8 | {"fmt": "e5m2"}, "e5m2"),
    ],
)
def test_other_quantisations_are_refused(quantisation, named):
    with pytest.raises(SetupError, match=named):
        build_model(Settings(SHAPES["0.8B"] | {"quantization_config": quantisation}, "config.json"))


@pytest.mark.parametrize(("file", "named"), [("adapter_config.json", "LoRA"), ("hf_quant_config.json", "NVFP4")])
def test_folders_of_other_formats_are_refused(tmp_path, file, named):
    (tmp_path / file).write_text(json.dumps({}))
    with pytest.raises(SetupError, match=named):
        locate(str(tmp_path), weights=True, check=build_model)
