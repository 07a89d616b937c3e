"""Plans made by hand, to try a runner with no scheduler."""

import functools

import numpy as np
import pytest
import torch

from baton_workers.backends import BACKENDS, load_runner
from baton_workers.config import EngineConfig, Speculation
from baton_workers.engine.plan import Admission, PageGrant, Place, Plan, Row
from tests.support.engines import PAGE

SLOTS, CHUNK, CONTEXT, MOST_DRAFTS = 3, 64, 128, 4
DRAFTS = 2  # In plans made by hand.
_PAGES_EACH = CONTEXT // PAGE


def every_backend(slow=("cuda-sim", "tpu-sim")):
    marks = dict.fromkeys(slow, pytest.mark.slow) | {"cuda": pytest.mark.gpu}
    return [pytest.param(name, marks=marks.get(name, ())) for name in BACKENDS if name != "tpu"]


@functools.cache
def small_runner(folder, backend):
    """With few shapes to compile, and for any number of drafts up to MOST_DRAFTS."""
    if backend == "mlx":
        pytest.importorskip("mlx.core", reason="MLX is not published for this platform")
    if backend == "cuda-sim" and torch.cuda.is_available():
        pytest.skip("Triton does not interpret where there is a GPU")
    speculation = Speculation("mtp", MOST_DRAFTS, adaptive=backend == "cuda")  # It captures a graph for each.
    limits = {"max_requests": SLOTS, "max_context": CONTEXT, "page_tokens": PAGE, "prefill_tokens": CHUNK}
    return load_runner(EngineConfig(folder, backend, speculation=speculation, memory_bytes=3 << 30, **limits))


def place_of(slot):
    """Each slot has pages of its own."""
    return Place(slot, range(1 + (slot - 1) * _PAGES_EACH, 1 + slot * _PAGES_EACH))


def admitting(place, tokens, settings, consumed=0, **fields):
    grants = [PageGrant(place.slot, *page) for page in enumerate(place.pages)]
    return Plan([Admission(place.slot, tokens, len(tokens), consumed, (), settings)], grants, **fields)


def decode(runner, slot, count):
    """Exactly that many more tokens."""
    tokens = []
    while len(tokens) < count:
        plan = Plan(decodes=[Row(slot, min(1 + DRAFTS, count - len(tokens)))], drafts=DRAFTS)
        tokens += runner.submit(plan)().rows[0].tokens
    return tokens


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
