"""Checkpoints that mlx-lm converted and quantised, judged by mlx-lm."""

import shutil

import mlx.core as mx
import numpy as np
import pytest
from mlx_lm.utils import load_model, quantize_model, save_config, save_model

from baton_workers.backends.mlx.arrays import QuantisedMatrix, place_quantised
from baton_workers.checkpoint.loading import Loader, check_tensors
from baton_workers.checkpoint.quantised import Packing, Quantised
from baton_workers.config import EngineConfig
from baton_workers.errors import SetupError
from tests.support import checkpoints
from tests.support.engines import Worker, hand_off, prompt_of, runner_for, sampler
from tests.support.families import write_qwen3_5_moe
from tests.support.oracle import NEAR_TIE, oracle_for

WIDTHS = {"hidden_size": 64, "intermediate_size": 128, "head_dim": 32, "num_attention_heads": 4}
HYBRID = WIDTHS | {"linear_value_head_dim": 32, "full_attention_interval": 2}


def mixed(path, module):
    """Projections that Baton joins differ in bits, in group size, and in being quantised at all."""
    own = {"v_proj": {"bits": 6, "group_size": 32}, "up_proj": {"bits": 8, "group_size": 64}, "in_proj_a": False}
    return own.get(path.rpartition(".")[2], True)


def convert(source, folder, bits=None, predicate=None, dtype=mx.float32):
    """What `mlx_lm.convert` does, but for the tokenizer."""
    model, config = load_model(source)
    model.set_dtype(dtype)
    if bits:
        model, config = quantize_model(model, config, 64, bits, quant_predicate=predicate)
    save_model(folder, model)
    save_config(config, folder / "config.json")
    return folder


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    new = tmp_path_factory.mktemp
    return {
        "qwen3.5": checkpoints.write_qwen3_5(new("untied"), shard_size="1GB", **HYBRID),
        "qwen3.5-tied": checkpoints.write_qwen3_5(new("tied"), tied=True, shard_size="1GB", **HYBRID),
        "llama": checkpoints.write_text_model(new("llama"), "llama", attention_bias=True, **WIDTHS),
    }


@pytest.fixture(scope="module")
def four_bit(sources, tmp_path_factory):
    return convert(sources["qwen3.5"], tmp_path_factory.mktemp("4-bit"), 4, mixed, mx.bfloat16)


def mlx_lm_logprobs(folder, answer, dtype=mx.float32):
    model, _ = load_model(folder)
    model.set_dtype(dtype)
    logits = model(mx.array([[*answer.prompt, *answer.whole[:-1]]]))[0, -len(answer.whole) :].astype(mx.float32)
    return np.array(logits - mx.logsumexp(logits, axis=1, keepdims=True))


def check_against_mlx_lm(folder, answer):
    expected = mlx_lm_logprobs(folder, answer)
    chosen = expected[range(len(expected)), answer.whole]
    assert len(chosen) == answer.job.sampler.max_tokens and (expected.max(1) - chosen).max() < NEAR_TIE
    assert [entry.logprob for entry in answer.logprobs] == pytest.approx(chosen[-len(answer.tokens) :], abs=3e-4)


@pytest.mark.parametrize("backend", ["mlx", "cpu"])
def test_a_converted_checkpoint_answers_as_its_source(sources, tmp_path, backend):
    with Worker(runner_for(convert(sources["qwen3.5"], tmp_path), backend, "auto")) as worker:
        answer = worker.run(prompt_of(20), sampler(logprobs=0))
    oracle_for(sources["qwen3.5"]).check(answer.prompt, answer.tokens)
    check_against_mlx_lm(tmp_path, answer)


@pytest.mark.parametrize(
    ("source", "bits", "predicate", "dtype"),
    [("qwen3.5-tied", 4, None, mx.bfloat16), ("qwen3.5", 8, None, mx.float32), ("llama", 4, mixed, mx.float16)],
    ids=["tied-4-bit", "8-bit", "llama-mixed"],
)
def test_quantised_checkpoints_answer_as_in_mlx_lm(sources, tmp_path, source, bits, predicate, dtype):
    folder = convert(sources[source], tmp_path, bits, predicate, dtype)
    with Worker(runner_for(folder, "mlx")) as worker:
        check_against_mlx_lm(folder, worker.run(prompt_of(20), sampler(logprobs=0)))


def test_other_back_ends_dequantise_and_so_share_snapshots(four_bit, store):
    with Worker(runner_for(four_bit, "cpu"), store) as cpu, Worker(runner_for(four_bit, "mlx"), store) as mlx:
        for pair in ((cpu, mlx), (mlx, cpu)):
            check_against_mlx_lm(four_bit, hand_off(*pair, prompt_of(20), sampler(logprobs=0)))


def test_quantised_weights_in_bfloat16_stray_no_further_than_in_mlx_lm(four_bit):
    """This is how a Mac runs them. Both are measured from float32, and rounding is given a factor of two."""
    with Worker(runner_for(four_bit, "mlx", dtype="bfloat16")) as worker:
        answer = worker.run(prompt_of(20), sampler(logprobs=20))
    ids = np.array([list(entry.top_token_ids) for entry in answer.logprobs])
    exact, theirs = (
        np.take_along_axis(mlx_lm_logprobs(four_bit, answer, dtype), ids, 1) for dtype in (mx.float32, mx.bfloat16)
    )
    ours = np.array([list(entry.top_logprobs) for entry in answer.logprobs])
    assert np.abs(ours - exact).mean() < 2 * np.abs(theirs - exact).mean()


@pytest.mark.parametrize("bits", [2, 3, 4, 5, 6, 8])
def test_dequantising_equals_mlx(bits):
    parts = mx.quantize(mx.random.normal((5, 96), key=mx.random.key(0)), group_size=32, bits=bits)
    packing = Packing.infer("matrix", (5, 96), parts[0].shape, parts[1].shape)
    expected = mx.dequantize(*parts, group_size=32, bits=bits)
    np.testing.assert_allclose(Quantised(*map(np.array, parts), packing).dequantise(), expected, atol=1e-6, rtol=0)


def test_weights_stay_quantised_and_the_budget_counts_them_so(four_bit):
    def size(weight):
        if isinstance(weight, QuantisedMatrix):
            return weight.words.nbytes + weight.scales.nbytes + weight.biases.nbytes
        return sum(map(size, weight)) if isinstance(weight, list) else weight.nbytes

    model, tensors, _ = EngineConfig(four_bit).open()
    whole, saved = (
        model.weight_bytes("float32"),
        Loader(tensors, "float32", place_quantised=place_quantised).bytes_saved(model),
    )
    held = sum(size(runner_for(four_bit, "mlx").weights[name]) for name in model.weights())
    assert held == whole - saved < whole / 4

    with pytest.raises(SetupError, match="the model needs"):
        runner_for(four_bit, "cpu", memory_bytes=whole, max_context=16, prefill_tokens=2)
    assert runner_for(four_bit, "mlx", memory_bytes=whole, max_context=16, prefill_tokens=2).capacity.slots


def edited(source, folder, edit):
    shutil.copytree(source, folder)
    checkpoints.edit_tensors(folder / "model.safetensors", edit)
    return folder


def test_different_weights_have_different_fingerprints(sources, four_bit, tmp_path):
    def as_if_unconverted(tensors):
        """The same bytes, but the norms' offsets are still to be added."""
        tensors |= {name: tensor.transpose(1, 2).contiguous() for name, tensor in tensors.items() if "conv1d" in name}

    converted = convert(sources["qwen3.5"], tmp_path / "converted")
    folders = [sources["qwen3.5"], converted, edited(converted, tmp_path / "twin", as_if_unconverted), four_bit]
    for part in ("weight", "scales", "biases"):
        name = f"language_model.lm_head.{part}"
        folders.append(edited(four_bit, tmp_path / part, lambda all, name=name: all[name][-1].copy_(all[name][0])))
    assert len({runner_for(folder).fingerprint for folder in folders}) == len(folders)


REFUSED_SETTINGS = {
    'mode = "mxfp4" is not supported': lambda config: config["quantization"].update(mode="mxfp4"),
    'lm_head: mode = "nvfp4"': lambda config: config["quantization"].update(lm_head={"mode": "nvfp4"}),
    'quant_method = "awq"': lambda config: config.update(quantization_config={"quant_method": "awq"}),
    "quantization_config = ": lambda config: config.pop("quantization"),
    "no supported quantisation": lambda config: config["text_config"].update(hidden_size=96),
}
HEAD = "language_model.lm_head"
REFUSED_TENSORS = {
    f"lacks tensor {HEAD}.biases": lambda tensors: tensors.pop(f"{HEAD}.biases"),
    f"unexpected tensor {HEAD}.biases": lambda tensors: tensors.pop(f"{HEAD}.scales"),
    "has dtype F32": lambda tensors: tensors.update({f"{HEAD}.weight": tensors[f"{HEAD}.weight"].float()}),
}


@pytest.mark.parametrize("complaint", REFUSED_SETTINGS | REFUSED_TENSORS)
def test_other_formats_and_damaged_files_are_refused_by_name(four_bit, tmp_path, complaint):
    folder = edited(four_bit, tmp_path / "copy", REFUSED_TENSORS.get(complaint, lambda tensors: None))
    checkpoints.edit_json(folder / "config.json", REFUSED_SETTINGS.get(complaint, lambda config: None))
    with pytest.raises(SetupError, match=complaint):
        check_tensors(*EngineConfig(folder).open()[:2])


def test_quantised_experts_stay_packed_and_match_mlx_lm(tmp_path):
    widths = {"moe_intermediate_size": 64, "shared_expert_intermediate_size": 64}
    folder = convert(write_qwen3_5_moe(tmp_path / "source", **HYBRID, **widths), tmp_path / "4-bit", 4)
    assert isinstance(runner_for(folder, "mlx").weights["model.layers.0.mlp.gate_up"], QuantisedMatrix)
    for backend in ("mlx", "cpu"):
        with Worker(runner_for(folder, backend)) as worker:
            answer = worker.run(prompt_of(30), sampler(4, logprobs=0))
        expected = mlx_lm_logprobs(folder, answer)[range(4), answer.tokens]
        np.testing.assert_allclose([entry.logprob for entry in answer.logprobs], expected, atol=3e-4, rtol=0)
