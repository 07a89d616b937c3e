"""Kernels that are wrong on this hardware must be noticed, and set aside."""

import pytest
import torch

from baton import Sampling
from baton_workers.backends.self_check import TOLERANCES, check_kernels
from baton_workers.config import EngineConfig, Speculation
from benchmarks.shapes import write_config
from tests.support.clusters import in_process
from tests.support.engines import TRITON_BACKEND, prompt_of
from tests.support.families import checkpoint
from tests.support.kernels import ReferenceOps
from tests.support.oracle import oracle_for

MTP = Speculation.parse("mtp:2")


def assert_passes(config):
    verdict = check_kernels(config)
    print(verdict.errors)
    assert verdict.kernels == "checked"
    assert max(error for _, error in verdict.errors) < TOLERANCES[config.dtype] / 5


def test_the_triton_kernels_pass(hybrid):
    assert_passes(EngineConfig(hybrid, TRITON_BACKEND, speculation=MTP))


@pytest.mark.gpu
@pytest.mark.parametrize("size", ["0.8B", "9B"])
def test_they_pass_at_real_widths_in_bfloat16(tmp_path, size):
    assert_passes(EngineConfig(write_config(size, tmp_path), "cuda", "bfloat16", True, Speculation.parse("auto")))


def slightly_off(name):
    def operator(self, *arguments):
        result = getattr(ReferenceOps, name)(self, *arguments)
        return (result[0] * 1.1, result[1]) if isinstance(result, tuple) else result.roll(1, -1)

    return operator


FAULTS = {
    "attend": slightly_off("attend"),
    "conv": slightly_off("conv"),
    "delta_rule": lambda self, inputs, *rest: ReferenceOps.delta_rule(self, inputs._replace(q=inputs.k), *rest),
    "replay": lambda self, inputs, states, batch, kept: ReferenceOps.replay(
        self, inputs, states, batch, batch.layout.counts
    ),
    "sample": lambda self, logits, table, slots, positions: ReferenceOps.sample(
        self, logits, table, slots, positions + 1
    ),
    "swiglu": lambda self, x: ReferenceOps.swiglu(self, x) * torch.nan,
    "gated_norm": lambda *arguments: 1 / 0,
}
# With a family that has each operator.
FAMILY_FAULTS = {
    "gla": ("hgrn2", lambda self, inputs, *rest: ReferenceOps.gla(self, inputs._replace(q=inputs.v), *rest)),
    "replay_gla": ("gla", lambda self, inputs, rule, states, batch, kept: states),
    "moe": ("deepseek-v3", lambda self, x, shared, *rest: shared),
    "latent_attend": ("deepseek-v3", slightly_off("latent_attend")),
    "index_top_k": ("glm-5.2", lambda self, q, *rest: ReferenceOps.index_top_k(self, -q, *rest)),
}


def plant(monkeypatch, name, fault=None):
    faulty = type("Faulty", (ReferenceOps,), {name: fault or FAULTS[name]})
    monkeypatch.setattr("baton_workers.backends.cuda.runner.TritonOps", lambda saves_states, _: faulty(saves_states))


@pytest.mark.skipif(torch.cuda.is_available(), reason="cuda-sim needs Triton's interpreter, which a GPU turns off here")
class TestFaults:
    @pytest.mark.parametrize("name", FAULTS)
    def test_a_faulty_operator_is_noticed(self, hybrid, monkeypatch, name):
        plant(monkeypatch, name)
        assert check_kernels(EngineConfig(hybrid, "cuda-sim", speculation=MTP)).kernels == "plain"

    @pytest.mark.parametrize("name", FAMILY_FAULTS)
    def test_so_is_one_of_another_family(self, monkeypatch, name):
        family, fault = FAMILY_FAULTS[name]
        plant(monkeypatch, name, fault)
        verdict = check_kernels(EngineConfig(checkpoint(family)[0], "cuda-sim", speculation=Speculation("ngram", 2)))
        assert "gave wrong" in verdict.warning

    def test_the_worker_says_so_and_answers_rightly(self, hybrid, monkeypatch):
        plant(monkeypatch, "attend")
        with in_process(hybrid, ["colocated"], "auto", backend="cuda-sim") as service:
            answer = service.client.generate(prompt_of(9), Sampling(max_tokens=9, temperature=0, ignore_eos=True))
            (worker,) = service.client.status().workers
        assert worker.kernels == "plain" and "logits" in worker.warning
        oracle_for(hybrid).check(prompt_of(9), list(answer.token_ids))
