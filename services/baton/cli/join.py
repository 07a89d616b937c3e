"""`baton join`"""

from contextlib import suppress
from functools import partial
from typing import Annotated

import typer

from baton.cli.options import (
    AllowUnauthenticated,
    Colocated,
    Decode,
    MaxRequests,
    Prefill,
    TensorParallel,
    TokenFile,
    WorkerMemory,
    option,
    parse_groups,
)
from baton.cli.terminal import say, until_signalled, wait_for_signal, watch_loading
from baton.cluster.config import Address, ClusterConfig, parse_bytes


def join(
    address: Annotated[str, typer.Argument(envvar="BATON_CLUSTER_ADDRESS", help="A --cluster-address, or Ray's head.")],
    token_file: TokenFile = None,
    prefill: Prefill = None,
    decode: Decode = None,
    colocated: Colocated = None,
    model: Annotated[str | None, option("model", "This machine's copy. Default: the server's MODEL.")] = None,
    max_requests: MaxRequests = ClusterConfig.max_requests,
    worker_memory: WorkerMemory = None,
    tensor_parallel: TensorParallel = 1,
    allow_unauthenticated: AllowUnauthenticated = False,
) -> None:
    """Add this machine to a running cluster: by default, a decode worker for each of its devices."""
    from baton.cluster.joining import JoinConfig, joining

    groups = parse_groups(prefill=prefill, decode=decode, colocated=colocated)
    memory = parse_bytes("--worker-memory", worker_memory)
    head = Address.parse("ADDRESS", address)
    config = JoinConfig(head, token_file, groups, model, max_requests, memory, allow_unauthenticated, tensor_parallel)
    with suppress(KeyboardInterrupt), until_signalled(partial(joining, config)) as member:
        watch_loading(member.statuses)
        member.enrol()
        say(f"Ready: {', '.join(worker.id for worker in member.statuses())}")

        def drain() -> None:
            say("Draining; signal again to leave at once")
            member.drain()

        wait_for_signal(member.keep_up, drain, always=True)
