"""Other ways to store the same weights load, and quantisations that do not load are refused by name."""

import json
import shutil

import pytest
import torch

from baton_workers.checkpoint.locate import locate
from baton_workers.checkpoint.settings import Settings
from baton_workers.errors import SetupError
from baton_workers.models.families import build_model
from benchmarks.shapes import SHAPES
from tests.support import checkpoints
from tests.support.engines import Worker, prompt_of, runner_for, sampler
from tests.support.families import checkpoint, write_qwen3_5_moe
from tests.support.oracle import Oracle

FP8 = {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}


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


@pytest.fixture(scope="module")
def fp8(tmp_path_factory):
    """With matrices of several blocks, the last of them partial. Also the same model as PyTorch widens it."""
    wide = checkpoints.write_text_model(
        tmp_path_factory.mktemp("wide"), "llama", hidden_size=144, intermediate_size=300
    )
    narrow = shutil.copytree(wide, tmp_path_factory.mktemp("fp8") / "model")
    stored = {}

    def quantise(tensors):
        for name in [name for name in tensors if name.endswith("_proj.weight") and "k_proj" not in name]:
            rows, columns = tensors[name].shape
            scales = ((1 + 3 * torch.rand(-(-rows // 128), -(-columns // 128))) / 512).bfloat16()
            spread = torch.kron(scales.float(), torch.ones(128, 128))[:rows, :columns]
            stored[name], stored[f"{name}_scale_inv"] = (tensors[name] / spread).to(torch.float8_e4m3fn), scales
            tensors[name] = stored[name].float() * spread

    checkpoints.edit_tensors(wide / "model.safetensors", quantise)
    checkpoints.edit_tensors(narrow / "model.safetensors", lambda tensors: tensors.update(stored))
    checkpoints.edit_json(narrow / "config.json", lambda config: config.update(quantization_config=FP8))
    return narrow, wide


def test_fp8_is_widened_as_it_loads(fp8):
    narrow, wide = fp8
    with Worker(runner_for(narrow)) as worker:
        answer = worker.run(prompt_of(9), sampler(4))
    Oracle(wide).check(answer.prompt, answer.tokens)
    assert runner_for(narrow).fingerprint == runner_for(wide).fingerprint


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda tensors, name: tensors.pop(name), "up_proj.weight has dtype F8_E4M3"),
        (lambda tensors, name: tensors.update({name: torch.ones(1)}), r"must be floats of shape \[3, 2\]"),
    ],
)
def test_fp8_without_its_scales(fp8, tmp_path, edit, message):
    folder, scales = shutil.copytree(fp8[0], tmp_path / "model"), "model.layers.1.mlp.up_proj.weight_scale_inv"
    checkpoints.edit_tensors(folder / "model.safetensors", lambda tensors: edit(tensors, scales))
    with pytest.raises(SetupError, match=message):
        runner_for(folder)


@pytest.mark.parametrize(
    ("quantisation", "named"),
    [
        ({"quant_method": "awq"}, "awq"),
        ({"quant_method": "gptq"}, "gptq"),
        ({"quant_method": "modelopt", "quant_algo": "NVFP4"}, "NVFP4"),
        ({"quant_method": "compressed-tensors", "format": "nvfp4-pack-quantized"}, "nvfp4"),
        ({"quant_method": "fp8"}, "weight_block_size"),
        (FP8 | {"fmt": "e5m2"}, "e5m2"),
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
