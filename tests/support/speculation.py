"""Requests whose drafts are often accepted, even from a head with random weights."""

from tests.support.engines import sampler
from tests.support.oracle import oracle_for

LOOPING = {"logit_bias": dict.fromkeys([5, 6, 7], 9)}  # Three tokens make up the answer, so n-grams recur.


def hot(max_tokens=24, seed=1, **settings):
    """At this temperature the noise, which the head shares with the model, decides most tokens."""
    return sampler(max_tokens, temperature=1.5, seed=seed, **settings)


def check(folder, answers):
    for answer in answers:
        assert len(answer.whole) == answer.job.sampler.max_tokens, answer.error
        oracle_for(folder).check(answer.prompt, answer.whole, answer.job.sampler)


def accepted_counts(answers):
    return {accepted for answer in answers for _, accepted in answer.steps}
