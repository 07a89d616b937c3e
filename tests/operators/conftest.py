import pytest
import torch

from tests.support.operators import TARGETS


@pytest.fixture
def target(request):
    torch.manual_seed(0)
    return TARGETS[request.param](request.param)
