"""Pools of devices and groups of workers, whatever launches them: starting, calling, replacing and ending them."""

import contextlib
import logging
import os
import threading
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Concatenate, Generic, Literal, ParamSpec, Protocol, TypeVar, overload

from treadle.errors import InputError, RunError, WorkerLost
from treadle.runtime.host import Host
from treadle.runtime.waiting import Process, RemoteCall, wait
from treadle.system.imports import pickled_once

log = logging.getLogger(__name__)

DEFAULT_TIMEOUT = 1800.0
DEFAULT_SILENCE = 120.0
START_SECONDS = 300  # Importing torch from a network file system can be slow, whatever the timeout of a call.
_FORWARDED = ("TREADLE_", "HF_", "GLOO_", "NCCL_", "TORCH_NCCL_", "TRITON_INTERPRET", "CUDA_DEVICE_MAX_CONNECTIONS")

W = TypeVar("W", covariant=True)  # The workers' class.
P = ParamSpec("P")
R = TypeVar("R")
Method = Callable[Concatenate[W, P], R]  # Such as `Rank.sleep`. It is sent by name, so an override is what runs.


def forwarded_variables() -> dict[str, str]:
    """Those of this process that every worker gets."""
    return {name: value for name, value in os.environ.items() if name.startswith(_FORWARDED)}


class Runtime(Protocol):
    """What a launcher gives."""

    def reserve(self, devices: int, nodes: int | None = None, name: str = ..., *, cpu: bool = False) -> "Pool": ...

    def close(self) -> None:
        """End all that was started through it."""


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


class Pool(ABC):
    """Devices that a launcher holds. Groups that are started on one pool share them."""

    launcher = "embedded"

    def __init__(self, size: int, gpu: bool, stack: contextlib.ExitStack) -> None:
        """`stack` is the launcher's, and closes the groups."""
        self.size = size
        self.gpu = gpu
        self._stack = stack

    @abstractmethod
    def spawn(self, spec: WorkerSpec, rank: int) -> Process:
        """Start a process for a `Host` on that rank's device, without waiting for it."""

    @abstractmethod
    def host(self, rank: int) -> str:
        """The address of that rank's node."""

    @abstractmethod
    def can_respawn(self, ranks: Sequence[int]) -> bool:
        """Whether their devices are still there."""

    def start(
        self,
        worker: Callable[..., R],
        *args: Any,
        role: str = "worker",
        backend: Literal["auto", "nccl", "gloo"] | None = "auto",
        rendezvous: Literal["tcp", "env"] = "tcp",
        options: Callable[[], Any] | None = None,
        timeout: float = DEFAULT_TIMEOUT,
        silence: float = DEFAULT_SILENCE,
        wait: bool = True,
        environment: Mapping[str, str] | None = None,
    ) -> "WorkerGroup[R]":
        """A process on each device, joined in torch's default group unless `backend` is None, holding `worker(*args)`.

        `options` makes the back end's own options. `timeout` is in seconds, for each collective and for each call, and
        a process that answers nothing for `silence` seconds is frozen. Without `wait`, call the group's `ready` later.
        `environment` is set before CUDA starts. The variables that are passed on from this process come first.
        """
        if backend not in ("auto", "nccl", "gloo", None) or rendezvous not in ("tcp", "env"):
            raise InputError("The backend is auto, nccl, gloo or None, and the rendezvous is tcp or env.")
        spec = WorkerSpec(worker, args, role, backend, rendezvous, options, timeout, silence, environment or {})
        group = WorkerGroup[R](spec, self)
        self._stack.callback(group.close)
        return group.ready() if wait else group


class WorkerGroup(Generic[W]):
    """The workers that `Pool.start` gives. Results are lists by rank. After a `RunError`, close the group."""

    def __init__(self, spec: WorkerSpec, pool: Pool) -> None:
        """The processes start, and import what they need, in the background. They load nothing until `ready`."""
        self.size = pool.size
        self.role = spec.role
        self.timeout = spec.timeout
        self.pool = pool
        self.span = 1  # How many consecutive workers serve as one. The first of them answers for the rest.
        self.stages = 1  # Of a pipeline, each an equal run of the workers.
        self.lives = [0] * self.size  # How many processes each rank has had.
        self._spec = spec
        self._changing = threading.Lock()
        self._processes: dict[int, Process] = {}
        self._starting: Sequence[int] = ()  # The ranks that are not `ready`.
        self._spawn(range(self.size))

    @property
    def leaders(self) -> range:
        return range(0, self.size, self.span)

    @overload
    def call(self, method: Method[W, P, Awaitable[R]], /, *args: P.args, **kwargs: P.kwargs) -> list[R]: ...
    @overload
    def call(self, method: Method[W, P, R], /, *args: P.args, **kwargs: P.kwargs) -> list[R]: ...
    @overload
    def call(self, method: str, /, *args: Any, **kwargs: Any) -> list[Any]: ...
    def call(self, method: Any, /, *args: Any, **kwargs: Any) -> list[Any]:
        """Call a method of every worker. Given as `Class.method` in place of its name, it can be type-checked."""
        name = method if isinstance(method, str) else method.__name__
        return self._on_all(name, Host.call, name, *args, **kwargs)

    def run(self, function: Method[W, P, R], /, *args: P.args, **kwargs: P.kwargs) -> list[R]:
        """Call `function(worker, ...)` on every worker."""
        return self._on_all(getattr(function, "__name__", "a function"), Host.run, function, *args, **kwargs)

    def sleep(self) -> None:
        """Close all the workers' communicators. Handles to their process groups stay valid, and raise until `wake`."""
        self._on_all("sleep", Host.sleep)

    def wake(self) -> None:
        self._on_all("wake", Host.wake)

    def close(self) -> None:
        self._kill(list(self._processes))

    def send(self, method: Method[W, P, Any], /, *args: P.args, **kwargs: P.kwargs) -> list[RemoteCall]:
        """`call`, without waiting."""
        return [self.send_to(rank, method, *args, **kwargs) for rank in range(self.size)]

    def send_to(self, rank: int, method: Method[W, P, Any], /, *args: P.args, **kwargs: P.kwargs) -> RemoteCall:
        return self._send(rank, Host.call, method.__name__, *args, **kwargs)

    def send_to_each(
        self, ranks: Sequence[int], method: Method[W, P, Any], /, *args: P.args, **kwargs: P.kwargs
    ) -> list[RemoteCall]:
        """For large arguments, which are pickled only once."""
        shared = [pickled_once(it) for it in args] if len(ranks) > 1 else args
        return [self._send(rank, Host.call, method.__name__, *shared, **kwargs) for rank in ranks]

    def send_if_up(
        self, rank: int, life: int, method: Method[W, P, Any], /, *args: P.args, **kwargs: P.kwargs
    ) -> RemoteCall | None:
        """For one thread while another may be replacing the worker. It goes only to that one of the rank's `lives`."""
        with self._changing:
            up = rank not in self._starting and life == self.lives[rank]
            return self.send_to(rank, method, *args, **kwargs) if up else None

    def ready(self) -> "WorkerGroup[W]":
        """Join the processes that have been started, and make their workers."""
        spec, ranks = self._spec, self._starting
        try:
            port = self._await_start(self._start_of(rank) for rank in ranks)[0]
            if port is not None:
                meeting = (self.pool.host(0), port, spec.backend, spec.rendezvous, spec.options)
                self._await_start(self._send(rank, Host.join, *meeting) for rank in ranks)
            self._await_start(self._send(rank, Host.create, spec.args) for rank in ranks)
        except BaseException:
            self.close()
            raise
        self._starting = ()
        return self

    def can_replace(self, ranks: Sequence[int]) -> bool:
        """A process group cannot take a new member."""
        return self._spec.backend is None and bool(self._processes) and self.pool.can_respawn(ranks)

    def replace(self, ranks: Sequence[int]) -> None:
        """End some workers, and start new ones in their places. Until `ready`, those load nothing."""
        with self._changing:
            self._kill(ranks)
            self._spawn(ranks)

    def _spawn(self, ranks: Sequence[int]) -> None:
        self._starting = ranks
        for rank in ranks:
            self._processes[rank] = self.pool.spawn(self._spec, rank)
            self.lives[rank] += 1

    def _start_of(self, rank: int) -> RemoteCall:
        process = self._processes[rank]
        return RemoteCall(self.role, rank, process, process.started, self.timeout, self._spec.silence)

    def _await_start(self, calls: Iterable[RemoteCall]) -> list[Any]:
        timeout = max(self.timeout, START_SECONDS)
        silence = max(self._spec.silence, START_SECONDS)
        return wait([replace(call, timeout=timeout, silence=silence) for call in calls], "start")

    def _kill(self, ranks: Iterable[int]) -> None:
        with contextlib.ExitStack() as stack:
            for rank in ranks:
                stack.callback(self._processes.pop(rank).kill)

    def _on_all(self, phase: str, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> list[Any]:
        return wait([self._send(rank, function, *args, **kwargs) for rank in range(self.size)], phase)

    def _send(self, rank: int, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> RemoteCall:
        process = self._processes.get(rank)
        if process is None:
            raise RunError(f"The {self.role} group is closed.")
        reply = process.invoke(function, args, kwargs)
        return RemoteCall(self.role, rank, process, reply, self.timeout, self._spec.silence)


class Restarts:
    """Counts one command's recoveries against `recovery.restarts`."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._count = 0

    def allow(self, lost: WorkerLost, remedy: str) -> None:
        if self._count == self._limit:
            raise RunError(f"{lost}\nAll {self._limit} of recovery.restarts are used up, so the run stops.") from None
        self._count += 1
        log.warning(f"{lost}\nRestart {self._count} of {self._limit}: {remedy}", extra={"event": "restart"})
