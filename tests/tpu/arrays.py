"""The same inputs for the reference, in torch, and for the JAX operators."""

from dataclasses import fields, replace

import jax
import jax.numpy as jnp
import numpy as np
import torch

from baton_workers.backends.reference.storage import from_numpy, to_numpy
from baton_workers.models.batch import Batch, Layout

SLOTS = 9


def to_jax(tree):
    return jax.tree.map(lambda x: jnp.array(to_numpy(x)) if torch.is_tensor(x) else x, tree)


def to_torch(array):
    return from_numpy(np.array(array))


def batch_of(bucket, counts, consumed=None, page=16):
    """In torch. Rows are in shuffled slots, with shuffled pages."""
    slots = (torch.randperm(SLOTS - 1)[: len(counts)] + 1).tolist()
    layout = jax.jit(bucket.layout)(bucket.pack(slots, counts))
    layout = replace(layout, **{f.name: to_torch(getattr(layout, f.name)).long() for f in fields(Layout)[2:]})
    lengths = torch.zeros(SLOTS, dtype=torch.int64)
    lengths[slots] = torch.tensor(consumed or [0] * len(counts))
    pages_each = (max(consumed or [0]) + max(counts)) // page + 1
    pages = (torch.randperm(SLOTS * pages_each) + 1).view(SLOTS, -1).int()
    pages[0] = 0
    return Batch(layout, lengths[layout.token_slots] + layout.offsets, pages)


def assert_close(actual, expected, tolerance=2e-5):
    """By the norm of each token's or slot's error, so that one wrong row cannot hide among many."""
    actual, expected = to_torch(actual).double().flatten(1), expected.double().flatten(1)
    errors = (actual - expected).norm(dim=1) / expected.norm(dim=1).clamp(min=1e-20)
    assert errors.max() < tolerance  # NaN fails too.
