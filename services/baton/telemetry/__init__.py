"""Metrics and spans. docs/operations.md lists them."""

import asyncio
import logging
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import asynccontextmanager, closing

from prometheus_client import Metric, generate_latest

from baton.router.order import Order, Trace
from baton.telemetry.gauges import cluster_metrics, worker_metrics
from baton.telemetry.ray_export import RayExport
from baton.telemetry.requests import MeteredTrace, Outcomes, RequestMetrics, outcome_metric
from baton.telemetry.tracing import open_tracing
from baton_protos.v1.inference_pb2 import ClusterStatus, WorkerStatus

log = logging.getLogger(__name__)

_STATUS_SECONDS = 1.0


def export_worker(status: Callable[[], WorkerStatus]) -> RayExport:
    """For a worker's actor: its metrics go to Ray's exporter until the result is closed or the process ends."""
    return RayExport(lambda: worker_metrics([status()]))


class Telemetry:
    """For a gateway. Give `trace` to the router and `text` to the HTTP port, and serve inside `watching`."""

    def __init__(self) -> None:
        self._requests = RequestMetrics()
        self._cluster = ClusterStatus()
        self._outcomes: Outcomes = {}
        self._tracing = open_tracing()

    def trace(self, order: Order) -> Trace:
        if self._tracing:
            return self._tracing.trace(order, self._requests)
        return MeteredTrace(order, self._requests)

    def collect(self) -> Iterator[Metric]:
        """Safe from any thread. It waits for nothing, so a scrape gets its answer when workers give none."""
        yield from self._own_metrics()
        yield from worker_metrics(self._cluster.workers)

    async def text(self) -> str:
        """In Prometheus's text format."""
        return generate_latest(self).decode()

    @asynccontextmanager
    async def watching(self, status: Callable[[], Awaitable[ClusterStatus]], outcomes: Outcomes) -> AsyncIterator[None]:
        """Keeps the gauges fresh. In a Ray cluster, the gateway's metrics go to Ray's exporter too."""
        self._outcomes = outcomes
        polling = asyncio.create_task(self._poll(status))
        try:
            with closing(RayExport(self._own_metrics)):
                yield
        finally:
            polling.cancel()
            if self._tracing:
                await asyncio.to_thread(self._tracing.close)

    def _own_metrics(self) -> Iterator[Metric]:
        yield outcome_metric(self._outcomes)
        yield from self._requests.collect()
        yield from cluster_metrics(self._cluster)

    async def _poll(self, status: Callable[[], Awaitable[ClusterStatus]]) -> None:
        while True:
            try:
                self._cluster = await status()
            except Exception:
                log.exception("the cluster's gauges could not be read")
                self._cluster = ClusterStatus()  # Old values would pass for current ones.
            await asyncio.sleep(_STATUS_SECONDS)
