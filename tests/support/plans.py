"""Plans made by hand, to try a runner with no scheduler."""

import functools
from dataclasses import replace
from unittest import mock

import numpy as np
import pytest
import torch

from baton_workers.backends import base
from baton_workers.engine.capacity import divide_memory
from baton_workers.engine.plan import Admission, PageGrant, Place, Plan, Row
from tests.support.engines import PAGE, runner_for

EVERY_BACKEND = [
    "cpu",
    "cuda-sim",
    "jax",
    "mlx",
    pytest.param("tpu-sim", marks=pytest.mark.slow),
    pytest.param("cuda", marks=pytest.mark.gpu),
]
SLOTS, CHUNK, CONTEXT = 3, 64, 128
_PAGES_EACH = CONTEXT // PAGE


@functools.cache
def small_runner(folder, backend, speculate="mtp:2"):
    """With few shapes to compile."""
    if backend == "mlx":
        pytest.importorskip("mlx.core", reason="MLX is not published for this platform")
    if backend == "cuda-sim" and torch.cuda.is_available():
        pytest.skip("Triton does not interpret where there is a GPU")
    with mock.patch.object(base, "divide_memory", lambda *given: replace(divide_memory(*given), spare_slots=2)):
        return runner_for(folder, backend, speculate, max_requests=SLOTS, prefill_tokens=CHUNK, max_context=CONTEXT)


def place_of(slot):
    """Each slot has pages of its own."""
    return Place(slot, range(1 + (slot - 1) * _PAGES_EACH, 1 + slot * _PAGES_EACH))


def admitting(place, tokens, settings, consumed=0, **fields):
    grants = [PageGrant(place.slot, *page) for page in enumerate(place.pages)]
    return Plan([Admission(place.slot, tokens, len(tokens), consumed, (), settings)], grants, **fields)


def decode(runner, slot, count):
    """Exactly that many more tokens, and how many of them were accepted drafts."""
    tokens, steps, drafts = [], 0, runner.speculation.drafts
    while len(tokens) < count:
        plan = Plan(decodes=[Row(slot, min(1 + drafts, count - len(tokens)))], drafts=drafts)
        tokens, steps = tokens + runner.submit(plan)().rows[0].tokens, steps + 1
    return tokens, count - steps


def state_of(runner, place, tokens):
    """By state, in the wire layout."""
    return {
        spec.name: np.concatenate([runner.read(spec, place, span) for span in spec.wire_spans(tokens)])
        for spec in runner.schema
    }


def masks_of(allowed):
    """From bool [sampled token, vocab]."""
    padded = np.pad(allowed, ((0, 0), (0, -allowed.shape[1] % 32)))
    return np.packbits(padded, axis=1, bitorder="little").view("<u4")
