"""Metrics of the workers and the store, read off a ClusterStatus.

Every gateway's /metrics shows the same workers and store, so that they stay in sight while any gateway lives. A query
therefore takes `max by (worker)` before it adds them up. To Ray's exporter each worker reports itself, once.
"""

from collections.abc import Iterable, Iterator

from prometheus_client import Metric
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily

from baton_protos.v1.inference_pb2 import ClusterStatus, WorkerStatus

_WORKER_LABELS = ["worker", "role", "backend"]
_WORKER_STATES = ("loading", "ready", "draining", "drained", "stalled", "failed")

# Each is named after its field.
_WORKER_GAUGES = {
    "active_requests": "Requests that it holds.",
    "waiting_requests": "Of those, the ones that wait for room.",
    "batch_size": "Requests in its last decode step.",
    "unread_tokens": "Prompt tokens that it has yet to read.",
    "used_slots": "Slots of recurrent state in use.",
    "total_slots": "Slots in its pool.",
    "used_pages": "Pages of attention state that requests use.",
    "cached_pages": "Pages that only its prefix cache holds.",
    "total_pages": "Pages in its pool.",
    "cached_prefixes": "Prefixes in its cache.",
    "decode_step_seconds": "The recent time of a decode step.",
    "prefill_tokens_per_second": "Its recent speed at reading prompts.",
    "transfer_bytes_per_second": "Its recent speed at moving state.",
}
_WORKER_COUNTERS = {
    "generated_tokens": "Tokens that it has sampled.",
    "prefilled_tokens": "Prompt tokens that it has read.",
    "preemptions": "Requests that it has set aside for lack of pages.",
}
_STORE_GAUGES = {
    "budget_bytes": "The memory that it may use.",
    "reserved_bytes": "Memory that leases hold.",
    "leases": "Snapshots that it has set room aside for.",
    "blobs": "Blobs that it holds.",
}


def cluster_metrics(cluster: ClusterStatus) -> Iterator[Metric]:
    yield GaugeMetricFamily("baton_ready", "1 if this gateway can serve.", cluster.ready)
    yield GaugeMetricFamily("baton_queued_requests", "Requests in this gateway's queue.", cluster.queued_requests)
    yield GaugeMetricFamily("baton_store_up", "1 if the store answers.", cluster.HasField("store"))
    if cluster.HasField("store"):
        for field, help in _STORE_GAUGES.items():
            yield GaugeMetricFamily(f"baton_store_{field}", help, getattr(cluster.store, field))


def worker_metrics(statuses: Iterable[WorkerStatus]) -> Iterator[Metric]:
    workers = [([worker.id, worker.role, worker.backend], worker) for worker in statuses]
    states = GaugeMetricFamily("baton_worker_state", "1 for the state it is in.", labels=[*_WORKER_LABELS, "state"])
    plain = GaugeMetricFamily(
        "baton_worker_kernels_failed", "1 if its kernels failed their check and are not used.", labels=_WORKER_LABELS
    )
    for labels, worker in workers:
        plain.add_metric(labels, worker.kernels == "plain")
        for state in dict.fromkeys([*_WORKER_STATES, worker.state]):
            states.add_metric([*labels, state], worker.state == state)
    yield from (states, plain)

    # One that does not answer has zeros, and a counter that fell to 0 and came back would count everything again.
    answering = [(labels, worker) for labels, worker in workers if worker.total_slots]
    for kind, fields in ((GaugeMetricFamily, _WORKER_GAUGES), (CounterMetricFamily, _WORKER_COUNTERS)):
        for field, help in fields.items():
            family = kind(f"baton_worker_{field}", help, labels=_WORKER_LABELS)
            for labels, worker in answering:
                family.add_metric(labels, getattr(worker, field))
            yield family
