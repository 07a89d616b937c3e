import math

import pytest
import torch

from baton_workers.backends.reference.sampling import gumbel_noise
from baton_workers.backends.reference.storage import Storage
from baton_workers.engine.capacity import Capacity
from baton_workers.engine.plan import Admission
from baton_workers.models.batch import Phase, Table, pack_layout
from tests.support.engines import prompt_of, sampler
from tests.support.kernels import DEVICE, ODD, SHAPES, fast, integers, normal, plain
from tests.support.oracle import final_scores
from tests.support.plans import masks_of

both_backends = pytest.mark.parametrize("ops", [plain, fast], ids=["reference", "triton"])

SETTINGS = [
    {},
    {"temperature": 1},
    {"temperature": 1.7, "top_k": 1},
    {"temperature": 1.7, "top_k": 20},
    {"temperature": 3, "top_k": 4500},
    {"temperature": 1.5, "top_p": 0.6},
    {"temperature": 1, "top_p": 1e-6},
    {"temperature": 2, "min_p": 0.2},
    {"temperature": 2, "top_k": 50, "top_p": 0.7, "min_p": 0.05},
    {"repetition_penalty": 1.8},
    {"presence_penalty": 2, "frequency_penalty": 1.5, "temperature": 0.5, "top_k": 5},
    {"frequency_penalty": -2, "logit_bias": {0: -100, 40: 9}},
    {"min_tokens": 30, "stop_token_ids": range(8)},
]


def table_for(vocab, admissions):
    storage = Storage([], Capacity(len(admissions), 1, 16, 256, 32), vocab, DEVICE)
    storage.admit(admissions)
    return storage.memory.table


def clone(table):
    return Table(*(field.clone() for field in table))


def layout_of(phase, slots, counts, **padding):
    packed = pack_layout(phase, slots, counts, **padding)
    return packed.on(torch.from_numpy(packed.buffer).to(DEVICE))


@both_backends
@pytest.mark.parametrize("shape", SHAPES)
def test_every_option_agrees_with_transformers_processors(ops, shape):
    prompt, generated, drafts = [0, 1, 2], [3, 3, 4], [5, 4]
    samplers = [sampler(seed=(-3) ** (index + 25), **settings) for index, settings in enumerate(SETTINGS)]
    table = table_for(
        shape.vocab, [Admission(i + 1, prompt + generated, 3, 5, drafts, s) for i, s in enumerate(samplers)]
    )
    slots = integers(range(1, len(samplers) + 1))
    for depth in range(3):
        logits = 2 * normal(len(samplers), shape.vocab)
        logits[:, :8] += math.log(shape.vocab)  # So that penalties decide.
        logits = logits.to(shape.dtype)
        positions = torch.full_like(slots, 6 + depth)
        actual = ops.sample(logits, table, slots, positions).tolist()
        if shape.dtype == torch.float32:
            answer = generated + drafts[:depth]
            rows = zip(logits.cpu(), samplers, strict=True)
            assert actual == [int(final_scores(row, prompt, answer, s).argmax()) for row, s in rows]
        else:  # transformers breaks ties at the edge of top-p by their order, and we keep them all.
            assert actual == plain.sample(logits, table, slots, positions).tolist()


@both_backends
@pytest.mark.parametrize("shape", SHAPES)
def test_masks_come_before_the_filters(ops, shape):
    prompt, drafts = [0, 1, 2], [5]
    samplers = [sampler(seed=index, **SETTINGS[index]) for index in (0, 3, 5, 10)]
    storage = Storage([], Capacity(4, 1, 16, 256, 32), shape.vocab, DEVICE)
    storage.admit([Admission(i + 1, prompt, 3, 2, drafts, s) for i, s in enumerate(samplers)])
    allowed = torch.rand(4, 2, shape.vocab) < torch.tensor([0.5, 0.002, 0.1, 0.5])[:, None, None]
    storage.mask({i + 1: masks_of(rows.numpy()).view("<i4") for i, rows in enumerate(allowed)})
    logits = 2 * normal(4, shape.vocab)
    actual = ops.sample(logits, storage.memory.table, integers([1, 2, 3, 4]), integers([4] * 4))
    rows = zip(logits.cpu().masked_fill(~allowed[:, 1], -math.inf), samplers, strict=True)
    assert actual.tolist() == [int(final_scores(row, prompt, drafts, s).argmax()) for row, s in rows]


@both_backends
def test_logits_that_are_not_finite_give_no_token(ops):
    settings = [{}, {"temperature": 1, "top_k": 5, "top_p": 0.5}] * 3
    table = table_for(ODD.vocab, [Admission(i + 1, [1], 1, 0, [], sampler(**s)) for i, s in enumerate(settings)])
    logits = normal(6, ODD.vocab)
    logits[:2, 4321], logits[2:4, 7], logits[4:] = math.nan, math.inf, -math.inf
    assert ops.sample(logits, table, integers(range(1, 7)), integers([1] * 6)).tolist() == [-1] * 6


@pytest.mark.parametrize("varied", ["seed", "position"])
def test_the_noise_draws_from_the_softmax(varied):
    probabilities, draws = torch.arange(1, 21).double() ** -1.5, 6000
    probabilities /= probabilities.sum()
    noises = [gumbel_noise(*((i, 9) if varied == "seed" else (9, i)), torch.arange(20)) for i in range(draws)]
    counts = torch.bincount((probabilities.log() + torch.stack(noises)).argmax(1), minlength=20)
    chi_square = ((counts - draws * probabilities) ** 2 / (draws * probabilities)).sum()
    assert chi_square < 43.8  # The 99.9th percentile for 19 degrees of freedom.


@both_backends
@pytest.mark.parametrize("shape", SHAPES)
def test_logprobs(ops, shape):
    table = table_for(
        shape.vocab, [Admission(i + 1, [1], 1, 0, [], sampler(logprobs=n)) for i, n in enumerate([0, 20])]
    )
    logits = 3 * normal(2, shape.vocab, dtype=shape.dtype)
    values, top_ids = ops.logprobs(logits, table, integers([1, 2]), integers([7, 4999], torch.int32))
    expected = logits.float().log_softmax(1)
    torch.testing.assert_close(values[:, 0], expected[[0, 1], [7, 4999]])
    torch.testing.assert_close(values[1, 1:], expected[1].topk(20).values)
    torch.testing.assert_close(values[1, 1:], expected[1, top_ids[1]])
    assert len(set(top_ids[1].tolist())) == 20


@both_backends
def test_accepting_drafts_and_advancing(ops):
    drafts = [[5, 5, 7], [5, 9, 7], [9, 6, 7], [5], [5, 6, 7]]
    settings = sampler(frequency_penalty=1)
    table = table_for(20, [Admission(i + 1, [1, 2], 2, 1, d, settings) for i, d in enumerate(drafts)])
    layout = layout_of(Phase.VERIFY, [1, 2, 3, 4, 5], [4, 4, 4, 4, 2], rows=6, width=4)
    sampled = integers([5, 5, 7, 8, 5, 6, 7, 8, 5, 6, 7, 8, 5, 0, 0, 0, 5, 6, *[0] * 6], torch.int32)
    kept = ops.count_kept(table, layout, sampled)
    assert kept.tolist() == [4, 2, 1, 2, 2, 0]

    table = ops.advance(table, layout, sampled, kept)
    assert table.consumed.tolist() == [0, 5, 3, 2, 3, 3]
    answers = [table.tokens[slot, 2 : table.known[slot]].tolist() for slot in range(1, 6)]
    assert answers == [[5, 5, 7, 8], [5, 6], [5], [5, 0], [5, 6]]
    assert (table.marks[1, 5:9] >> 2).tolist() == [2, 0, 1, 1]
    assert not table.drafts.any()


@both_backends
def test_a_chunk_that_does_not_end_the_prompt_records_no_token(ops):
    table = table_for(20, [Admission(slot, [1, 2, 3], 3, 0, [], sampler()) for slot in (1, 2)])
    layout = layout_of(Phase.PREFILL, [1, 2], [2, 3])
    table = ops.advance(table, layout, integers([8, 9], torch.int32), layout.counts)
    assert table.tokens[1:, :4].tolist() == [[1, 2, 3, 0], [1, 2, 3, 9]]
    assert (table.consumed.tolist(), table.known.tolist()) == ([0, 2, 3], [0, 3, 4])


@both_backends
@pytest.mark.parametrize(
    ("tokens", "drafts"),
    [
        ([1], []),
        ([1, 2, 3, 2], []),  # One token in common is not enough.
        ([1, 2, 3, 4, 5, 1, 2], [3, 4, 5]),
        ([1, 2, 7, 7, 1, 2, 8, 8, 9, 1, 2], [8, 8, 9]),  # The latest.
        ([6, 1, 2, 7, 7, 1, 2, 8, 6, 1, 2], [7, 7, 1]),  # But first the longest.
        ([4, 5, 4, 5], [4, 5, 4]),
    ],
)
def test_ngram_drafts(ops, tokens, drafts):
    table = ops.draft_ngrams(table_for(20, [Admission(1, tokens, 1, 0, [], sampler())]), integers([1]), 3)
    assert table.tokens[1, len(tokens) :][: table.drafts[1]].tolist() == drafts


def test_ngram_drafts_in_random_text():
    table = table_for(4, [Admission(i, prompt_of(30 * i, vocab=4), 1, 0, [], sampler()) for i in range(1, 9)])
    actual, expected = (ops.draft_ngrams(clone(table), integers(range(1, 9)), 5) for ops in (fast, plain))
    assert torch.equal(actual.tokens, expected.tokens)
