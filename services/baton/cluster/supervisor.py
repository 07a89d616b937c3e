"""Keeps each pool at its size: starts workers, replaces the dead and the stuck, and drains the spare.

It holds no Ray object and reads no clock, so tests can drive it.
"""

import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

from baton.cluster.groups import Pool, Shape
from baton.cluster.scaling import Scaler, Targets, demand
from baton.router.policy import Role
from baton.router.router import WorkerAddress
from baton_protos.v1.inference_pb2 import WorkerStatus

log = logging.getLogger(__name__)

DRAIN_SECONDS = 120  # Requests still on a worker after this go on elsewhere as they would if it had died.
PATIENCE_SECONDS = 30  # With a worker that has failed or stalled, yet lives.

_LINGER_SECONDS = 2  # After a worker has drained, for every gateway to hear of it.
_FIRST_DELAY_SECONDS = 1
_LONGEST_DELAY_SECONDS = 300
_FORGIVEN_SECONDS = 300  # A worker that has been ready for this long starts its back-off anew.


class Sighting(NamedTuple):
    status: WorkerStatus | None  # None if it is too busy to answer, or stopped.
    address: str | None = None  # None until it listens.
    ended: bool = False
    placed: bool = True  # Ray has found it a node.


class Processes(Protocol):
    def start(self, id: str, shape: Shape) -> None:
        """Adopts the worker if it is already running."""

    def look(self, ids: Sequence[str]) -> Mapping[str, Sighting]: ...

    def drain(self, id: str) -> None: ...

    def end(self, id: str) -> None: ...


class Backoff:
    def __init__(self) -> None:
        self.not_before = 0.0
        self._delay = 0.0

    def failed(self, now: float) -> float:
        self._delay = min(max(2 * self._delay, _FIRST_DELAY_SECONDS), _LONGEST_DELAY_SECONDS)
        self.not_before = now + self._delay
        return self._delay

    def healthy_for(self, seconds: float) -> None:
        if seconds >= _FORGIVEN_SECONDS:
            self._delay = 0


@dataclass
class Member:
    """A place in a pool. It keeps its id through restarts."""

    id: str
    pool: str
    shape: Shape
    address: str | None = None
    leaving: bool = False
    status: WorkerStatus = field(default_factory=lambda: WorkerStatus(state="loading", detail="starting"))
    since: float = 0  # When its state last changed.
    running: bool = False
    placed: bool = True
    draining_since: float | None = None  # If we asked it to, so that it can leave or take a new shape.
    read_per_second: float = 0
    backoff: Backoff = field(default_factory=Backoff)


class Supervisor:
    def __init__(self, processes: Processes, new_id: Callable[[str], str], members: Sequence[Member] = ()) -> None:
        self.members = list(members)
        self._processes, self._new_id = processes, new_id
        self._scalers: dict[str, Scaler] = {}
        self._last_tick = 0.0

    def roster(self) -> list[WorkerAddress]:
        """A worker that has failed stays listed, so that `status` shows it."""
        return [WorkerAddress(m.id, m.shape.role, m.address) for m in self.members if m.address]

    def statuses(self) -> list[WorkerStatus]:
        return [
            WorkerStatus(id=m.id, state=m.status.state, detail=m.status.detail, progress=m.status.progress)
            for m in self.members
        ]

    def tick(self, now: float, pools: Sequence[Pool], targets: Targets, queued: int) -> None:
        by_name = {pool.name: pool for pool in pools}
        seen = self._processes.look([member.id for member in self.members if member.running])
        for member in list(self.members):
            if member.running:
                self._observe(member, seen[member.id], now)
        self._last_tick = now

        for pool in pools:
            self._resize(pool, now, targets, queued)
        self._retire_next(by_name, now)
        for member in list(self.members):
            if member.running:
                if member.leaving or member.draining_since is not None:
                    self._see_off(member, now)
            elif member.status.state == "loading":  # It is new, or a controller before this one left it running.
                self._start(member, now)
            elif member.leaving or member.pool not in by_name:
                self.members.remove(member)
            elif now >= member.backoff.not_before:
                member.shape = by_name[member.pool].shape
                self._start(member, now)

    def _start(self, member: Member, now: float) -> None:
        self._processes.start(member.id, member.shape)
        member.running, member.since = True, now
        member.status = WorkerStatus(state="loading", detail="starting")

    def _observe(self, member: Member, seen: Sighting, now: float) -> None:
        before = member.status
        # Importing a framework can hold a loading worker's GIL for a long time.
        silent = before if before.state == "loading" else WorkerStatus(state="stalled", detail="it does not answer")
        status = silent if seen.status is None else seen.status
        member.address, member.status, member.placed = seen.address or member.address, status, seen.placed
        if status.state != before.state:
            member.since = now
        if status.state == before.state == "ready" and now > self._last_tick:
            member.read_per_second = (status.prefilled_tokens - before.prefilled_tokens) / (now - self._last_tick)
            member.backoff.healthy_for(now - member.since)
        if seen.ended or (status.state in ("failed", "stalled") and now - member.since >= PATIENCE_SECONDS):
            self._stop(member)
            if not member.leaving:
                delay = member.backoff.failed(now)
                log.warning("worker %s starts again in %d s: %s", member.id, delay, status.detail or status.state)

    def _resize(self, pool: Pool, now: float, targets: Targets, queued: int) -> None:
        members = [member for member in self.members if member.pool == pool.name and not member.leaving]
        size = min(max(len(members), pool.least), pool.most)
        if pool.most > pool.least and len(members) == size:
            ready = [member for member in members if member.status.state == "ready"]
            statuses, reading = [m.status for m in ready], sum(m.read_per_second for m in ready)
            wanted = demand(statuses, queued * self._share_of_slots(ready), reading, targets)
            wanted += sum(member.status.state in ("draining", "drained") for member in members)
            scaler = self._scalers.setdefault(pool.name, Scaler())
            size = scaler.size(now, wanted, size, pool.least, pool.most, targets) if ready else size

        # Those that are leaving still hold their memory.
        room = pool.most - sum(member.pool == pool.name for member in self.members)
        for _ in range(min(size - len(members), room)):
            self.members.append(added := Member(self._new_id(pool.name), pool.name, pool.shape))
            if members:
                log.info("%s grows: adding %s", pool.name, added.id)
        spare_first = sorted(reversed(members), key=lambda m: (m.status.state == "ready", m.status.active_requests))
        for member in spare_first[: max(len(members) - size, 0)]:
            log.info("%s shrinks: draining %s", pool.name, member.id)
            member.leaving = True

    def _share_of_slots(self, members: Sequence[Member]) -> float:
        slots = sum(member.status.total_slots for member in self.members if member.shape.role is not Role.PREFILL)
        return sum(member.status.total_slots for member in members) / max(slots, 1)

    def _retire_next(self, pools: Mapping[str, Pool], now: float) -> None:
        """After a change of configuration, ready workers go, or take their new shape, one at a time."""

        def is_changing(member: Member) -> bool:
            # A new worker that finds no node may need the very device that an outdated one holds.
            stuck = not member.placed and not member.address and now - member.since >= PATIENCE_SECONDS
            return member.draining_since is not None or (member.status.state in ("loading", "failed") and not stuck)

        for member in self.members:
            outdated = member.pool not in pools or member.shape != pools[member.pool].shape
            if not outdated or not member.running or member.draining_since is not None:
                continue
            if member.status.state != "ready" or not any(map(is_changing, self.members)):
                member.leaving, member.draining_since = member.leaving or member.pool not in pools, now

    def _see_off(self, member: Member, now: float) -> None:
        member.draining_since = now if member.draining_since is None else member.draining_since
        idle = member.status.state in ("loading", "failed", "drained") and now - member.since >= _LINGER_SECONDS
        if idle or now - member.draining_since >= DRAIN_SECONDS:
            self._stop(member)
            member.backoff.not_before = now + _FIRST_DELAY_SECONDS  # For Ray to free its name.
            if member.leaving:
                self.members.remove(member)
        elif member.status.state == "ready":
            self._processes.drain(member.id)

    def _stop(self, member: Member) -> None:
        self._processes.end(member.id)
        member.running, member.draining_since = False, None
        member.status = WorkerStatus(state="failed", detail=member.status.detail or "its process has ended")
