"""What a gateway asks of the router, and how it can watch the way that a request takes."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal

from baton_protos.v1.snapshot_pb2 import Sampler
from baton_protos.v1.worker_pb2 import Progress


@dataclass(frozen=True)
class Order:
    id: str  # Made by the gateway, unique, and safe to log. Every log line about the request has it.
    prompt: Sequence[int]
    sampler: Sampler
    # Lengths of the prompt's prefixes that later prompts are likely to share. If there are none, the whole prompt's.
    boundaries: Sequence[int] = ()
    cache_salt: str = ""
    traceparent: str = ""  # The caller's W3C trace context.


Stage = Literal["queue", "prefill", "hand-off", "decode"]


class Trace:
    """Told of each turn in one request's way, on the event loop. This one does nothing with that."""

    def enter(self, stage: Stage, worker: str = "") -> None:
        """The stage before has ended. A request may pass through a stage several times, or not at all."""

    def advance(self, progress: Progress) -> None:
        """Tokens are on their way to the client."""

    def hand_off(self, size_bytes: int, seconds: float) -> None:
        """A worker has taken the request's state from the store. The time counts from the last token before."""

    def fail_over(self, worker: str) -> None:
        """The request has lost this worker."""

    def end(self, status: str) -> None:
        """With the name of a gRPC status. CANCELLED also stands for a stop string, which the router does not see."""


Tracer = Callable[[Order], Trace]
