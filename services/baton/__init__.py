"""Baton: disaggregated inference for hybrid linear-attention models. These names are its public Python API."""

from baton.client import AsyncClient, Client
from baton.errors import BatonError
from baton_protos.v1.inference_pb2 import Batch, Chat, Sampling

__version__ = "0.1.0"
__all__ = ["AsyncClient", "Batch", "BatonError", "Chat", "Client", "Sampling", "__version__"]
