"""`baton status`"""

import json
import time
from contextlib import suppress
from typing import Annotated, Any, NamedTuple

from google.protobuf.message import Message
from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.table import Column, Table

from baton.cli.options import AdminKey, ApiKey, Server, Tls, TlsCa, connect, option
from baton.cli.terminal import human_bytes
from baton.client import DEFAULT_SERVER, Client
from baton.errors import BatonError
from baton_protos.v1.inference_pb2 import ClusterStatus, StoreStatus, WorkerStatus

_WATCH_SECONDS = 1.0


class _Reading(NamedTuple):
    cluster: ClusterStatus
    at: float


def status(
    server: Server = DEFAULT_SERVER,
    as_json: Annotated[bool, option("json", "Print JSON; with --watch, one line a second.")] = False,
    watch: Annotated[bool, option("watch", "Keep the view up to date, until Ctrl-C.")] = False,
    api_key: ApiKey = None,
    admin_key: AdminKey = None,
    tls: Tls = False,
    tls_ca: TlsCa = None,
) -> None:
    """Show a running server's workers, queue and store."""
    console = Console(markup=False, highlight=False, emoji=False)
    if not console.is_terminal:
        console.width = 1000  # A pipe has no edge to wrap at.
    with connect(server, admin_key or api_key, tls, tls_ca) as client:
        first = _read(client)
        if watch:
            with suppress(KeyboardInterrupt, BrokenPipeError):
                _watch(client, first, console, as_json)
        elif as_json:
            print(json.dumps(_plain(first.cluster), indent=2))
        else:
            console.print(_view(first))


def _read(client: Client) -> _Reading:
    return _Reading(client.status(), time.monotonic())


def _watch(client: Client, now: _Reading, console: Console, as_json: bool) -> None:
    """A server that stops answering is shown as that, and asked again: it may only be restarting."""
    before, trouble = now, ""
    live = Live(console=console, auto_refresh=False)
    try:
        while True:
            view = trouble or _view(now, before)
            if as_json:
                print(json.dumps({"error": trouble} if trouble else _plain(now.cluster)), flush=True)
            elif console.is_terminal:
                live.start()
                live.update(view, refresh=True)
            else:
                console.print(view, "")
            time.sleep(_WATCH_SECONDS)
            try:
                before, now, trouble = now, _read(client), ""
            except BatonError as error:
                trouble = str(error)
    finally:
        live.stop()


def _plain(message: Message) -> dict[str, Any]:
    """Protobuf's own JSON would write 64-bit numbers as strings."""
    values: dict[str, Any] = {}
    for field in message.DESCRIPTOR.fields:
        value = getattr(message, field.name)
        if field.is_repeated:
            value = [_plain(item) if field.message_type else item for item in value]
        elif field.message_type:
            value = _plain(value) if message.HasField(field.name) else None
        values[field.name] = value
    return values


def _view(now: _Reading, before: _Reading | None = None) -> RenderableType:
    """With an earlier reading, tokens are shown as rates rather than totals."""
    cluster = now.cluster
    state = f"ready, {cluster.max_context} tokens of context" if cluster.ready else "not ready"
    unit = "/s" if before else ""
    load = _table("state", "requests", "waiting", "batch", "unread", f"read{unit}", f"written{unit}", "step")
    room = _table("device", "pid", "slots", "pages", "cached", "preempted", "prefill", "transfer")
    notes = []
    for worker in cluster.workers:
        counts = worker.active_requests, worker.waiting_requests, worker.batch_size, worker.unread_tokens
        step = f"{worker.decode_step_seconds * 1000:.1f} ms" if worker.decode_step_seconds else "-"
        load.add_row(worker.id, worker.state, *map(str, counts), *_tokens(worker, now, before), step)
        room.add_row(worker.id, *_room(worker))
        if worker.detail:
            notes.append(f"{worker.id} ({worker.state}): {worker.detail}")
        if worker.warning:
            notes.append(f"warning: {worker.id}: {worker.warning}")
    heading = f"{cluster.model}: {state}, {cluster.queued_requests} queued"
    return Group(heading, "", load, "", room, "", *notes, *_store(cluster))


def _table(*headers: str) -> Table:
    return Table(Column("worker", no_wrap=True), *headers, box=None, pad_edge=False, collapse_padding=True)


def _tokens(worker: WorkerStatus, now: _Reading, before: _Reading | None) -> list[str]:
    fields = "prefilled_tokens", "generated_tokens"
    if not before:
        return [str(getattr(worker, field)) for field in fields]
    earlier = next((other for other in before.cluster.workers if other.id == worker.id), None)
    if before is now or not (earlier and earlier.total_slots and worker.total_slots):  # No slots: it gave no numbers.
        return ["-", "-"]
    return [f"{(getattr(worker, field) - getattr(earlier, field)) / (now.at - before.at):.0f}" for field in fields]


def _room(worker: WorkerStatus) -> list[str]:
    return [
        worker.device,
        str(worker.pid),
        f"{worker.used_slots}/{worker.total_slots}",
        f"{worker.used_pages}/{worker.total_pages}",
        f"{worker.cached_prefixes} in {worker.cached_pages} pages",
        str(worker.preemptions),
        f"{worker.prefill_tokens_per_second:.0f}/s" if worker.prefill_tokens_per_second else "-",
        f"{human_bytes(worker.transfer_bytes_per_second)}/s" if worker.transfer_bytes_per_second else "-",
    ]


def _store(cluster: ClusterStatus) -> list[str]:
    if not cluster.HasField("store"):
        return ["store: not answering"]
    lines = [f"store: {_holdings(cluster.store)}"]
    if len(cluster.store.shards) > 1:
        for shard in cluster.store.shards:
            lines.append(f"  {shard.address}: {f'not answering: {shard.error}' if shard.error else _holdings(shard)}")
    return lines


def _holdings(store: StoreStatus) -> str:
    parts = [
        f"{human_bytes(store.reserved_bytes)} of {human_bytes(store.budget_bytes)} in {store.leases} leases",
        f"{human_bytes(store.cache_bytes)} in {store.cache_entries} cached prefixes",
        f"{store.evictions} evicted",
    ]
    if store.disk_budget_bytes:
        disk = f"{human_bytes(store.disk_bytes)} of {human_bytes(store.disk_budget_bytes)}"
        parts.append(f"{store.disk_entries} on disk in {disk}")
    if store.disk_errors:
        parts.append(f"{store.disk_errors} disk errors")
    parts.append(f"catalog in {store.catalog}" + (" (not answering)" if store.catalog_away else ""))
    return ", ".join(parts)
