"""The contract between the scheduler, which holds only integers, and a back end's runner, which holds the arrays."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np

from baton_protos.v1.inference_pb2 import TokenLogprobs
from baton_protos.v1.snapshot_pb2 import Sampler
from baton_store.snapshot.schema import Schema, StateSpec
from baton_workers.config import Speculation
from baton_workers.engine.capacity import Capacity


class Admission(NamedTuple):
    """A request takes up its slot. With nothing consumed, the slot's state is cleared."""

    slot: int
    tokens: Sequence[int]
    prompt_length: int
    consumed: int
    drafts: Sequence[int]
    sampler: Sampler


class PageGrant(NamedTuple):
    slot: int
    place: int  # In the request's list of pages.
    page: int


class Row(NamedTuple):
    slot: int
    tokens: int  # To feed: a chunk of the prompt, or the pending token and its drafts.
    samples: bool = True  # False for a chunk that does not end the prompt.
    logprobs: int | None = None


@dataclass(frozen=True)
class Plan:
    admissions: Sequence[Admission] = ()
    grants: Sequence[PageGrant] = ()
    redrafts: Sequence[int] = ()  # Slots that arrived with fewer drafts than this step verifies.
    decodes: Sequence[Row] = ()
    prefills: Sequence[Row] = ()
    drafts: int = 0  # The most that a row verifies, and how many every row that samples gets for the next step.


class Emitted(NamedTuple):
    tokens: list[int]  # The accepted drafts, then one more. -1 where nothing could be sampled.
    logprobs: Sequence[TokenLogprobs] = ()
    drafted: int = 0


class Outcome(NamedTuple):
    rows: list[Emitted]  # For the plan's decodes, then its prefills.
    decode_seconds: float = 0


class Place(NamedTuple):
    """Where a request's state lies."""

    slot: int
    pages: Sequence[int]


class Runner(Protocol):
    capacity: Capacity
    schema: Schema
    fingerprint: bytes
    vocab_size: int
    speculation: Speculation
    mixed_weights: bool  # Whether it takes snapshots with other fingerprints.
    has_kernels: bool  # Whether it runs kernels of its own, rather than plain operators alone.
    asynchronous: bool  # Whether `submit` returns while the device is still at work.

    def submit(self, plan: Plan) -> Callable[[], Outcome]:
        """Queues a step behind the earlier ones. Calling the result waits for it."""

    # Any thread may call the rest, for a place that no unfinished step uses. Rows are in the wire layout.

    def read(self, spec: StateSpec, place: Place, span: range) -> np.ndarray: ...

    def write(self, spec: StateSpec, place: Place, span: range, rows: np.ndarray) -> None: ...

    def read_drafts(self, slot: int) -> list[int]: ...
