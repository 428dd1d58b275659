"""Stores and bare communicators, outside torch's global state."""

import os
import socket
from datetime import timedelta
from typing import Any

import psutil
import torch
import torch.distributed as dist

from treadle.accelerator.device import gpu_uuid
from treadle.compat.glibc import without_name_servers
from treadle.compat.torch import bare_group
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
    if device.type == "cuda":
        require_distinct(store, rank, size, gpu_uuid(device))
    return bare_group(store, rank, size, device, timeout, options)


def require_distinct(store: dist.Store, rank: int, size: int, gpu: str) -> None:
    """NCCL would hang or crash instead of saying this."""
    store.set(f"gpu/{rank}", gpu)
    gpus = store.multi_get([f"gpu/{other}" for other in range(size)])
    for other, theirs in enumerate(gpus):
        if (first := gpus.index(theirs)) != other:
            raise InputError(f"Ranks {first} and {other} of one NCCL group are both on the GPU {theirs.decode()}.")
