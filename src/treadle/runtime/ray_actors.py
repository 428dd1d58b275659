"""A process group over Ray actors that the user made. They keep their resources, and live on when the group ends."""

import contextlib
import inspect
import logging
import os
import pickle
import secrets
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, wait
from datetime import timedelta
from typing import Any

from treadle.errors import InputError, RunError, summary
from treadle.runtime.host import CallResult, Host, RankInfo, failure_of
from treadle.runtime.waiting import Process
from treadle.runtime.workers import START_SECONDS, Pool, WorkerSpec
from treadle.system.imports import pickled

with contextlib.suppress(ImportError):  # `Cluster` then says what to install.
    import ray

log = logging.getLogger(__name__)

LEAVE_SECONDS = 60

_hosts: dict[str, "ActorHost"] = {}  # In an actor, by the name of the group.


class ActorPool(Pool):
    """It spawns nothing: each rank's `Host` moves into an actor's process."""

    launcher = "ray"

    def __init__(self, actors: Sequence[Any], environment: Mapping[str, str], stack: contextlib.ExitStack) -> None:
        if not actors or not all(isinstance(actor, ray.actor.ActorHandle) for actor in actors):
            raise InputError("A group is formed over a list of Ray's actor handles, as `Class.remote()` returns them.")
        if len(set(actors)) < len(actors):
            raise InputError("An actor is in the list twice, but a process can be only one rank.")
        try:
            self._places = ray.get([actor.__ray_call__.remote(_place) for actor in actors], timeout=START_SECONDS)
        except ray.exceptions.RayError as error:
            raise RunError(f"An actor has died, is busy, or has found no room. {summary(error)}") from None
        super().__init__(len(actors), False, stack)
        self._actors = actors
        self._environment = environment
        self._name = secrets.token_hex(8)
        self._leaving: list[Future[CallResult]] = []

    def spawn(self, spec: WorkerSpec, rank: int) -> Process:
        info = RankInfo.among([(node, None) for node, _ in self._places], rank, self.host(rank), "", None, 1)
        return _Member(self, rank, (info, self._environment, spec.timeout))

    def host(self, rank: int) -> str:
        return self._places[rank][1]

    def can_respawn(self, ranks: Sequence[int]) -> bool:
        return False

    def invoke(self, rank: int, call: tuple[Callable[..., Any], Any, Mapping[str, Any]]) -> Future[CallResult]:
        if not ray.is_initialized():  # Any use of Ray would start a new one.
            raise RunError("The cluster is closed.")
        reference = self._actors[rank].__ray_call__.remote(_invoke, self._name, pickled(call))
        future = reference.future()
        future.add_done_callback(lambda _: reference)  # Which keeps the reference alive.
        return future

    def leave(self, rank: int) -> None:
        """The ranks close their communicators together, so only the last to be told waits."""
        if ray.is_initialized():
            self._leaving.append(self.invoke(rank, (ActorHost.leave, (), {})))
            if len(self._leaving) == self.size and wait(self._leaving, LEAVE_SECONDS).not_done:
                log.warning(
                    "An actor is still in a call. It leaves its group once that returns, or its collective times out."
                )


class _Member:
    """A `Process`."""

    def __init__(self, pool: ActorPool, rank: int, entry: tuple[Any, ...]) -> None:
        self._pool = pool
        self._rank = rank
        self.started = self.invoke(ActorHost.enter, entry, {})

    def invoke(self, function: Callable[..., Any], args: Any, kwargs: Mapping[str, Any]) -> Future[CallResult]:
        return self._pool.invoke(self._rank, (function, args, kwargs))

    def stack(self) -> Future[str]:
        """An actor may take one call at a time, so it cannot be asked. A frozen one shows at the call's deadline."""
        future = Future[str]()
        future.set_result("  in its actor")
        return future

    def kill(self) -> None:
        self._pool.leave(self._rank)


class ActorHost(Host):
    """Its calls run on the actor's own thread, and its GPUs and threads stay as they are."""

    def __init__(self, actor: Any, name: str) -> None:
        super().__init__(lambda: actor)
        self._group = name
        self._before: dict[str, str | None] = {}  # The variables that it changed.

    def enter(self, place: RankInfo, environment: Mapping[str, str], seconds: float) -> int:
        """In the place of `set_up`."""
        import torch.distributed as dist

        from treadle.runtime.process_groups import host_store, use_interface_of

        if dist.is_initialized():
            raise InputError(
                f"The actor of rank {place.rank} is already in a process group. Close or destroy that first."
            )
        variables = {**environment, **place.variables}
        joining = (
            "MASTER_ADDR",
            "MASTER_PORT",
            "TORCHELASTIC_USE_AGENT_STORE",
            "GLOO_SOCKET_IFNAME",
            "NCCL_SOCKET_IFNAME",
        )
        self._before = {name: os.environ.get(name) for name in (*variables, *joining)}
        os.environ.update(variables)
        use_interface_of(place.host, self._before["GLOO_SOCKET_IFNAME"])
        self._timeout = timedelta(seconds=seconds)
        self._store = host_store(place.host, self._timeout) if place.rank == 0 else None
        return self._store.port if self._store else 0

    def call(self, method: str, /, *args: Any, **kwargs: Any) -> Any:
        if inspect.iscoroutinefunction(getattr(self.worker, method)):
            raise InputError(f"{method} is a coroutine. Call it through Ray, as `actor.{method}.remote()`.")
        return super().call(method, *args, **kwargs)

    def leave(self) -> None:
        del _hosts[self._group]
        try:
            if self.world:
                self.world.close()
        finally:
            self.world = self._store = None
            for name, value in self._before.items():
                os.environ.pop(name, None)
                os.environ.update({} if value is None else {name: value})


def _place(_: Any) -> tuple[str, str]:
    """In an actor: its node's id and address."""
    return ray.get_runtime_context().get_node_id(), ray.util.get_node_ip_address()


def _invoke(actor: Any, group: str, payload: bytes) -> CallResult:
    if group not in _hosts:
        _hosts[group] = ActorHost(actor, group)
    try:
        return CallResult(_hosts[group].run_here(*pickle.loads(payload)))
    except Exception as error:
        return CallResult(None, failure_of(error))
