import pytest

from tests.support.kernels import SHAPES, assert_close, fast, normal, plain

pytestmark = pytest.mark.parametrize("shape", SHAPES)


@pytest.mark.parametrize("with_residual", [False, True])
def test_add_norm(shape, with_residual):
    x, residual = normal(2, 5, shape.width, dtype=shape.dtype)
    arguments = x, residual if with_residual else None, normal(shape.width), 1e-6
    for actual, expected in zip(fast.add_norm(*arguments), plain.add_norm(*arguments), strict=True):
        assert_close(actual, expected, shape.dtype)


def test_gated_norm(shape):
    x = normal(5, shape.value_heads, shape.value_dim, dtype=shape.dtype)
    gate = normal(5, 3 * shape.value_heads, shape.value_dim, dtype=shape.dtype)[:, -shape.value_heads :]
    arguments = x, gate, normal(shape.value_dim), 1e-6
    assert_close(fast.gated_norm(*arguments), plain.gated_norm(*arguments), shape.dtype)


def test_swiglu(shape):
    gate_up = 4 * normal(5, 2 * (3 * shape.width + 1000), dtype=shape.dtype)
    assert_close(fast.swiglu(gate_up), plain.swiglu(gate_up), shape.dtype)
