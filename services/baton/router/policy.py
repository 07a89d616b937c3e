"""Which workers serve a request: those predicted to finish it soonest. A pure function of loads and speeds."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from typing import NamedTuple

from baton_workers.engine.speeds import ASSUMED_BYTES_PER_SECOND, ASSUMED_TOKENS_PER_SECOND

_ASSUMED_STEPS_PER_SECOND = 50.0
_TYPICAL_ANSWER = 256  # Tokens. max_tokens is often only a ceiling.
_DOUBLING_BATCH = 16  # A decode step of this many rows is taken to last twice as long as an empty one.
_NOISE = 1.5  # Speeds within this factor of the best count as the best, or chance would outweigh the cache.
_TRANSFER_SECONDS = 0.005  # For the round trips, whatever the size.


class Role(StrEnum):
    PREFILL = "prefill"
    DECODE = "decode"
    COLOCATED = "colocated"


class Disaggregate(StrEnum):
    AUTO = "auto"
    ALWAYS = "always"


@dataclass
class Load:
    """A worker, and what all the gateways have sent to it. A speed is 0 until it has been measured."""

    id: str
    role: Role
    ready: bool = False
    slots: int = 0
    max_context: int = 0
    free_tokens: int = 0  # That its pages could still hold.
    requests: int = 0  # That it decodes, or will decode once they are prefilled.
    unread_tokens: int = 0  # Of prompts that it has yet to prefill.
    tokens_per_second: float = 0  # Of prefill.
    step_seconds: float = 0  # Of decoding,
    step_rows: float = 0  # at this batch size.
    bytes_per_second: float = 0  # To and from the store.
    snapshot_bytes: tuple[int, int] = (0, 0)  # Fixed, and for each token.

    def can_decode(self, demand: "Demand") -> bool:
        return self.ready and self.role is not Role.PREFILL and demand.length + demand.wanted <= self.max_context


@dataclass(frozen=True)
class Demand:
    length: int  # Tokens known.
    wanted: int  # The most that are still to be generated.
    mode: Disaggregate = Disaggregate.AUTO
    cached: Mapping[str, int] = field(default_factory=dict)  # The longest prefix on each worker, by its id.
    stored: int = 0  # The longest in the store.
    in_hand: bool = False  # A hand-off's snapshot is ready, so nothing is to be read.


class Choice(NamedTuple):
    decoder: Load
    prefiller: Load | None  # None if the decoder reads the tokens itself.
    from_store: bool  # Whether the one that reads them starts from the store's prefix, rather than from its own.
    unread: int  # Tokens that are left to it then.


Policy = Callable[[Sequence[Load], Demand], Choice | None]


class _Reading(NamedTuple):
    waiting: float  # Seconds: for earlier prompts, or for the store.
    working: float
    from_store: bool
    unread: int


def choose(loads: Sequence[Load], demand: Demand) -> Choice | None:
    """None if every worker that could decode it is full."""
    ready = [load for load in loads if load.ready and demand.length + demand.wanted <= load.max_context]
    prefill = _settled(ready, lambda load: load.tokens_per_second, ASSUMED_TOKENS_PER_SECOND)
    link = _settled(ready, lambda load: load.bytes_per_second, ASSUMED_BYTES_PER_SECOND)
    steps = _settled(ready, _empty_steps_per_second, _ASSUMED_STEPS_PER_SECOND)

    def move(load: Load, tokens: int) -> float:
        fixed, per_token = load.snapshot_bytes
        return _TRANSFER_SECONDS + (fixed + max(tokens, 0) * per_token) / link[load.id]

    def read(load: Load) -> _Reading:
        speed, cached = prefill[load.id], demand.cached.get(load.id, 0)
        backlog, fetching = load.unread_tokens / speed, move(load, demand.stored - cached)
        if fetching < (demand.stored - cached) / speed:
            return _Reading(
                backlog + fetching, (demand.length - demand.stored) / speed, True, demand.length - demand.stored
            )
        return _Reading(backlog, (demand.length - cached) / speed, False, demand.length - cached)

    def options(decoder: Load) -> Iterable[tuple[float, Choice]]:
        answer = min(demand.wanted, _TYPICAL_ANSWER)
        decoding = answer * (1 + (decoder.requests + 1) / _DOUBLING_BATCH) / steps[decoder.id]
        if demand.length + answer > decoder.free_tokens:
            decoding *= 2  # It waits for an answer that is under way to end.
        arriving = move(decoder, demand.length - demand.cached.get(decoder.id, 0))
        if demand.in_hand:
            yield arriving + decoding, Choice(decoder, None, False, 0)
            return
        if demand.mode is Disaggregate.AUTO or not prefillers:
            own = read(decoder)
            # Its reading holds up every stream that it has, and on a decode worker the next hand-off too.
            held_up = decoder.requests + (decoder.role is Role.DECODE)
            yield (
                own.waiting + own.working * (1 + held_up) + decoding,
                Choice(decoder, None, own.from_store, own.unread),
            )
        for prefiller, reading in prefillers:
            leaving = move(prefiller, reading.unread) - _TRANSFER_SECONDS
            seconds = reading.waiting + reading.working + max(leaving, arriving) + decoding
            yield seconds, Choice(decoder, prefiller, reading.from_store, reading.unread)

    prefillers = [(load, read(load)) for load in ready if load.role is Role.PREFILL]
    decoders = [load for load in ready if load.role is not Role.PREFILL and load.requests < load.slots]
    timed = (option for decoder in decoders for option in options(decoder))
    return min(timed, key=lambda option: option[0], default=(0, None))[1]


def _empty_steps_per_second(load: Load) -> float:
    return load.step_seconds and (1 + load.step_rows / _DOUBLING_BATCH) / load.step_seconds


def _settled(loads: Sequence[Load], speed: Callable[[Load], float], assumed: float) -> dict[str, float]:
    """A worker with no measurement counts as the best, so that it is tried."""
    measured = {load.id: speed(load) for load in loads}
    best = max(measured.values(), default=0) or assumed
    return {id: own if 0 < own * _NOISE < best else best for id, own in measured.items()}
