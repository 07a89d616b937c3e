"""Checks a request's sampling settings and fills in their defaults. docs/api.md lists these limits."""

import secrets
from collections.abc import Iterable

from baton.errors import invalid
from baton.gateway.limits import ContextExceededError, check_count
from baton_protos.v1.inference_pb2 import Sampling
from baton_protos.v1.snapshot_pb2 import Sampler
from baton_workers.models.batch import MAX_TOP_LOGPROBS

MAX_STOP_STRINGS = 64
MAX_STOP_CHARACTERS = 1024
MAX_STOP_TOKENS = 1024
MAX_BIASED_TOKENS = 16_384
MAX_BIAS = 100

_INT32_MAX = 2**31 - 1
_RANGES = {
    "max_tokens": (1, _INT32_MAX),
    "min_tokens": (0, _INT32_MAX),
    "temperature": (0, 100),
    "top_p": (1e-30, 1),
    "top_k": (0, _INT32_MAX),
    "min_p": (0, 1),
    "repetition_penalty": (0.01, 100),
    "presence_penalty": (-2, 2),
    "frequency_penalty": (-2, 2),
    "logprobs": (0, MAX_TOP_LOGPROBS),
    "prompt_logprobs": (0, MAX_TOP_LOGPROBS),
}
_GREEDY_BELOW = 1e-5  # Dividing by less would overflow, and changes no token.


def check_ranges(sampling: Sampling, prefix: str = "sampling.") -> None:
    for field, value in sampling.ListFields():
        least, most = _RANGES.get(field.name, (None, None))
        if field.name == "max_tokens" and sampling.HasField("prompt_logprobs"):
            least = 0
        if least is not None and most is not None and not least <= value <= most:  # NaN fails too.
            bounds = f"at least {least}" if most == _INT32_MAX else f"from {least} to {most}"
            raise invalid(f"{prefix}{field.name} must be {bounds}, not {value}")


def check_ids(field: str, ids: Iterable[int], vocab_size: int) -> None:
    for id in ids:
        if not 0 <= id < vocab_size:
            raise invalid(f"{field} holds {id}, which is outside the vocabulary (0 to {vocab_size - 1})")


def check_sampling(sampling: Sampling, vocab_size: int) -> None:
    """All that can be checked before the prompt's length is known."""
    check_ranges(sampling)
    check_count("sampling.stop", sampling.stop, MAX_STOP_STRINGS)
    if not all(0 < len(stop) <= MAX_STOP_CHARACTERS for stop in sampling.stop):
        raise invalid(f"each of sampling.stop must have 1 to {MAX_STOP_CHARACTERS} characters")
    check_count("sampling.stop_token_ids", sampling.stop_token_ids, MAX_STOP_TOKENS)
    check_ids("sampling.stop_token_ids", sampling.stop_token_ids, vocab_size)
    check_count("sampling.logit_bias", sampling.logit_bias, MAX_BIASED_TOKENS)
    check_ids("sampling.logit_bias", sampling.logit_bias, vocab_size)
    for bias in sampling.logit_bias.values():
        if not abs(bias) <= MAX_BIAS:
            raise invalid(f"each of sampling.logit_bias must be from {-MAX_BIAS} to {MAX_BIAS}, not {bias}")
    for field, alternatives in (("logprobs", sampling.logprobs), ("prompt_logprobs", sampling.prompt_logprobs)):
        if alternatives > vocab_size:
            raise invalid(f"sampling.{field} must be at most {vocab_size}, the size of the vocabulary")


def resolve(
    asked: Sampling, defaults: Sampling, model_stops: frozenset[int], prompt_length: int, context: int
) -> Sampler:
    room = context - prompt_length
    # Even an unseeded request gets a seed, so that every worker that serves it draws the same noise.
    sampling = Sampling(max_tokens=room, seed=secrets.randbits(63))
    sampling.MergeFrom(defaults)
    sampling.MergeFrom(asked)
    if sampling.max_tokens > room:
        raise ContextExceededError(
            f"sampling.max_tokens is {sampling.max_tokens}, but a prompt of {prompt_length} tokens leaves {room} "
            f"of the context's {context}"
        )
    if sampling.min_tokens > sampling.max_tokens:
        raise invalid(
            f"sampling.min_tokens must be at most max_tokens ({sampling.max_tokens}), not {sampling.min_tokens}"
        )
    return Sampler(
        max_tokens=sampling.max_tokens or 1,  # A prompt's scores come with a token, which the gateway then drops.
        min_tokens=sampling.min_tokens,
        temperature=sampling.temperature if sampling.temperature >= _GREEDY_BELOW else 0,
        top_p=sampling.top_p,
        top_k=sampling.top_k,
        min_p=sampling.min_p,
        seed=sampling.seed,
        repetition_penalty=sampling.repetition_penalty,
        presence_penalty=sampling.presence_penalty,
        frequency_penalty=sampling.frequency_penalty,
        logit_bias=sampling.logit_bias,
        stop_token_ids=sorted({*sampling.stop_token_ids, *(() if sampling.ignore_eos else model_stops)}),
        logprobs=sampling.logprobs if sampling.HasField("logprobs") else None,
        prompt_logprobs=sampling.prompt_logprobs if sampling.HasField("prompt_logprobs") else None,
    )


def for_answer(sampler: Sampler, repeat: int) -> Sampler:
    """Each further answer to a prompt takes the next seed."""
    if not repeat:
        return sampler
    other = Sampler()
    other.CopyFrom(sampler)
    other.seed = (sampler.seed + repeat + 2**63) % 2**64 - 2**63
    return other
