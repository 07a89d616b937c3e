"""Collectives on torch.distributed: NCCL if each rank has a GPU of its own, and otherwise gloo, through the host."""

import os
import socket
from typing import Any

import psutil
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from baton_workers.config import EngineConfig, Peers
from baton_workers.errors import SetupError


class TorchCollectives:
    def __init__(self, peers: Peers, degree: int, device: torch.device) -> None:
        self._number, self._degree = peers.number, degree
        # Their ports take no key, so they face the network only if they must.
        if len(set(peers.exchange(peers.host))) == 1:
            peers = peers._replace(host="127.0.0.1")
        cards = peers.exchange(str(torch.cuda.get_device_properties(device).uuid) if device.type == "cuda" else None)
        self.on_device = len(set(cards)) == degree  # Only then can a CUDA graph hold them.
        self._store = _meet(peers, degree)
        self._group: Any = (_nccl if self.on_device else _gloo)(self._store, peers, degree)

    def sum(self, x: Tensor) -> Tensor:
        total = self._reachable(x)
        self._group.allreduce([total]).wait()
        return total.to(x.device)

    def join(self, x: Tensor, columns: int) -> Tensor:
        own = self._reachable(x)
        parts = [torch.empty_like(own) for _ in range(self._degree)]
        self._group.allgather([parts], [own]).wait()
        return torch.cat(parts, dim=1)[:, :columns].contiguous().to(x.device)

    def embed(self, table: Tensor, ids: Tensor) -> Tensor:
        elsewhere = ids // len(table) != self._number
        return self.sum(F.embedding(ids % len(table), table).masked_fill_(elsewhere[:, None], 0))

    def _reachable(self, x: Tensor) -> Tensor:
        return (x if self.on_device else x.cpu()).contiguous()


def connect(config: EngineConfig, device: torch.device) -> TorchCollectives | None:
    return TorchCollectives(config.peers, config.tensor_parallel, device) if config.peers else None


def _meet(peers: Peers, degree: int) -> dist.Store:
    """The leader binds the port itself, or the store would listen on every address of its machine."""
    if peers.number:
        host, port = peers.exchange(None)[0]
        return dist.TCPStore(host, port, degree)
    listener = socket.create_server((peers.host, 0), family=socket.AF_INET6 if ":" in peers.host else socket.AF_INET)
    port = listener.getsockname()[1]
    store = dist.TCPStore(peers.host, port, degree, True, wait_for_workers=False, master_listen_fd=listener.detach())
    peers.exchange([peers.host, port])
    return store


def _gloo(store: dist.Store, peers: Peers, degree: int) -> Any:
    """Left alone, it would listen wherever the machine's name leads."""
    gloo: Any = dist.ProcessGroupGloo
    options = gloo._Options()
    options._devices = [gloo.create_device(hostname=peers.host)]
    return gloo(store, peers.number, degree, options)


def _nccl(store: dist.Store, peers: Peers, degree: int) -> Any:
    if not dist.is_nccl_available():
        raise SetupError("--tensor-parallel across GPUs needs a build of PyTorch with NCCL")
    for interface, addresses in psutil.net_if_addrs().items():
        if any(address.address == peers.host for address in addresses):
            os.environ.setdefault("NCCL_SOCKET_IFNAME", f"={interface}")
    dist.init_process_group("nccl", store=store, rank=peers.number, world_size=degree)
    return dist.group.WORLD
