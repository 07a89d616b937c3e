import pytest
import torch

from baton_workers.models.batch import Phase
from baton_workers.models.ops import HeadNorms
from baton_workers.models.parts import by_head, split_columns
from tests.support.kernels import DEVICE, QWEN_9B, SHAPES, assert_close, batch_of, fast, normal, plain

BATCHES = {
    "prefill": (Phase.PREFILL, [1, 64, 65, 30], [0, 0, 37, 100], {}),
    "decode": (Phase.DECODE, [1, 1, 1], [0, 63, 200], {"rows": 4, "width": 1}),
    "verify": (Phase.VERIFY, [3, 1, 2], [15, 62, 130], {"rows": 4, "width": 3}),
}


def run_layer(ops, shape, projections, norms, rope, cache, batch):
    keys = shape.kv_heads * shape.head_dim
    q, k, v = split_columns(projections, projections.shape[1] - 2 * keys, keys, keys)
    q, k, v = by_head(q, shape.heads), by_head(k, shape.kv_heads), by_head(v, shape.kv_heads)
    q, gate = q.chunk(2, dim=-1) if norms else (q, None)
    q, cache = ops.rope_and_cache(q, k, v, norms, rope, cache, batch)
    return ops.attend(q, gate, cache, batch)[: int(batch.layout.counts.sum())]


def layer_inputs(shape, batch, gated):
    width = ((1 + gated) * shape.heads + 2 * shape.kv_heads) * shape.head_dim
    norms = HeadNorms(1 + normal(shape.head_dim) / 4, 1 + normal(shape.head_dim) / 4, 1e-6) if gated else None
    angles = 3 * normal(int(batch.positions.max()) + 1, (shape.rotary if gated else shape.head_dim) // 2)
    return normal(len(batch.positions), width, dtype=shape.dtype), norms, torch.cat([angles.cos(), angles.sin()], 1)


def cache_for(shape, batch):
    """Random where the requests have written, and NaN everywhere else."""
    cache = normal(batch.pages.numel() + 1, shape.page, 2, shape.kv_heads, shape.head_dim, dtype=shape.dtype)
    written = torch.zeros(cache.shape[:2], dtype=torch.bool, device=DEVICE)
    for slot, start, count in zip(batch.layout.slots, batch.layout.starts, batch.layout.counts, strict=True):
        if count:
            positions = torch.arange(batch.positions[start], device=DEVICE)
            written[batch.pages[slot, positions // shape.page], positions % shape.page] = True
    cache[~written] = torch.nan
    return cache


def compare(shape, batch, gated):
    inputs, cache = layer_inputs(shape, batch, gated), cache_for(shape, batch)
    expected_cache = cache.clone()
    expected = run_layer(plain, shape, *inputs, expected_cache, batch)
    assert_close(run_layer(fast, shape, *inputs, cache, batch), expected, shape.dtype)
    assert torch.equal(cache[1:].isnan(), expected_cache[1:].isnan())
    assert_close(cache[1:].nan_to_num(), expected_cache[1:].nan_to_num(), shape.dtype)


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("gated", [True, False], ids=["qwen3.5", "llama"])
@pytest.mark.parametrize("name", BATCHES)
def test_rope_cache_and_attention(shape, gated, name):
    phase, counts, consumed, padding = BATCHES[name]
    compare(shape, batch_of(phase, counts, consumed, shape.page, **padding), gated)


@pytest.mark.parametrize("shape", SHAPES[:1])
def test_more_rows_than_need_splitting(shape):
    compare(shape, batch_of(Phase.DECODE, [1, 1], [5, 70], shape.page, rows=140, width=1), gated=True)


@pytest.mark.gpu
@pytest.mark.parametrize(("phase", "counts"), [(Phase.PREFILL, [2000, 700]), (Phase.DECODE, [1, 1])])
def test_long_contexts(phase, counts):
    compare(QWEN_9B, batch_of(phase, counts, [9000, 3], QWEN_9B.page), gated=True)


@pytest.mark.gpu
@pytest.mark.parametrize(("phase", "count"), [(Phase.PREFILL, 100), (Phase.DECODE, 1)])
def test_pages_beyond_two_to_the_31_elements(phase, count):
    shape, batch = QWEN_9B, batch_of(phase, [count], [70], QWEN_9B.page)
    inputs, cache = layer_inputs(shape, batch, gated=True), cache_for(shape, batch)
    skipped = 2**31 // cache[0].numel()
    large = cache.new_empty(skipped + len(cache), *cache.shape[1:])
    large[skipped:] = cache
    expected = run_layer(plain, shape, *inputs, cache, batch)
    batch.pages.add_(skipped)
    assert_close(run_layer(fast, shape, *inputs, large, batch), expected, shape.dtype)
