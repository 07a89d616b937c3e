"""`baton status`"""

import json
from typing import Annotated, Any

from google.protobuf.message import Message
from rich.console import Console
from rich.table import Table

from baton.cli.options import Server, option
from baton.cli.terminal import human_bytes
from baton.client import DEFAULT_SERVER, Client
from baton_protos.v1.inference_pb2 import ClusterStatus


def status(server: Server = DEFAULT_SERVER, as_json: Annotated[bool, option("json", "Print JSON.")] = False) -> None:
    """Show a running server's workers, queue and store."""
    with Client(server) as client:
        cluster = client.status()
    if as_json:
        print(json.dumps(_plain(cluster), indent=2))
    else:
        _show(cluster)


def _plain(message: Message) -> dict[str, Any]:
    """Protobuf's own JSON would write 64-bit numbers as strings."""
    values: dict[str, Any] = {}
    for field in message.DESCRIPTOR.fields:
        value = getattr(message, field.name)
        if field.is_repeated:
            value = [_plain(item) for item in value]
        elif field.message_type:
            value = _plain(value) if message.HasField(field.name) else None
        values[field.name] = value
    return values


def _show(cluster: ClusterStatus) -> None:
    table = Table(
        "worker", "device", "pid", "state", "requests", "slots", "pages", "tokens out", box=None, pad_edge=False
    )
    for worker in cluster.workers:
        table.add_row(
            worker.id,
            worker.device,
            str(worker.pid),
            f"{worker.state}: {worker.detail}" if worker.detail else worker.state,
            str(worker.active_requests),
            f"{worker.used_slots}/{worker.total_slots}",
            f"{worker.used_pages}/{worker.total_pages}",
            str(worker.generated_tokens),
        )
    store, console = cluster.store, Console(markup=False, highlight=False, emoji=False)
    state = f"ready, {cluster.max_context} tokens of context" if cluster.ready else "not ready"
    print(f"{cluster.model}: {state}, {cluster.queued_requests} queued\n")
    console.print(table)
    for worker in cluster.workers:
        if worker.warning:
            print(f"warning: {worker.id}: {worker.warning}")
    if cluster.HasField("store"):
        room = f"{human_bytes(store.reserved_bytes)} of {human_bytes(store.budget_bytes)}"
        print(f"\nstore: {room} in {store.leases} leases, catalog in {store.catalog}")
    else:
        print("\nstore: not answering")
