"""Inputs for comparing Triton kernels with the reference: on a GPU if there is one, else in Triton's interpreter."""

from typing import NamedTuple

import pytest
import torch

from baton_workers.backends.reference.ops import ReferenceOps
from baton_workers.models.batch import Batch, pack_layout
from tests.support.operators import assert_close as assert_close

pytest.importorskip("triton", reason="Triton is published for Linux only")
from baton_workers.backends.cuda.ops import TritonOps

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
fast, plain = TritonOps(), ReferenceOps()


class Shape(NamedTuple):
    dtype: torch.dtype
    width: int
    heads: int
    kv_heads: int
    head_dim: int
    rotary: int
    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    vocab: int
    page: int


ODD = Shape(torch.float32, 72, 6, 2, 24, 12, 2, 4, 24, 40, 5000, 16)
QWEN_9B = Shape(torch.bfloat16, 4096, 16, 4, 256, 64, 16, 32, 128, 128, 248_320, 64)
SHAPES = [
    pytest.param(ODD, id="odd"),
    pytest.param(ODD._replace(dtype=torch.bfloat16), id="odd-bfloat16", marks=pytest.mark.gpu),
    pytest.param(QWEN_9B, id="9B", marks=pytest.mark.gpu),
    pytest.param(QWEN_9B._replace(dtype=torch.float32), id="9B-float32", marks=pytest.mark.gpu),
]
SLOTS = 9


def normal(*shape, dtype=torch.float32):
    return torch.randn(*shape, device=DEVICE).to(dtype)


def integers(values, dtype=torch.int64):
    return torch.tensor(values, dtype=dtype, device=DEVICE)


def batch_of(phase, counts, consumed=None, page=16, **padding):
    """Rows in shuffled slots, with shuffled pages."""
    slots = (torch.randperm(SLOTS - 1)[: len(counts)] + 1).tolist()
    packed = pack_layout(phase, slots, counts, **padding)
    layout = packed.on(torch.from_numpy(packed.buffer).to(DEVICE))
    lengths = torch.zeros(SLOTS, dtype=torch.int64, device=DEVICE)
    lengths[slots] = integers(consumed or [0] * len(counts))
    pages_each = (max(consumed or [0]) + max(counts)) // page + 1
    pages = (torch.randperm(SLOTS * pages_each, device=DEVICE) + 1).view(SLOTS, -1).int()
    pages[0] = 0
    return Batch(layout, lengths[layout.token_slots] + layout.offsets, pages)
