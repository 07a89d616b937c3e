"""Starts and stops the parts of a shard."""

import socket
import threading
from contextlib import ExitStack, closing

from grpc_health.v1 import health, health_pb2_grpc

from baton_protos.transport import internal_server, join_address
from baton_protos.v1.store_pb2 import SharedMemoryOffer
from baton_store.catalog import Catalog
from baton_store.errors import StoreError
from baton_store.server.disk import DiskConfig
from baton_store.server.door import Door
from baton_store.server.service import StoreService
from baton_store.server.shard import Shard
from baton_store.sharing import place

_THREADS = 256  # Each stream of blobs takes one. They start as they are needed.
_SWEEP_SECONDS = 0.5


class StoreServer:
    """Serves from construction until `close`, which closes the catalog too. Raises StoreError if it cannot start."""

    def __init__(
        self,
        budget_bytes: int,
        catalog: Catalog,
        host: str = "127.0.0.1",
        *,
        port: int = 0,
        advertise: str | None = None,
        key: str | None = None,
        disk: DiskConfig | None = None,
        shared_memory: bool = True,
    ) -> None:
        """Port 0 is any free one. `advertise` is the HOST:PORT by which clients know this shard."""
        with ExitStack() as parts:
            parts.callback(catalog.close)
            self._shard = Shard(budget_bytes, catalog, disk)
            parts.callback(self._shard.close)
            try:
                server, bound = internal_server(host, _THREADS, key, port)
            except RuntimeError:
                raise StoreError(f"cannot listen on {join_address(host, port)}") from None
            if host in ("0.0.0.0", "::"):
                bound = join_address(socket.gethostname(), int(bound.rpartition(":")[2]))
            self.address = advertise or bound

            offer = SharedMemoryOffer()
            if shared_memory and (here := place()):
                offer = parts.enter_context(closing(Door(self._shard, here))).offer
            StoreService(self._shard, catalog, self.address, offer).add_to(server)
            health_pb2_grpc.add_HealthServicer_to_server(health.HealthServicer(), server)
            catalog.start(self.address)
            server.start()
            parts.callback(lambda: server.stop(grace=None).wait())

            closed = threading.Event()
            parts.callback(closed.set)
            threading.Thread(target=self._sweep, args=[closed], name="lease sweeper", daemon=True).start()
            self._parts = parts.pop_all()

    def close(self) -> None:
        self._parts.close()

    def _sweep(self, closed: threading.Event) -> None:
        while not closed.wait(_SWEEP_SECONDS):
            self._shard.release_expired()
