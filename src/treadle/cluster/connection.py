"""Reaching a Ray cluster, and reserving devices on it."""

import contextlib
import importlib.util
import os
import socket
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Literal, Self

from treadle.cluster.pool import Pool, Site, reserve
from treadle.cluster.private import MARK, private_ray
from treadle.cluster.waiting import connected
from treadle.errors import InputError, summary

_FORWARDED = ("TREADLE_", "TRITON_INTERPRET", "NCCL_", "TORCH_NCCL_", "CUDA_DEVICE_MAX_CONNECTIONS")
_CONNECT_SECONDS = 5


class Cluster:
    """The Ray at `address` or `RAY_ADDRESS`, the one that this process is connected to, or else a private one.

    Closing it ends all that was started through it. A Ray that it did not start keeps running.
    """

    def __init__(
        self,
        address: str | None = None,
        *,
        device: Literal["auto", "gpu", "cpu"] = "auto",
        wait: float = 0,
        files: Sequence[str | os.PathLike[str]] = (),
    ) -> None:
        """`wait` is how many seconds devices may take to appear. `files` can be imported on every worker."""
        if importlib.util.find_spec("ray") is None:
            raise InputError("This needs Ray, which is not installed. Install Treadle with its `ray` extra.")
        import ray

        shipped = {Path(file).name: Path(file).read_bytes() for file in files}
        environment = {name: value for name, value in os.environ.items() if name.startswith(_FORWARDED)}
        address = address or os.environ.get("RAY_ADDRESS")
        with contextlib.ExitStack() as stack:
            if not ray.is_initialized():
                if address in (None, "", "local"):
                    address = stack.enter_context(private_ray(device == "cpu" or not _has_gpu()))
                stack.callback(connected.shutdown)
                _connect(str(address))
            if private := MARK in ray.cluster_resources():
                environment["HOME"] = str(Path.home())  # Ray's own processes have another.
            gpu = device == "gpu" or (device == "auto" and ray.cluster_resources().get("GPU", 0) > 0)
            self._site = Site(gpu, private, wait, environment, shipped, stack.pop_all())

    def reserve(self, devices: int, nodes: int | None = None, name: str = "the pool", *, cpu: bool = False) -> Pool:
        """Devices on as few nodes as possible, or spread evenly over `nodes`. Groups started on one pool share them.

        With `cpu`, they are cores even where the cluster has GPUs.
        """
        if devices < 1 or (nodes is not None and (nodes < 1 or devices % nodes)):
            raise InputError(f"{name} asks for {devices} devices, which cannot be spread evenly over {nodes} nodes.")
        return reserve(replace(self._site, gpu=False) if cpu else self._site, name, devices, nodes)

    def close(self) -> None:
        """Workers, reservations, the connection, and then a private Ray. Each goes even if the one before failed."""
        self._site.stack.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def _has_gpu() -> bool:
    import torch

    return torch.cuda.device_count() > 0  # Unlike `is_available`, this does not start CUDA.


def _connect(address: str) -> None:
    import ray

    if "://" in address:
        raise InputError(f"The Ray address {address} is a URL. Run Treadle on a node of the cluster, with host:port.")
    try:
        if address != "auto":  # Ray itself would keep trying for minutes.
            host, _, port = address.rpartition(":")
            socket.create_connection((host.strip("[]"), int(port)), _CONNECT_SECONDS).close()
        ray.init(address, logging_level="error")
    except (OSError, ValueError, OverflowError) as error:
        raise InputError(f"No Ray cluster answers at `{address}`. {summary(error)}") from None
