from dataclasses import replace

import pytest
import torch
from transformers.models.qwen3_5.modeling_qwen3_5 import torch_recurrent_gated_delta_rule

from baton_workers.models.batch import Phase
from baton_workers.models.ops import DeltaInputs
from baton_workers.models.parts import by_head, split_columns
from tests.support.kernels import ODD, QWEN_9B, SHAPES, SLOTS, assert_close, batch_of, fast, integers, normal, plain

BATCHES = {
    "prefill": (Phase.PREFILL, [1, 64, 2, 131], {}),
    "decode": (Phase.DECODE, [1, 1, 1], {"rows": 4, "width": 1}),
    "verify": (Phase.VERIFY, [4, 1, 3], {"rows": 4, "width": 4}),
}
both_backends = pytest.mark.parametrize("ops", [plain, fast], ids=["reference", "triton"])


def inputs_for(shape, tokens):
    keys, values = shape.key_heads * shape.key_dim, shape.value_heads * shape.value_dim
    q, k, v = split_columns(normal(tokens, 2 * keys + values, dtype=shape.dtype), keys, keys, values)
    a, b = normal(tokens, 2 * shape.value_heads, dtype=shape.dtype).chunk(2, dim=1)
    q, k, v = by_head(q, shape.key_heads), by_head(k, shape.key_heads), by_head(v, shape.value_heads)
    return DeltaInputs(q, k, v, a, b, 2 * normal(shape.value_heads) - 2, normal(shape.value_heads))


def states_for(shape):
    return normal(SLOTS, shape.value_heads, shape.key_dim, shape.value_dim)


def live(batch):
    return slice(int(batch.layout.counts.sum()))


def compare(shape, inputs, batch):
    states = states_for(shape)
    expected, expected_states = plain.delta_rule(inputs, states.clone(), batch)
    actual, states = fast.delta_rule(inputs, states, batch)
    assert_close(actual[live(batch)], expected[live(batch)], shape.dtype)
    assert_close(states, expected_states, shape.dtype if batch.layout.phase is Phase.PREFILL else torch.float32)


@pytest.mark.parametrize(("phase", "tokens"), [(Phase.PREFILL, 150), (Phase.DECODE, 1)])
def test_the_reference_equals_transformers(phase, tokens):
    inputs, states, batch = inputs_for(ODD, tokens), states_for(ODD), batch_of(phase, [tokens])
    slot, sharing = batch.layout.slots, ODD.value_heads // ODD.key_heads
    q, k = (x.repeat_interleave(sharing, dim=1)[None] for x in (inputs.q, inputs.k))
    log_decay = -inputs.a_log.exp() * torch.nn.functional.softplus(inputs.a + inputs.dt_bias)
    expected, expected_state = torch_recurrent_gated_delta_rule(
        q, k, inputs.v[None], g=log_decay[None], beta=inputs.b.sigmoid()[None],
        initial_state=states[slot], output_final_state=True, use_qk_l2norm_in_kernel=True,
    )  # fmt: skip
    actual, states = plain.delta_rule(inputs, states, batch)
    assert_close(actual, expected[0], torch.float32)
    assert_close(states[slot], expected_state, torch.float32)


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("name", BATCHES)
def test_delta_rule(shape, name):
    phase, counts, padding = BATCHES[name]
    batch = batch_of(phase, counts, **padding)
    compare(shape, inputs_for(shape, len(batch.positions)), batch)


@pytest.mark.parametrize("shape", SHAPES)
def test_equal_keys_with_no_decay(shape):
    """The hardest triangular system: every entry is close to 1."""
    inputs = inputs_for(shape, 128)
    inputs.k[:] = inputs.k[0].clone()
    inputs.b.fill_(6)
    inputs.a_log.fill_(-30)
    compare(shape, inputs, batch_of(Phase.PREFILL, [128]))


@pytest.mark.gpu
def test_a_long_prompt():
    compare(QWEN_9B, inputs_for(QWEN_9B, 8192), batch_of(Phase.PREFILL, [8000, 192]))


@pytest.mark.gpu
@pytest.mark.parametrize(("phase", "tokens"), [(Phase.PREFILL, 70), (Phase.DECODE, 1)])
def test_slots_beyond_two_to_the_31_elements(phase, tokens):
    inputs, states, batch = inputs_for(QWEN_9B, tokens), states_for(QWEN_9B), batch_of(phase, [tokens])
    skipped = 2**31 // states[0].numel()
    large = states.new_empty(skipped + SLOTS, *states.shape[1:])
    large[skipped:] = states
    expected, states = plain.delta_rule(inputs, states, batch)
    batch.layout.slots.add_(skipped)
    assert_close(fast.delta_rule(inputs, large, batch)[0], expected, QWEN_9B.dtype)
    assert_close(large[skipped:], states, QWEN_9B.dtype)


@both_backends
@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("masked", [False, True], ids=["whole", "masked"])
def test_both_commits_equal_decoding_the_kept_tokens(ops, shape, masked):
    counts, kept = [4, 4, 3, 2, 2, 1], [4, 3, 1, 0, 3, -1]  # The last three name no position of their row.
    batch = batch_of(Phase.VERIFY, counts, rows=7, width=4)
    inputs, states = inputs_for(shape, len(batch.positions)), states_for(shape)
    if masked:
        batch = replace(batch, mask=batch.layout.offsets != 1)
        inputs.v[~batch.mask] = torch.nan

    expected, expected_out = states.clone(), torch.zeros_like(inputs.v)
    for row, count in enumerate(counts):
        slot, start, single = batch.layout.slots[row], int(batch.layout.starts[row]), batch_of(Phase.DECODE, [1])
        running = states[slot].expand_as(states).clone()
        for step in range(count):
            if not (masked and step == 1):
                token = DeltaInputs(*(x[start + step][None] for x in inputs[:5]), *inputs[5:])
                expected_out[start + step] = plain.delta_rule(token, running, single)[0][0]
            if step + 1 == kept[row]:
                expected[slot] = running[single.layout.slots[0]]

    before, kept = states.clone(), integers([*kept, 0])
    out, saved = ops.verify_with_states(inputs, states, batch)
    assert_close(out[live(batch)], expected_out[live(batch)], shape.dtype)
    assert_close(ops.delta_rule(inputs, states, batch)[0][live(batch)], expected_out[live(batch)], shape.dtype)
    assert torch.equal(states, before)
    assert_close(ops.accept_state(saved, states.clone(), batch.layout, kept), expected, torch.float32)
    assert_close(ops.replay(inputs, states.clone(), batch, kept), expected, torch.float32)


def conv_inputs(shape, batch, taps):
    channels = 2 * shape.key_heads * shape.key_dim + shape.value_heads * shape.value_dim
    x = normal(len(batch.positions), channels + 16, dtype=shape.dtype)[:, :channels]
    return x, normal(channels, 1, taps), normal(SLOTS, taps - 1, channels, dtype=shape.dtype)


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize(("name", "taps"), [("prefill", 4), ("prefill", 2), ("decode", 4), ("verify", 4)])
def test_conv(shape, name, taps):
    phase, counts, padding = BATCHES[name]
    batch = batch_of(phase, counts, **padding)
    x, weight, windows = conv_inputs(shape, batch, taps)
    expected, expected_windows = plain.conv(x, weight, windows.clone(), batch)
    actual, windows = fast.conv(x, weight, windows, batch)
    assert_close(actual[live(batch)], expected[live(batch)], shape.dtype)
    assert torch.equal(windows, expected_windows)


@both_backends
@pytest.mark.parametrize("shape", SHAPES)
def test_accept_window(ops, shape):
    batch, kept = batch_of(Phase.VERIFY, [4, 4, 2, 2], rows=5, width=4), [4, 2, 0, 3, 0]
    x, _, windows = conv_inputs(shape, batch, taps=4)
    expected, slots = windows.clone(), batch.layout.slots
    expected[slots[0]] = x[1:4]
    expected[slots[1]] = torch.cat([windows[slots[1], 2:], x[4:6]])
    assert torch.equal(ops.accept_window(x, windows, batch.layout, integers(kept)), expected)
