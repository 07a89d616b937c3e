"""FP8 checkpoints and `--quantize fp8`, against transformers with the weights that PyTorch rounds and widens."""

import shutil

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from baton_workers.backends.self_check import TOLERANCES, check_kernels
from baton_workers.checkpoint.fp8 import Fp8
from baton_workers.checkpoint.loading import Loader
from baton_workers.config import EngineConfig
from baton_workers.errors import SetupError
from baton_workers.models.ops import MOST_WIDENED, Fp8Weight
from baton_workers.models.sharding import Rank
from tests.support import checkpoints
from tests.support.engines import TRITON_BACKEND, Worker, hand_off, prompt_of, runner_for, sampler
from tests.support.families import write_qwen3_5_moe
from tests.support.oracle import Oracle
from tests.support.ranks import ranked_runner

# Matrices of several blocks, the last of them partial. Half of an expert begins inside a block.
SIZES = {"hidden_size": 144, "num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 192}
SIZES |= {
    "shared_expert_intermediate_size": 300,
    "num_hidden_layers": 2,
    "layer_types": checkpoints.HYBRID["layer_types"][:2],
}


def in_blocks(matrix):
    """Its codes, its scales, and those multiplied."""
    rows, columns = matrix.shape
    padded = torch.nn.functional.pad(matrix, (0, -columns % 128, 0, -rows % 128))
    scales = padded.unflatten(1, (-1, 128)).unflatten(0, (-1, 128)).abs().amax((1, 3)) / 448
    spread = torch.kron(scales, torch.ones(128, 128))[:rows, :columns]
    codes = (matrix / spread).to(torch.float8_e4m3fn)
    return codes, scales, codes.float() * spread


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    """A model as it was, as an FP8 checkpoint, and widened again."""
    root, stored = tmp_path_factory.mktemp("fp8"), {}
    original = write_qwen3_5_moe(root / "original", fused=False, **SIZES)
    narrow, wide = (shutil.copytree(original, root / name) for name in ("narrow", "wide"))

    def round_off(tensors):
        for name in [name for name in tensors if ("proj" in name or "mtp.fc" in name) and "visual" not in name]:
            if min(tensors[name].shape) >= 128:
                stored[name], stored[f"{name}_scale_inv"], tensors[name] = in_blocks(tensors[name])

    checkpoints.edit_tensors(wide / "model.safetensors", round_off)
    checkpoints.edit_tensors(narrow / "model.safetensors", lambda tensors: tensors.update(stored))
    checkpoints.edit_json(narrow / "config.json", lambda config: config.update(quantization_config=checkpoints.FP8))
    return original, narrow, wide


def check(wide, answer):
    oracle = Oracle(wide)
    oracle.check(answer.prompt, answer.whole)
    expected = oracle.logits(answer.prompt, answer.whole).log_softmax(1).amax(1)[-len(answer.tokens) :]
    torch.testing.assert_close(torch.tensor([entry.logprob for entry in answer.logprobs]), expected, atol=3e-4, rtol=0)


@pytest.mark.parametrize("degree", [1, 2])
def test_a_checkpoint_and_quantising_both_give_the_weights_that_pytorch_does(folders, degree):
    original, narrow, wide = folders
    for folder, quantize in ((narrow, None), (narrow, "fp8"), (original, "fp8")):
        with ranked_runner(folder, "cpu", degree, quantize=quantize) as runner, Worker(runner) as worker:
            check(wide, worker.run(prompt_of(9), sampler(3, logprobs=0)))
        assert runner.fingerprint == runner_for(folder, quantize=quantize).fingerprint
        assert runner.fingerprint != runner_for(original).fingerprint


@pytest.mark.slow
def test_cuda_keeps_fp8_and_hands_off_to_a_back_end_that_widens_it(folders, store):
    _, narrow, wide = folders
    runner = runner_for(narrow, TRITON_BACKEND)
    kept = {name.rpartition(".")[2]: each for name, each in runner.weights.items() if isinstance(each, Fp8Weight)}
    assert {"gate_up", "down", "down_proj", "o_proj", "out_proj"} <= kept.keys()
    assert len(kept["in_proj_qkv+in_proj_z+in_proj_a+in_proj_b"].rest) == 12
    with Worker(runner, store) as narrowly, Worker(runner_for(narrow), store) as widely:
        check(wide, hand_off(narrowly, widely, prompt_of(9), sampler(3, logprobs=0)))
        check(wide, hand_off(widely, narrowly, prompt_of(9), sampler(3, logprobs=0)))


@pytest.mark.slow
def test_the_start_up_check_covers_the_fp8_kernels(folders, monkeypatch):
    config = EngineConfig(folders[1], TRITON_BACKEND)
    assert max(error for _, error in check_kernels(config).errors) < TOLERANCES["float32"] / 5
    monkeypatch.setattr("baton_workers.backends.cuda.kernels.fp8.linear", lambda *_: 1 / 0)
    assert check_kernels(config).kernels == "plain"


@pytest.mark.parametrize("rank", [Rank(), Rank(1, 2)])
def test_the_budget_counts_what_is_kept(folders, rank):
    model, tensors, _ = EngineConfig(folders[1]).open()
    model, loader = model.shard(rank), Loader(tensors, "float32", keeps_fp8=True)
    weights, _ = loader.load(model, lambda arrays, dtype: np.concatenate(arrays).astype(dtype), lambda share: None)
    kept = [weight for weight in weights.values() if isinstance(weight, Fp8Weight)]
    arrays = [part for each in (*kept, weights.values()) for part in each if isinstance(part, np.ndarray)]
    widened = 4 * min(max(weight.codes.size for weight in kept), MOST_WIDENED)
    assert sum(array.nbytes for array in arrays) + widened == model.weight_bytes("float32") - loader.bytes_saved(model)


@given(st.sampled_from([2, 3, 4, 6]), st.sampled_from([0, 1]))
def test_rounding_does_not_depend_on_how_a_matrix_is_cut(degree, axis):
    matrix = torch.randn(300, 396, generator=torch.Generator().manual_seed(degree))
    cuts = [Rank(number, degree).cut(matrix.shape[axis], axis) for number in range(degree)]
    parts = [Fp8.rounded(lambda blocks: blocks.take(matrix.numpy()), cut).dequantise() for cut in cuts]
    assert np.array_equal(np.concatenate(parts, axis), in_blocks(matrix)[2].numpy())


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda tensors, name: tensors.pop(name), "up_proj.weight has dtype F8_E4M3"),
        (lambda tensors, name: tensors.update({name: torch.ones(1)}), r"must be floats of shape \[3, 2\]"),
    ],
)
def test_a_matrix_without_its_scales_is_refused(folders, tmp_path, edit, message):
    folder = shutil.copytree(folders[1], tmp_path / "model")
    scales = "model.language_model.layers.1.mlp.shared_expert.up_proj.weight_scale_inv"
    checkpoints.edit_tensors(folder / "model.safetensors", lambda tensors: edit(tensors, scales))
    with pytest.raises(SetupError, match=message):
        runner_for(folder)


def test_scales_may_be_bfloat16(folders, tmp_path):
    def with_scales(dtype):
        def edit(tensors):
            tensors |= {name: each.bfloat16().to(dtype) for name, each in tensors.items() if name.endswith("_inv")}

        checkpoints.edit_tensors(shutil.copytree(folders[1], tmp_path / str(dtype)) / "model.safetensors", edit)
        return runner_for(tmp_path / str(dtype))

    short, long = with_scales(torch.bfloat16), with_scales(torch.float32)
    assert short.fingerprint == long.fingerprint
    assert all(torch.equal(weight, long.weights[name]) for name, weight in short.weights.items())


def test_quantising_is_refused_where_it_would_change_nothing(hybrid):
    with pytest.raises(SetupError, match="no matrix that large"):
        EngineConfig(hybrid, quantize="fp8").open()
