"""Starts a gateway, and the cluster behind it. All that can be checked cheaply is checked before anything slow."""

import ipaddress
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

from baton.cluster.config import Address, ClusterConfig, Dtype, choose_dtype, default_groups
from baton.cluster.deployment import BuiltInStore, Deployment, Identity
from baton.cluster.front import Front, listen, running_front
from baton.cluster.groups import check_devices, plan_pools, with_ranks
from baton.cluster.ray_node import RayNode, gateway_node, head_node, idle_node
from baton.cluster.security import Secrets, find_ray_token, key_from_token
from baton.gateway.served_model import ServedModel
from baton.router.router import WorkerAddress
from baton_protos.transport import join_address
from baton_protos.v1.inference_pb2 import WorkerStatus
from baton_store.catalog import open_catalog
from baton_store.errors import StoreError
from baton_store.server import DiskConfig
from baton_workers.checkpoint.loading import check_tensors
from baton_workers.checkpoint.locate import DEMO, locate
from baton_workers.checkpoint.settings import Settings
from baton_workers.config import EngineConfig
from baton_workers.errors import SetupError
from baton_workers.models.families import build_model
from baton_workers.models.sharding import Rank

if TYPE_CHECKING:
    from baton.cluster.attachment import Attachment

_OWN_ADDRESS = {"0.0.0.0": "127.0.0.1", "::": "::1"}
_POLL_SECONDS = 0.1
_NOTICE_SECONDS = 30


@dataclass(frozen=True)
class Cluster:
    address: str  # Of the gRPC API, from this machine.
    port: int
    http_port: int
    front: Front
    ray: RayNode
    attachment: "Attachment"

    def check(self) -> None:
        """Raises SetupError if this gateway has nothing left to serve."""
        _check(self.attachment, self.ray)

    def loading(self) -> Sequence[WorkerStatus]:
        """The workers to wait for. Once a deployment has served, a worker that fails is the controller's concern."""
        self.check()
        view = self.attachment.view
        return () if view.has_served else view.statuses

    def wait_until_routable(self) -> None:
        while not self.front.router.max_context:
            self.check()
            time.sleep(_POLL_SECONDS)


@contextmanager
def running_cluster(config: ClusterConfig, say: Callable[[str], None]) -> Iterator[Cluster]:
    """Its ports answer on entry, while the workers are still loading."""
    with ExitStack() as stack:
        # Holding the gRPC port until it is needed also shows if both flags name the same one.
        placeholder = stack.enter_context(listen(config.host, config.port, "--port"))
        http = stack.enter_context(listen(config.host, config.http_port, "--http-port"))
        if config.cluster_address:
            listen(*config.cluster_address, "--cluster-address").close()
        if config.ray_metrics_port:
            listen("127.0.0.1", config.ray_metrics_port, "--ray-metrics-port").close()
        try:
            open_catalog(config.redis)
        except StoreError as error:
            raise SetupError(f"--redis: {error}") from None
        engine = _checked_engine(config)
        model = ServedModel.read(config.model, engine.folder)

        say(f"Connecting to Ray at {config.ray_address}" if config.ray_address else "Starting Ray")
        node = stack.enter_context(gateway_node(config) if config.ray_address else head_node(config))
        from baton.cluster.attachment import Attachment, deploy  # This imports Ray, which the node must do first.

        # Shards that were started apart cannot know a key that is made up here.
        made_up = key_from_token(node.token) if node.token and not config.stores else None
        secrets = Secrets(config.cluster_key or made_up, config.redis)
        if not secrets.cluster_key and not node.is_loopback and not config.allow_unauthenticated:
            raise SetupError("workers would take calls from anyone: give --cluster-key, or --allow-unauthenticated")
        attachment = Attachment(deploy(_plan(config, engine, node, secrets, say), say), secrets)
        if config.cluster_address:
            stack.callback(attachment.dismiss)
        stack.enter_context(attachment.following())
        _wait_for_addresses(attachment, node, say)

        fronts: list[Front] = []
        late = attachment.view.has_served

        def roster() -> Sequence[WorkerAddress]:
            """A router starts by waiting for every worker that it is given. A later gateway need not."""
            view, settled = attachment.view, fronts and fronts[0].router.max_context
            unready = {status.id for status in view.statuses if status.state != "ready"}
            return [worker for worker in view.workers if settled or not late or worker.id not in unready]

        placeholder.close()
        http_port, store = http.getsockname()[1], attachment.view.store
        assert store
        port = stack.enter_context(running_front(config, model, roster, store, http, started=fronts.append))
        attachment.queued = lambda: fronts[0].router.queued
        address = join_address(_OWN_ADDRESS.get(config.host, config.host), port)
        yield Cluster(address, port, http_port, fronts[0], node, attachment)


@contextmanager
def taking_down(head: Address, token_file: Path | None, allow_unauthenticated: bool) -> Iterator[list[str]]:
    """Gives the names of the actors that it ended. Gateways and joined machines notice, and end too."""
    with idle_node(head, None, find_ray_token(token_file, look_at_home=True), allow_unauthenticated):
        from baton.cluster.controller import end_actors

        yield end_actors()


def _checked_engine(config: ClusterConfig) -> EngineConfig:
    """On an existing cluster the gateway has no use for weights, so the workers fetch and check their own."""
    weights = not config.random_weights and not config.ray_address
    degrees = {group.ranks for group in with_ranks(config.groups, config.tensor_parallel)} or {config.tensor_parallel}

    def check(settings: Settings) -> None:
        for degree in sorted(degrees):
            build_model(settings).shard(Rank(0, degree))

    engine = EngineConfig(
        locate(config.model, weights=weights, check=check),
        random_weights=config.random_weights,
        speculation=config.speculation,
        max_context=config.max_context,
        mixed_weights=config.mixed_weights,
        sparse_pages=config.sparse_pages,
        quantize=config.quantize,
    )
    if not config.ray_address:
        check_tensors(*engine.open()[:2])
    return engine


def _plan(
    config: ClusterConfig, engine: EngineConfig, node: RayNode, secrets: Secrets, say: Callable[[str], None]
) -> Deployment:
    local = not config.ray_address
    degree = config.tensor_parallel
    groups = with_ranks(config.groups or default_groups(node.devices, config.disaggregate, degree), degree)
    dtype = choose_dtype(config.dtype, groups, node.devices, Settings.read(engine.folder / "config.json"))
    say(f"Workers: {' '.join(map(str, groups))}, in {dtype}")
    if local:
        check_devices(groups, node.devices)
    pools = plan_pools(
        groups, node.devices, config.max_requests, config.worker_memory, node_id=node.id if local else None
    )
    if any(pool.shape.processes > 1 > pool.shape.resources.get("GPU", 1) for pool in pools):
        say("warning: ranks that share a GPU talk through the host and use no CUDA graphs, which is slow")
    is_folder = config.model != DEMO and Path(config.model).expanduser().is_dir()
    disk = DiskConfig(config.store_disk.absolute(), config.store_disk_size or 0) if config.store_disk else None
    built_in = BuiltInStore(config.store_memory, disk, _head_name(config, node))
    return Deployment(
        Identity.of(replace(config, dtype=Dtype(dtype)), secrets),
        config.model,
        str(engine.folder) if local or is_folder else config.model,
        replace(engine, dtype=dtype),
        pools,
        config.targets,
        tuple(map(str, config.stores)) or built_in,
        config.store_replicas,
        config.shared_memory,
        Path.home() if local else None,
    )


def _head_name(config: ClusterConfig, node: RayNode) -> str | None:
    if not config.ray_address or node.host == "127.0.0.1":
        return None
    try:
        ipaddress.ip_address(config.ray_address.host)
    except ValueError:
        return config.ray_address.host
    return None


def _wait_for_addresses(attachment: "Attachment", node: RayNode, say: Callable[[str], None]) -> None:
    notice_at = time.monotonic() + _NOTICE_SECONDS
    while True:
        _check(attachment, node)
        view = attachment.view
        if view.store and view.has_served:
            return
        if view.trouble:
            raise SetupError(f"the state store could not start: {view.trouble}")
        for status in view.statuses:
            if status.state == "failed":
                raise SetupError(f"worker {status.id} could not start: {status.detail}")
        listening = {worker.id for worker in view.workers}
        missing = [status for status in view.statuses if status.id not in listening]
        if view.statuses and not missing:
            return
        if missing and time.monotonic() > notice_at:
            say("; ".join(f"{status.id}: {status.detail}" for status in missing))
            notice_at += _NOTICE_SECONDS
        time.sleep(_POLL_SECONDS)


def _check(attachment: "Attachment", node: RayNode) -> None:
    if attachment.is_over:
        raise SetupError("the deployment was taken down, or replaced by a later revision")
    if not node.is_alive():
        raise SetupError("this machine's Ray node has ended: its cluster is gone, or has given it up for dead")
