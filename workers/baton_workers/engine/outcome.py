"""Turns a step's arrays, once they are on the host, into each row's tokens."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import accumulate, islice

from baton_protos.v1.inference_pb2 import TokenLogprobs
from baton_workers.engine.plan import Emitted, Plan, Row
from baton_workers.engine.scoring import scored_tokens
from baton_workers.engine.step import Sampled
from baton_workers.models.batch import Array
from baton_workers.models.ops import Logprobs


def emitted_rows(plan: Plan, decoded: Sampled | None, prefilled: Sampled | None) -> list[Emitted]:
    rows: list[Emitted] = []
    if decoded:
        rows += _rows(plan.decodes, decoded, [row.tokens for row in plan.decodes])
    if prefilled:
        rows += _rows(plan.prefills, prefilled, [1] * len(plan.prefills))
    return rows


def with_next_drafts(plan: Plan, emitted: list[Emitted], drafts: Mapping[int, Array]) -> list[Emitted]:
    """`drafts` has each masked row's slot, and its drafts followed by any number of -1."""
    if not drafts:
        return emitted
    return [
        result._replace(next_drafts=[token for token in drafts[row.slot].tolist() if token >= 0])
        if row.slot in drafts
        else result
        for row, result in zip((*plan.decodes, *plan.prefills), emitted, strict=True)
    ]


def with_prompt_logprobs(rows: Sequence[Row], emitted: list[Emitted], blocks: Sequence[Logprobs]) -> list[Emitted]:
    """`blocks` are the results for the rows' `score_blocks`."""
    if not blocks:
        return emitted
    tokens = ((block, index) for block in blocks for index in range(len(block.values)))
    scores = ([_logprobs(*at, row.prompt_logprobs or 0) for at in islice(tokens, scored_tokens(row))] for row in rows)
    return [result._replace(prompt_logprobs=found) for result, found in zip(emitted, scores, strict=True)]


def _rows(rows: Sequence[Row], sampled: Sampled, counts: list[int]) -> Iterator[Emitted]:
    tokens = sampled.tokens.tolist()
    kept = counts if sampled.kept is None else sampled.kept.tolist()
    drafted = [0] * len(rows) if sampled.drafted is None else sampled.drafted.tolist()
    # Not strict: the arrays may end in padding rows.
    for row, start, count, taken, drafts in zip(
        rows, accumulate(counts, initial=0), counts, kept, drafted, strict=False
    ):
        logprobs = []
        if row.logprobs is not None:
            logprobs = [_logprobs(sampled.logprobs, index, row.logprobs) for index in range(start, start + taken)]
        yield Emitted(tokens[start : start + taken], logprobs, min(drafts, count - 1))


def _logprobs(found: Logprobs, index: int, alternatives: int) -> TokenLogprobs:
    own, *top = found.values[index, : 1 + alternatives].tolist()
    top_ids = found.top_ids[index, :alternatives].tolist()
    return TokenLogprobs(logprob=own, top_token_ids=top_ids, top_logprobs=top)
