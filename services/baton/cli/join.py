"""`baton join`"""

import time
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from baton.cli.options import Colocated, Decode, MaxRequests, Prefill, WorkerMemory, option, parse_groups
from baton.cli.terminal import say, until_signalled, watch_loading
from baton.cluster.config import Address, ClusterConfig, parse_bytes
from baton_workers.errors import SetupError


def join(
    address: Annotated[str, typer.Argument(envvar="BATON_CLUSTER_ADDRESS", help="The server's --cluster-address.")],
    token_file: Annotated[
        Path | None, option("token-file", "A copy of the file that the server named.", exists=True, dir_okay=False)
    ] = None,
    prefill: Prefill = None,
    decode: Decode = None,
    colocated: Colocated = None,
    model: Annotated[str | None, option("model", "This machine's copy. Default: the server's MODEL.")] = None,
    max_requests: MaxRequests = ClusterConfig.max_requests,
    worker_memory: WorkerMemory = None,
) -> None:
    """Add this machine to a running cluster: by default, a decode worker for each of its devices."""
    from baton.cluster.joining import JoinConfig, joining

    groups = parse_groups(prefill=prefill, decode=decode, colocated=colocated)
    memory = parse_bytes("--worker-memory", worker_memory)
    config = JoinConfig(Address.parse("ADDRESS", address), token_file, groups, model, max_requests, memory)
    with suppress(KeyboardInterrupt), until_signalled(partial(joining, config)) as member:
        watch_loading(member.statuses)
        member.enrol()
        say(f"Ready: {', '.join(worker.id for worker in member.statuses())}")
        while member.is_enrolled():
            time.sleep(1)
        raise SetupError("the cluster has ended, or all of this machine's workers have")
