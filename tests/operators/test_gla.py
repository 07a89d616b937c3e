"""Gated linear attention on each back end, against the reference and against flash-linear-attention's."""

import functools
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F

from baton_workers.models.batch import Phase
from baton_workers.models.ops import GlaInputs, GlaRule
from tests.support import fla
from tests.support.operators import SLOTS, assert_close, reference, targets

RULE = GlaRule(scale=0.7, softness=2, min_log_decay=-3)
ODD = 4, 24, 40  # Heads, and the widths of keys and values.

fast_targets = targets("triton", "xla", "pallas", "mlx")


def inputs_for(target, batch, family, shape=ODD, dtype=torch.float32):
    """As the models make them: q, k and v are columns of one matrix. GLA's heads share their keys in pairs."""
    (heads, keys, values), tokens = shape, len(batch.positions)
    kv_heads = heads // 2 if family == "gla" else heads
    columns = torch.randn(tokens, heads * keys + kv_heads * (keys + values)).to(dtype)
    columns[~target.live(batch)] = torch.nan
    q, k, v = columns.split([heads * keys, kv_heads * keys, kv_heads * values], dim=1)
    q, k, v = q.unflatten(1, (heads, -1)), k.unflatten(1, (kv_heads, -1)), v.unflatten(1, (kv_heads, -1))
    forget = (4 * torch.randn(tokens, kv_heads, keys) + 5 * torch.randn(keys)).to(dtype)
    states = torch.randn(len(batch.layout.slots) if batch.pages is None else SLOTS, *shape)
    if family == "gla":
        return GlaInputs(q, k, v, forget), states
    return GlaInputs(q, None, v, forget, torch.rand(heads, keys) ** 4), states


def compare(target, phase, counts, family, shape=ODD, dtype=torch.float32):
    batch = target.batch(phase, counts)
    inputs, states = inputs_for(target, batch, family, shape, dtype)
    actual, actual_states = target.call("gla", inputs, RULE, states, batch)
    expected, states = reference.gla(inputs, RULE, states, batch)
    assert_close(actual[target.live(batch)], expected[target.live(batch)], dtype)
    assert_close(actual_states, states, dtype)


@fast_targets
@pytest.mark.parametrize(
    ("phase", "counts", "family"), [(Phase.PREFILL, [1, 70], "hgrn2"), (Phase.DECODE, [1, 1], "gla")], ids=str
)
def test_outputs_and_states(target, phase, counts, family):
    compare(target, phase, counts, family)


@pytest.mark.slow
@fast_targets
def test_prompts_whose_heads_share_keys(target):
    compare(target, Phase.PREFILL, [64, 3, 131], "gla", shape=(2, 80, 24))


@pytest.mark.gpu
@targets("triton")
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize(("family", "shape"), [("hgrn2", (8, 128, 128)), ("gla", (4, 256, 512))])
@pytest.mark.parametrize(("phase", "counts"), [(Phase.PREFILL, [1, 64, 1000]), (Phase.DECODE, [1] * 7)], ids=str)
def test_at_real_widths(target, phase, counts, family, shape, dtype):
    compare(target, phase, counts, family, shape, dtype)


@fast_targets
def test_verifying_changes_nothing_until_the_replay(target):
    batch = target.batch(Phase.VERIFY, [3, 3, 2, 1])
    batch = replace(batch, mask=batch.layout.offsets != 1)
    kept = torch.tensor([3, 1, 0, 4, 0])[: len(batch.layout.slots)]  # From the third on, they name none of the row.
    inputs, states = inputs_for(target, batch, "hgrn2")
    inputs.v[~batch.mask] = torch.nan
    out, untouched = target.call("gla", inputs, RULE, states, batch)
    assert torch.equal(untouched, states)
    assert_close(out[target.live(batch)], reference.gla(inputs, RULE, states, batch)[0][target.live(batch)])
    committed = target.call("replay_gla", inputs, RULE, states, batch, kept)
    assert_close(committed, reference.replay_gla(inputs, RULE, states, batch, kept))


@functools.cache
def long_case(tokens=8192):
    """A head that keeps nothing, one that keeps everything, and one that now and then forgets all at once."""
    generator = torch.Generator().manual_seed(0)
    q, k, v = torch.randn(3, tokens, 3, 16, generator=generator)
    forget = torch.tensor([-30.0, 200, 6])[:, None].repeat(tokens, 1, 16)
    forget[:, 2][torch.rand(tokens, 16, generator=generator) < 0.02] = -30
    state = torch.randn(3, 16, 16, generator=generator)
    return (q, k, v, forget), state, fla.call("recurrence", q, k, v, F.logsigmoid(forget), state)


@targets("cpu", *(pytest.param(name, marks=pytest.mark.slow) for name in ("triton", "xla", "pallas", "mlx")))
def test_the_strongest_decay_and_none_over_a_long_prompt(target):
    terms, state, (expected, expected_state) = long_case()
    tokens = len(expected)
    batch = target.batch(Phase.PREFILL, [tokens])
    q, k, v, forget = (F.pad(term, (0, 0, 0, 0, 0, len(batch.positions) - tokens)) for term in terms)
    states = state.repeat(1 if batch.pages is None else SLOTS, 1, 1, 1)
    out, states = target.call("gla", GlaInputs(q, k, v, forget), GlaRule(16**-0.5), states, batch)
    assert_close(out[:tokens].transpose(0, 1), expected.transpose(0, 1))
    assert_close(states[batch.layout.slots[0]], expected_state)
