"""The mixture of experts on each back end, against the reference."""

import pytest
import torch

from baton_workers.models.batch import Phase
from baton_workers.models.ops import ExpertWeights, Routing
from tests.support.operators import assert_close, reference, targets

QWEN = Routing(experts=7, chosen=3, normalises=True)
DEEPSEEK = Routing(experts=15, chosen=4, normalises=False, scale=2.5, groups=5, chosen_groups=2)

fast_targets = targets("triton", "xla", pytest.param("pallas", marks=pytest.mark.slow), "mlx")


def case(target, phase, counts, routing, width=72, inner=40, dtype=torch.float32):
    """Qwen's routers have a row that gates the shared expert. DeepSeek's, which scale their scores, have a bias."""
    batch, experts, biased = target.batch(phase, counts), routing.experts, routing.scale != 1
    x, shared = torch.randn(2, len(batch.positions), width).to(dtype)
    x[~target.live(batch)] = torch.nan
    weights = ExpertWeights(
        torch.randn(experts + (not biased), width) * width**-0.5,
        torch.randn(experts) / 4 - 1 if biased else None,
        torch.randn(experts * 2 * inner, width, dtype=dtype) * width**-0.5,
        torch.randn(experts * width, inner, dtype=dtype) * inner**-0.5,
    )
    return target.live(batch), (x, shared, weights, routing, batch.layout)


def compare(target, live, arguments):
    expected = reference.moe(*arguments)[live]
    assert_close(target.call("moe", *arguments)[live], expected, expected.dtype)


@fast_targets
@pytest.mark.parametrize(
    ("phase", "counts", "routing"),
    [(Phase.PREFILL, [23], QWEN), (Phase.DECODE, [1, 1, 1], DEEPSEEK)],
    ids=["qwen", "v3"],
)
def test_routing_and_mixing(target, phase, counts, routing):
    compare(target, *case(target, phase, counts, routing))


@pytest.mark.slow
@fast_targets
def test_ties_go_to_the_first_experts_and_no_other_is_read(target):
    """Their lists then take several tiles."""
    live, arguments = case(target, Phase.PREFILL, [140], QWEN)
    weights = arguments[2]
    weights.router.zero_()
    for matrices in (weights.gate_up, weights.down):
        matrices.unflatten(0, (QWEN.experts, -1))[QWEN.chosen :] = torch.nan
    compare(target, live, arguments)


@fast_targets
def test_a_token_that_is_not_finite_spoils_no_other(target):
    live, arguments = case(target, Phase.DECODE, [1, 1, 1], DEEPSEEK)
    arguments[0][1], live[1] = torch.nan, False
    compare(target, live, arguments)


@targets("xla", "mlx")
def test_bfloat16(target):
    compare(target, *case(target, Phase.DECODE, [1, 1, 1], QWEN, dtype=torch.bfloat16))


@pytest.mark.gpu
@targets("triton")
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize("routing", [Routing(256, 8, True), Routing(256, 8, True, 2.5, 8, 4)], ids=["qwen", "v3"])
@pytest.mark.parametrize(("phase", "counts"), [(Phase.PREFILL, [1, 700]), (Phase.DECODE, [1] * 7)], ids=str)
def test_at_the_widths_of_35b_a3b(target, phase, counts, routing, dtype):
    compare(target, *case(target, phase, counts, routing, 2048, 512, dtype))
