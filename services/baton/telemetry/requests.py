"""What a gateway counts of its own requests. Summed over gateways, these describe the cluster.

The event loop alone writes them, so they are plain numbers with no lock. No label holds anything that a user wrote.
"""

from bisect import bisect_left
from collections.abc import Iterator, Mapping
from itertools import accumulate, product
from time import monotonic
from typing import get_args

from grpc import StatusCode
from prometheus_client import Metric
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily

from baton.router.order import Order, Stage, Trace
from baton_protos.v1.worker_pb2 import Progress

# Seconds. The alerts' thresholds are compared with quantiles, which are only as fine as these.
_TOKEN_BOUNDS = (0.001, 0.002, 0.003, 0.005, 0.0075, 0.01, 0.015, 0.02, 0.03, 0.05, 0.075, 0.1, 0.15, 0.25, 0.5, 1, 5)
_WAIT_BOUNDS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.15, 0.25, 0.5, 0.75, 1, 1.5, 2.5, 5, 10, 25, 60, 150, 600)

Outcomes = Mapping[tuple[str, str], int]
"""Counts of calls, by protocol and the name of their gRPC status."""


class Histogram:
    """Unlike prometheus_client's, it takes many equal observations at the cost of one."""

    def __init__(self, bounds: tuple[float, ...]) -> None:
        self.bounds, self.counts, self.total = bounds, [0] * (len(bounds) + 1), 0.0

    def observe(self, seconds: float, shared_by: int = 1) -> None:
        self.counts[bisect_left(self.bounds, seconds / shared_by)] += shared_by
        self.total += seconds


class RequestMetrics:
    def __init__(self) -> None:
        self.first_token, self.between_tokens = Histogram(_WAIT_BOUNDS), Histogram(_TOKEN_BOUNDS)
        self.duration, self.hand_off = Histogram(_WAIT_BOUNDS), Histogram(_WAIT_BOUNDS)
        self.stages = {stage: Histogram(_WAIT_BOUNDS) for stage in get_args(Stage)}
        self.active = self.failovers = self.hand_off_bytes = 0
        self.prompt_tokens = self.cached_tokens = self.cache_hits = 0
        self.completion_tokens = self.drafted = self.accepted = 0

    def collect(self) -> Iterator[Metric]:
        yield GaugeMetricFamily("baton_active_requests", "Requests that are queued or running.", self.active)

        for name, help, count in (
            ("prompt_tokens", "Prompt tokens of requests that have had a first token.", self.prompt_tokens),
            ("cached_tokens", "Prompt tokens that came from a prefix cache.", self.cached_tokens),
            ("cache_hits", "Requests that found some of their prompt in a prefix cache.", self.cache_hits),
            ("completion_tokens", "Tokens of answers.", self.completion_tokens),
            ("drafted_tokens", "Tokens that speculation proposed.", self.drafted),
            ("accepted_tokens", "Drafted tokens that were right.", self.accepted),
            ("handoff_bytes", "State that workers took from the store.", self.hand_off_bytes),
            ("failovers", "Times that a request lost its worker.", self.failovers),
        ):
            yield CounterMetricFamily(f"baton_{name}", help, count)

        for name, help, histogram in (
            ("time_to_first_token", "From the router's taking a request to its first token.", self.first_token),
            ("time_between_tokens", "For each later token. Those of one step share its time.", self.between_tokens),
            ("request_duration", "From the router's taking a request to its end.", self.duration),
            ("handoff", "From a request's last token on one worker until the next has its state.", self.hand_off),
        ):
            yield _histograms(f"baton_{name}_seconds", help, [], {(): histogram})
        by_stage = {(stage,): histogram for stage, histogram in self.stages.items()}
        yield _histograms("baton_stage_seconds", "Of each stay in a stage of a request's way.", ["stage"], by_stage)


def outcome_metric(outcomes: Outcomes) -> Metric:
    family = CounterMetricFamily(
        "baton_requests", "Calls that have ended or been refused.", labels=["protocol", "status"]
    )
    # Every series starts at 0: Prometheus sees no increase in one that is born as 1.
    for labels in product(("grpc", "http"), (code.name for code in StatusCode)):
        family.add_metric(labels, outcomes.get(labels, 0))
    return family


def _histograms(name: str, help: str, labels: list[str], series: Mapping[tuple, Histogram]) -> Metric:
    family = HistogramMetricFamily(name, help, labels=labels)
    for values, histogram in series.items():
        bounds = [*(str(float(bound)) for bound in histogram.bounds), "+Inf"]
        family.add_metric(values, list(zip(bounds, accumulate(histogram.counts), strict=True)), histogram.total)
    return family


class MeteredTrace(Trace):
    def __init__(self, order: Order, metrics: RequestMetrics) -> None:
        self._metrics, self._prompt_tokens = metrics, len(order.prompt)
        self._began = self._entered = monotonic()
        self._stage: Stage | None = None
        self._last_token: float | None = None
        metrics.active += 1

    def enter(self, stage: Stage, worker: str = "") -> None:
        self._leave_stage()
        self._stage = stage

    def advance(self, progress: Progress) -> None:
        """Runs for every step of every request."""
        if not (count := len(progress.token_ids)):
            return
        metrics, now = self._metrics, monotonic()
        if self._last_token is None:
            metrics.first_token.observe(now - self._began)
            metrics.prompt_tokens += self._prompt_tokens
            metrics.cached_tokens += progress.cached_tokens
            metrics.cache_hits += progress.cached_tokens > 0
        else:
            metrics.between_tokens.observe(now - self._last_token, count)
        self._last_token = now
        metrics.completion_tokens += count
        if drafted := progress.drafted:
            metrics.drafted += drafted
            metrics.accepted += progress.accepted

    def hand_off(self, size_bytes: int, seconds: float) -> None:
        self._metrics.hand_off_bytes += size_bytes
        self._metrics.hand_off.observe(seconds)

    def fail_over(self, worker: str) -> None:
        self._metrics.failovers += 1

    def end(self, status: str) -> None:
        self._leave_stage()
        metrics = self._metrics
        metrics.active -= 1
        metrics.duration.observe(monotonic() - self._began)

    def _leave_stage(self) -> None:
        entered, self._entered = self._entered, monotonic()
        if self._stage:
            self._metrics.stages[self._stage].observe(self._entered - entered)
