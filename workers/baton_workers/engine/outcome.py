"""Turns a step's arrays, once they are on the host, into each row's tokens."""

from collections.abc import Iterator, Sequence
from itertools import accumulate

from baton_protos.v1.inference_pb2 import TokenLogprobs
from baton_workers.engine.plan import Emitted, Plan, Row
from baton_workers.engine.step import Sampled


def emitted_rows(plan: Plan, decoded: Sampled | None, prefilled: Sampled | None) -> list[Emitted]:
    rows: list[Emitted] = []
    if decoded:
        rows += _rows(plan.decodes, decoded, [row.tokens for row in plan.decodes])
    if prefilled:
        rows += _rows(plan.prefills, prefilled, [1] * len(plan.prefills))
    return rows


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
            logprobs = [_logprobs(sampled, index, row.logprobs) for index in range(start, start + taken)]
        yield Emitted(tokens[start : start + taken], logprobs, min(drafts, count - 1))


def _logprobs(sampled: Sampled, index: int, alternatives: int) -> TokenLogprobs:
    own, *top = sampled.logprobs.values[index, : 1 + alternatives].tolist()
    top_ids = sampled.logprobs.top_ids[index, :alternatives].tolist()
    return TokenLogprobs(logprob=own, top_token_ids=top_ids, top_logprobs=top)
