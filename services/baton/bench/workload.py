"""What is sent, and when. It depends on the settings and the seed alone, so two servers can be given the same load."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from enum import StrEnum
from itertools import accumulate, count
from random import Random
from typing import Literal, NamedTuple

from baton_workers.errors import SetupError

Prompt = list[int] | list[dict[str, str]]
Length = Literal["prompt_tokens", "output_tokens"]

# OpenAI's protocol does not tell the vocabulary's size. Every model has these ids, and few use them as control tokens.
_TOKEN_IDS = range(16, 256)
# Common, and all of one length, so that each costs about the same number of tokens whatever the tokenizer.
_WORDS = (  # noqa: SIM905
    "time year work life hand part case week room area book word side kind head city name team idea body "
    "back face door game line hour home fact road tree song fire rain wind ship farm bird fish gold milk "
    "make take give find tell keep hold turn show hear play move read open walk grow send fall pull rest "
    "good long high last next real full free dark cold warm deep fast slow soft wide late near blue kept"
).split()


class Form(StrEnum):
    AUTO = "auto"
    TOKENS = "tokens"
    CHAT = "chat"


@dataclass(frozen=True)
class Workload:
    """One of `rate` and `concurrency` is set. Lengths are means."""

    requests: int
    rate: float | None = None  # Requests a second.
    concurrency: int | None = None
    prompts: Form = Form.AUTO
    prompt_tokens: int = 128  # New in each turn.
    output_tokens: int = 32
    spread: float = 0
    prefix_tokens: int = 0
    prefixes: int = 1
    turns: int = 1
    think_seconds: float = 0
    temperature: float = 0
    seed: int = 0

    def bounds(self, mean: int) -> tuple[int, int]:
        reach = min(math.floor(mean * self.spread), mean - 1)
        return mean - reach, mean + reach

    @property
    def longest(self) -> int:
        """The most tokens that a conversation can come to."""
        turn = self.bounds(self.prompt_tokens)[1] + self.bounds(self.output_tokens)[1]
        return self.prefix_tokens + self.turns * turn


class Wording(NamedTuple):
    """What text costs on the server."""

    tokens_per_word: float = 1
    template_tokens: int = 0


class Turn(NamedTuple):
    seed: str
    prompt_tokens: int
    output_tokens: int


class Conversation(NamedTuple):
    number: int
    prefix_seed: str
    turns: list[Turn]


def fitted(workload: Workload, context: int | None, wording: Wording, free: Sequence[Length]) -> Workload:
    """Shortens the `free` lengths, which the user left unsaid, until the longest conversation fits."""
    if not context:
        return workload
    room = context - wording.template_tokens
    # A chat's length is only estimated: each turn has markup, and an answer's text may come back as more tokens.
    aim = room // 2 if workload.prompts is Form.CHAT else room
    while workload.longest > aim and (long := [name for name in free if getattr(workload, name) > 2]):
        workload = replace(workload, **{name: getattr(workload, name) // 2 for name in long})
    if workload.longest > room:
        raise SetupError(
            f"a conversation can reach {workload.longest + wording.template_tokens} tokens, but the server's context "
            f"holds {context}; lower --prompt-tokens, --output-tokens, --prefix-tokens or --turns"
        )
    return workload


def conversations(workload: Workload) -> Iterator[Conversation]:
    """The last has fewer turns if they do not divide the requests."""
    random = Random(f"{workload.seed}/shapes")
    lengths = workload.bounds(workload.prompt_tokens), workload.bounds(workload.output_tokens)
    for number, first in enumerate(range(0, workload.requests, workload.turns)):
        turns = [
            Turn(f"{workload.seed}/request/{request}", *(random.randint(*bounds) for bounds in lengths))
            for request in range(first, min(first + workload.turns, workload.requests))
        ]
        yield Conversation(number, f"{workload.seed}/prefix/{random.randrange(workload.prefixes)}", turns)


def arrivals(rate: float, seed: int) -> Iterator[float]:
    """The seconds at which a Poisson process has its events, counted from the first."""
    random = Random(f"{seed}/arrivals")
    return accumulate((random.expovariate(rate) for _ in count()), initial=0.0)


def random_tokens(seed: str, length: int) -> list[int]:
    return Random(seed).choices(_TOKEN_IDS, k=length)


def random_text(seed: str, words: int) -> str:
    return " ".join(Random(seed).choices(_WORDS, k=words))


class History:
    """A conversation so far, with the server's own answers in it, as a real client would send it back."""

    def __init__(self, workload: Workload, wording: Wording, prefix_seed: str) -> None:
        self._is_chat, self._wording = workload.prompts is Form.CHAT, wording
        self._tokens: list[int] = []
        self._messages: list[dict[str, str]] = []
        if workload.prefix_tokens:
            self._add("system", prefix_seed, workload.prefix_tokens)

    def ask(self, turn: Turn) -> Prompt:
        self._add("user", turn.seed, turn.prompt_tokens)
        return self._messages[:] if self._is_chat else self._tokens[:]

    def hear(self, token_ids: Sequence[int], text: str) -> None:
        if self._is_chat:
            self._messages.append({"role": "assistant", "content": text})
        else:
            self._tokens += token_ids

    def _add(self, role: str, seed: str, tokens: int) -> None:
        if self._is_chat:
            words = max(round(tokens / self._wording.tokens_per_word), 1)
            self._messages.append({"role": role, "content": random_text(seed, words)})
        else:
            self._tokens += random_tokens(seed, tokens)
