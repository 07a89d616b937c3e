"""The plain operators and the Metal kernels against the reference. Without Metal, the kernels' source runs as C++."""

import importlib
from dataclasses import replace

import mlx.core as mx
import numpy as np
import pytest
import torch
from mlx_lm.models import gated_delta

from baton_workers.backends.mlx.delta_rule import PlainRecurrence
from baton_workers.backends.mlx.kernels import MetalRecurrence
from baton_workers.backends.mlx.ops import MlxOps
from baton_workers.backends.mlx.runner import MlxRunner
from baton_workers.backends.mlx.sampling import Needs
from baton_workers.backends.reference.ops import ReferenceOps
from baton_workers.backends.self_check import check_kernels
from baton_workers.config import EngineConfig, Speculation
from baton_workers.models.batch import Batch, Phase, pack_layout
from baton_workers.models.ops import DeltaInputs
from tests.mlx import metal_shim
from tests.support import checkpoints
from tests.support.engines import Worker, prompt_of, runner_for
from tests.support.speculation import accepted_counts, check, hot

KEY_HEADS, VALUE_HEADS = 2, 4
# (key, value) widths: for our own kernel, for mlx-lm's general one, and for the one that it has for Qwen3.5's keys.
OURS, GENERAL, PACKED = (40, 6), (64, 6), (128, 24)
every_width = pytest.mark.parametrize("widths", [OURS, GENERAL, PACKED], ids=["ours", "mlx-lm", "mlx-lm-packed"])
reference = ReferenceOps()


@pytest.fixture(scope="module")
def metal():
    if mx.metal.is_available():
        yield MetalRecurrence()
        return
    metal_shim.compiler()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(mx.fast, "metal_kernel", metal_shim.metal_kernel)
        patch.setattr(mx.metal, "is_available", lambda: True)
        importlib.reload(gated_delta)  # It makes its kernels as it is imported.
        recurrence = MetalRecurrence()
    yield recurrence
    importlib.reload(gated_delta)


@pytest.fixture(params=["plain", "metal"])
def ops(request):
    return MlxOps(request.getfixturevalue("metal") if request.param == "metal" else PlainRecurrence(), False, Needs())


class Case:
    """The same inputs for the reference and for MLX."""

    def __init__(self, widths, phase, rows, width, masked=False):
        torch.manual_seed(0)
        (keys, values), tokens = widths, rows * width
        shapes = [(KEY_HEADS, keys)] * 2 + [(VALUE_HEADS, values)] + [(VALUE_HEADS,)] * 2
        per_token = (torch.randn(tokens, *shape) for shape in shapes)
        self.inputs = DeltaInputs(*per_token, 2 * torch.randn(VALUE_HEADS) - 2, torch.randn(VALUE_HEADS))
        self.states = torch.randn(rows, VALUE_HEADS, keys, values)
        self.packed = pack_layout(phase, range(rows), [width] * rows)
        self.batch = Batch(self.packed.on(torch.from_numpy(self.packed.buffer)), None, None)
        if masked:
            self.batch = replace(self.batch, mask=torch.arange(tokens) % 3 != 1)
            self.inputs.v[~self.batch.mask] = torch.nan

    def for_torch(self):
        return self.inputs, self.states.clone(), self.batch

    def for_mlx(self):
        layout = self.packed.on(mx.array(self.packed.buffer.astype(np.int32)))
        batch = Batch(layout, None, None, None if self.batch.mask is None else to_mlx(self.batch.mask))
        return DeltaInputs(*map(to_mlx, self.inputs)), to_mlx(self.states.mT), batch


def to_mlx(tensor):
    return mx.array(tensor.contiguous().numpy())


def assert_close(actual, expected):
    """By the norm of each token's or row's error, so that one wrong row cannot hide among many."""
    actual, expected = torch.from_numpy(np.array(actual)).reshape(expected.shape).flatten(1), expected.flatten(1)
    assert ((actual - expected).norm(dim=1) / expected.norm(dim=1).clamp(min=1e-20)).max() < 2e-5  # NaN fails too.


def compare(ops, case):
    expected, expected_states = reference.delta_rule(*case.for_torch())
    actual, states = ops.delta_rule(*case.for_mlx())
    assert_close(actual, expected)
    assert_close(states, expected_states.mT)


@every_width
@pytest.mark.parametrize(
    ("phase", "rows", "width", "masked"),
    [(Phase.PREFILL, 1, 45, False), (Phase.PREFILL, 2, 11, True), (Phase.DECODE, 3, 1, False)],
)
def test_delta_rule(ops, widths, phase, rows, width, masked):
    compare(ops, Case(widths, phase, rows, width, masked))


def test_equal_keys_with_no_decay(ops):
    """The hardest triangular system: every entry is close to 1."""
    case = Case(OURS, Phase.PREFILL, 1, 64)
    case.inputs.k[:] = case.inputs.k[0].clone()
    case.inputs.b.fill_(6)
    case.inputs.a_log.fill_(-30)
    compare(ops, case)


@every_width
@pytest.mark.parametrize("masked", [False, True], ids=["whole", "masked"])
def test_verify_accept_and_replay(ops, widths, masked):
    kept = torch.tensor([3, 2, 1, 0, 4, -1])  # The last three name no position of their row.
    case = Case(widths, Phase.VERIFY, len(kept), 3, masked)
    expected, expected_saved = reference.verify_with_states(*case.for_torch())
    committed = reference.replay(*case.for_torch(), kept).mT
    inputs, states, batch = case.for_mlx()

    out, saved = ops.verify_with_states(inputs, states, batch)
    assert_close(out, expected)
    assert_close(saved, expected_saved.mT)
    assert_close(ops.accept_state(saved, states, batch.layout, to_mlx(kept.int())), committed)
    assert_close(ops.replay(inputs, states, batch, to_mlx(kept.int())), committed)
    compare(ops, case)


@pytest.fixture(scope="module")
def narrow(tmp_path_factory):
    """With keys that mlx-lm's kernel takes, and few values, since the stand-in for Metal runs each in turn."""
    sizes = {"linear_key_head_dim": 32, "linear_value_head_dim": 8, "linear_num_value_heads": 2}
    return checkpoints.write_qwen3_5(tmp_path_factory.mktemp("narrow"), **sizes)


@pytest.mark.parametrize("saves_states", [False, True], ids=["replay", "saved"])
def test_a_whole_model_on_the_kernels(narrow, metal, saves_states):
    config = EngineConfig(narrow, "mlx", speculation=Speculation.parse("mtp:2"), saves_states=saves_states)
    runner = MlxRunner(config, metal, 1 << 30, lambda activity, share: None)
    with Worker(runner) as worker:
        answers = worker.run_all([(prompt_of(length), hot(12)) for length in (3, 20)])
    check(narrow, answers)
    assert runner.has_kernels and accepted_counts(answers) == {0, 1, 2}


@pytest.mark.parametrize("broken", [False, True], ids=["sound", "broken"])
def test_the_start_up_check_tells_sound_kernels_from_broken_ones(narrow, metal, monkeypatch, broken):
    def load(config, progress):
        return MlxRunner(config, PlainRecurrence() if config.plain_operators else metal, 1 << 30, progress)

    monkeypatch.setattr("baton_workers.backends.mlx.runner.load_mlx", load)
    if broken:
        monkeypatch.setattr(metal, "_proven", lambda *inputs: gated_delta.gated_delta_kernel(*inputs[:-1], mask=None))
    verdict = check_kernels(EngineConfig(narrow, "mlx", speculation=Speculation.parse("mtp:2")))
    assert verdict.kernels == ("plain" if broken else "checked") and ("delta.recurrent" in verdict.warning) == broken


def test_the_runner_says_whether_it_has_kernels(hybrid):
    assert runner_for(hybrid, "mlx").has_kernels == mx.metal.is_available()
    assert not runner_for(hybrid, "mlx", plain_operators=True).has_kernels
