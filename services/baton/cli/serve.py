"""`baton serve`"""

import time
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any

import typer

from baton.cli.config_file import read_config_file
from baton.cli.terminal import ready_cluster, say
from baton.client import Client
from baton.cluster.config import ClusterConfig, Dtype, WorkerGroup, parse_bytes
from baton.router.policy import Disaggregate, Role
from baton_protos.transport import join_address
from baton_workers.config import Speculation

MAX_REQUESTS = 4096


def option(name: str, help: str, **settings: Any) -> Any:
    """A flag that BATON_<NAME> can also set."""
    return typer.Option(f"--{name}", envvar=f"BATON_{name.upper().replace('-', '_')}", help=help, **settings)


def workers_option(role: Role, help: str) -> Any:
    return option(role, f"{help} May be repeated.", metavar="BACKEND[:N]")


# `generate --model` takes these too.
Prefill = Annotated[list[str] | None, workers_option(Role.PREFILL, "Workers that read prompts.")]
Decode = Annotated[list[str] | None, workers_option(Role.DECODE, "Workers that write answers.")]
DtypeOption = Annotated[Dtype, option("dtype", "Of weights and activations. Recurrent state is always float32.")]
Speculate = Annotated[str, option("speculate", "Speculative decoding.", metavar="auto|off|mtp:K|ngram:K")]


def parse_groups(**by_role: list[str] | None) -> list[WorkerGroup]:
    return [WorkerGroup.parse(Role(role), text) for role, texts in by_role.items() for text in texts or ()]


def _load_config(context: typer.Context, path: Path | None) -> None:
    if path:
        keys = [str(parameter.name) for parameter in context.command.params if parameter.name != "config"]
        context.default_map = read_config_file(path, keys)


def serve(
    model: Annotated[str, typer.Argument(envvar="BATON_MODEL", help="A Hugging Face name, a folder, or demo.")],
    prefill: Prefill = None,
    decode: Decode = None,
    colocated: Annotated[list[str] | None, workers_option(Role.COLOCATED, "Workers that do both.")] = None,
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
    max_requests: Annotated[
        int, option("max-requests", "That one worker runs at once.", min=1, max=MAX_REQUESTS)
    ] = ClusterConfig.max_requests,
    max_queue: Annotated[int, option("max-queue", "Requests that may wait.", min=0)] = ClusterConfig.max_queue,
    worker_memory: Annotated[
        str | None, option("worker-memory", "For each worker. Default: an even share of its device.", metavar="SIZE")
    ] = None,
    store_memory: Annotated[
        str | None, option("store-memory", "For snapshots. Default: 15% of the host's memory.", metavar="SIZE")
    ] = None,
    redis: Annotated[str | None, option("redis", "Keep the store's catalog in Redis.", metavar="URL")] = None,
    no_dashboard: Annotated[bool, option("no-dashboard", "Do not start Ray's dashboard.")] = False,
    random_weights: Annotated[bool, option("random-weights", "For benchmarks: needs only config.json.")] = False,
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
    )
    with suppress(KeyboardInterrupt), ready_cluster(cluster_config) as cluster:
        with Client(cluster.address) as client:
            context = client.status().max_context
        if cluster.ray.dashboard_url:
            token = f" (its token is in {cluster.ray.token_path})" if cluster.ray.token_path else ""
            say(f"Ray dashboard: {cluster.ray.dashboard_url}{token}")
        say(
            f"Ready: {model}, {context} tokens of context, gRPC on {join_address(host, cluster.port)}, "
            f"HTTP on {join_address(host, cluster.http_port)}"
        )
        while True:
            time.sleep(1)  # Not a wait without end: a signal that another thread receives would not wake it.
