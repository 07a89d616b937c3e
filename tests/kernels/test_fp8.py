"""Products with FP8 matrices, against the same matrices as PyTorch widens them."""

import pytest
import torch

from baton_workers.models.batch import Phase
from baton_workers.models.ops import ExpertWeights, Fp8Weight, Routing
from tests.support.kernels import DEVICE, assert_close, batch_of, fast, normal, plain

DTYPES = [torch.float32, pytest.param(torch.bfloat16, marks=pytest.mark.gpu)]


def matrix(rows, columns, dtype, group=128, rest=0):
    """As the kernels take it, and widened."""
    codes = (normal(rows, columns) * 100).clamp(-448, 448).to(torch.float8_e4m3fn)
    scales = (0.5 + torch.rand(rows, -(-columns // group), device=DEVICE)) / (100 * columns**0.5)
    wide = (codes.float() * scales.repeat_interleave(group, 1)[:, :columns]).to(dtype)
    more = normal(rest, columns, dtype=dtype) / columns**0.5
    return Fp8Weight(codes.view(torch.uint8), scales, group, more if rest else None), torch.cat([wide, more])


@pytest.mark.parametrize("tokens", [1, 300])
def test_every_code_has_its_value(tokens):
    codes = torch.tensor([code for code in range(256) if code & 127 != 127], dtype=torch.uint8, device=DEVICE)[:, None]
    weight = Fp8Weight(codes.repeat(1, 32), torch.ones(len(codes), 1, device=DEVICE), 32, None)
    x = torch.eye(32, device=DEVICE)[torch.arange(tokens) % 32]
    assert torch.equal(fast.linear(x, weight), codes.view(torch.float8_e4m3fn).float().T.expand(tokens, -1))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("tokens", [1, 70, 257])
@pytest.mark.parametrize(
    ("rows", "columns", "group", "rest"),
    [(72, 300, 128, 0), (40, 96, 32, 6), pytest.param(20_000, 4096, 128, 64, marks=pytest.mark.gpu)],
)
def test_linear(dtype, tokens, rows, columns, group, rest):
    narrow, wide = matrix(rows, columns, dtype, group, rest)
    x, bias = normal(tokens, columns + 8, dtype=dtype)[:, :columns], normal(len(wide), dtype=dtype)
    assert_close(fast.linear(x, narrow, bias), plain.linear(x, wide, bias))


def test_a_large_matrix_is_widened_in_parts(monkeypatch):
    monkeypatch.setattr("baton_workers.backends.cuda.kernels.fp8.MOST_WIDENED", 16 * 128)
    (narrow, wide), x = matrix(40, 128, torch.float32), normal(257, 128)
    assert_close(fast.linear(x, narrow), plain.linear(x, wide))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("tokens", "width", "inner", "group"),
    [(3, 144, 64, 32), (40, 144, 40, 128), pytest.param(300, 2048, 512, 128, marks=pytest.mark.gpu)],
)
def test_experts(dtype, tokens, width, inner, group):
    routing, layout = Routing(4, 2, True), batch_of(Phase.PREFILL, [tokens]).layout
    matrices = zip(matrix(4 * 2 * inner, width, dtype), matrix(4 * width, inner, dtype, group), strict=True)
    router, x, shared = normal(4, width), normal(tokens, width, dtype=dtype), normal(tokens, width, dtype=dtype)
    narrow, wide = (ExpertWeights(router, None, *each) for each in matrices)
    assert_close(fast.moe(x, shared, narrow, routing, layout), plain.moe(x, shared, wide, routing, layout))
