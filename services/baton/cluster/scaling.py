"""How many workers a pool should have. Nothing here reads a clock or touches a worker."""

import math
import statistics
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass

from baton.router.policy import Role
from baton_protos.v1.inference_pb2 import WorkerStatus

_FULL = 0.8  # The share of its time, or of its room, beyond which a worker counts as more than one's worth of work.
_SHRINK_TO = 0.7  # A pool shrinks only to a size that is this loaded at most, so it does not have to grow again.
_PEAK = 0.9  # The quantile of recent demand that a smaller pool must hold.


@dataclass(frozen=True)
class Targets:
    """All in seconds. docs/cli.md describes each, under the name of its flag."""

    ttft: float = 2.0
    itl: float = 0.05
    up_after: float = 5
    down_after: float = 120


def demand(workers: Sequence[WorkerStatus], queued: float, read_per_second: float, targets: Targets) -> float:
    """The number of workers, as a fraction, that would just meet the targets.

    `workers` are one pool's ready ones, `queued` its part of the gateways' queues, and `read_per_second` the prompt
    tokens that it has lately been reading.
    """
    if not workers:
        return 0
    role = Role(workers[0].role)
    reading = 0 if role is Role.DECODE else _reading(workers, read_per_second, targets)
    writing = 0 if role is Role.PREFILL else _writing(workers, queued, targets)
    return max(reading, writing)


def _reading(workers: Sequence[WorkerStatus], read_per_second: float, targets: Targets) -> float:
    speeds = [worker.prefill_tokens_per_second for worker in workers if worker.prefill_tokens_per_second]
    if not speeds:
        return 0
    speed = statistics.mean(speeds)
    backlog = sum(worker.unread_tokens for worker in workers) / speed / targets.ttft
    # One prompt is read by one worker, however long it is.
    return min(
        max(backlog, read_per_second / speed / _FULL), max(sum(w.active_requests for w in workers), len(workers))
    )


def _writing(workers: Sequence[WorkerStatus], queued: float, targets: Targets) -> float:
    pace = room = 0.0
    for worker in workers:
        batch = min(worker.batch_size, worker.active_requests)  # An idle worker still shows its last step.
        pace += min(worker.decode_step_seconds / targets.itl, batch)  # A batch of one cannot be split.
        if batch:
            slots = (batch + worker.waiting_requests) / max(worker.total_slots, 1)
            room += min(max(slots, worker.used_pages / max(worker.total_pages, 1)) / _FULL, worker.active_requests)
    # Requests also queue at a gateway while places are held for prompts that are still being read. Only when the
    # places are in use would more of them help.
    if room > _FULL * len(workers):
        room += queued / max(statistics.mean(worker.total_slots for worker in workers), 1)
    return max(pace, room)


class Scaler:
    """Follows one pool's demand. It grows on demand that lasts, and shrinks only after a long lull."""

    def __init__(self) -> None:
        self._samples: deque[tuple[float, float]] = deque()  # Time and demand.
        self._changed = -math.inf

    def size(self, now: float, wanted: float, size: int, least: int, most: int, targets: Targets) -> int:
        """The size to have from `now`. Workers that are still loading count in `size`, so none is asked for twice."""
        self._changed = self._changed if self._samples else now
        self._samples.append((now, wanted))
        while self._samples[0][0] < now - max(targets.up_after, targets.down_after):
            self._samples.popleft()

        new, steady_for = size, now - self._changed
        if steady_for >= targets.up_after and (lasting := self._quantile(now - targets.up_after, 0.5)) > size:
            new = min(math.ceil(lasting), 2 * size)
        elif steady_for >= targets.down_after:
            peak = max(self._quantile(now - targets.down_after, _PEAK), wanted)
            new = min(math.ceil(peak / _SHRINK_TO), size)
        if (new := min(max(new, least), most)) != size:
            self._changed = now
        return new

    def _quantile(self, since: float, share: float) -> float:
        values = sorted(value for at, value in self._samples if at >= since)
        return values[int(share * (len(values) - 1))]
