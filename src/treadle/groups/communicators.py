"""Stores and bare communicators, outside torch's global state. All use of its private names is in this file."""

import os
import socket
from datetime import timedelta
from typing import Any

import psutil
import torch
import torch.distributed as dist

from treadle.devices.resolver import without_name_servers
from treadle.errors import InputError


def host_store(host: str, timeout: timedelta) -> dist.TCPStore:
    """A store on a socket that is already bound: no other process can take the port, and only `host` is listened on."""
    listener = socket.create_server((host, 0), family=socket.AF_INET6 if ":" in host else socket.AF_INET, backlog=4096)
    port = listener.getsockname()[1]
    with without_name_servers(host):
        return dist.TCPStore(
            host, port, is_master=True, timeout=timeout, wait_for_workers=False, master_listen_fd=listener.detach()
        )


def reach_store(host: str, port: int, timeout: timedelta) -> dist.TCPStore:
    with without_name_servers(host):
        return dist.TCPStore(host, port, timeout=timeout)


def use_interface_of(host: str) -> None:
    """Left to themselves, gloo and NCCL guess an interface, and may listen on one that faces the world."""
    for name, addresses in psutil.net_if_addrs().items():
        if any(address.address == host for address in addresses):
            os.environ.setdefault("GLOO_SOCKET_IFNAME", name)
            os.environ.setdefault("NCCL_SOCKET_IFNAME", f"={name}")


def connect(
    store: dist.Store, rank: int, size: int, device: torch.device, timeout: timedelta, options: Any = None
) -> dist.ProcessGroup:
    """NCCL for a GPU, else gloo. Each store, or prefix of one, serves once."""
    backend: Any
    if device.type == "cuda":
        require_distinct(store, rank, size, str(torch.cuda.get_device_properties(device).uuid))
        options = options or dist.ProcessGroupNCCL.Options()
        options._timeout = timeout
        kind, backend = dist.ProcessGroup.BackendType.NCCL, dist.ProcessGroupNCCL(store, rank, size, options)
    else:
        if options is not None:
            options._timeout = timeout
        kind, backend = dist.ProcessGroup.BackendType.GLOO, dist.ProcessGroupGloo(store, rank, size, options or timeout)
    group = dist.ProcessGroup(store, rank, size)
    group._set_default_backend(kind)
    group._register_backend(torch.device(device.type), kind, backend)
    return group


def require_distinct(store: dist.Store, rank: int, size: int, gpu: str) -> None:
    """NCCL would hang or crash instead of saying this."""
    store.set(f"gpu/{rank}", gpu)
    gpus = store.multi_get([f"gpu/{other}" for other in range(size)])
    for other, theirs in enumerate(gpus):
        if (first := gpus.index(theirs)) != other:
            raise InputError(f"Ranks {first} and {other} of one NCCL group are both on the GPU {theirs.decode()}.")


class Identity(dist.ProcessGroup):
    """What torch expects of a group that is written in Python, apart from its collectives."""

    def __init__(self, name: str, rank: int, size: int, device: torch.device) -> None:
        super().__init__(rank, size)  # type: ignore[call-arg]
        self.device = device
        self._name = self._description = name

    @property
    def _device_types(self) -> list[torch.device]:
        # While it makes a group that has any, torch 2.15 attaches a recorder that only its own back ends can take.
        return [torch.device(self.device.type)] if self in dist.distributed_c10d._world.pg_map else []

    def getBackendName(self) -> str:
        return "nccl" if self.device.type == "cuda" else "gloo"

    def getGroupName(self) -> str:
        return self._name

    def setGroupName(self, name: str) -> None:
        self._name = name

    def getGroupDesc(self) -> str:
        return self._description

    def setGroupDesc(self, description: str) -> None:
        self._description = description
