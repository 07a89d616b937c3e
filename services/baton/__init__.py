"""Baton: disaggregated inference for hybrid linear-attention models. These names are its public Python API."""

from baton.client import AsyncClient, Client
from baton.errors import BatonError
from baton_protos.v1.inference_pb2 import Sampling

__all__ = ["AsyncClient", "BatonError", "Client", "Sampling"]
