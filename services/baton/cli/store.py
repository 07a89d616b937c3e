"""`baton store`: one shard of the state store, without Ray."""

import time
from contextlib import closing, suppress
from pathlib import Path
from typing import Annotated

from baton.cli.options import AllowUnauthenticated, ClusterKey, option
from baton.cli.terminal import human_bytes, say, until_signalled
from baton.cluster.config import Address, parse_bytes
from baton.cluster.security import check_cluster_key, is_loopback
from baton_store.errors import StoreError
from baton_workers.errors import SetupError


def store(
    host: Annotated[str, option("host", "The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, option("port", "0 picks a free one.", min=0, max=65535)] = 50052,
    advertise: Annotated[
        str | None, option("advertise", "As clients list this shard. Default: where it listens.", metavar="HOST:PORT")
    ] = None,
    memory: Annotated[str, option("memory", "For snapshots and cached prefixes.", metavar="SIZE")] = "4GiB",
    disk: Annotated[Path | None, option("disk", "Keep cached prefixes here as well.", metavar="FOLDER")] = None,
    disk_size: Annotated[str | None, option("disk-size", "How much of that folder to fill.", metavar="SIZE")] = None,
    redis: Annotated[str | None, option("redis", "Share the prefix index through Redis.", metavar="URL")] = None,
    cluster_key: ClusterKey = None,
    allow_unauthenticated: AllowUnauthenticated = False,
    no_shared_memory: Annotated[bool, option("no-shared-memory", "Send every blob through gRPC.")] = False,
) -> None:
    """Run one shard of the state store."""
    from baton_store.catalog import open_catalog  # Other commands start faster without these.
    from baton_store.server import DiskConfig, StoreServer

    check_cluster_key(cluster_key)
    if not cluster_key and not allow_unauthenticated and not is_loopback(host):
        raise SetupError(
            f"anyone who can reach {host} could read and change users' state: "
            "give --cluster-key, or --allow-unauthenticated"
        )
    budget, disk_budget = parse_bytes("--memory", memory) or 0, parse_bytes("--disk-size", disk_size)
    if (disk is None) != (disk_budget is None):
        raise SetupError("--disk and --disk-size go together")

    def start(_: object) -> closing[StoreServer]:
        try:
            server = StoreServer(
                budget,
                open_catalog(redis, must_answer=False),
                host,
                port=port,
                advertise=str(Address.parse("--advertise", advertise)) if advertise else None,
                key=cluster_key,
                disk=DiskConfig(disk, disk_budget) if disk and disk_budget else None,
                shared_memory=not no_shared_memory,
            )
        except StoreError as error:
            raise SetupError(str(error)) from None
        return closing(server)

    with suppress(KeyboardInterrupt), until_signalled(start) as server:
        on_disk = f" and {human_bytes(disk_budget)} of disk" if disk_budget else ""
        say(f"Ready: a store shard on {server.address}, with {human_bytes(budget)} of memory{on_disk}")
        while True:
            time.sleep(1)  # Not a wait without end: a signal that another thread receives would not wake it.
