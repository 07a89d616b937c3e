"""Latent attention and its indexer on each back end with pages, against the reference."""

import pytest
import torch
import torch.nn.functional as F

from baton_workers.models.batch import Phase
from baton_workers.models.ops import Selection
from tests.support.operators import PAGE, Jax, assert_close, reference, targets

ODD = 5, 40, 8, 24, 12  # Heads; the widths of a latent, a rotary key and an indexer's key; and top k.
GLM = 64, 512, 64, 128, 2048
SCALE = 0.3

# Tokens in each row, and those before them. Rows end below, at and well above top k, and on both sides of a page's end.
BATCHES = {
    "prefill": (Phase.PREFILL, [14, 3], [0, 62]),
    "decode": (Phase.DECODE, [1, 1, 1, 1], [0, 11, 12, 560]),
    "verify": (Phase.VERIFY, [3, 2], [94, 30]),
}

paged_targets = targets("triton", "xla", pytest.param("pallas", marks=pytest.mark.slow))


class Case:
    def __init__(self, target, batch, shape=ODD, dtype=torch.float32, page=PAGE):
        self.target, self.batch, self.dtype, self.page = target, target.batch(*batch, page), dtype, page
        self.heads, self.rank, self.rotary, self.index_dim, self.top_k = shape
        self.live = target.live(self.batch)

    def by_token(self, *shape):
        values = torch.randn(len(self.live), *shape).to(self.dtype)
        values[~self.live] = torch.nan
        return values

    def cache(self, dim):
        """Random where the requests have written, and NaN everywhere else."""
        batch, page = self.batch, self.page
        cache = torch.full((batch.pages.numel() + 1, page, dim), torch.nan)
        for slot, start in zip(batch.layout.slots, batch.layout.starts, strict=True):
            positions = torch.arange(batch.positions[start] if slot else 0)
            cache[batch.pages[slot, positions // page], positions % page] = torch.randn(len(positions), dim)
        return cache.to(self.dtype)

    def both(self, name, inputs, cache, *rest):
        """The target's result and the reference's. They must leave every page but the padding page the same."""
        dim = cache.shape[2]
        physical = F.pad(cache, (0, -dim % 128)) if isinstance(self.target, Jax) else cache
        actual, written = self.target.call(name, *inputs, physical, self.batch, *rest)
        expected, cache = getattr(reference, name)(*inputs, cache.clone(), self.batch, *rest)
        torch.testing.assert_close(written[1:, :, :dim], cache[1:], rtol=0, atol=0, equal_nan=True)
        return actual[self.live], expected[self.live]

    def index_inputs(self):
        """Small whole numbers, whose scores are exact and full of ties, zeros among them."""
        dim = self.index_dim
        inputs = self.by_token(self.heads, dim), self.by_token(self.heads), self.by_token(dim)
        return [(x / 2).round() for x in inputs], (self.cache(dim) / 2).round()

    def chosen(self):
        inputs, cache = self.index_inputs()
        return reference.index_top_k(*inputs, cache, self.batch, self.top_k)[0]

    def attention_inputs(self):
        queries = self.by_token(self.heads, self.rank) / self.rank**0.5, self.by_token(self.heads, self.rotary)
        return [*queries, self.by_token(self.rank + self.rotary)], self.cache(self.rank + self.rotary)

    def compare_attention(self, mode, budget=5):
        inputs, cache = self.attention_inputs()
        selection = None if mode == "dense" else Selection(self.chosen())
        if mode == "pages":
            expected = reference.select_pages(selection.positions, cache, self.batch, budget)
            selection = self.target.call("select_pages", selection.positions, cache, self.batch, budget)
            assert selection.lengths[self.live].tolist() == expected.lengths[self.live].tolist()
            listed = (torch.arange(budget) * self.page < expected.lengths[:, None]) & self.live[:, None]
            assert selection.pages[listed].tolist() == expected.pages[listed].tolist()
        assert_close(*self.both("latent_attend", inputs, cache, SCALE, selection), self.dtype)
        return selection


@targets("triton", "xla", "mlx")
@pytest.mark.parametrize("adjacent", [False, True])
def test_rotation(target, adjacent):
    batch, angles = target.batch(*BATCHES["verify"]), 3 * torch.randn(100, 4)
    x, rope = torch.randn(len(batch.positions), 3, 25)[..., 5:], torch.cat([angles.cos(), angles.sin()], 1)
    assert_close(target.call("rotate", x, rope, batch, adjacent), reference.rotate(x, rope, batch, adjacent))


@targets("triton", "xla")
@pytest.mark.parametrize("name", ["prefill", "decode"])
def test_the_indexer_chooses_the_same_positions_through_ties(target, name, monkeypatch):
    if isinstance(target, Jax):
        monkeypatch.setattr("baton_workers.backends.tpu.latent._SCORED_TOKENS", 256)
    else:  # As a long context needs: several turns of each loop, and several launches.
        monkeypatch.setattr("baton_workers.backends.cuda.kernels.indexer._SELECTED_SCORES", 256)
        monkeypatch.setattr("baton_workers.backends.cuda.kernels.indexer.MOST_SCORES", 2048)
    case = Case(target, BATCHES[name])
    actual, expected = case.both("index_top_k", *case.index_inputs(), case.top_k)
    assert actual.tolist() == expected.tolist()


@targets("cpu", "triton", "xla")
def test_equal_scores_choose_the_lowest_positions(target):
    """Every ReLU is 0, and negative weights make some of the scores −0."""
    case = Case(target, (Phase.DECODE, [1, 1], [4, 40]))
    (q, weights, keys), cache = case.index_inputs()
    chosen, _ = case.both("index_top_k", [-q.abs(), weights, keys.abs()], cache.abs(), case.top_k)
    assert chosen.tolist() == [[*range(5), *[-1] * 7], [*range(12)]]


@paged_targets
@pytest.mark.parametrize(
    ("name", "mode"),
    [
        ("decode", "dense"),
        ("verify", "tokens"),
        *(pytest.param("prefill", mode, marks=pytest.mark.slow) for mode in ("dense", "tokens")),
    ],
)
def test_attention(target, name, mode):
    Case(target, BATCHES[name]).compare_attention(mode)


@paged_targets
def test_tokens_whose_pages_pass_the_budget_go_by_their_positions(target):
    case = Case(target, (Phase.VERIFY, [2, 1, 2], [47, 560, 70]))
    lengths = case.compare_attention("pages").lengths[case.live]
    assert (lengths > 0).tolist() == [True, True, False, True, True]


@targets("cpu", "triton", "pallas")
def test_going_by_pages_is_dense_attention_masked_to_those_pages(target):
    case = Case(target, (Phase.DECODE, [1, 1], [200, 323]), shape=(*ODD[:4], 4))
    (inputs, cache), chosen, batch = case.attention_inputs(), case.chosen(), case.batch
    selection = target.call("select_pages", chosen, cache, batch, 5)
    actual, _ = case.both("latent_attend", inputs, cache, SCALE, selection)
    for token, slot in enumerate(batch.layout.slots[:2]):
        earlier = torch.arange(batch.positions[token] + 1)
        rows = cache[batch.pages[slot]].flatten(0, 1)[earlier]
        rows[-1] = inputs[2][token]
        visible = torch.isin(earlier // PAGE, torch.cat([chosen[token], earlier[-1:]]) // PAGE)
        assert 4 < visible.sum() < len(earlier) / 2
        q = torch.cat([inputs[0][token], inputs[1][token]], dim=1)
        assert_close(actual[token], F.scaled_dot_product_attention(q, rows, rows[:, : case.rank], visible, scale=SCALE))


@pytest.mark.gpu
@targets("triton")
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize(
    "batch",
    [(Phase.PREFILL, [70, 9], [2000, 9000]), (Phase.VERIFY, [4, 1, 3], [2046, 5, 20_000])],
    ids=["prefill", "verify"],
)
def test_at_the_widths_of_glm_5(target, batch, dtype):
    case = Case(target, batch, GLM, dtype, page=64)
    actual, expected = case.both("index_top_k", *case.index_inputs(), case.top_k)
    assert torch.equal(actual, expected)
    for mode in ("dense", "tokens", "pages"):
        case.compare_attention(mode, budget=200)
