"""The gateways that a worker serves: whose job is whose, and what they must all be told."""

import queue
import threading
from collections import defaultdict

from baton_protos.v1.worker_pb2 import CacheChange, Progress, Report

Outbox = queue.SimpleQueue[Report | None]
"""One gateway's. None ends it."""


class Sessions:
    """Safe to call from any thread."""

    def __init__(self) -> None:
        self.draining = False
        self._lock = threading.Condition()
        self._outboxes: set[Outbox] = set()
        self._owners: dict[str, Outbox] = {}  # By live job.
        self._cached: dict[bytes, CacheChange] = {}  # By name, for gateways that come later.

    def open(self) -> Outbox:
        outbox: Outbox = queue.SimpleQueue()
        with self._lock:
            outbox.put(Report(cache=self._cached.values(), draining=self.draining))
            self._outboxes.add(outbox)
        return outbox

    def close(self, outbox: Outbox) -> list[str]:
        """Returns the jobs that it leaves."""
        with self._lock:
            self._outboxes.discard(outbox)
            orphans = [job_id for job_id, owner in self._owners.items() if owner is outbox]
            for job_id in orphans:
                self.disown(job_id)
        outbox.put(None)
        return orphans

    def claim(self, job_id: str, outbox: Outbox) -> bool:
        with self._lock:
            if job_id in self._owners:
                outbox.put(Report(progress=[Progress(job_id=job_id, end=Progress.FAILED, error="its id is taken")]))
                return False
            self._owners[job_id] = outbox
            outbox.put(Report(received=[job_id]))
            return True

    def disown(self, job_id: str) -> None:
        with self._lock:
            self._owners.pop(job_id, None)
            self._lock.notify_all()

    def deliver(self, reports: list[Progress]) -> None:
        by_owner: dict[Outbox, list[Progress]] = defaultdict(list)
        with self._lock:
            for progress in reports:
                if owner := self._owners.get(progress.job_id):
                    by_owner[owner].append(progress)
                    if progress.end != Progress.RUNNING:
                        self.disown(progress.job_id)
            for owner, progress_list in by_owner.items():
                owner.put(Report(progress=progress_list))

    def announce(self, changes: list[CacheChange]) -> None:
        with self._lock:
            for change in changes:
                if change.removed:
                    self._cached.pop(change.name, None)
                else:
                    self._cached[change.name] = change
            for outbox in self._outboxes:
                outbox.put(Report(cache=changes))

    def drain(self) -> None:
        with self._lock:
            self.draining = True
            for outbox in self._outboxes:
                outbox.put(Report(draining=True))

    def wait_until_empty(self, timeout: float | None) -> bool:
        with self._lock:
            return self._lock.wait_for(lambda: not self._owners, timeout)
