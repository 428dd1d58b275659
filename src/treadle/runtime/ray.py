"""The launcher for Ray: a connection to a cluster, a placement group for each pool, and an actor for each worker."""

import contextlib
import importlib.util
import os
import socket
import threading
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import Future, InvalidStateError
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal, Self

from treadle.accelerator.device import gpu_count
from treadle.accelerator.kinds import accelerator
from treadle.errors import InputError, RunError, Unavailable, summary
from treadle.runtime.host import CallResult, Host, RankInfo
from treadle.runtime.private_ray import MARK, private_ray
from treadle.runtime.ray_actors import ActorPool
from treadle.runtime.waiting import Process
from treadle.runtime.workers import DEFAULT_TIMEOUT, Pool, WorkerGroup, WorkerSpec, forwarded_variables
from treadle.system.imports import pickled

with contextlib.suppress(ImportError):  # `Cluster` then says what to install.
    import ray
    from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

PLACE_SECONDS = 5  # Enough for Ray to place what fits, even just after an earlier run let it go.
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
            raise Unavailable(
                "Ray is not installed. Install Treadle with its `ray` extra, or launch a run with torchrun."
            )
        shipped = {Path(file).name: Path(file).read_bytes() for file in files}
        environment = forwarded_variables()
        address = address or os.environ.get("RAY_ADDRESS")
        with contextlib.ExitStack() as stack:
            if not ray.is_initialized():
                if address in (None, "", "local"):
                    address = stack.enter_context(private_ray(device == "cpu" or not gpu_count()))
                stack.callback(ray.shutdown)
                _connect(str(address))
            if private := MARK in ray.cluster_resources():
                environment["HOME"] = str(Path.home())  # Ray's own processes have another.
            gpu = device == "gpu" or (device == "auto" and ray.cluster_resources().get(accelerator().resource, 0) > 0)
            self._cluster = ClusterState(gpu, private, wait, environment, shipped, stack.pop_all())

    def reserve(self, devices: int, nodes: int | None = None, name: str = "the pool", *, cpu: bool = False) -> Pool:
        """Devices on as few nodes as possible, or spread evenly over `nodes`. Groups started on one pool share them.

        With `cpu`, they are cores even where the cluster has GPUs.
        """
        if devices < 1 or (nodes is not None and (nodes < 1 or devices % nodes)):
            raise InputError(f"{name} asks for {devices} devices, which cannot be spread evenly over {nodes} nodes.")
        return reserve(replace(self._cluster, gpu=False) if cpu else self._cluster, name, devices, nodes)

    def adopt(
        self,
        actors: Iterable[Any],
        *,
        role: str = "actor",
        backend: Literal["auto", "nccl", "gloo"] = "auto",
        rendezvous: Literal["tcp", "env"] = "tcp",
        options: Callable[[], Any] | None = None,
        timeout: float = DEFAULT_TIMEOUT,
    ) -> WorkerGroup[Any]:
        """Join Ray actors that already exist in torch's default group, ranked in this order. `Pool.start` has the rest.

        Closing the group destroys it, and the actors live on.
        """
        _require_connection()
        members = list(actors) if isinstance(actors, Iterable) else []
        pool = ActorPool(members, forwarded_variables(), self._cluster.stack)
        return pool.start(object, role=role, backend=backend, rendezvous=rendezvous, options=options, timeout=timeout)

    def close(self) -> None:
        """Workers, reservations, the connection, and then a private Ray. Each goes even if the one before failed."""
        self._cluster.stack.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def _connect(address: str) -> None:
    if "://" in address:
        raise InputError(f"The Ray address {address} is a URL. Run Treadle on a node of the cluster, with host:port.")
    try:
        if address != "auto":  # Ray itself would keep trying for minutes.
            host, _, port = address.rpartition(":")
            socket.create_connection((host.strip("[]"), int(port)), _CONNECT_SECONDS).close()
        ray.init(address, logging_level="error")
    except ray.exceptions.AuthenticationError as error:
        raise Unavailable(
            f"The Ray cluster at `{address}` needs its token. Put the one that its nodes were started with in "
            f"RAY_AUTH_TOKEN or ~/.ray/auth_token, and set RAY_AUTH_MODE as they do. {summary(error)}"
        ) from None
    except (OSError, ValueError, OverflowError) as error:
        raise Unavailable(f"No Ray cluster answers at `{address}`. {summary(error)}") from None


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
    gpu: str | None  # As the variable of visible devices names it.
    bundle: int


class RayPool(Pool):
    launcher = "ray"

    def __init__(self, cluster: ClusterState, placement: Any, slots: Sequence[Slot]) -> None:
        super().__init__(len(slots), cluster.gpu, cluster.stack)
        self._cluster = cluster
        self._placement = placement
        self._slots = in_rank_order(slots)
        self._nodes = _nodes()

    def spawn(self, spec: WorkerSpec, rank: int) -> Process:
        _require_connection()
        strategy = PlacementGroupSchedulingStrategy(self._placement, self._slots[rank].bundle)
        actor = ray.remote(Worker).options(num_cpus=0, scheduling_strategy=strategy).remote()
        environment = {**spec.environment, **self._cluster.environment}
        worker = pickled(spec.worker)  # It may live in one of the files, so it is unpickled after they arrive.
        return _Actor(actor, (self._rank_info(rank), environment, self._cluster.files, spec.timeout, worker))

    def host(self, rank: int) -> str:
        return self._nodes[self._slots[rank].node]["NodeManagerAddress"]

    def can_respawn(self, ranks: Sequence[int]) -> bool:
        """Ray moves the devices of a node that has gone."""
        alive = _nodes()
        return all(self._slots[rank].node in alive for rank in ranks)

    def _rank_info(self, rank: int) -> RankInfo:
        node_id = self._slots[rank].node
        node = self._nodes[node_id]
        scratch = str(Path(node["RayletSocketName"]).parent)
        cores = None if self._cluster.private else node["Resources"].get("CPU")
        slots = [(slot.node, slot.gpu) for slot in self._slots]
        return RankInfo.among(slots, rank, self.host(rank), scratch, cores, self._cluster.held[node_id])


def _require_connection() -> None:
    """Any use of Ray after its shutdown would start a new one."""
    if not ray.is_initialized():
        raise RunError("The cluster is closed.")


def _nodes() -> dict[str, Any]:
    """Those that are alive, by id."""
    _require_connection()
    return {node["NodeID"]: node for node in ray.nodes() if node["Alive"]}


def in_rank_order(slots: Sequence[Slot]) -> list[Slot]:
    """A node's ranks are consecutive and follow its GPUs' numbers, so that a local rank indexes the visible devices."""
    nodes = list(dict.fromkeys(slot.node for slot in slots))
    return sorted(slots, key=lambda slot: (nodes.index(slot.node), len(slot.gpu or ""), slot.gpu or ""))


def reserve(cluster: ClusterState, name: str, devices: int, nodes: int | None) -> Pool:
    sizes = [devices // nodes] * nodes if nodes else [1] * devices
    resource, share = (accelerator().resource, 1.0) if cluster.gpu else ("CPU", 0.001 if cluster.private else 1.0)
    roomy = [node["Resources"].get(resource, 0) >= devices * share for node in _nodes().values()]
    # PACK alone starts on whichever node has room for one device, and spills over although another could hold all.
    tries = [("STRICT_PACK", 0.0)] if not nodes and len(roomy) > 1 and any(roomy) else []
    for strategy, patience in [*tries, ("STRICT_SPREAD" if nodes else "PACK", cluster.wait)]:
        placement = ray.util.placement_group([{resource: size * share} for size in sizes], strategy)
        cluster.stack.callback(ray.util.remove_placement_group, placement)
        if placement.wait(PLACE_SECONDS + patience):
            break
        ray.util.remove_placement_group(placement)
    else:
        raise Unavailable(_shortage(cluster, name, resource, devices, nodes))
    node_of = ray.util.placement_group_table(placement)["bundles_to_node_id"]
    gpus = _gpus(placement, sizes) if cluster.gpu else [[None] * size for size in sizes]
    slots = [Slot(node_of[bundle], gpu, bundle) for bundle, held in enumerate(gpus) for gpu in held]
    cluster.held.update(slot.node for slot in slots)
    return RayPool(cluster, placement, slots)


def _gpus(placement: Any, sizes: Sequence[int]) -> Sequence[Sequence[str | None]]:
    """Which GPUs each bundle holds. Workers then ask Ray for none, so any number of roles can share them."""
    resource = accelerator().resource
    held = ray.remote(lambda: ray.get_runtime_context().get_accelerator_ids()[resource])

    def ask(bundle: int, size: int) -> Any:
        amount: Any = {"num_gpus": size} if resource == "GPU" else {"resources": {resource: size}}
        strategy = PlacementGroupSchedulingStrategy(placement, bundle)
        return held.options(num_cpus=0, scheduling_strategy=strategy, **amount).remote()

    return ray.get([ask(bundle, size) for bundle, size in enumerate(sizes)], timeout=DEFAULT_TIMEOUT)


def _shortage(cluster: ClusterState, name: str, resource: str, devices: int, nodes: int | None) -> str:
    totals = [int(node["Resources"].get(resource, 0)) for node in _nodes().values()]
    asked = f"{devices} {resource}s" + (f" on {nodes} nodes" if nodes else "")
    ours = f", after {cluster.held.total()} for other roles" if cluster.held else ""
    return (
        f"The cluster is too small: {name} asks for {asked}, and {int(ray.available_resources().get(resource, 0))} "
        f"are free{ours}. It has {sum(totals)} in all, by node: {', '.join(map(str, totals))}. "
        "If it scales up by itself, set ray.wait to the seconds that may take."
    )


class Worker:
    """Ray copies an actor's class by value, so the real one stays behind this."""

    def __init__(self) -> None:
        self._host = Host()

    async def stack(self) -> str:
        return self._host.stack()

    async def invoke(self, payload: bytes) -> CallResult:
        return await self._host.invoke(payload)


class _Actor:
    """A `Process`. Once it is killed it never touches Ray, so the cluster can close while other threads wait for it."""

    def __init__(self, actor: Any, set_up: tuple[Any, ...]) -> None:
        self._actor = actor
        self._lock = threading.Lock()
        self._killed = False
        self._open: dict[Future[Any], Any] = {}  # With Ray's references, which must stay alive.
        self.started = self.invoke(Host.set_up, set_up, {})

    def invoke(self, function: Callable[..., Any], args: Any, kwargs: Mapping[str, Any]) -> Future[CallResult]:
        return self._ask(self._actor.invoke, pickled((function, args, kwargs)))

    def stack(self) -> Future[str]:
        return self._ask(self._actor.stack)

    def kill(self) -> None:
        with self._lock:
            self._killed = True
        for future in list(self._open):
            self._resolve(future, None, "It was ended.")
        ray.kill(self._actor)

    def _ask(self, method: Any, *args: Any) -> Future[Any]:
        future = Future[Any]()
        future.set_running_or_notify_cancel()

        def arrived(reply: Future[Any]) -> None:
            if error := reply.exception():
                self._resolve(future, None, str(error).strip().rpartition("\n")[2])
            else:
                self._resolve(future, reply.result())

        with self._lock:
            if self._killed:
                self._resolve(future, None, "It was ended.")
            else:
                self._open[future] = method.remote(*args)
                self._open[future].future().add_done_callback(arrived)
        return future

    def _resolve(self, future: Future[Any], value: Any, death: str | None = None) -> None:
        self._open.pop(future, None)
        with contextlib.suppress(InvalidStateError):  # A kill and a reply can cross.
            if death is None:
                future.set_result(value)
            else:
                future.set_exception(RunError(death))
