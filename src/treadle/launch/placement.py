"""The devices that a config asks a launcher for, and whether a torchrun job has just those."""

import contextlib
import logging
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass

from treadle.config import Config
from treadle.config.roles import Role
from treadle.errors import InputError
from treadle.runtime.torchrun import place
from treadle.runtime.torchrun_job import Job, joined
from treadle.system.processes import under_torchrun

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class PoolRequest:
    roles: tuple[str, ...]
    devices: int
    nodes: int | None
    attached: bool  # Its workers only talk to servers.

    @property
    def name(self) -> str:
        return " with ".join(self.roles)


def pool_requests(config: Config, roles: Iterable[Role]) -> list[PoolRequest]:
    """Those that must be spread over nodes come first, since the others fit wherever there is room."""
    requests = []
    for names in dict.fromkeys(config.pool_of(role) for role in roles if role.section.workers):
        sharing = [config.roles[name] for name in names]
        nodes = next((section.nodes for section in sharing if section.nodes != "auto"), None)
        requests.append(PoolRequest(names, sharing[0].workers, nodes, bool(getattr(sharing[0], "urls", ()))))
    return sorted(requests, key=lambda request: -(request.nodes or 0))


def launched(config: Config) -> contextlib.AbstractContextManager[None]:
    """Around a run. If it is on torchrun, only rank 0 enters, and the other ranks serve it until they exit."""
    if config.runtime == "torchrun" and not under_torchrun():
        raise InputError(
            "runtime is torchrun, but torchrun did not start this process. "
            f"Run `torchrun --standalone --nproc-per-node={config.devices} -m treadle ...`, or set runtime=auto."
        )
    if config.on_ray and Job.current and len(Job.current.agents) > 1:
        key = "runtime" if config.runtime == "ray" else "ray.address"
        raise InputError(
            f"{key} asks for Ray, but torchrun has started the processes. Set runtime=auto ray.address=null."
        )
    return joined() if config.launcher == "torchrun" else contextlib.nullcontext()


def check_job_size(config: Config) -> None:
    """For training. A job's devices are its alone, so only a part of one node among several may be left idle."""
    if Job.current is None or config.on_ray:
        return
    nodes = Counter(agent.device.node for agent in Job.current.agents)
    free = nodes.copy()
    requests = [it for it in pool_requests(config, config.role_table.values()) if not it.attached]
    used = sum(request.devices for request in requests)
    asked = ", ".join(f"{request.devices} for {request.name}" for request in requests)
    sizes = f"torchrun has started {nodes.total()}, one for each device, and the config asks for {used} ({asked})."
    idle = nodes.total() - used
    if idle and not (len(nodes) > 1 and 0 < idle < min(nodes.values())):
        raise InputError(
            f"There are too {'many' if idle > 0 else 'few'} processes: {sizes} "
            "Change --nproc-per-node or --nnodes, or train.devices and rollout.devices."
        )
    for request in requests:
        free.subtract(place(free, request.devices, request.nodes, request.name))
    if idle:
        log.warning(f"Some processes stay idle: {sizes}")
    if config.ray.wait:
        log.warning("ray.wait has no effect under torchrun, which waits for the nodes itself.")
