"""Copies metrics to this node's Ray agent, which exports each with `ray_` before its name.

Every sample goes as a Ray gauge, counters and histogram buckets too. Ray's histogram would cost a call for each token
here and another in the agent, and would guess its sum; Ray's counter cannot start at 0. PromQL sees no difference.
"""

import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from prometheus_client import Metric

_COPY_SECONDS = 2.0  # Well within Ray's reporting interval: its agent forgets a gauge that is not set again.
_STOP_SECONDS = 2.0


@contextmanager
def exporting_to_ray(collect: Callable[[], Iterable[Metric]]) -> Iterator[None]:
    """In a thread of its own, so that nothing that Ray does can hold up a token."""
    stop = threading.Event()

    def run() -> None:
        gauges: dict[str, Any] = {}
        while not stop.wait(_COPY_SECONDS):
            if _is_in_ray():
                _copy(collect(), gauges)

    thread = threading.Thread(target=run, name="ray-metrics", daemon=True)
    thread.start()
    try:
        yield
    finally:
        stop.set()
        thread.join(_STOP_SECONDS)


def _is_in_ray() -> bool:
    """Without importing Ray, which reads its settings on import. Another thread may be halfway through that."""
    is_initialized = getattr(sys.modules.get("ray"), "is_initialized", None)
    return bool(is_initialized and is_initialized())


def _copy(families: Iterable[Metric], gauges: dict[str, Any]) -> None:
    from ray.util.metrics import Gauge

    for family in families:
        for sample in family.samples:
            if sample.name not in gauges:
                gauges[sample.name] = Gauge(sample.name, family.documentation, tuple(sample.labels))
            gauges[sample.name].set(float(sample.value), sample.labels)
