"""Sampling and log-probabilities for a batch of rows, as `backends/reference/sampling.py` defines them.

`Table.seed` is uint32 [slot, 2] here, the low word first, and the rows of `marks`, `bias` and `masks` are folded.
Nothing sorts: filters find their thresholds by bisection.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from baton_workers.backends.tpu.physical import unfold
from baton_workers.models.batch import COUNT_SHIFT, IN_PROMPT, MASK_BITS, MAX_DRAFTS, MAX_TOP_LOGPROBS, STOPS, Table
from baton_workers.models.ops import Logprobs

_SIGN = np.uint32(1 << 31)


@jax.jit
def sample(logits: Array, table: Table, slots: Array, positions: Array) -> Array:
    scores = logits.astype(jnp.float32)
    scores = jnp.where(table.adjusted[slots, None] != 0, _adjust(scores, table, slots, positions), scores)
    scores = _mask(scores, table, slots, positions)
    temperature, seeds = table.temperature[slots, None], table.seed[slots]
    filters = table.top_k[slots, None], table.top_p[slots, None], table.min_p[slots, None]

    def draw() -> Array:
        scaled = scores / jnp.where(temperature > 0, temperature, 1)
        noise = gumbel_noise(seeds, positions, scores.shape[1])
        noisy = jnp.where(scaled >= _floor(scaled, *filters), scaled + noise, -jnp.inf)
        return jnp.where(temperature > 0, noisy, scores).argmax(1)

    tokens = lax.cond((temperature > 0).any(), draw, lambda: scores.argmax(1))
    # Not every device's maximum passes a NaN on.
    return jnp.where(jnp.isfinite(jnp.where(jnp.isnan(scores), jnp.inf, scores).max(1)), tokens, -1)


@jax.jit
def logprobs(logits: Array, table: Table, slots: Array, sampled: Array) -> Logprobs:
    rows, vocab = logits.shape
    wanted = table.logprobs[slots].max()
    empty = Logprobs(jnp.zeros((rows, 1 + MAX_TOP_LOGPROBS)), jnp.zeros((rows, MAX_TOP_LOGPROBS), jnp.int32))

    def compute() -> Logprobs:
        scores = jax.nn.log_softmax(logits.astype(jnp.float32))

        def take_best(rank: Array, carried: tuple[Array, Logprobs]) -> tuple[Array, Logprobs]:
            left, (values, top_ids) = carried
            best = left.argmax(1)
            found = Logprobs(values.at[:, 1 + rank].set(left.max(1)), top_ids.at[:, rank].set(best))
            return jnp.where(jnp.arange(vocab) == best[:, None], -jnp.inf, left), found

        own = empty._replace(values=empty.values.at[:, 0].set(scores[jnp.arange(rows), sampled]))
        return lax.fori_loop(0, wanted, take_best, (scores, own))[1]

    return lax.cond(wanted >= 0, compute, lambda: empty)


def gumbel_noise(seeds: Array, positions: Array, vocab: int) -> Array:
    """[row, vocab]"""
    first = _mix(_mix(positions.astype(jnp.uint32)) ^ seeds[:, 0])
    second = _mix(first ^ seeds[:, 1])
    bits = _mix(_mix(jnp.arange(vocab, dtype=jnp.uint32) ^ first[:, None]) + second[:, None])
    uniform = jnp.minimum(((bits >> 1).astype(jnp.int32).astype(jnp.float32) + 0.5) * 2.0**-31, 1 - 2.0**-24)
    return -jnp.log(-jnp.log1p(-uniform))


def _mix(x: Array) -> Array:
    """MurmurHash3's 32-bit finaliser."""
    x = (x ^ (x >> 16)) * np.uint32(0x85EBCA6B)
    x = (x ^ (x >> 13)) * np.uint32(0xC2B2AE35)
    return x ^ (x >> 16)


def _adjust(scores: Array, table: Table, slots: Array, positions: Array) -> Array:
    marks, bias = (unfold(field[slots], scores.shape[1]) for field in (table.marks, table.bias))
    at = table.known[slots, None] + jnp.arange(MAX_DRAFTS)
    drafts_before = jnp.where(at < positions[:, None], table.tokens[slots[:, None], at], -1)
    generated = marks >> COUNT_SHIFT
    for index in range(MAX_DRAFTS):
        generated += jnp.arange(scores.shape[1]) == drafts_before[:, index, None]
    scores += bias
    penalty = table.repetition_penalty[slots, None]
    repeated = (generated > 0) | (marks & IN_PROMPT != 0)
    scores = jnp.where(repeated, jnp.where(scores > 0, scores / penalty, scores * penalty), scores)
    scores -= table.frequency_penalty[slots, None] * generated
    scores -= table.presence_penalty[slots, None] * (generated > 0)
    return jnp.where((marks & STOPS != 0) & (positions < table.min_length[slots])[:, None], -jnp.inf, scores)


def _mask(scores: Array, table: Table, slots: Array, positions: Array) -> Array:
    masked = table.masked[slots, None] != 0
    words = table.masks[slots, jnp.clip(positions - table.known[slots], 0, MAX_DRAFTS)]

    def apply() -> Array:
        allowed = unfold(words[..., None] >> jnp.arange(MASK_BITS) & 1, scores.shape[1])
        return jnp.where(masked & (allowed == 0), -jnp.inf, scores)

    return lax.cond(masked.any(), apply, lambda: scores)


def _floor(scores: Array, top_k: Array, top_p: Array, min_p: Array) -> Array:
    """[row, 1]: the lowest score that survives top-k, then top-p, then min-p."""

    def sum_from(floor: Array, amounts: Array | int) -> Array:
        return jnp.where(scores >= floor, amounts, 0).sum(1, keepdims=True)

    peak = scores.max(1, keepdims=True)
    floor = _highest(lambda floor: sum_from(floor, 1) >= top_k, (top_k > 0) & (top_k < scores.shape[1]))
    weights = jnp.exp(scores - peak)
    needed = jnp.maximum(top_p * sum_from(floor, weights), 0.5)  # The best token, which weighs 1, always survives.
    nucleus = _highest(lambda floor: sum_from(floor, weights) >= needed, (top_p > 0) & (top_p < 1))
    return jnp.maximum(jnp.maximum(floor, nucleus), peak + jnp.log(min_p))


def _highest(is_enough: Callable[[Array], Array], wanted: Array) -> Array:
    """For each wanted row, the highest float32 that is enough, found bit by bit; −∞ for the others."""

    def as_float(rank: Array) -> Array:
        value = lax.bitcast_convert_type(jnp.where(rank >= _SIGN, rank ^ _SIGN, ~rank), jnp.float32)
        return jnp.where(jnp.isnan(value) & (rank < _SIGN), -jnp.inf, value)

    def try_bit(bit: Array, rank: Array) -> Array:
        higher = rank | (_SIGN >> bit.astype(jnp.uint32))
        return jnp.where(wanted & is_enough(as_float(higher)), higher, rank)

    return as_float(lax.fori_loop(0, jnp.where(wanted.any(), 32, 0), try_bit, jnp.zeros(wanted.shape, jnp.uint32)))
