import pytest

from baton_store.catalog import redis
from baton_store.client import finder
from tests.support.stores import Stores


@pytest.fixture
def stores():
    with Stores() as made:
        yield made


@pytest.fixture(autouse=True)
def patient_queries(monkeypatch):
    """So that a busy machine does not pass for a shard or a Redis that is away."""
    monkeypatch.setattr(finder, "FIND_SECONDS", 9)
    monkeypatch.setattr(redis, "QUERY_SECONDS", 2)
