import logging
import os
import signal
import sys

# Before PyTorch loads. Threads that spin as they wait would starve the other processes of a test run.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")

import pytest
import torch
from hypothesis import HealthCheck, settings

from baton_store.access import StoreAccess
from baton_store.catalog.memory import MemoryCatalog
from baton_store.client import StoreClient, finder
from baton_store.server import StoreServer
from tests.support import checkpoints, programs

# Triton chooses between its compiler and its interpreter once, as it is imported.
os.environ["TRITON_INTERPRET"] = "0" if torch.cuda.is_available() else "1"
os.environ["TPU_SKIP_MDS_QUERY"] = "1"  # With no TPU, libtpu would ask a cloud metadata server.
os.environ["JAX_NUM_CPU_DEVICES"] = "4"  # JAX settles this once, and tests of tensor parallelism may come later.
# Where it can import flash-linear-attention, transformers runs that in place of its own arithmetic.
sys.modules["fla"] = None

signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell's background job would ignore it.
finder.FIND_SECONDS = 9  # Or a busy machine would miss hits that tests count.

settings.register_profile("seeded", derandomize=True, deadline=None, suppress_health_check=[HealthCheck.too_slow])
settings.load_profile("seeded")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs an NVIDIA GPU")


@pytest.fixture(autouse=True)
def restore_logging():
    """A command that runs in this process logs to the standard error of its own test, which closes with it."""
    logger = logging.getLogger("baton")
    handlers, level = list(logger.handlers), logger.level
    yield
    logger.handlers[:] = handlers
    logger.setLevel(level)


@pytest.fixture(scope="session")
def hybrid(tmp_path_factory):
    """A small Qwen3.5 checkpoint with an MTP head, in the published layout."""
    return checkpoints.write_qwen3_5(tmp_path_factory.mktemp("hybrid"))


@pytest.fixture
def redis_server(tmp_path):
    with programs.RedisServer(tmp_path) as server:
        yield server


@pytest.fixture
def store_server():
    server = StoreServer(1 << 40, MemoryCatalog())
    yield server
    server.close()


@pytest.fixture
def store(store_server):
    client = StoreClient(StoreAccess((store_server.address,)), connections=2)
    yield client
    client.close()
