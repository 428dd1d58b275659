"""The launcher for torchrun: its processes are the devices, and each worker is a child of one of them."""

import contextlib
import pickle
import signal
import tempfile
from collections import Counter, defaultdict
from collections.abc import Awaitable, Callable, Mapping, Sequence
from concurrent.futures import Future
from multiprocessing.connection import Connection
from typing import Any, Literal

from treadle.compat.glibc import ONE_ARENA
from treadle.errors import InputError, RunError, Unavailable
from treadle.runtime.host import CallResult, Host, RankInfo
from treadle.runtime.torchrun_agent import AgentClient, RemoteChild
from treadle.runtime.torchrun_job import Job
from treadle.runtime.waiting import Process
from treadle.runtime.workers import Pool, WorkerSpec, forwarded_variables
from treadle.system.imports import pickled
from treadle.system.pool import ProcessLost, WorkerProcess


class Torchrun:
    """The `Runtime`, for the job that this process drives. Closing it frees the devices for the next."""

    def __init__(self, device: Literal["auto", "gpu", "cpu"] = "auto") -> None:
        if Job.current is None:
            raise Unavailable("The roles are to run on torchrun, but this command is no part of a torchrun job.")
        self.job = Job.current
        self.job.require_all()
        self.gpu = device == "gpu" or (device == "auto" and any(agent.device.gpus for agent in self.job.agents))
        self.held = Counter[int]()  # Devices, by node.
        self.stack = contextlib.ExitStack()
        self.stack.callback(self.job.drain)
        self._free = defaultdict[int, list[AgentClient]](list)
        for agent in self.job.agents:
            self._free[agent.device.node].append(agent)
            if self.gpu and agent.device.local_rank >= len(agent.device.gpus):
                raise Unavailable(
                    f"{agent} has no GPU of its own: its node shows {len(agent.device.gpus)}. "
                    "Start one process for each GPU, with --nproc-per-node=gpu."
                )

    def reserve(self, devices: int, nodes: int | None = None, name: str = "the pool", *, cpu: bool = False) -> Pool:
        """Workers that need only a `cpu` take no device, and run beside the driver."""
        if cpu:
            self.held[0] += 0 if self.gpu else devices
            return TorchrunPool(self, [self.job.agents[0]] * devices, gpu=False)
        counts = place({node: len(free) for node, free in self._free.items()}, devices, nodes, name)
        agents = [self._free[node].pop(0) for node in sorted(counts) for _ in range(counts[node])]
        self.held.update(counts)
        return TorchrunPool(self, agents, self.gpu)

    def close(self) -> None:
        self.stack.close()


def place(free: Mapping[int, int], devices: int, nodes: int | None, name: str) -> dict[int, int]:
    """How many devices to take on each node: on as few as possible, or evenly over `nodes`."""
    if nodes and devices % nodes:
        raise InputError(f"{name} asks for {devices} devices, which cannot be spread evenly over {nodes} nodes.")
    roomiest = sorted(free, key=lambda node: -free[node])
    counts: dict[int, int] = {}
    if nodes:
        counts = {node: devices // nodes for node in roomiest[:nodes] if free[node] >= devices // nodes}
    else:
        while roomiest and (left := devices - sum(counts.values())):
            enough = [node for node in roomiest if free[node] >= left]
            node = min(enough, key=free.__getitem__) if enough else roomiest[0]
            roomiest.remove(node)
            counts[node] = min(left, free[node])
    if sum(counts.values()) < devices:
        raise Unavailable(
            f"The torchrun job is too small: {name} asks for {devices} devices{f' on {nodes} nodes' if nodes else ''}, "
            f"and each process is one. Those that are free, by node: {', '.join(map(str, free.values()))}. "
            "Change --nproc-per-node or --nnodes."
        )
    return counts


class TorchrunPool(Pool):
    launcher = "torchrun"

    def __init__(self, runtime: Torchrun, agents: Sequence[AgentClient], gpu: bool) -> None:
        super().__init__(len(agents), gpu, runtime.stack)
        self._runtime = runtime
        self._agents = agents

    def spawn(self, spec: WorkerSpec, rank: int) -> Process:
        devices = [agent.device for agent in self._agents]
        slots = [(device.node, device.gpus[device.local_rank] if self.gpu else None) for device in devices]
        sharing = max(1, self._runtime.held[devices[rank].node])
        info = RankInfo.among(slots, rank, self.host(rank), tempfile.gettempdir(), None, sharing)
        defaults = {**spec.environment, **forwarded_variables(), **({} if self.gpu else ONE_ARENA)}
        return _Worker(self._agents[rank].start(__name__, defaults), (info, {}, {}, spec.timeout, pickled(spec.worker)))

    def host(self, rank: int) -> str:
        return self._runtime.job.host(self._agents[rank])

    def can_respawn(self, ranks: Sequence[int]) -> bool:
        return not any(self._agents[rank].lost for rank in ranks)


class _Worker(WorkerProcess):
    """A `Process`."""

    def __init__(self, child: RemoteChild, set_up: tuple[Any, ...]) -> None:
        self._remote = child
        super().__init__(__name__, pickle.dumps(()), "Its process")
        self.started = self.invoke(Host.set_up, set_up, {})

    def _start(self, *_: Any) -> tuple[Connection, RemoteChild]:
        return self._remote.connection, self._remote

    def invoke(self, function: Callable[..., Any], args: Any, kwargs: Mapping[str, Any]) -> Future[CallResult]:
        return _unpickled(self.call(pickled((function, args, kwargs))))

    def stack(self) -> Future[str]:
        return _unpickled(self.call(None))

    def kill(self) -> None:
        self.error = self.error or ProcessLost("It was ended.")
        self._remote.end()


def _unpickled(reply: Future[bytes]) -> Future[Any]:
    future = Future[Any]()
    future.set_running_or_notify_cancel()

    def arrived(_: object) -> None:
        try:
            future.set_result(pickle.loads(reply.result()))
        except Exception as error:
            future.set_exception(RunError(str(error)))

    reply.add_done_callback(arrived)
    return future


def load() -> tuple[Callable[[bytes | None], Awaitable[bytes]], None]:
    """In a worker."""
    host = Host()
    signal.signal(signal.SIGTERM, lambda *_: None)  # Slurm sends it to every process, and the driver still has to save.

    async def answer(payload: bytes | None) -> bytes:
        # The connection's own pickler would send a tensor as a handle to this node's shared memory.
        return pickled(host.stack() if payload is None else await host.invoke(payload))

    return answer, None
