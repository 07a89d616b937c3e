"""Which workers serve a request. Pure functions of the workers' loads."""

from collections.abc import Iterable
from dataclasses import dataclass
from enum import StrEnum

# Of prompts waiting at the best prefill worker. Beyond this, a decode worker with nothing else to do is quicker.
_BACKED_UP_TOKENS = 8192


class Role(StrEnum):
    PREFILL = "prefill"
    DECODE = "decode"
    COLOCATED = "colocated"


class Disaggregate(StrEnum):
    AUTO = "auto"
    ALWAYS = "always"


@dataclass
class Load:
    """A worker, and what this router has sent to it."""

    id: str
    role: Role
    ready: bool = False
    slots: int = 0
    requests: int = 0  # That it decodes, or will decode once they are prefilled.
    unread_tokens: int = 0  # Of prompts that it has yet to prefill.


def choose_decoder(loads: Iterable[Load]) -> Load | None:
    """The one with the largest share of its slots free. None if all are full."""
    free = [load for load in loads if load.ready and load.role is not Role.PREFILL and load.requests < load.slots]
    return min(free, key=lambda load: (load.requests / load.slots, load.unread_tokens), default=None)


def choose_prefiller(loads: Iterable[Load], decoder: Load, mode: Disaggregate) -> Load | None:
    """The one with the least to read. None if `decoder`, which already counts this request, should read the prompt."""
    prefillers = [load for load in loads if load.ready and load.role is Role.PREFILL]
    best = min(prefillers, key=lambda load: load.unread_tokens, default=None)
    if best is None or mode is Disaggregate.ALWAYS:
        return best
    if decoder.role is Role.COLOCATED:
        return None
    return None if best.unread_tokens > _BACKED_UP_TOKENS and decoder.requests == 1 else best
