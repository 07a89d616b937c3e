from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from baton_store.snapshot.schema import Kind, row_bytes
from baton_workers.checkpoint.settings import Settings
from baton_workers.config import EngineConfig
from baton_workers.engine.capacity import Costs, divide_memory
from baton_workers.errors import SetupError
from baton_workers.models.families import build_model
from benchmarks.shapes import SHAPES

MODEL = build_model(Settings(SHAPES["9B"], "config.json"))


def divide(gibibytes, **settings):
    config = EngineConfig(None, dtype="bfloat16", **settings)
    return divide_memory(MODEL, config, int(gibibytes * 2**30), 8192, Costs.of(MODEL, config, 8192, 4))


@given(st.floats(20, 140))
def test_pools_fit_the_budget_and_hold_the_longest_request(gibibytes):
    capacity, schema = divide(gibibytes), MODEL.schema("bfloat16")
    pools = (capacity.slots + 1) * row_bytes(schema, Kind.SLOT) + (capacity.pages + 1) * 64 * row_bytes(
        schema, Kind.PAGED
    )
    assert MODEL.weight_bytes("bfloat16") + pools < gibibytes * 2**30
    assert capacity.pages >= capacity.pages_for(capacity.positions)


def test_the_context_shrinks_to_fit_unless_it_was_asked_for():
    assert divide(70).max_context == 262_144
    assert 256 < divide(24).max_context < 262_144
    assert divide(30, max_context=262_144).max_context == 262_144
    with pytest.raises(SetupError, match=r"needs 28\.\d+ GiB \(17\.\d+ for weights\), but this worker has 24\.00"):
        divide(24, max_context=262_144)


def test_speculation_adds_little_to_a_slot():
    plain = replace(MODEL, head=None)
    assert row_bytes(MODEL.schema("bfloat16"), Kind.SLOT) < 1.001 * row_bytes(plain.schema("bfloat16"), Kind.SLOT)
