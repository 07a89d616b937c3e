import pytest

from tests.support.clusters import baton


@pytest.mark.slow
def test_it_checks_and_times_kernels():
    result = baton("doctor", "--backend", "cuda-sim", "--backend", "cpu")
    assert result.returncode == 0, result.stderr
    assert "float32: the kernels agree with the plain operators" in result.stdout
    assert result.stdout.count("ms a step") == 3


def test_a_back_end_that_was_asked_for_must_be_there():
    result = baton("doctor", "--backend", "cuda", CUDA_VISIBLE_DEVICES="")
    assert result.returncode == 1 and "cuda: not available: the cuda back end" in result.stdout
