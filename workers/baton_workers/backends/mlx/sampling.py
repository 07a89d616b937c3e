"""Sampling for a whole batch, with the filters and the noise of `reference.sampling`."""

import math
from functools import partial
from typing import NamedTuple

import mlx.core as mx

from baton_workers.engine.admissions import is_adjusted
from baton_workers.engine.plan import Admission
from baton_workers.models.batch import COUNT_SHIFT, IN_PROMPT, MASK_BITS, MAX_DRAFTS, MAX_TOP_LOGPROBS, STOPS, Table
from baton_workers.models.ops import Logprobs


class Needs(NamedTuple):
    """The stages of sampling that some row of a batch uses. The host knows them, so the others are never built."""

    adjustment: bool = False
    noise: bool = False
    ranking: bool = False
    logprobs: bool = False
    masks: bool = False  # For one step, in which every row has a mask for each of its tokens.

    @classmethod
    def of(cls, admission: Admission) -> "Needs":
        sampler = admission.sampler
        noise = sampler.temperature > 0
        ranking = noise and (sampler.top_k > 0 or sampler.top_p < 1)
        return cls(is_adjusted(admission), noise, ranking, sampler.HasField("logprobs"))


def sample(logits: mx.array, table: Table, slots: mx.array, positions: mx.array, needs: Needs) -> mx.array:
    scores = logits.astype(mx.float32)
    if needs.adjustment:
        scores = mx.where(table.adjusted[slots, None], _adjust(scores, table, slots, positions), scores)
    if needs.masks:
        words = table.masks[slots, positions - table.known[slots]]
        allowed = (words[..., None] >> mx.arange(MASK_BITS)) & 1
        scores = mx.where(allowed.flatten(1)[:, : scores.shape[-1]], scores, -math.inf)
    usable = mx.abs(scores.max(axis=-1)) < math.inf
    if needs.noise:
        temperature = table.temperature[slots, None]
        scaled = scores / temperature
        floor = scaled.max(axis=-1, keepdims=True) + mx.log(table.min_p[slots, None])
        if needs.ranking:
            floor = mx.maximum(floor, _ranked_floor(scaled, table.top_k[slots, None], table.top_p[slots, None]))
        noisy = scaled + gumbel_noise(table.seed[slots], positions, scores.shape[-1])
        scores = mx.where(temperature > 0, mx.where(scaled >= floor, noisy, -math.inf), scores)
    return mx.where(usable, mx.argmax(scores, axis=-1).astype(mx.int32), -1)


def logprobs(logits: mx.array, sampled: mx.array) -> Logprobs:
    scores = logits.astype(mx.float32)
    count = min(MAX_TOP_LOGPROBS, scores.shape[-1])
    top_ids = mx.argpartition(-scores, count - 1, axis=-1)[:, :count].astype(mx.int32)
    order = mx.argsort(-mx.take_along_axis(scores, top_ids, axis=-1), axis=-1)
    top_ids = mx.take_along_axis(top_ids, order, axis=-1)
    ids = mx.concatenate([mx.maximum(sampled, 0)[:, None], top_ids], axis=-1)
    return Logprobs(mx.take_along_axis(scores, ids, axis=-1) - mx.logsumexp(scores, axis=-1, keepdims=True), top_ids)


def gumbel_noise(seeds: mx.array, positions: mx.array, vocab_size: int) -> mx.array:
    """[row, vocab], from seeds as uint32 [row, 2], low word first."""
    first = _mix(_mix(positions.astype(mx.uint32)[:, None]) ^ seeds[:, :1])
    second = _mix(first ^ seeds[:, 1:])
    bits = _mix(_mix(mx.arange(vocab_size, dtype=mx.uint32) ^ first) + second)
    # Not compiled: a compiled kernel's float constants pass through decimal text, and these need every bit.
    uniform = mx.minimum(((bits >> 1).astype(mx.float32) + 0.5) * 2.0**-31, 1 - 2.0**-24)
    return -mx.log(-mx.log1p(-uniform))


@partial(mx.compile, shapeless=True)
def _mix(x: mx.array) -> mx.array:
    """MurmurHash3's 32-bit finaliser."""
    x = (x ^ (x >> 16)) * mx.array(0x85EBCA6B, mx.uint32)
    x = (x ^ (x >> 13)) * mx.array(0xC2B2AE35, mx.uint32)
    return x ^ (x >> 16)


def _adjust(scores: mx.array, table: Table, slots: mx.array, positions: mx.array) -> mx.array:
    marks = table.marks[slots]
    places = table.known[slots, None] + mx.arange(MAX_DRAFTS)
    drafts = table.tokens[slots[:, None], mx.minimum(places, table.tokens.shape[1] - 1)]
    came_before = (places < positions[:, None]).astype(mx.int32)
    generated = (marks >> COUNT_SHIFT).at[mx.arange(len(slots))[:, None], drafts].add(came_before)

    scores = scores + table.bias[slots]
    penalty = table.repetition_penalty[slots, None]
    repeated = (generated > 0) | ((marks & IN_PROMPT) > 0)
    scores = mx.where(repeated, mx.where(scores > 0, scores / penalty, scores * penalty), scores)
    scores = scores - table.frequency_penalty[slots, None] * generated
    scores = scores - table.presence_penalty[slots, None] * (generated > 0)
    too_early = (positions < table.min_length[slots])[:, None]
    return mx.where(((marks & STOPS) > 0) & too_early, -math.inf, scores)


def _ranked_floor(scores: mx.array, top_k: mx.array, top_p: mx.array) -> mx.array:
    """The lowest score that survives top-k, then top-p."""
    size = scores.shape[-1]
    rising = mx.sort(scores, axis=-1)
    floor = mx.take_along_axis(rising, mx.where(top_k > 0, mx.maximum(size - top_k, 0), 0), axis=-1)
    # Metal has no float64. Summed from the least likely token up, float32 loses none of the long tail.
    tail = mx.cumsum(mx.where(rising >= floor, mx.exp(rising - rising[:, -1:]), 0), axis=-1)
    dropped = (tail <= (1 - top_p) * tail[:, -1:]).sum(axis=-1, keepdims=True)
    return mx.where(top_p < 1, mx.take_along_axis(rising, mx.minimum(dropped, size - 1), axis=-1), floor)
