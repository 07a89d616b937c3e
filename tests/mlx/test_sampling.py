"""The batched sampler against the reference, over a vocabulary of real size."""

import math

import mlx.core as mx
import numpy as np
import pytest
import torch

from baton_workers.backends.mlx import sampling
from baton_workers.backends.reference import sampling as reference
from baton_workers.models.batch import Table

VOCAB = 248_320


def words(seeds):
    return mx.array(np.array(seeds, np.int64).view(np.uint32).reshape(-1, 2))


def test_the_noise_is_the_references():
    seeds, positions = [0, -1, 2**63 - 1, -(2**40)], [0, 1, 262_143, 77]
    noise = sampling.gumbel_noise(words(seeds), mx.array(positions), VOCAB)
    for row, seed, position in zip(noise, seeds, positions, strict=True):
        np.testing.assert_allclose(row, reference.gumbel_noise(seed, position, torch.arange(VOCAB)), atol=4e-6, rtol=0)


@pytest.mark.parametrize(
    ("top_k", "top_p"), [(1, 1), (50, 1), (2**31 - 1, 1), (0, 1e-9), (0, 0.5), (0, 0.95), (1000, 0.9)]
)
def test_the_filters_keep_the_same_tokens(top_k, top_p):
    scores = torch.randn(VOCAB, generator=torch.Generator().manual_seed(0)).mul(3).bfloat16().float()  # With ties.
    floor = sampling._ranked_floor(mx.array(scores.numpy())[None], mx.array([[top_k]]), mx.array([[float(top_p)]]))
    assert torch.equal(scores >= floor.item(), scores >= reference._floor(scores, top_k, top_p, 0))


@pytest.mark.parametrize("temperature", [0.0, 1.0])
def test_nothing_is_sampled_from_logits_that_are_not_finite(temperature):
    logits = np.zeros((5, 301), np.float32)
    logits[0, 150], logits[1, 300], logits[2, 7], logits[3], logits[4, 9] = math.nan, math.nan, math.inf, -math.inf, 99
    table = Table(*[None] * len(Table._fields))._replace(
        temperature=mx.array([temperature]), min_p=mx.zeros(1), seed=words([1])
    )
    rows = mx.zeros(5, mx.int32)
    tokens = sampling.sample(mx.array(logits), table, rows, rows, sampling.Needs(noise=temperature > 0))
    assert tokens.tolist() == [-1, -1, -1, -1, 9]
