"""Starts a local cluster. All that can be checked cheaply is checked before anything slow begins."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import NamedTuple

from baton.cluster.config import ClusterConfig, choose_dtype, default_groups
from baton.cluster.front import listen, running_front
from baton.cluster.local_ray import LocalRay, local_ray
from baton.gateway.served_model import ServedModel
from baton_protos.transport import join_address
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
_OWN_ADDRESS = {"0.0.0.0": "127.0.0.1", "::": "::1"}


class Cluster(NamedTuple):
    address: str  # Of the gRPC API, from this machine.
    port: int
    http_port: int
    ray: LocalRay


@contextmanager
def running_cluster(config: ClusterConfig, say: Callable[[str], None]) -> Iterator[Cluster]:
    """Its ports answer on entry, while the workers are still loading."""
    with ExitStack() as stack:
        # Holding the gRPC port until it is needed also shows if both flags name the same one.
        placeholder = stack.enter_context(listen(config.host, config.port, "--port"))
        http = stack.enter_context(listen(config.host, config.http_port, "--http-port"))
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
        )
        check_tensors(*engine.open()[:2])
        model = ServedModel.read(config.model, folder)

        say("Starting Ray")
        ray = stack.enter_context(local_ray(config.dashboard))
        from baton.cluster.actors import start_actors  # Imports Ray, which `local_ray` must be the first to do.

        groups = config.groups or default_groups(ray.gpus, config.disaggregate)
        dtype = choose_dtype(config.dtype, groups, Settings.read(folder / "config.json"))
        say(f"Workers: {' '.join(map(str, groups))}, in {dtype}")
        store_bytes = config.store_memory or int(usable_memory_bytes() * _STORE_SHARE)
        actors = start_actors(groups, replace(engine, dtype=dtype), ray.gpus, store_bytes, config.redis)

        placeholder.close()
        http_port = http.getsockname()[1]
        port = stack.enter_context(running_front(config, model, actors.workers, actors.store_address, http))
        yield Cluster(join_address(_OWN_ADDRESS.get(config.host, config.host), port), port, http_port, ray)
