"""Devices, held by a placement group, and where each worker that is started on them stands."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from treadle.cluster.host import Place
from treadle.cluster.workers import Recipe, WorkerGroup
from treadle.errors import InputError

PLACE_SECONDS = 5  # Enough for Ray to place what fits, even just after an earlier run let it go.
DEFAULT_TIMEOUT, DEFAULT_SILENCE = 1800.0, 120.0


@dataclass(frozen=True)
class Site:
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
    def __init__(self, site: Site, placement: Any, slots: Sequence[Slot]) -> None:
        self.gpu = site.gpu
        self._site = site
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
        site = self._site
        variables = {**(environment or {}), **site.environment}
        recipe = Recipe(worker, args, role, backend, rendezvous, options, timeout, silence, variables, site.files)
        group = WorkerGroup(recipe, self._placement, self._places())
        site.stack.callback(group.close)
        return group.ready() if wait else group

    def _places(self) -> list[Place]:
        import ray

        site, slots, nodes = self._site, self._slots, {node["NodeID"]: node for node in ray.nodes()}
        places = []
        for rank, slot in enumerate(slots):
            neighbours, node = [other for other in slots if other.node == slot.node], nodes[slot.node]
            places.append(
                Place(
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
                    cores=None if site.private else node["Resources"].get("CPU"),
                    sharing=site.held[slot.node],
                )
            )
        return places


def in_rank_order(slots: Sequence[Slot]) -> list[Slot]:
    """A node's ranks are consecutive and follow its GPUs' numbers, so that a local rank indexes the visible devices."""
    nodes = list(dict.fromkeys(slot.node for slot in slots))
    return sorted(slots, key=lambda slot: (nodes.index(slot.node), len(slot.gpu or ""), slot.gpu or ""))


def reserve(site: Site, name: str, devices: int, nodes: int | None) -> Pool:
    import ray

    sizes = [devices // nodes] * nodes if nodes else [1] * devices
    resource, share = ("GPU", 1.0) if site.gpu else ("CPU", 0.001 if site.private else 1.0)
    roomy = [node["Resources"].get(resource, 0) >= devices * share for node in ray.nodes() if node["Alive"]]
    # PACK alone starts on whichever node has room for one device, and spills over although another could hold all.
    tries = [("STRICT_PACK", 0.0)] if not nodes and len(roomy) > 1 and any(roomy) else []
    for strategy, patience in [*tries, ("STRICT_SPREAD" if nodes else "PACK", site.wait)]:
        placement = ray.util.placement_group([{resource: size * share} for size in sizes], strategy)
        site.stack.callback(ray.util.remove_placement_group, placement)
        if placement.wait(PLACE_SECONDS + patience):
            break
        ray.util.remove_placement_group(placement)
    else:
        raise InputError(_shortage(site, name, resource, devices, nodes))
    node_of = ray.util.placement_group_table(placement)["bundles_to_node_id"]
    gpus = _gpus(placement, sizes) if site.gpu else [[None] * size for size in sizes]
    slots = [Slot(node_of[bundle], gpu, bundle) for bundle, held in enumerate(gpus) for gpu in held]
    site.held.update(slot.node for slot in slots)
    return Pool(site, placement, slots)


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


def _shortage(site: Site, name: str, resource: str, devices: int, nodes: int | None) -> str:
    import ray

    totals = [int(node["Resources"].get(resource, 0)) for node in ray.nodes() if node["Alive"]]
    asked = f"{devices} {resource}s" + (f" on {nodes} nodes" if nodes else "")
    ours = f", after {site.held.total()} for other roles" if site.held else ""
    return (
        f"The cluster is too small: {name} asks for {asked}, and {int(ray.available_resources().get(resource, 0))} "
        f"are free{ours}. It has {sum(totals)} in all, by node: {', '.join(map(str, totals))}. "
        "If it scales up by itself, set ray.wait to the seconds that may take."
    )
