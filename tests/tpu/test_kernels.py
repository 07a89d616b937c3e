"""Each Pallas kernel in the TPU interpreter, and the plain XLA operator beside it, against the reference."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from baton_workers.backends.reference.ops import ReferenceOps
from baton_workers.backends.tpu.kernels import attention, delta_recurrent
from baton_workers.backends.tpu.kernels.ops import PallasOps
from baton_workers.backends.tpu.ops import XlaOps
from baton_workers.backends.tpu.tiles import Bucket
from baton_workers.models.ops import DeltaInputs, HeadNorms
from tests.tpu.arrays import SLOTS, assert_close, batch_of, to_jax, to_torch

KEY_HEADS, VALUE_HEADS, KEY_DIM, VALUE_DIM = 2, 6, 24, 40
HEADS, KV_HEADS, HEAD_DIM, ROTARY, PAGE = 6, 2, 24, 12, 32

# Each has padding rows. The lengths already consumed cross pages, and the blocks in which attention takes them.
BATCHES = {
    "prefill": (Bucket.prefill(rows=4, tiles=6), [1, 64, 131], [0, 37, 450]),
    "decode": (Bucket.decode(rows=4), [1, 1, 1], [0, 255, 512]),
    "verify": (Bucket.decode(rows=9, drafts=3), [4, 1, 3], [30, 2, 254]),
}

reference = ReferenceOps()
both = pytest.mark.parametrize("ops", [XlaOps(), PallasOps(interpret=True)], ids=["xla", "pallas"])


@pytest.fixture(autouse=True)
def several_grid_steps(monkeypatch):
    """As the real widths and contexts need."""
    monkeypatch.setattr(delta_recurrent, "_BLOCK_BYTES", 3 * KEY_DIM * 128 * 4)
    monkeypatch.setattr(attention, "_TABLE_ENTRIES", 72)


def delta_inputs(batch):
    tokens = len(batch.positions)
    q, k = torch.randn(2, tokens, KEY_HEADS, KEY_DIM)
    a, b = torch.randn(2, tokens, VALUE_HEADS)
    v, a_log = torch.randn(tokens, VALUE_HEADS, VALUE_DIM), 2 * torch.randn(VALUE_HEADS) - 2
    v[batch.layout.token_slots == 0] = torch.nan
    return DeltaInputs(q, k, v, a, b, a_log, torch.randn(VALUE_HEADS))


def random_states():
    return torch.randn(SLOTS, VALUE_HEADS, KEY_DIM, VALUE_DIM)


def compare_delta_rule(ops, inputs, batch):
    states = random_states()
    actual, actual_states = ops.delta_rule(*to_jax((inputs, states, batch)))
    expected, states = reference.delta_rule(inputs, states, batch)
    assert_close(actual, expected)
    assert_close(actual_states, states)


@both
@pytest.mark.parametrize("name", BATCHES)
def test_delta_rule(ops, name):
    batch = batch_of(*BATCHES[name])
    compare_delta_rule(ops, delta_inputs(batch), batch)


@both
@pytest.mark.parametrize("a_log", [-30, 3], ids=["no decay", "sudden decay"])
def test_chunks_of_equal_keys(ops, a_log):
    """With no decay this is the hardest triangular system: every entry is close to 1."""
    batch = batch_of(*BATCHES["prefill"])
    inputs = delta_inputs(batch)
    inputs.k[:] = inputs.k[0].clone()
    inputs.q[:] = inputs.k
    inputs.b.fill_(6)
    inputs.a_log.fill_(a_log)
    compare_delta_rule(ops, inputs, batch)


@both
def test_masked_verify_and_both_commits(ops):
    batch = batch_of(Bucket.decode(rows=7, drafts=3), [4, 4, 3, 2, 2, 1])
    kept = torch.tensor([4, 3, 1, 0, 3, -1, 0])  # From the fourth on, they name no position of their row.
    batch = replace(batch, mask=batch.layout.offsets != 1)
    inputs, states, live = delta_inputs(batch), random_states(), batch.layout.token_slots != 0
    inputs.v[~batch.mask] = torch.nan
    expected, expected_saved = reference.verify_with_states(inputs, states, batch)
    committed = reference.replay(inputs, states.clone(), batch, kept)

    inputs, states, batch, kept = to_jax((inputs, states, batch, kept))
    out, saved = ops.verify_with_states(inputs, states, batch)
    assert_close(out, expected)
    assert_close(np.asarray(saved)[live], expected_saved[live])
    out, untouched = ops.delta_rule(inputs, states, batch)
    assert_close(out, expected)
    assert np.array_equal(untouched, states)
    assert_close(ops.accept_state(saved, states, batch.layout, kept), committed)
    assert_close(ops.replay(inputs, states, batch, kept), committed)


@pytest.mark.parametrize(("name", "taps"), [("prefill", 4), ("prefill", 2), ("decode", 4), ("verify", 4)])
def test_conv(name, taps):
    batch, ops = batch_of(*BATCHES[name]), XlaOps()
    x, weight, windows = (
        torch.randn(len(batch.positions), 20),
        torch.randn(20, 1, taps),
        torch.randn(SLOTS, taps - 1, 20),
    )
    actual, actual_windows = ops.conv(*to_jax((x, weight, windows, batch)))
    expected, windows = reference.conv(x, weight, windows, batch)
    live = batch.layout.token_slots != 0
    assert_close(np.asarray(actual)[live], expected[live])
    assert torch.equal(to_torch(actual_windows), windows)

    kept = torch.full_like(batch.layout.counts, 2)  # More than some rows have.
    actual_windows = ops.accept_window(*to_jax((x, windows, batch.layout, kept)))
    assert torch.equal(to_torch(actual_windows), reference.accept_window(x, windows, batch.layout, kept))


def cache_for(batch, dtype):
    """Random where the requests have written, and NaN everywhere else."""
    cache = torch.full((batch.pages.numel() + 1, PAGE, 2, KV_HEADS, HEAD_DIM), torch.nan)
    for slot, start in zip(batch.layout.slots, batch.layout.starts, strict=True):
        positions = torch.arange(batch.positions[start] if slot else 0)
        cache[batch.pages[slot, positions // PAGE], positions % PAGE] = torch.randn(len(positions), *cache.shape[2:])
    return cache.to(dtype)


@both
@pytest.mark.parametrize(
    ("name", "gated", "dtype"),
    [("prefill", True, torch.float32), ("decode", False, torch.float32), ("verify", True, torch.float32),
     ("decode", True, torch.bfloat16)],
)  # fmt: skip
def test_rope_cache_and_attention(ops, name, gated, dtype):
    batch = batch_of(*BATCHES[name], PAGE)
    q, gate = torch.randn(2, len(batch.positions), HEADS, HEAD_DIM).to(dtype)
    k, v = torch.randn(2, len(batch.positions), KV_HEADS, HEAD_DIM).to(dtype)
    gate, norms = (gate, HeadNorms(*(1 + torch.randn(2, HEAD_DIM) / 4), 1e-6)) if gated else (None, None)
    angles = 3 * torch.randn(int(batch.positions.max()) + 1, (ROTARY if gated else HEAD_DIM) // 2)
    rope, cache = torch.cat([angles.cos(), angles.sin()], 1), cache_for(batch, dtype)

    rotated, actual_cache = ops.rope_and_cache(*to_jax((q, k, v, norms, rope, cache.flatten(2), batch)))
    actual = ops.attend(rotated, to_jax(gate), actual_cache, to_jax(batch))
    q, cache = reference.rope_and_cache(q, k, v, norms, rope, cache, batch)
    live, tolerance = batch.layout.token_slots != 0, 2e-5 if dtype == torch.float32 else 1e-2
    assert_close(np.asarray(actual)[live], reference.attend(q, gate, cache, batch)[live], tolerance)
    assert to_torch(actual).isfinite().all()
    assert torch.equal(to_torch(actual_cache)[1:].isnan(), cache[1:].flatten(2).isnan())
    assert_close(np.nan_to_num(np.asarray(actual_cache, np.float32)[1:]), cache[1:].nan_to_num(), tolerance)
