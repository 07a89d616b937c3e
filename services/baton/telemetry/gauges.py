"""Metrics of the workers and the store, read off a ClusterStatus.

Every gateway's /metrics shows the same workers and store, so that they stay in sight while any gateway lives. A query
therefore takes `max by (worker)` or `max by (shard)` before it adds them up.
To Ray's exporter each worker reports itself, once.
"""

from collections.abc import Iterable, Iterator, Sequence

from google.protobuf.message import Message
from prometheus_client import Metric
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily

from baton_protos.v1.inference_pb2 import ClusterStatus, StoreStatus, WorkerStatus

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
    "blobs": "Blobs that leases hold.",
    "cache_entries": "Cached prefixes, in memory or on disk.",
    "cache_bytes": "Memory that only cached prefixes hold.",
    "disk_budget_bytes": "The disk space that it may use.",
    "disk_bytes": "The disk space that it uses.",
    "disk_entries": "Cached prefixes on disk.",
    "catalog_away": "1 while its Redis does not answer.",
}
_STORE_COUNTERS = {
    "evictions": "Cached prefixes lost for lack of room.",
    "disk_errors": "Failed writes and damaged files.",
}


def cluster_metrics(cluster: ClusterStatus) -> Iterator[Metric]:
    yield GaugeMetricFamily("baton_ready", "1 if this gateway can serve.", cluster.ready)
    yield GaugeMetricFamily("baton_queued_requests", "Requests in this gateway's queue.", cluster.queued_requests)

    # When no shard answers there is no list of them. One series, with no address, then stands for them all.
    shards = cluster.store.shards or [cluster.store if cluster.HasField("store") else StoreStatus(error="no answer")]
    up = GaugeMetricFamily("baton_store_up", "1 if the shard answers.", labels=["shard"])
    for shard in shards:
        up.add_metric([shard.address], not shard.error)
    yield up
    answering = [([shard.address], shard) for shard in shards if not shard.error]
    yield from _of_fields("baton_store", _STORE_GAUGES, _STORE_COUNTERS, ["shard"], answering)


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
    yield from _of_fields("baton_worker", _WORKER_GAUGES, _WORKER_COUNTERS, _WORKER_LABELS, answering)


def _of_fields(
    prefix: str,
    gauges: dict[str, str],
    counters: dict[str, str],
    labels: list[str],
    statuses: Sequence[tuple[list[str], Message]],
) -> Iterator[Metric]:
    for kind, fields in ((GaugeMetricFamily, gauges), (CounterMetricFamily, counters)):
        for field, help in fields.items():
            family = kind(f"{prefix}_{field}", help, labels=labels)
            for values, status in statuses:
                family.add_metric(values, getattr(status, field))
            yield family
