"""A job, as the engine tracks it."""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import Enum

import numpy as np

from baton_protos.v1.inference_pb2 import TokenLogprobs
from baton_protos.v1.snapshot_pb2 import Blob
from baton_protos.v1.worker_pb2 import Caching, Job, Progress
from baton_store.client import Prefix
from baton_workers.engine.cache import Checkpoint
from baton_workers.engine.grammar import Constraint, GrammarError
from baton_workers.engine.plan import Emitted, Place
from baton_workers.engine.prefixes import Chain

NEVER = 1 << 62


class Stage(Enum):
    PREPARING = "preparing"  # Its grammar is being compiled.
    WAITING = "waiting"  # For a slot and pages.
    IMPORTING = "importing"
    RUNNING = "running"
    PREEMPTED = "preempted"  # It waits again once its steps have finished.
    LEAVING = "leaving"  # It is exported once its steps have finished.
    EXPORTING = "exporting"
    ENDED = "ended"


@dataclass(eq=False)
class Trail:
    """The checkpoints that a request leaves. Lengths count consumed tokens."""

    job_id: str
    settings: Caching
    chain: Chain
    stored: int  # The longest snapshot that the store should have.
    marks: deque[Prefix] = field(default_factory=deque)  # Where reading will pause for one.
    unpublished: list[Checkpoint] = field(default_factory=list)  # Taken there, and waiting for its export to end.
    last_mark: int = 0  # Its latest lasting checkpoint here, or the one that it started from.
    newest: Checkpoint | None = None  # Of its answer. Each replaces the one before.
    moved: int = 0  # The pages below this have been through the store, which should still have them.
    entry: str = ""  # The key of its answer's snapshot in the store.


@dataclass
class Arrival:
    """A snapshot that a request is to start from."""

    key: str
    tokens: int
    held: bool
    feed: list[Blob] = field(default_factory=list)  # Pages that are ready to be fetched.
    shared: int = 0  # Tokens whose pages the worker already had.
    fetched: dict[tuple[str, int], tuple[bytes, int]] = field(default_factory=dict)  # (state, start): (digest, bytes)


@dataclass
class Departure:
    """A snapshot that a request is to end with."""

    key: str
    sent: list[Blob] = field(default_factory=list)
    sent_tokens: int = 0
    stumbled: bool = False  # Sending ahead has failed, so the rest waits for the export.


class Request:
    def __init__(self, job: Job) -> None:
        self.id, self.gateway = job.id, job.gateway
        self.tokens = list(job.tokens)  # Those that have come back from the device.
        self.prompt_length = job.prompt_length
        self.sampler = sampler = job.sampler
        self.max_length = job.prompt_length + sampler.max_tokens
        self.stop_tokens = frozenset(sampler.stop_token_ids)
        self.logprobs = sampler.logprobs if sampler.HasField("logprobs") else None
        self.arrival = Arrival(job.import_key, job.import_tokens, job.held) if job.import_key else None
        self.departure = Departure(job.export_key) if job.export_key else None
        caching, chain = job.caching, Chain(job.caching.root, self.tokens)
        self.trail = Trail(job.id, caching, chain, caching.stored_tokens) if caching.root else None

        self.stage = Stage.PREPARING
        self.slot = 0
        self.pages: list[int] = []
        self.holds = 0  # Unfinished steps and transfers that use its slot and pages.
        self.in_transit = False  # Whether one of them is a transfer.
        self.skipped = 0  # Tokens whose state came from a checkpoint or a snapshot.
        self.written = 0  # While its tokens are being read: those whose rows are surely in its pages.
        self.prompt_scores: list[TokenLogprobs] = []

        # As things will stand when every submitted step has run.
        self.admitted = False  # Whether the device's table knows it.
        self.granted = 0  # Pages that the table knows.
        self.unread = 0  # Known tokens left to prefill.
        self.fewest_coming = 0  # Tokens that its unfinished steps will give.
        self.most_coming = 0
        self.drafts: Sequence[int] = ()  # From its snapshot, or for its masks.
        self.checkpoint_at = NEVER  # The length at which its answer's next checkpoint is due.

        self.constraint: Constraint | None = None
        self.masks: np.ndarray | None = None  # For its next step. None while a step that samples is unfinished.
        self._constrained = len(job.tokens)  # Tokens that the constraint has been told of.

    @property
    def place(self) -> Place:
        return Place(self.slot, tuple(self.pages))

    @property
    def prompt_logprobs(self) -> int | None:
        """Set until the prompt has been scored, for which all of it must be read."""
        wanted = self.sampler.HasField("prompt_logprobs") and len(self.tokens) == self.prompt_length
        return self.sampler.prompt_logprobs if wanted else None

    def take(self, emitted: Emitted) -> Progress:
        """Appends a step's tokens, as far as the first that ends the answer."""
        end, taken, is_first = Progress.RUNNING, 0, len(self.tokens) == self.prompt_length
        for token in emitted.tokens:
            if token < 0:
                error = "no token could be sampled: the model's logits are not finite, or every token is ruled out"
                return Progress(job_id=self.id, end=Progress.FAILED, error=error)
            self.tokens.append(token)
            taken += 1
            if token in self.stop_tokens:
                end = Progress.STOP
                break
            if len(self.tokens) >= self.max_length:
                end = Progress.LENGTH
                break
        if self.constraint and end == Progress.RUNNING:
            self.drafts = emitted.next_drafts
            if error := self.renew_masks():
                return Progress(job_id=self.id, end=Progress.FAILED, error=error)
        progress = Progress(
            job_id=self.id,
            token_ids=emitted.tokens[:taken],
            logprobs=emitted.logprobs[:taken],
            drafted=emitted.drafted,
            accepted=min(taken, len(emitted.tokens) - 1),
            end=end,
        )
        if is_first:
            progress.cached_tokens = self.skipped
            progress.prompt_logprobs.extend(self.prompt_scores)
            self.prompt_scores = []
        return progress

    def renew_masks(self) -> str:
        """Call when its tokens or drafts have changed. Returns what is wrong, or an empty string."""
        if self.constraint:
            try:
                self.constraint.advance(self.tokens[self._constrained :])
                self._constrained, self.masks = len(self.tokens), self.constraint.masks(self.drafts)
            except GrammarError as error:
                return str(error)
        return ""
