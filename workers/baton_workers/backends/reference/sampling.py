"""Sampling for one row. The noise is a function of (seed, position, token id), the same on every back end.

The token with the largest score plus Gumbel noise is a draw from the softmax of the scores. Since nothing else is
random, no batch, draft, hand-off or preemption can change a seeded answer.
"""

import math

import torch
from torch import Tensor

from baton_workers.models.batch import COUNT_SHIFT, IN_PROMPT, MASK_BITS, STOPS, Table

_WORD = 0xFFFFFFFF


def sample(logits: Tensor, table: Table, slot: int, position: int) -> int:
    scores = logits.float()
    if table.adjusted[slot]:
        scores = _adjust(scores, table, slot, position)
    if table.masked[slot]:
        words = table.masks[slot, position - int(table.known[slot])]
        allowed = (words[:, None] >> torch.arange(MASK_BITS, device=words.device)) & 1
        scores = scores.masked_fill(allowed.flatten()[: len(scores)] == 0, -math.inf)
    if not scores.max().isfinite():
        return -1
    if temperature := float(table.temperature[slot]):
        scores = scores / temperature
        floor = _floor(scores, int(table.top_k[slot]), float(table.top_p[slot]), float(table.min_p[slot]))
        (ids,) = torch.nonzero(scores >= floor, as_tuple=True)
        return int(ids[(scores[ids] + gumbel_noise(int(table.seed[slot]), position, ids)).argmax()])
    return int(scores.argmax())


def gumbel_noise(seed: int, position: int, ids: Tensor) -> Tensor:
    first = _mix(_mix(torch.tensor(position)) ^ (seed & _WORD))
    second = _mix(first ^ ((seed >> 32) & _WORD))
    bits = _mix((_mix(ids ^ int(first)) + int(second)) & _WORD)
    # The noise is largest where `uniform` is near 0, which is where a float is finest.
    uniform = (((bits >> 1).float() + 0.5) * 2.0**-31).clamp(max=1 - 2.0**-24)
    return -torch.log(-torch.log1p(-uniform))


def _mix(x: Tensor) -> Tensor:
    """MurmurHash3's 32-bit finaliser."""
    x = ((x ^ (x >> 16)) * 0x85EBCA6B) & _WORD
    x = ((x ^ (x >> 13)) * 0xC2B2AE35) & _WORD
    return x ^ (x >> 16)


def _adjust(scores: Tensor, table: Table, slot: int, position: int) -> Tensor:
    marks = table.marks[slot]
    drafts_before = table.tokens[slot, int(table.known[slot]) : position]
    generated = (marks >> COUNT_SHIFT) + torch.bincount(drafts_before, minlength=len(marks))
    scores = scores + table.bias[slot]
    penalty = table.repetition_penalty[slot]
    repeated = (generated > 0) | (marks & IN_PROMPT).bool()
    scores = torch.where(repeated, torch.where(scores > 0, scores / penalty, scores * penalty), scores)
    scores = scores - table.frequency_penalty[slot] * generated - table.presence_penalty[slot] * (generated > 0)
    return scores.masked_fill((marks & STOPS).bool() & (position < table.min_length[slot]), -math.inf)


def _floor(scores: Tensor, top_k: int, top_p: float, min_p: float) -> float:
    """The lowest score that survives top-k, then top-p, then min-p. Tokens that tie with it survive too."""
    floor = -math.inf
    if 0 < top_k < len(scores):
        floor = float(scores.topk(top_k).values[-1])
    if top_p < 1:
        ranked = scores[scores >= floor].sort(descending=True).values
        mass = ranked.double().softmax(0).cumsum(0)
        floor = float(ranked[min(int((mass < top_p).sum()), len(ranked) - 1)])
    return max(floor, float(scores.max()) + math.log(min_p)) if min_p else floor
