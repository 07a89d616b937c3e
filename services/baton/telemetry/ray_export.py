"""Copies metrics to this node's Ray agent, which exports each with `ray_` before its name.

Every sample goes as a Ray gauge, counters and histogram buckets too. Ray's histogram would cost a call for each token
here and another in the agent, and would guess its sum; Ray's counter cannot start at 0. PromQL sees no difference.
"""

import sys
import threading
from collections.abc import Callable, Iterable
from typing import Any

from prometheus_client import Metric

_COPY_SECONDS = 2.0  # Well within Ray's reporting interval: its agent forgets a gauge that is not set again.
_STOP_SECONDS = 2.0


class RayExport:
    """In a thread of its own, so that nothing that Ray does can hold up a token. Outside Ray it does nothing."""

    def __init__(self, collect: Callable[[], Iterable[Metric]]) -> None:
        self._collect, self._stop = collect, threading.Event()
        self._gauges: dict[str, Any] = {}
        self._thread = threading.Thread(target=self._run, name="ray-metrics", daemon=True)
        self._thread.start()

    def close(self) -> None:
        self._stop.set()
        self._thread.join(_STOP_SECONDS)

    def _run(self) -> None:
        while not self._stop.wait(_COPY_SECONDS):
            if _is_in_ray():
                self._copy()

    def _copy(self) -> None:
        from ray.util.metrics import Gauge

        for family in self._collect():
            for sample in family.samples:
                if sample.name not in self._gauges:
                    self._gauges[sample.name] = Gauge(sample.name, family.documentation, tuple(sample.labels))
                self._gauges[sample.name].set(float(sample.value), sample.labels)


def _is_in_ray() -> bool:
    """Without importing Ray, which reads its settings on import. Another thread may be halfway through that."""
    is_initialized = getattr(sys.modules.get("ray"), "is_initialized", None)
    return bool(is_initialized and is_initialized())
