"""A group of workers: starting them, calling them, replacing one, and ending them."""

import contextlib
import logging
import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from treadle.errors import RunError, WorkerLost
from treadle.runtime.host import CallResult, Host, RankInfo
from treadle.runtime.waiting import RemoteCall, connected, wait
from treadle.system.imports import pickled

log = logging.getLogger(__name__)


START_SECONDS = 300  # Importing torch from a network file system can be slow, whatever the timeout of a call.


@dataclass(frozen=True)
class WorkerSpec:
    """How each worker of a group is made. `Pool.start` explains the fields."""

    worker: Callable[..., Any]
    args: tuple[Any, ...]
    role: str
    backend: str | None
    rendezvous: str
    options: Callable[[], Any] | None
    timeout: float
    silence: float
    environment: Mapping[str, str]
    files: Mapping[str, bytes]


class WorkerGroup:
    """The workers that `Pool.start` gives. Results are lists by rank. After a `RunError`, close the group."""

    def __init__(self, spec: WorkerSpec, placement: Any, places: Sequence[RankInfo]) -> None:
        """The processes start, and import what they need, in the background. They load nothing until `ready`."""
        self.size = len(places)
        self.role = spec.role
        self.timeout = spec.timeout
        self.span = 1  # How many workers in a row serve as one. The first of them speaks for the rest.
        self.stages = 1  # Of a pipeline, each an equal run of the workers.
        self.lives = [0] * self.size  # How many processes each rank has had.
        self._spec = spec
        self._placement = placement
        self._places = places
        self._down = set(range(self.size))  # Those that are not `ready`.
        self._changing = threading.Lock()
        self._actors: dict[int, Any] = {}
        self._settling = [self._spawn(rank) for rank in range(self.size)]

    @property
    def leaders(self) -> range:
        return range(0, self.size, self.span)

    def call(self, method: str, /, *args: Any, **kwargs: Any) -> list[Any]:
        """RemoteCall a method of every worker."""
        return wait(self.send(method, *args, **kwargs), method)

    def run(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> list[Any]:
        """RemoteCall `function(worker, ...)` on every worker."""
        return self._all(getattr(function, "__name__", "a function"), Host.run, function, *args, **kwargs)

    def sleep(self) -> None:
        """Close all the workers' communicators. Handles to their process groups stay valid, and raise until `wake`."""
        self._all("sleep", Host.sleep)

    def wake(self) -> None:
        self._all("wake", Host.wake)

    def close(self) -> None:
        self._kill(list(self._actors))

    def send(self, method: str, /, *args: Any, **kwargs: Any) -> list[RemoteCall]:
        """`call`, without waiting."""
        return [self.send_to(rank, method, *args, **kwargs) for rank in range(self.size)]

    def send_to(self, rank: int, method: str, /, *args: Any, **kwargs: Any) -> RemoteCall:
        return self._send(rank, Host.call, method, *args, **kwargs)

    def send_if_up(
        self, rank: int, method: str, /, *args: Any, life: int | None = None
    ) -> tuple[int, RemoteCall | None]:
        """For one thread while another may be replacing the worker. Also returns which of the rank's lives this is."""
        with self._changing:
            up = rank not in self._down and life in (None, self.lives[rank])
            return self.lives[rank], self.send_to(rank, method, *args) if up else None

    def address(self, rank: int) -> str:
        return f"ray://{self._places[rank].host}"

    def ready(self) -> "WorkerGroup":
        """Join the processes that have been started, and make their workers."""
        spec, settling, self._settling = self._spec, self._settling, []
        try:
            port = self._starting(settling)[0]
            joining = (self._places[0].host, port, spec.backend, spec.rendezvous, spec.options)
            self._starting(self._send(call.rank, Host.join, *joining) for call in settling)
            self._starting(self._send(call.rank, Host.create, spec.args) for call in settling)
        except BaseException:
            self.close()
            raise
        self._down = set()
        return self

    def can_replace(self, ranks: Sequence[int]) -> bool:
        """A process group cannot take a new member, and Ray moves the devices of a node that has gone."""
        import ray

        if self._spec.backend is not None or not self._actors:
            return False
        with connected:
            alive = {node["NodeID"] for node in ray.nodes() if node["Alive"]}
        return all(self._places[rank].node in alive for rank in ranks)

    def replace(self, ranks: Sequence[int]) -> None:
        """End some workers, and start new ones in their places. Until `ready`, those load nothing."""
        with self._changing:
            self._down = set(ranks)
            self._kill(ranks)
            self._settling = [self._spawn(rank) for rank in ranks]

    def _spawn(self, rank: int) -> RemoteCall:
        import ray
        from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

        spec, place = self._spec, self._places[rank]
        strategy = PlacementGroupSchedulingStrategy(self._placement, place.bundle)
        with connected:
            self._actors[rank] = ray.remote(Worker).options(num_cpus=0, scheduling_strategy=strategy).remote()
        self.lives[rank] += 1
        worker = pickled(spec.worker)  # It may live in one of the files, so it is unpickled after they arrive.
        return self._send(rank, Host.settle, place, spec.environment, spec.files, spec.timeout, worker)

    def _starting(self, calls: Iterable[RemoteCall]) -> list[Any]:
        seconds = max(self.timeout, START_SECONDS)
        return wait(
            [replace(call, timeout=seconds, silence=max(call.silence, START_SECONDS)) for call in calls], "start"
        )

    def _kill(self, ranks: Iterable[int]) -> None:
        import ray

        with contextlib.ExitStack() as stack:
            for rank in ranks:
                stack.callback(ray.kill, self._actors.pop(rank))

    def _all(self, phase: str, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> list[Any]:
        return wait([self._send(rank, function, *args, **kwargs) for rank in range(self.size)], phase)

    def _send(self, rank: int, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> RemoteCall:
        if (actor := self._actors.get(rank)) is None:
            raise RunError(f"The {self.role} group is closed.")
        spec, payload = self._spec, pickled((function, args, kwargs))
        with connected:
            reply = actor.invoke.remote(payload)
        return RemoteCall(spec.role, rank, actor, reply, spec.timeout, spec.silence)


class Worker:
    """Ray copies an actor's class by value, so the real one stays behind this."""

    def __init__(self) -> None:
        self._host = Host()

    async def stack(self) -> str:
        return self._host.stack()

    async def invoke(self, payload: bytes) -> CallResult:
        return await self._host.invoke(payload)


class Restarts:
    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._count = 0

    def allow(self, lost: WorkerLost, remedy: str) -> None:
        if self._count == self._limit:
            raise RunError(f"{lost}\nAll {self._limit} of recovery.restarts are used up, so the run stops.") from None
        self._count += 1
        log.warning(f"{lost}\nRestart {self._count} of {self._limit}: {remedy}", extra={"event": "restart"})
