"""`baton serve`"""

import time
from contextlib import suppress
from pathlib import Path
from typing import Annotated

import typer

from baton.cli.config_file import read_config_file
from baton.cli.options import (
    Colocated,
    Decode,
    DtypeOption,
    MaxRequests,
    Prefill,
    Speculate,
    WorkerMemory,
    option,
    parse_groups,
)
from baton.cli.terminal import ready_cluster, say
from baton.client import Client
from baton.cluster.config import Address, ClusterConfig, Dtype, parse_bytes
from baton.router.policy import Disaggregate
from baton_protos.transport import join_address
from baton_workers.config import Speculation


def _load_config(context: typer.Context, path: Path | None) -> None:
    if path:
        keys = [str(parameter.name) for parameter in context.command.params if parameter.name != "config"]
        context.default_map = read_config_file(path, keys)


def serve(
    model: Annotated[str, typer.Argument(envvar="BATON_MODEL", help="A Hugging Face name, a folder, or demo.")],
    prefill: Prefill = None,
    decode: Decode = None,
    colocated: Colocated = None,
    host: Annotated[str, option("host", "The address of the two public ports.")] = ClusterConfig.host,
    port: Annotated[int, option("port", "For gRPC; 0 picks a free one.", min=0, max=65535)] = ClusterConfig.port,
    http_port: Annotated[int, option("http-port", "For HTTP.", min=0, max=65535)] = ClusterConfig.http_port,
    dtype: DtypeOption = Dtype.AUTO,
    speculate: Speculate = "auto",
    disaggregate: Annotated[
        Disaggregate, option("disaggregate", "Under auto, a decode worker may read a prompt itself.")
    ] = Disaggregate.AUTO,
    max_context: Annotated[
        int | None, option("max-context", "Tokens of prompt and answer. Default: all that fit.", min=2)
    ] = None,
    max_requests: MaxRequests = ClusterConfig.max_requests,
    max_queue: Annotated[int, option("max-queue", "Requests that may wait.", min=0)] = ClusterConfig.max_queue,
    worker_memory: WorkerMemory = None,
    store_memory: Annotated[
        str | None, option("store-memory", "For snapshots. Default: 15% of the host's memory.", metavar="SIZE")
    ] = None,
    redis: Annotated[str | None, option("redis", "Keep the store's catalog in Redis.", metavar="URL")] = None,
    no_dashboard: Annotated[bool, option("no-dashboard", "Do not start Ray's dashboard.")] = False,
    random_weights: Annotated[bool, option("random-weights", "For benchmarks: needs only config.json.")] = False,
    cluster_address: Annotated[
        str | None, option("cluster-address", "Let other machines join at this address.", metavar="HOST:PORT")
    ] = None,
    allow_mixed_weights: Annotated[
        bool, option("allow-mixed-weights", "Let them bring other weights, such as a 4-bit copy.")
    ] = False,
    config: Annotated[
        Path | None,
        option("config", "Values for any of these.", metavar="FILE.yaml", is_eager=True, callback=_load_config),
    ] = None,
) -> None:
    """Start Ray, the state store, the workers and the gateway on this machine."""
    cluster_config = ClusterConfig(
        model=model,
        groups=parse_groups(prefill=prefill, decode=decode, colocated=colocated),
        host=host,
        port=port,
        http_port=http_port,
        dtype=dtype,
        speculation=Speculation.parse(speculate),
        disaggregate=disaggregate,
        max_context=max_context,
        max_requests=max_requests,
        max_queue=max_queue,
        worker_memory=parse_bytes("--worker-memory", worker_memory),
        store_memory=parse_bytes("--store-memory", store_memory),
        redis=redis,
        dashboard=not no_dashboard,
        random_weights=random_weights,
        cluster_address=Address.parse("--cluster-address", cluster_address) if cluster_address else None,
        mixed_weights=allow_mixed_weights,
    )
    with suppress(KeyboardInterrupt), ready_cluster(cluster_config) as cluster:
        with Client(cluster.address) as client:
            context = client.status().max_context
        token = f" (its token is in {cluster.ray.token_path})" if cluster.ray.token_path else ""
        if cluster.ray.dashboard_url:
            say(f"Ray dashboard: {cluster.ray.dashboard_url}{token}")
        elif not no_dashboard:
            say("warning: Ray's dashboard did not start; it needs the whole of ray[default]")
        if cluster_address:
            say(f"Other machines: baton join {cluster_address}{token}")
        say(
            f"Ready: {model}, {context} tokens of context, gRPC on {join_address(host, cluster.port)}, "
            f"HTTP on {join_address(host, cluster.http_port)}"
        )
        while True:
            time.sleep(1)  # Not a wait without end: a signal that another thread receives would not wake it.
