"""Devices, held by a placement group, and where each worker that is started on them stands."""

import contextlib
import importlib.util
import os
import socket
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal, Self

from treadle.errors import InputError, summary
from treadle.runtime.host import RankInfo
from treadle.runtime.private_ray import MARK, private_ray
from treadle.runtime.waiting import connected
from treadle.runtime.workers import WorkerGroup, WorkerSpec

PLACE_SECONDS = 5  # Enough for Ray to place what fits, even just after an earlier run let it go.
DEFAULT_TIMEOUT, DEFAULT_SILENCE = 1800.0, 120.0


@dataclass(frozen=True)
class ClusterState:
    """What all the pools of one connection share."""

    gpu: bool
    private: bool
    wait: float
    environment: Mapping[str, str]
    files: Mapping[str, bytes]
    stack: ExitStack
    held: Counter[str] = field(default_factory=Counter)  # Devices, by node.


@dataclass(frozen=True)
class Slot:
    """One device."""

    node: str  # Ray's id. Addresses do not tell nodes apart.
    gpu: str | None  # As CUDA_VISIBLE_DEVICES names it.
    bundle: int


class Pool:
    def __init__(self, cluster: ClusterState, placement: Any, slots: Sequence[Slot]) -> None:
        self.gpu = cluster.gpu
        self._cluster = cluster
        self._placement = placement
        self._slots = in_rank_order(slots)

    def start(
        self,
        worker: Callable[..., Any],
        *args: Any,
        role: str = "worker",
        backend: Literal["auto", "nccl", "gloo"] | None = "auto",
        rendezvous: Literal["tcp", "env"] = "tcp",
        options: Callable[[], Any] | None = None,
        timeout: float = DEFAULT_TIMEOUT,
        silence: float = DEFAULT_SILENCE,
        wait: bool = True,
        environment: Mapping[str, str] | None = None,
    ) -> WorkerGroup:
        """A process on each device, joined in torch's default group unless `backend` is None, holding `worker(*args)`.

        `options` makes the back end's own options. `timeout` is in seconds, for each collective and for each call, and
        a process that answers nothing for `silence` seconds is frozen. Without `wait`, call the group's `ready` later.
        `environment` is set before CUDA starts. The variables that are passed on from this process come first.
        """
        if backend not in ("auto", "nccl", "gloo", None) or rendezvous not in ("tcp", "env"):
            raise InputError("The backend is auto, nccl, gloo or None, and the rendezvous is tcp or env.")
        cluster = self._cluster
        variables = {**(environment or {}), **cluster.environment}
        spec = WorkerSpec(worker, args, role, backend, rendezvous, options, timeout, silence, variables, cluster.files)
        group = WorkerGroup(spec, self._placement, self._places())
        cluster.stack.callback(group.close)
        return group.ready() if wait else group

    def _places(self) -> list[RankInfo]:
        import ray

        cluster, slots, nodes = self._cluster, self._slots, {node["NodeID"]: node for node in ray.nodes()}
        places = []
        for rank, slot in enumerate(slots):
            neighbours, node = [other for other in slots if other.node == slot.node], nodes[slot.node]
            places.append(
                RankInfo(
                    bundle=slot.bundle,
                    node=slot.node,
                    rank=rank,
                    size=len(slots),
                    local_rank=rank - slots.index(neighbours[0]),
                    local_size=len(neighbours),
                    node_rank=list(dict.fromkeys(other.node for other in slots)).index(slot.node),
                    host=node["NodeManagerAddress"],
                    scratch=str(Path(node["RayletSocketName"]).parent),
                    visible=",".join(other.gpu for other in neighbours if other.gpu is not None),
                    cores=None if cluster.private else node["Resources"].get("CPU"),
                    sharing=cluster.held[slot.node],
                )
            )
        return places


def in_rank_order(slots: Sequence[Slot]) -> list[Slot]:
    """A node's ranks are consecutive and follow its GPUs' numbers, so that a local rank indexes the visible devices."""
    nodes = list(dict.fromkeys(slot.node for slot in slots))
    return sorted(slots, key=lambda slot: (nodes.index(slot.node), len(slot.gpu or ""), slot.gpu or ""))


def reserve(cluster: ClusterState, name: str, devices: int, nodes: int | None) -> Pool:
    import ray

    sizes = [devices // nodes] * nodes if nodes else [1] * devices
    resource, share = ("GPU", 1.0) if cluster.gpu else ("CPU", 0.001 if cluster.private else 1.0)
    roomy = [node["Resources"].get(resource, 0) >= devices * share for node in ray.nodes() if node["Alive"]]
    # PACK alone starts on whichever node has room for one device, and spills over although another could hold all.
    tries = [("STRICT_PACK", 0.0)] if not nodes and len(roomy) > 1 and any(roomy) else []
    for strategy, patience in [*tries, ("STRICT_SPREAD" if nodes else "PACK", cluster.wait)]:
        placement = ray.util.placement_group([{resource: size * share} for size in sizes], strategy)
        cluster.stack.callback(ray.util.remove_placement_group, placement)
        if placement.wait(PLACE_SECONDS + patience):
            break
        ray.util.remove_placement_group(placement)
    else:
        raise InputError(_shortage(cluster, name, resource, devices, nodes))
    node_of = ray.util.placement_group_table(placement)["bundles_to_node_id"]
    gpus = _gpus(placement, sizes) if cluster.gpu else [[None] * size for size in sizes]
    slots = [Slot(node_of[bundle], gpu, bundle) for bundle, held in enumerate(gpus) for gpu in held]
    cluster.held.update(slot.node for slot in slots)
    return Pool(cluster, placement, slots)


def _gpus(placement: Any, sizes: Sequence[int]) -> Sequence[Sequence[str | None]]:
    """Which GPUs each bundle holds. Workers then ask Ray for none, so any number of roles can share them."""
    import ray
    from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

    ask = ray.remote(lambda: [str(gpu) for gpu in ray.get_gpu_ids()])
    asked = [
        ask.options(num_cpus=0, num_gpus=size, scheduling_strategy=PlacementGroupSchedulingStrategy(placement, bundle))
        for bundle, size in enumerate(sizes)
    ]
    return ray.get([task.remote() for task in asked], timeout=DEFAULT_TIMEOUT)


def _shortage(cluster: ClusterState, name: str, resource: str, devices: int, nodes: int | None) -> str:
    import ray

    totals = [int(node["Resources"].get(resource, 0)) for node in ray.nodes() if node["Alive"]]
    asked = f"{devices} {resource}s" + (f" on {nodes} nodes" if nodes else "")
    ours = f", after {cluster.held.total()} for other roles" if cluster.held else ""
    return (
        f"The cluster is too small: {name} asks for {asked}, and {int(ray.available_resources().get(resource, 0))} "
        f"are free{ours}. It has {sum(totals)} in all, by node: {', '.join(map(str, totals))}. "
        "If it scales up by itself, set ray.wait to the seconds that may take."
    )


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
            self._cluster = ClusterState(gpu, private, wait, environment, shipped, stack.pop_all())

    def reserve(self, devices: int, nodes: int | None = None, name: str = "the pool", *, cpu: bool = False) -> Pool:
        """Devices on as few nodes as possible, or spread evenly over `nodes`. Groups started on one pool share them.

        With `cpu`, they are cores even where the cluster has GPUs.
        """
        if devices < 1 or (nodes is not None and (nodes < 1 or devices % nodes)):
            raise InputError(f"{name} asks for {devices} devices, which cannot be spread evenly over {nodes} nodes.")
        return reserve(replace(self._cluster, gpu=False) if cpu else self._cluster, name, devices, nodes)

    def close(self) -> None:
        """Workers, reservations, the connection, and then a private Ray. Each goes even if the one before failed."""
        self._cluster.stack.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def _has_gpu() -> bool:
    from treadle.accelerator.device import gpu_count

    return gpu_count() > 0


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
