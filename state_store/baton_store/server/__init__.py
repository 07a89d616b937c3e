"""One shard of the state store. `shard` keeps the books over `memory` and `disk`; `service` puts gRPC in front."""

from baton_store.server.disk import DiskConfig
from baton_store.server.server import StoreServer

__all__ = ["DiskConfig", "StoreServer"]
