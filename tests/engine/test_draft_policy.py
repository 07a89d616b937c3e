import random
from collections import Counter

import pytest

from baton_workers.config import Speculation
from baton_workers.engine.draft_policy import DraftPolicy
from baton_workers.engine.plan import Emitted


def usual_choice(policy, rows, acceptance, cost_per_draft, steps=1500):
    generator, choices = random.Random(0), []
    for _ in range(steps):
        choices.append(drafts := policy.choose(rows))
        accepted = [next((i for i in range(drafts) if generator.random() > acceptance), drafts) for _ in range(rows)]
        seconds = (1 + cost_per_draft * drafts) * generator.uniform(0.98, 1.02)
        policy.observe(drafts, [Emitted([0] * (1 + count), drafted=drafts) for count in accepted], seconds)
    ((choice, times),) = Counter(choices[steps // 2 :]).most_common(1)
    assert times > 0.8 * steps / 2
    return choice


@pytest.mark.parametrize(
    ("rows", "acceptance", "cost_per_draft", "best"),
    [(1, 0.8, 0.1, 3), (1, 0.0, 0.1, 0), (64, 0.8, 1.2, 0), (64, 0.5, 0.3, 1)],
)
def test_it_settles_on_the_length_that_gives_most_tokens_a_second(rows, acceptance, cost_per_draft, best):
    assert usual_choice(DraftPolicy(Speculation.parse("auto")), rows, acceptance, cost_per_draft) == best


def test_it_drafts_again_when_the_text_or_the_load_changes():
    policy = DraftPolicy(Speculation.parse("auto"))
    phases = [(8, 0.0, 0.1), (8, 0.9, 0.1), (200, 0.9, 1.5), (8, 0.9, 0.1)]
    assert [usual_choice(policy, *phase) for phase in phases] == [0, 3, 0, 3]


def test_a_fixed_length_stays():
    assert usual_choice(DraftPolicy(Speculation.parse("mtp:2")), 4, 0.0, 5, steps=100) == 2
