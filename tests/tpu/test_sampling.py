"""Sampling and the request table's operators, against the reference."""

import itertools

import jax
import numpy as np
import torch

from baton_workers.backends.reference import sampling as reference_sampling
from baton_workers.backends.reference.ops import ReferenceOps
from baton_workers.backends.tpu import sampling
from baton_workers.backends.tpu.ops import XlaOps
from baton_workers.backends.tpu.physical import fold
from baton_workers.backends.tpu.tiles import Bucket
from baton_workers.models.batch import MAX_DRAFTS, MAX_TOP_LOGPROBS, Table, mask_words
from tests.tpu.arrays import SLOTS, batch_of, to_jax, to_torch

VOCAB, POSITIONS = 1000, 60
SEEDS = [0, 1, -1, 2**31, 2**32, -(2**40), 2**63 - 1, -(2**63)]

reference, ops = ReferenceOps(), XlaOps()


def table_of(slots, distinct_tokens=VOCAB, **fields):
    tokens = torch.randint(distinct_tokens, (slots, POSITIONS), dtype=torch.int32)
    marks, bias = torch.randint(12, (slots, VOCAB), dtype=torch.int32), torch.randn(slots, VOCAB)
    integers, floats = torch.zeros(9, slots, dtype=torch.int64), torch.zeros(6, slots)
    masks = torch.randint(
        -(2**31), 2**31, (slots, 1 + MAX_DRAFTS, mask_words(VOCAB)), dtype=torch.int32, generator=torch.Generator()
    )
    table = Table(tokens, tokens.clone(), marks, bias, masks, *integers, *floats)
    for name, values in ({"known": 20, "top_p": 1, "repetition_penalty": 1} | fields).items():
        getattr(table, name)[:] = torch.as_tensor(values)
    return table


def on_device(table):
    marks, bias = (np.stack([fold(row) for row in field.numpy()]) for field in (table.marks, table.bias))
    masks = np.array([[fold(mask) for mask in row] for row in table.masks.numpy()])
    return jax.device_put(to_jax(table._replace(marks=marks, bias=bias, masks=masks, seed=words(table.seed.numpy()))))


def words(seeds):
    return np.array(seeds, "<i8").view("<u4").reshape(-1, 2)


def assert_same_table(actual, expected):
    for name, ours, theirs in zip(Table._fields, actual, on_device(expected), strict=True):
        assert np.array_equal(ours, theirs), name


def test_the_noise_is_the_references_for_any_64_bit_seed():
    positions = np.array([0, 1, 2, 77, 4095, 262_143, 5, 5], np.int32)
    actual = jax.jit(sampling.gumbel_noise, static_argnums=2)(words(SEEDS), positions, 248_320)
    for row, seed, position in zip(to_torch(actual), SEEDS, positions.tolist(), strict=True):
        # The same bits go into two libraries' logarithms.
        expected = reference_sampling.gumbel_noise(seed, position, torch.arange(248_320))
        torch.testing.assert_close(row, expected, atol=2e-6, rtol=0)


def test_every_combination_of_options_samples_the_references_token():
    options = {
        "temperature": [0, 0.7, 5],
        "top_k": [0, 1, 7, VOCAB + 1],
        "top_p": [1, 0.8, 1e-6],
        "min_p": [0, 0.2],
        "adjusted": [0, 1],
        "min_length": [0, 99],
        "masked": [0, 1 + MAX_DRAFTS],
    }
    columns = dict(zip(options, zip(*itertools.product(*options.values()), strict=True), strict=True))
    rows = len(columns["top_k"])
    penalties = {"repetition_penalty": 1.3, "presence_penalty": 0.4, "frequency_penalty": -0.3}
    table = table_of(rows, 5, **columns, **penalties, seed=SEEDS * (rows // len(SEEDS)))
    logits = 2 * torch.randn(rows, VOCAB)
    logits[:, :5] += 5  # The drafts' tokens, so that counting them matters.
    logits[::3] = logits[::3].round()  # Ties, at the filters' thresholds too.
    logits[1::7, ::2] = -torch.inf
    logits[10, 4], logits[100, 6], logits[200] = torch.nan, torch.inf, -torch.inf
    slots, positions = torch.randperm(rows), torch.randint(20, 28, (rows,))

    expected = reference.sample(logits, table, slots, positions)
    assert ops.sample(to_jax(logits), on_device(table), *to_jax((slots, positions))).tolist() == expected.tolist()
    assert (expected == -1).sum() >= 2


def test_logprobs():
    wanted, logits, sampled = [-1, 0, 3, MAX_TOP_LOGPROBS], 3 * torch.randn(4, VOCAB), torch.tensor([5, 6, 7, 8])
    table, slots = table_of(4, logprobs=wanted), torch.arange(4)
    values, top_ids = map(to_torch, ops.logprobs(to_jax(logits), on_device(table), *to_jax((slots, sampled))))
    expected = reference.logprobs(logits, table, slots, sampled)
    for row, count in list(enumerate(wanted))[1:]:
        torch.testing.assert_close(values[row, : 1 + count], expected.values[row, : 1 + count])
        assert torch.equal(top_ids[row, :count], expected.top_ids[row, :count])


def test_accepting_drafts():
    count_kept, advance, seen = jax.jit(ops.count_kept), jax.jit(ops.advance), set()
    layout = batch_of(Bucket.decode(rows=7, drafts=3), [4, 4, 4, 3, 2, 1]).layout
    for _ in range(20):
        table = table_of(SLOTS, 2, consumed=19, drafts=torch.randint(1, 5, (SLOTS,)))
        sampled = torch.randint(2, (len(layout.offsets),), dtype=torch.int32)
        kept = reference.count_kept(table, layout, sampled)
        assert count_kept(on_device(table), *to_jax((layout, sampled))).tolist() == kept.tolist()
        actual = advance(on_device(table), *to_jax((layout, sampled, kept)))
        assert_same_table(actual, reference.advance(table, layout, sampled, kept))
        seen |= set(kept.tolist())
    assert seen == {0, 1, 2, 3, 4}


def test_ngram_drafts():
    rows = 200
    table, slots = table_of(rows, 3, known=torch.arange(rows) % 50 + 1, drafts=1), torch.randperm(rows)[:-10]
    actual = jax.jit(ops.draft_ngrams, static_argnums=2)(on_device(table), to_jax(slots), 5)
    assert_same_table(actual, reference.draft_ngrams(table, slots, 5))
    assert set(table.drafts.tolist()) == {0, 1, 5}
