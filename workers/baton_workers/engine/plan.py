"""The contract between the scheduler, which holds only integers, and a back end's runner, which holds the arrays."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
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


class Copy(NamedTuple):
    source: int
    target: int


class Row(NamedTuple):
    slot: int
    tokens: int  # To feed: a chunk of the prompt, or the pending token and its drafts.
    samples: bool = True  # False for a chunk that does not end the prompt.
    logprobs: int | None = None
    # uint32 [sampled token, ⌈vocab / 32⌉]: bit t % 32 of word t // 32 allows token t. One for a chunk that samples,
    # and one for each token of a decoded row. No other step that samples for this slot is unfinished.
    masks: np.ndarray | None = None
    # For a chunk: score the known token that follows each of its own, with this many alternatives.
    prompt_logprobs: int | None = None


@dataclass(frozen=True)
class Plan:
    admissions: Sequence[Admission] = ()
    grants: Sequence[PageGrant] = ()
    redrafts: Sequence[int] = ()  # Slots that arrived with fewer drafts than this step verifies.
    decodes: Sequence[Row] = ()
    prefills: Sequence[Row] = ()
    drafts: int = 0  # The most that a row verifies, and how many every row that samples gets for the next step.

    # These take effect before the rest, one after another, on what earlier steps left.
    vacated: Sequence[int] = ()  # Slots, spare or not, that nothing will read before they are filled again.
    slot_copies: Sequence[Copy] = ()  # Of slot state alone, from a request's slot to a spare one or back.
    page_copies: Sequence[Copy] = ()


class Emitted(NamedTuple):
    tokens: list[int]  # The accepted drafts, then one more. -1 where nothing could be sampled.
    logprobs: Sequence[TokenLogprobs] = ()
    drafted: int = 0
    next_drafts: Sequence[int] = ()  # For a row with masks: the drafts that its next step may verify.
    prompt_logprobs: Sequence[TokenLogprobs] = ()  # One for each token of the chunk that a known token follows.


class Outcome(NamedTuple):
    rows: list[Emitted]  # For the plan's decodes, then its prefills.
    decode_seconds: float = 0


class Place(NamedTuple):
    """Where a request's state lies."""

    slot: int
    pages: Sequence[int]


class Runner(Protocol):
    device_name: str
    capacity: Capacity
    schema: Schema
    fingerprint: bytes
    vocab_size: int
    speculation: Speculation
    mixed_weights: bool  # Whether it takes snapshots with other fingerprints.
    has_kernels: bool  # Whether it runs kernels of its own, rather than plain operators alone.
    # Whether several requests can read one page. If not, pages are only a budget: a slot copy takes the whole state
    # with it, no plan copies a page, and a running request's state cannot be read.
    shares_pages: bool
    folder: Path  # Of the checkpoint.
    asynchronous: bool  # Whether `submit` returns while the device is still at work.

    def submit(self, plan: Plan) -> Callable[[], Outcome]:
        """Queues a step behind the earlier ones. Calling the result waits for it."""

    # Any thread may call the rest, for rows that no unfinished step writes. Rows are in the wire layout.

    def read(self, spec: StateSpec, place: Place, span: range) -> np.ndarray: ...

    def write(self, spec: StateSpec, place: Place, span: range, rows: np.ndarray) -> None: ...

    def read_drafts(self, slot: int) -> list[int]: ...
