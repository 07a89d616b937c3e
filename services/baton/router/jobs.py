"""What is known of one request's tokens and where their state lies, and the jobs that follow from it."""

import itertools
import os

from baton.router.fleet import Fleet
from baton.router.order import Order
from baton.router.policy import Demand, Disaggregate
from baton.router.reuse import checkpoint_lengths
from baton_protos.v1.worker_pb2 import Caching, Job
from baton_store.client import Found
from baton_workers.engine.checkpoints import SMALLEST_GAIN
from baton_workers.engine.prefixes import Chain


class Jobs:
    def __init__(self, fleet: Fleet, order: Order) -> None:
        self.tokens = list(order.prompt)  # Then the answer's, as they come.
        self._fleet, self._order = fleet, order
        self._numbers = itertools.count(1)
        self._stored: Found | None = None
        # With no prefix cache, a root of its own keeps its failover snapshots to itself.
        self._reusable = fleet.config.prefix_cache
        self._root = fleet.root(order.cache_salt) if self._reusable else os.urandom(32)
        self._chain = Chain(self._root, self.tokens)
        self._marks: list[int] = []
        if self._reusable:
            shared = fleet.sightings.record(self._chain.links())
            self._marks = checkpoint_lengths(len(order.prompt), order.boundaries, shared)

    @property
    def has_begun(self) -> bool:
        return len(self.tokens) > len(self._order.prompt)

    async def look_in_store(self, is_new: bool) -> None:
        if (self._reusable or not is_new) and self._may_skip and len(self.tokens) > SMALLEST_GAIN:
            self._stored = await self._fleet.leases.find(self._chain)

    def demand(self, in_hand: bool) -> Demand:
        links = self._fleet.links if self._reusable and self._may_skip else {}
        return Demand(
            length=len(self.tokens),
            wanted=len(self._order.prompt) + self._order.sampler.max_tokens - len(self.tokens),
            mode=Disaggregate.AUTO if self.has_begun else self._fleet.config.disaggregate,
            cached={id: link.cached.longest(self._chain) or 0 for id, link in links.items()},
            stored=self._stored.tokens if self._stored else 0,
            in_hand=in_hand,
        )

    def new_key(self) -> str:
        """For a lease, on the shard that has the pages of the earlier turns."""
        return f"{self._chain.family(len(self.tokens) - 1)}/{self._new_id()}"

    def to_read(self, from_store: bool, export_key: str = "") -> Job:
        job, marks = self._job(), self._marks
        job.export_key = export_key
        if from_store and self._stored:
            job.import_key, job.import_tokens = self._stored.key, self._stored.tokens
            if self._reusable and not self.has_begun:  # The worker keeps what it has fetched.
                marks = sorted({*marks, self._stored.tokens})
        job.caching.checkpoints.extend(marks)
        return job

    def to_import(self, key: str, tokens: int, held: bool = False) -> Job:
        job = self._job()
        job.import_key, job.import_tokens, job.held = key, tokens, held
        return job

    def close(self) -> None:
        if self._stored and not self._reusable:  # The worker that left it is gone.
            self._fleet.leases.drop(self._stored.key)

    @property
    def _may_skip(self) -> bool:
        return self.has_begun or not self._order.sampler.HasField("prompt_logprobs")

    def _job(self) -> Job:
        caching = Caching(
            root=self._root,
            reusable=self._reusable,
            snapshot_every=self._fleet.config.snapshot_every,
            tokens_per_second=max((load.tokens_per_second for load in self._fleet.loads if load.ready), default=0),
            stored_tokens=self._stored.tokens if self._stored else 0,
        )
        order = self._order
        return Job(
            id=self._new_id(),
            tokens=self.tokens,
            prompt_length=len(order.prompt),
            sampler=order.sampler,
            caching=caching,
        )

    def _new_id(self) -> str:
        return f"{self._order.id}.{next(self._numbers)}"
