import os

import pytest
import torch

# Before JAX is imported. With libtpu installed and no TPU, it would ask a cloud metadata server.
os.environ.setdefault("JAX_PLATFORMS", "cpu")
os.environ["TPU_SKIP_MDS_QUERY"] = "1"


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)
