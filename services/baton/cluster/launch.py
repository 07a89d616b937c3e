"""Starts a local cluster. All that can be checked cheaply is checked before anything slow begins."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import NamedTuple

from baton.cluster.config import ClusterConfig, choose_dtype, default_groups
from baton.cluster.front import listen, running_front
from baton.cluster.ray_node import RayNode, head_node
from baton.gateway.served_model import ServedModel
from baton.router.router import WorkerAddress
from baton_protos.transport import join_address
from baton_store.access import StoreAccess
from baton_store.catalog import open_catalog
from baton_store.errors import StoreError
from baton_workers.checkpoint.loading import check_tensors
from baton_workers.checkpoint.locate import locate
from baton_workers.checkpoint.settings import Settings
from baton_workers.config import EngineConfig
from baton_workers.errors import SetupError
from baton_workers.host import usable_memory_bytes
from baton_workers.models.families import build_model

_STORE_SHARE = 0.15  # Of the host's memory.
_ROSTER_TIMEOUT_SECONDS = 20
_OWN_ADDRESS = {"0.0.0.0": "127.0.0.1", "::": "::1"}


class Cluster(NamedTuple):
    address: str  # Of the gRPC API, from this machine.
    port: int
    http_port: int
    ray: RayNode


@contextmanager
def running_cluster(config: ClusterConfig, say: Callable[[str], None]) -> Iterator[Cluster]:
    """Its ports answer on entry, while the workers are still loading."""
    with ExitStack() as stack:
        # Holding the gRPC port until it is needed also shows if both flags name the same one.
        placeholder = stack.enter_context(listen(config.host, config.port, "--port"))
        http = stack.enter_context(listen(config.host, config.http_port, "--http-port"))
        if config.cluster_address:
            listen(*config.cluster_address, "--cluster-address").close()
        try:
            open_catalog(config.redis)
        except StoreError as error:
            raise SetupError(f"--redis: {error}") from None

        folder = locate(config.model, weights=not config.random_weights, check=build_model)
        engine = EngineConfig(
            folder,
            random_weights=config.random_weights,
            speculation=config.speculation,
            max_context=config.max_context,
            max_requests=config.max_requests,
            memory_bytes=config.worker_memory,
            mixed_weights=config.mixed_weights,
        )
        check_tensors(*engine.open()[:2])
        model = ServedModel.read(config.model, folder)

        say("Starting Ray")
        node = stack.enter_context(head_node(config.dashboard, config.cluster_address))
        # These import Ray, which `head_node` must be the first to do.
        from baton.cluster.actors import StateStore, Workers, start, wait
        from baton.cluster.controller import CONTROLLER, Controller

        groups = config.groups or default_groups(node.devices, config.disaggregate)
        dtype = choose_dtype(config.dtype, groups, node.devices, Settings.read(folder / "config.json"))
        engine = replace(engine, dtype=dtype)
        say(f"Workers: {' '.join(map(str, groups))}, in {dtype}")
        store_bytes = config.store_memory or int(usable_memory_bytes() * _STORE_SHARE)
        store = start(StateStore, "state-store", store_bytes, config.redis, node.host)
        controller = start(Controller, CONTROLLER)
        workers = Workers(groups, engine, node, controller)
        store_address = wait(store.address.remote())
        wait(controller.found.remote(config.model, engine, store_address, workers.serve(store_address)))

        def roster() -> list[WorkerAddress]:
            return wait(controller.roster.remote(), _ROSTER_TIMEOUT_SECONDS)

        placeholder.close()
        http_port = http.getsockname()[1]
        port = stack.enter_context(running_front(config, model, roster, StoreAccess((store_address,)), http))
        yield Cluster(join_address(_OWN_ADDRESS.get(config.host, config.host), port), port, http_port, node)
