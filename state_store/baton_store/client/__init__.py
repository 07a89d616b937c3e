"""The state store's client. `client` chooses the shards, `link` talks to one, and `finder` asks the prefix index."""

from baton_store.client.client import StoreClient
from baton_store.client.prefixes import Found, Prefix

__all__ = ["Found", "Prefix", "StoreClient"]
