"""What is sent, and when."""

import math
from dataclasses import replace
from itertools import islice, pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from baton.bench.workload import Form, History, Wording, Workload, arrivals, conversations, fitted
from baton_workers.errors import SetupError

FREE = ["prompt_tokens", "output_tokens"]


def prompts(workload):
    """Of each conversation, were every answer as long as it may be."""
    for conversation in conversations(workload):
        history, asked = History(workload, Wording(), conversation.prefix_seed), []
        for turn in conversation.turns:
            asked.append(history.ask(turn))
            history.hear([1] * turn.output_tokens, "Yes.")
        yield asked


def test_gaps_between_arrivals_are_exponential():
    gaps = sorted(later - earlier for earlier, later in pairwise(islice(arrivals(50, seed=0), 5001)))
    distance = max(abs(rank / 5000 - (1 - math.exp(-50 * gap))) for rank, gap in enumerate(gaps))
    assert distance < 1.63 / math.sqrt(5000)  # Kolmogorov and Smirnov's bound at 1%.


def test_the_seed_alone_decides_prompts_and_arrivals():
    def load(seed):
        return list(prompts(Workload(6, spread=0.5, prefix_tokens=8, seed=seed))), list(islice(arrivals(3, seed), 6))

    assert load(1) == load(1)
    assert all(ours != theirs for ours, theirs in zip(load(1), load(-1), strict=True))


def test_prompts_share_their_prefix_and_nothing_after_it():
    firsts = [asked[0] for asked in prompts(Workload(60, prompt_tokens=8, prefix_tokens=40, prefixes=3))]
    assert {len(prompt) for prompt in firsts} == {48}
    assert len({tuple(prompt[:40]) for prompt in firsts}) == 3
    assert len({tuple(prompt[40:]) for prompt in firsts}) == 60


def test_a_turn_repeats_the_conversation_with_its_answers():
    ((first, second),) = prompts(Workload(2, turns=2, prompt_tokens=5, output_tokens=3))
    assert second[:8] == [*first, 1, 1, 1] and len(second) == 13
    ((first, second),) = prompts(Workload(2, turns=2, prompts=Form.CHAT, prefix_tokens=4))
    assert [message["role"] for message in second] == ["system", "user", "assistant", "user"]
    assert second[:3] == [*first, {"role": "assistant", "content": "Yes."}]


@given(st.integers(1, 12), st.integers(1, 4), st.floats(0, 1), st.integers(64, 1000))
def test_default_lengths_fit_any_context(requests, turns, spread, context):
    workload = fitted(Workload(requests, turns=turns, spread=spread, prefix_tokens=9), context, Wording(), FREE)
    assert sum(len(conversation.turns) for conversation in conversations(workload)) == requests
    for conversation, asked in zip(conversations(workload), prompts(workload), strict=True):
        assert len(asked[-1]) + conversation.turns[-1].output_tokens <= context
        assert all(turn.prompt_tokens and turn.output_tokens for turn in conversation.turns)


def test_a_given_length_is_kept_or_refused():
    workload = Workload(1, prompt_tokens=90, output_tokens=32)
    assert fitted(workload, 100, Wording(), ["output_tokens"]) == replace(workload, output_tokens=8)
    assert fitted(workload, 122, Wording(), []) == fitted(workload, None, Wording(), FREE) == workload
    with pytest.raises(SetupError, match="reach 122 tokens, but the server's context holds 121"):
        fitted(workload, 121, Wording(), [])
