"""`baton serve`"""

import logging
import math
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from baton.cli.config_file import read_config_file
from baton.cli.options import (
    AllowUnauthenticated,
    ClusterKey,
    Colocated,
    Decode,
    DtypeOption,
    MaxContext,
    MaxRequests,
    Prefill,
    Quantize,
    Speculate,
    TensorParallel,
    TokenFile,
    WorkerMemory,
    option,
    parse_groups,
)
from baton.cli.terminal import ready_cluster, say, wait_for_signal
from baton.cluster.config import Address, ClusterConfig, Dtype, parse_bytes, parse_quantize, parse_ray_address
from baton.cluster.scaling import Targets
from baton.gateway.config import GatewayConfig
from baton.router.policy import Disaggregate
from baton_protos.transport import join_address
from baton_workers.config import Speculation

if TYPE_CHECKING:
    from baton.cluster.launch import Cluster

_GROUPS = "baton.groups"  # Where the config file leaves its groups, in the context's `meta`.
_PORT = {"min": 0, "max": 65535}


def _load_config(context: typer.Context, path: Path | None) -> None:
    if path:
        flags = [flag for flag in context.command.params if flag.name != "config"]
        context.default_map, context.meta[_GROUPS] = read_config_file(path, flags, context)


def _seconds(name: str, help: str, least: float = 0.001) -> Any:
    def check(value: float) -> float:
        if math.isnan(value):  # It passes every range check.
            raise typer.BadParameter("nan is not a number of seconds")
        return value

    return option(name, help, min=least, max=86_400, metavar="SECONDS", callback=check)


def serve(
    context: typer.Context,
    model: Annotated[str, typer.Argument(envvar="BATON_MODEL", help="A Hugging Face name, a folder, or demo.")],
    prefill: Prefill = None,
    decode: Decode = None,
    colocated: Colocated = None,
    host: Annotated[str, option("host", "The address of the two public ports.")] = ClusterConfig.host,
    port: Annotated[int, option("port", "For gRPC; 0 picks a free one.", **_PORT)] = ClusterConfig.port,
    http_port: Annotated[int, option("http-port", "For HTTP.", **_PORT)] = ClusterConfig.http_port,
    config: Annotated[
        Path | None,
        option("config", "Values for any of these.", metavar="FILE.yaml", is_eager=True, callback=_load_config),
    ] = None,
    # The model
    dtype: DtypeOption = Dtype.AUTO,
    speculate: Speculate = "auto",
    max_context: MaxContext = None,
    max_requests: MaxRequests = ClusterConfig.max_requests,
    worker_memory: WorkerMemory = None,
    sparse_pages: Annotated[
        int | None, option("sparse-pages", "Decode from at most this many pages of the context.", min=1)
    ] = None,
    tensor_parallel: TensorParallel = 1,
    quantize: Quantize = "off",
    random_weights: Annotated[bool, option("random-weights", "For benchmarks: needs only config.json.")] = False,
    # The API
    served_model_name: Annotated[
        list[str] | None, option("served-model-name", "What clients call the model. May be repeated.", metavar="NAME")
    ] = None,
    tool_parser: Annotated[str, option("tool-parser", "The form of tool calls.", metavar="auto|qwen|hermes")] = "auto",
    reasoning_parser: Annotated[str, option("reasoning-parser", "Set reasoning apart.", metavar="auto|off")] = "auto",
    max_streams: Annotated[int, option("max-streams", "Answers in progress.", min=1)] = GatewayConfig.max_streams,
    grace: Annotated[float, _seconds("grace", "That streams get to end after SIGTERM.", 0)] = ClusterConfig.grace,
    # Access
    api_key: Annotated[list[str] | None, option("api-key", "For clients. May be repeated.", metavar="KEY")] = None,
    admin_key: Annotated[str | None, option("admin-key", "For `baton drain`.", metavar="KEY")] = None,
    tls_cert: Annotated[Path | None, option("tls-cert", "A PEM chain, for both ports.", metavar="FILE")] = None,
    tls_key: Annotated[Path | None, option("tls-key", "Its private key.", metavar="FILE")] = None,
    cluster_key: ClusterKey = None,
    allow_unauthenticated: AllowUnauthenticated = False,
    # Routing
    disaggregate: Annotated[
        Disaggregate, option("disaggregate", "Under auto, a decode worker may read a prompt itself.")
    ] = Disaggregate.AUTO,
    max_queue: Annotated[int, option("max-queue", "Requests that may wait.", min=0)] = ClusterConfig.max_queue,
    no_prefix_cache: Annotated[bool, option("no-prefix-cache", "Read every prompt from its start.")] = False,
    snapshot_every: Annotated[
        int | None, option("snapshot-every", "Tokens between failover snapshots. Default: when one pays.", min=0)
    ] = None,
    worker_timeout: Annotated[
        float, _seconds("worker-timeout", "Of silence, after which a worker is taken for dead.")
    ] = ClusterConfig.worker_timeout,
    recovery_timeout: Annotated[
        float, _seconds("recovery-timeout", "That a stream waits for a worker when it has lost its own.", 0)
    ] = ClusterConfig.recovery_timeout,
    # The store
    store: Annotated[
        list[str] | None, option("store", "A `baton store` shard. May be repeated.", metavar="HOST:PORT")
    ] = None,
    store_replicas: Annotated[int, option("store-replicas", "Shards that hold each snapshot.", min=1)] = 1,
    store_memory: Annotated[
        str | None, option("store-memory", "For the built-in store. Default: 15% of the host's.", metavar="SIZE")
    ] = None,
    store_disk: Annotated[Path | None, option("store-disk", "Give it a disk tier here.", metavar="FOLDER")] = None,
    store_disk_size: Annotated[str | None, option("store-disk-size", "Of that tier.", metavar="SIZE")] = None,
    redis: Annotated[str | None, option("redis", "Keep its catalog in Redis.", metavar="URL")] = None,
    no_shared_memory: Annotated[bool, option("no-shared-memory", "Use gRPC even to a store on the same host.")] = False,
    # Autoscaling
    target_ttft: Annotated[float, _seconds("target-ttft", "That prompts may wait to be read.")] = Targets.ttft,
    target_itl: Annotated[float, _seconds("target-itl", "That a decode step may take.")] = Targets.itl,
    scale_up_after: Annotated[float, _seconds("scale-up-after", "Of overload.", 0)] = Targets.up_after,
    scale_down_after: Annotated[float, _seconds("scale-down-after", "Of spare capacity.", 0)] = Targets.down_after,
    # Ray
    ray_address: Annotated[
        str | None, option("ray-address", "Use this existing Ray cluster.", metavar="HOST:PORT|auto")
    ] = None,
    revision: Annotated[int, option("revision", "There, a higher one may change the deployment.", min=0)] = 0,
    token_file: TokenFile = None,
    cluster_address: Annotated[
        str | None, option("cluster-address", "Let other machines join at this address.", metavar="HOST:PORT")
    ] = None,
    allow_mixed_weights: Annotated[
        bool, option("allow-mixed-weights", "Let them bring other weights, such as a 4-bit copy.")
    ] = False,
    no_dashboard: Annotated[bool, option("no-dashboard", "Do not start Ray's dashboard.")] = False,
    ray_metrics_port: Annotated[
        int | None, option("ray-metrics-port", "For Ray's exporter here. Default: a free one.", min=1, max=65535)
    ] = None,
) -> None:
    """Serve a model: on this machine, or with --ray-address on an existing Ray cluster."""
    cluster_config = ClusterConfig(
        model=model,
        groups=parse_groups(prefill=prefill, decode=decode, colocated=colocated) or context.meta.get(_GROUPS, []),
        host=host,
        port=port,
        http_port=http_port,
        dtype=dtype,
        speculation=Speculation.parse(speculate),
        max_context=max_context,
        max_requests=max_requests,
        worker_memory=parse_bytes("--worker-memory", worker_memory),
        sparse_pages=sparse_pages,
        tensor_parallel=tensor_parallel,
        quantize=parse_quantize(quantize),
        random_weights=random_weights,
        gateway=GatewayConfig(
            served_model_names=tuple(served_model_name or ()),
            api_keys=tuple(api_key or ()),
            admin_key=admin_key,
            tls_cert=tls_cert,
            tls_key=tls_key,
            tool_parser=tool_parser,
            reasoning_parser=reasoning_parser,
            max_streams=max_streams,
        ),
        grace=grace,
        cluster_key=cluster_key,
        allow_unauthenticated=allow_unauthenticated,
        disaggregate=disaggregate,
        max_queue=max_queue,
        prefix_cache=not no_prefix_cache,
        snapshot_every=snapshot_every,
        worker_timeout=worker_timeout,
        recovery_timeout=recovery_timeout,
        stores=tuple(Address.parse("--store", shard) for shard in store or ()),
        store_replicas=store_replicas,
        store_memory=parse_bytes("--store-memory", store_memory),
        store_disk=store_disk,
        store_disk_size=parse_bytes("--store-disk-size", store_disk_size),
        redis=redis,
        shared_memory=not no_shared_memory,
        targets=Targets(target_ttft, target_itl, scale_up_after, scale_down_after),
        ray_address=parse_ray_address(ray_address) if ray_address else None,
        revision=revision,
        token_file=token_file,
        cluster_address=Address.parse("--cluster-address", cluster_address) if cluster_address else None,
        mixed_weights=allow_mixed_weights,
        dashboard=not no_dashboard,
        ray_metrics_port=ray_metrics_port,
    )
    logging.getLogger("baton").setLevel(logging.INFO)
    with suppress(KeyboardInterrupt), ready_cluster(cluster_config) as cluster:
        _announce(cluster_config, cluster)
        wait_for_signal(cluster.check, lambda: cluster.front.finish(grace))


def _announce(config: ClusterConfig, cluster: "Cluster") -> None:
    token = f" (its token is in {cluster.ray.token_path})" if cluster.ray.token_path else ""
    if cluster.ray.dashboard_url and config.dashboard:
        say(f"Ray dashboard: {cluster.ray.dashboard_url}{token}")
    elif config.dashboard and not config.ray_address:
        say("warning: Ray's dashboard did not start; it needs the whole of ray[default]")
    if config.cluster_address:
        say(f"Other machines: baton join {config.cluster_address}{token}")
    say(
        f"Ready: {config.model}, {cluster.front.router.max_context} tokens of context, "
        f"gRPC on {join_address(config.host, cluster.port)}, HTTP on {join_address(config.host, cluster.http_port)}"
    )
