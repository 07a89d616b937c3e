"""What the load generator needs of a server, whichever protocol it speaks."""

from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

from baton.bench.workload import Prompt

_MESSAGE_CHARACTERS = 300


class Failure(Exception):
    """Of one request. Failures are counted by `kind`. A request is `refused` if the server objects to its content."""

    def __init__(self, kind: str, message: str, refused: bool = False) -> None:
        self.kind, self.message, self.refused = kind, printable(message)[:_MESSAGE_CHARACTERS], refused
        super().__init__(f"{self.message} ({kind})")


class Description(NamedTuple):
    model: str
    context: int | None


class Question(NamedTuple):
    prompt: Prompt
    output_tokens: int
    temperature: float = 0
    seed: int = 0
    cache_salt: str = ""


@dataclass
class Answer:
    """`times` and `counts` have an entry for each message that brought tokens."""

    times: list[float] = field(default_factory=list)  # By `time.perf_counter`.
    counts: list[int] = field(default_factory=list)
    token_ids: list[int] = field(default_factory=list)
    texts: list[str] = field(default_factory=list)
    prompt_tokens: int | None = None
    cached_tokens: int | None = None
    counts_estimated: bool = False


class Server(Protocol):
    """Methods raise Failure."""

    protocol: str
    address: str
    plain: bool  # It takes none of vLLM's additions to OpenAI's protocol.

    async def describe(self) -> Description: ...

    async def try_out(self, question: Question) -> Answer:
        """As `ask`, but it may take several requests to settle how this server is to be asked."""

    async def ask(self, question: Question) -> Answer: ...

    async def aclose(self) -> None: ...


def printable(text: str) -> str:
    """A server's words on one line, with nothing that a terminal would obey."""
    return " ".join("".join(letter if letter.isprintable() else " " for letter in text).split())
