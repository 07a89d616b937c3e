"""The state store's server: `blobs` keeps the bytes and the budget, `service` puts gRPC in front."""

from baton_store.server.service import StoreServer

__all__ = ["StoreServer"]
