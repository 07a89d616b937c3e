"""`baton drain` and `baton down`"""

from pathlib import Path
from typing import Annotated

import grpc
import typer

from baton.cli.options import (
    AdminKey,
    AllowUnauthenticated,
    ClusterKey,
    Server,
    Tls,
    TlsCa,
    TokenFile,
    connect,
    option,
)
from baton.cli.terminal import say, until_signalled
from baton.client import DEFAULT_SERVER
from baton.cluster.config import parse_ray_address
from baton.cluster.run_dir import noted_workers
from baton.cluster.security import check_cluster_key
from baton.cluster.supervisor import DRAIN_SECONDS
from baton.cluster.worker_calls import drain_all
from baton.errors import BatonError
from baton_workers.errors import SetupError


def drain(
    worker_id: Annotated[str | None, typer.Argument(help="As `baton status` shows it.", show_default=False)] = None,
    server: Server = DEFAULT_SERVER,
    timeout: Annotated[int, option("timeout", "Seconds to wait.", min=1, max=86_400)] = DRAIN_SECONDS,
    admin_key: AdminKey = None,
    tls: Tls = False,
    tls_ca: TlsCa = None,
    local: Annotated[bool, option("local", "Instead, drain the workers noted in --run-dir, with no server.")] = False,
    run_dir: Annotated[Path | None, option("run-dir", "The BATON_RUN_DIR of this machine's Ray node.")] = None,
    cluster_key: ClusterKey = None,
) -> None:
    """Move a worker's requests to other workers, and give it no more."""
    if local == bool(worker_id):
        raise SetupError("give either WORKER_ID or --local")
    if worker_id:
        with connect(server, admin_key, tls, tls_ca) as client:
            try:
                client.drain(worker_id, timeout=timeout)
            except BatonError as error:
                if error.code is grpc.StatusCode.DEADLINE_EXCEEDED:
                    raise SetupError(
                        f"after {timeout} s, {worker_id} still has requests; it goes on draining"
                    ) from None
                raise
        say(f"{worker_id} is drained")
        return
    if not run_dir:
        raise SetupError("--local needs --run-dir or BATON_RUN_DIR, the same that this machine's Ray node was given")
    check_cluster_key(cluster_key)
    ids = noted_workers(run_dir)
    if busy := drain_all(list(ids), cluster_key, timeout):
        raise SetupError(f"after {timeout} s, requests are still on {', '.join(ids[address] for address in busy)}")
    say(f"Drained: {', '.join(dict.fromkeys(ids.values())) or 'there are no workers here'}")


def down(
    ray_address: Annotated[str, option("ray-address", "Of Ray's head.", metavar="HOST:PORT")],
    token_file: TokenFile = None,
    allow_unauthenticated: AllowUnauthenticated = False,
) -> None:
    """End the deployment on an existing Ray cluster: its controller, workers, built-in store and gateways."""
    from baton.cluster.launch import taking_down

    head = parse_ray_address(ray_address)
    with until_signalled(lambda _: taking_down(head, token_file, allow_unauthenticated)) as ended:
        say(f"Ended {', '.join(ended)}" if ended else f"The Ray cluster at {head} is not running Baton")
